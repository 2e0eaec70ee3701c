"""Recurrent layers. A cell gets its inputs already projected, so the loop holds little work."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from onnx2jax.jax_support.kernel import materialized
from onnx2jax.jax_support.shard_map import vary_together
from onnx2jax.numerics.elementwise import widened
from onnx2jax.numerics.indices.ranges import counting

Activation = Callable[[Array], Array]
State = tuple[Array, ...]
"""Arrays of shape [batch, hidden]. The first is the cell's output."""

Cell = Callable[[State, Array], State]


def project(x: Array, w: Array) -> Array:
    """A product in the weights' type, with a result that is wide enough to accumulate in."""
    return widened(x.astype(w.dtype) @ w)


def unroll(
    cell: Cell,
    inputs: Array,
    state: State,
    lengths: Array | None = None,
    reverse: bool = False,
    bias: Array | None = None,
) -> tuple[Array, State]:
    """The outputs for `inputs[time, batch, ...]`, and the last state.

    Beyond its length, a sequence keeps its state and gives zeros. Each step adds the `bias` to its
    input, which saves a pass over them all.
    """

    def step(state: State, item: tuple[Array, Array | None]) -> tuple[State, Array]:
        x, live = item
        after = cell(state, x if bias is None else x + bias)
        if live is None:
            return after, after[0]
        kept = tuple(jnp.where(live, new, old) for new, old in zip(after, state, strict=True))
        return kept, jnp.where(live, after[0], 0)

    live = None if lengths is None else within(lengths, inputs.shape[0])
    state = vary_together(state, inputs, live, bias)
    state, outputs = lax.scan(step, state, (inputs, live), reverse=reverse)
    return outputs, state


def within(lengths: Array, steps: int) -> Array:
    """A mask of shape [time, batch, 1] for the steps that belong to each sequence."""
    return counting(steps)[:, None, None] < lengths[:, None]


def simple_cell(r: Array, activation: Activation) -> Cell:
    return lambda state, x: (activation(x + project(state[0], r)),)


def gru_cell(r: Array, bias: Array, activations: Sequence[Activation], reset_after: bool) -> Cell:
    """A GRU, whose `r[hidden, 3 * hidden]` and `bias` hold update, reset and candidate parts."""
    gate, candidate = activations
    split = 2 * r.shape[0]
    first, second = (r, None) if reset_after else (r[:, :split], r[:, split:])

    def cell(state: State, x: Array) -> State:
        (h,) = state
        x, recurrent = materialized((x, project(h, first) + bias[: first.shape[1]]))
        update, reset = jnp.split(gate(x[:, :split] + recurrent[:, :split]), 2, -1)
        if second is None:
            history = reset * recurrent[:, split:]
        else:
            history = project(reset * h, second) + bias[split:]
        return ((1 - update) * candidate(x[:, split:] + history) + update * h,)

    return cell


def lstm_cell(
    r: Array,
    activations: Sequence[Activation],
    peepholes: Array | None = None,
    coupled: bool = False,
) -> Cell:
    """An LSTM, whose `r[hidden, 4 * hidden]` holds the input, output, forget and cell parts.

    `peepholes[3 * hidden]` has the same order. If `coupled`, the cell forgets what it takes in.
    """
    gate, candidate, output = activations

    def opened(x: Array, index: int, c: Array) -> Array:
        return gate(x if peepholes is None else x + peepholes.reshape(3, -1)[index] * c)

    def cell(state: State, x: Array) -> State:
        h, c = state
        i, o, f, new = jnp.split(materialized(x + project(h, r)), 4, -1)
        i = opened(i, 0, c)
        c = (1 - i if coupled else opened(f, 2, c)) * c + i * candidate(new)
        return opened(o, 1, c) * output(c), c

    return cell
