"""RNN, GRU and LSTM."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from onnx2jax.frontends.onnx.choices import chosen
from onnx2jax.frontends.onnx.domains import op
from onnx2jax.numerics.dense import as_factor
from onnx2jax.numerics.elementwise import clamp, elu, leaky_relu, ramp, relu, softplus, widened
from onnx2jax.numerics.indices.ranges import require_lengths
from onnx2jax.numerics.preparation import preparation
from onnx2jax.numerics.sequences import rnn as numerics
from onnx2jax.numerics.sequences.rnn import Activation, Cell

DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
"""Whether each of a layer's passes runs backwards."""

ACTIVATIONS: dict[str, tuple[Callable[..., Array], tuple[float, ...]]] = {
    "relu": (relu, ()),
    "tanh": (jnp.tanh, ()),
    "sigmoid": (jax.nn.sigmoid, ()),
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "leakyrelu": (leaky_relu, (0.01,)),
    "thresholdedrelu": (lambda x, alpha: jnp.where(x > alpha, x, 0), (1.0,)),
    "scaledtanh": (lambda x, alpha, beta: alpha * jnp.tanh(beta * x), (1.0, 1.0)),
    "hardsigmoid": (lambda x, alpha, beta: ramp(alpha * x + beta, 1), (0.2, 0.5)),
    "elu": (elu, (1.0,)),
    "softsign": (jax.nn.soft_sign, ()),
    "softplus": (softplus, ()),
}
"""Each function, and the defaults of the alpha and beta that it takes."""


@preparation
def _by_direction(w: Array) -> Any:
    """A matrix [inputs, gates] for each direction."""
    return [w[side].T for side in range(len(w))]


@preparation
def _factors(w: Array) -> Any:
    """A right factor for each direction, for a cell that only multiplies by its matrices."""
    return [as_factor(w[side], transposed=True) for side in range(len(w))]


layer_op = partial(
    op, product=True, checks=["lengths"], prepare={"w": _by_direction, "r": _by_direction}
)


@layer_op("RNN")
def rnn(
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    lengths: Array | None = None,
    h: Array | None = None,
    **layer: Any,
) -> tuple[Array, ...]:
    w, r = _by_direction(w), _by_direction(r)

    def cell(side: int, activations: Sequence[Activation]) -> Cell:
        return numerics.simple_cell(r[side], *activations)

    return _run_layer(cell, ["Tanh"], x, w, r, jnp.add(*_biases(b, w)), lengths, [h], **layer)


@layer_op("GRU")
def gru(
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    lengths: Array | None = None,
    h: Array | None = None,
    *,
    linear_before_reset: int = 0,
    **layer: Any,
) -> tuple[Array, ...]:
    w, r = _by_direction(w), _by_direction(r)
    input_bias, bias = _biases(b, w)

    def cell(side: int, activations: Sequence[Activation]) -> Cell:
        return numerics.gru_cell(r[side], bias[side], activations, bool(linear_before_reset))

    return _run_layer(cell, ["Sigmoid", "Tanh"], x, w, r, input_bias, lengths, [h], **layer)


@layer_op("LSTM", prepare={"w": _factors, "r": _factors})
def lstm(
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    lengths: Array | None = None,
    h: Array | None = None,
    c: Array | None = None,
    p: Array | None = None,
    *,
    input_forget: int = 0,
    **layer: Any,
) -> tuple[Array, ...]:
    w, r = _factors(w), _factors(r)

    def cell(side: int, activations: Sequence[Activation]) -> Cell:
        peepholes = None if p is None else p[side]
        return numerics.lstm_cell(r[side], activations, peepholes, bool(input_forget))

    defaults = ["Sigmoid", "Tanh", "Tanh"]
    return _run_layer(cell, defaults, x, w, r, jnp.add(*_biases(b, w)), lengths, [h, c], **layer)


def _biases(b: Array | None, w: Array) -> list[Any]:
    """The biases for the input and for the state."""
    b = jnp.zeros((len(w), 2 * w[0].shape[1]), w[0].dtype) if b is None else b
    return jnp.split(widened(b), 2, 1)


def _run_layer(
    make_cell: Callable[[int, Sequence[Activation]], Cell],
    defaults: Sequence[str],
    x: Array,
    w: Array,
    r: Array,
    bias: Array,
    lengths: Array | None,
    initial: Sequence[Array | None],
    *,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    output_sequence: int = 0,
) -> tuple[Array, ...]:
    passes = chosen("direction", direction, DIRECTIONS)
    count, hidden = len(defaults), r[0].shape[0]
    if not len(w) == len(r) == len(passes) or hidden_size not in (None, hidden):
        raise ValueError(f"the weights do not suit direction '{direction}' and the hidden_size")
    functions = _activations(activations or [*defaults] * 2, activation_alpha, activation_beta)
    if len(functions) < count * len(passes):
        raise ValueError(f"it needs {count * len(passes)} activations, but has {len(functions)}")
    if layout:
        x = x.swapaxes(0, 1)
        initial = [None if s is None else s.swapaxes(0, 1) for s in initial]
    if lengths is not None:  # What lies beyond a sequence's end must not reach a gradient.
        require_lengths(lengths, x.shape[0])
        x = jnp.where(numerics.within(lengths, x.shape[0]), x, 0)

    results = []
    for side, reverse in enumerate(passes):
        own = functions[side * count : (side + 1) * count]
        if clip is not None:  # As in onnxruntime, an LSTM's memory is not clipped.
            own[:2] = [partial(_clipped, function, clip) for function in own[:2]]
        inputs, cell = numerics.project(x, w[side]), make_cell(side, own)
        zeros = jnp.zeros((x.shape[1], hidden), inputs.dtype)
        state = tuple(zeros if s is None else zeros + s[side] for s in initial)
        results.append(numerics.unroll(cell, inputs, state, lengths, reverse, bias[side]))

    y = jnp.stack([outputs for outputs, _ in results], 1)
    last = [jnp.stack(parts) for parts in zip(*(state for _, state in results), strict=True)]
    if lengths is not None:  # An empty sequence has no last output.
        last = [jnp.where(lengths[:, None] > 0, s, 0) for s in last]
    if layout:
        y, last = y.transpose(2, 0, 1, 3), [s.swapaxes(0, 1) for s in last]
    return tuple(result.astype(x.dtype) for result in (y, *last))


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[Activation]:
    """The named activations. Each takes the next alpha and beta, if it has a use for them."""
    supplies = iter(alphas), iter(betas)

    def bound(name: str) -> Activation:
        function, defaults = chosen("an activation", name.lower(), ACTIVATIONS)
        values = list(map(next, supplies, defaults))
        return lambda x: function(x, *values)

    return list(map(bound, names))


def _clipped(function: Activation, limit: float, x: Array) -> Array:
    return function(clamp(x, -limit, limit))
