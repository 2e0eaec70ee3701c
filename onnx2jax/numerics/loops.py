"""A while loop that can be differentiated in every mode, with no bound on its trips.

The forward pass counts the trips. Reverse mode then walks them backwards, and recomputes the
states from a fixed number of checkpoints, so its memory does not depend on the count.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.tree import unflatten

from onnx2jax.jax_support import compat
from onnx2jax.jax_support.linear_map import linear_map
from onnx2jax.jax_support.shard_map import vary_together

Tree = Any
Leaves = Sequence[Array]
Step = Callable[[Leaves, Leaves], list[Array]]

CHECKPOINT_BYTES = 2**24
"""The memory that one level of checkpoints aims at. Large states get more, smaller levels."""

LINEAR_TRIPS = 2**18
"""Up to this many trips, reverse mode repeats the loop once per level, and then slowly more."""


def while_loop(
    cond: Callable[[Tree, Tree], Array], body: Callable[[Tree, Tree], Tree], fixed: Tree, init: Tree
) -> Tree:
    """Runs `state = body(fixed, state)` while `cond(fixed, state)`.

    Neither function may close over a traced value: pass those in `fixed`.
    """
    # With `fixed` varying too, the shards sum its gradient once, after loops of any length.
    fixed, init = vary_together((fixed, init))
    fixed_leaves, fixed_tree = jax.tree.flatten(fixed)
    leaves, tree = jax.tree.flatten(init)

    def flat(function: Callable[[Tree, Tree], Any]) -> Callable[[Leaves, Leaves], Any]:
        return lambda fixed, state: function(unflatten(fixed_tree, fixed), unflatten(tree, state))

    # Jitted, so that the derivatives, which use the body many times, trace it once.
    step = jax.jit(lambda fixed, state: jax.tree.leaves(flat(body)(fixed, state)))
    return unflatten(tree, _differentiable_while(flat(cond), step, fixed_leaves, leaves))


def is_open_loop(jaxpr: Any) -> bool:
    """Whether the body of a `jax.custom_jvp` is that of `while_loop`."""
    return compat.opened(jaxpr)[0].debug_info.func_name == _differentiable_while.fun.__name__


def repeat(
    count: Array, body: Callable[[Tree, Array, Tree], Tree], fixed: Tree, init: Tree
) -> Tree:
    """Runs `state = body(fixed, i, state)` for each `i` below `count`, as `while_loop` does."""
    return while_loop(
        lambda fixed, state: state[0] < fixed[0],
        lambda fixed, state: (state[0] + 1, body(fixed[1], *state)),
        (count, fixed),
        (jnp.zeros((), count.dtype), init),
    )[1]


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _differentiable_while(
    cond: Callable[[Leaves, Leaves], Array], step: Step, fixed: Leaves, init: Leaves
) -> Any:
    return lax.while_loop(partial(cond, fixed), partial(step, fixed), list(init))


@partial(_differentiable_while.defjvp, symbolic_zeros=True)
def _loop_jvp(cond: Callable[..., Array], step: Step, primals: Any, tangents: Any) -> Any:
    (fixed, init), (d_fixed, d_init) = primals, tangents
    trips, final = while_loop(
        lambda fixed, state: cond(fixed, state[1]),
        lambda fixed, state: (state[0] + 1, step(fixed, state[1])),
        fixed,
        (jnp.zeros((), int), init),
    )
    moving = [i for i in _inexact(fixed) if not isinstance(d_fixed[i], SymbolicZero)]
    carried, split = _inexact(init), len(fixed)

    def moving_step(fixed: Leaves, state: Leaves) -> tuple[Callable[..., Any], list[Leaves]]:
        """One step as a function of its differentiable parts, and those parts' present values."""

        def function(moved: Leaves, floats: Leaves) -> tuple[Leaves, Leaves]:
            after = step(_put(fixed, moving, moved), _put(state, carried, floats))
            return _take(after, carried), after

        return function, [_take(fixed, moving), _take(state, carried)]

    def forward(known: Leaves, d: Leaves) -> Leaves:
        def push(outer: Tree, _: Array, both: Tree) -> Tree:
            (fixed, d_moved), (state, d_state) = outer, both
            _, d_state, state = jax.jvp(*moving_step(fixed, state), [d_moved, d_state], True)
            return state, d_state

        d_moved, d_state = list(d[: len(moving)]), list(d[len(moving) :])
        start = list(known[split:-1]), d_state
        return repeat(known[-1], push, (known[:split], d_moved), start)[1]

    def transpose(known: Leaves, d: Leaves) -> Leaves:
        def pull(fixed: Leaves, state: Leaves, totals: Tree) -> Tree:
            function, values = moving_step(fixed, state)
            d_moved, d_state = jax.vjp(function, *values, has_aux=True)[1](totals[1])
            return jax.tree.map(jnp.add, totals[0], d_moved), d_state

        fixed, init = list(known[:split]), list(known[split:-1])
        zeros = [jnp.zeros_like(x) for x in _take(fixed, moving)]
        d_moved, d_state = _backwards(step, pull, known[-1], fixed, init, (zeros, list(d)))
        return [*d_moved, *d_state]

    d_final = [zero_from_primal(x, symbolic_zeros=True) for x in final]
    if carried:
        d_carried = [
            jnp.zeros_like(init[i]) if isinstance(d_init[i], SymbolicZero) else d_init[i]
            for i in carried
        ]
        linear = [*_take(d_fixed, moving), *d_carried]
        moved = linear_map(forward, transpose, [*fixed, *init, trips], linear)
        d_final = _put(d_final, carried, moved)
    return final, d_final


def _backwards(
    step: Step, visit: Callable[..., Tree], trips: Array, fixed: Leaves, init: Leaves, totals: Tree
) -> Tree:
    """Folds `totals = visit(fixed, state, totals)` over the state before each trip, last first."""
    width, levels = _checkpoint_plan(init)

    def advance(fixed: Leaves, count: Array, state: Leaves) -> Leaves:
        return repeat(count, lambda fixed, _, state: step(fixed, state), fixed, state)

    def unwind(level: int, fixed: Leaves, count: Array, start: Leaves, totals: Tree) -> Tree:
        """Visits `count` states from `start` on, by storing a few and unwinding between them."""
        if level == 0:

            def visit_one(outer: Tree, i: Array, totals: Tree) -> Tree:
                fixed, count, start = outer
                return visit(fixed, advance(fixed, count - 1 - i, start), totals)

            return repeat(count, visit_one, (fixed, count, start), totals)

        stride = jnp.maximum(-(-count // width), width ** (level - 1))
        parts = -(-count // stride)

        def store(outer: Tree, i: Array, carry: Tree) -> Tree:
            (fixed, stride), (state, saved) = outer, carry
            state = advance(fixed, stride, state)
            return state, [rows.at[i + 1].set(x) for rows, x in zip(saved, state, strict=True)]

        def unwind_part(outer: Tree, i: Array, totals: Tree) -> Tree:
            fixed, count, stride, parts, saved = outer
            part = parts - 1 - i
            start = [lax.dynamic_index_in_dim(rows, part, keepdims=False) for rows in saved]
            # Under `vmap` a finished lane comes here too, and must not keep the others waiting.
            length = jnp.where(part < 0, 0, jnp.minimum(stride, count - part * stride))
            return unwind(level - 1, fixed, length, start, totals)

        saved = [jnp.broadcast_to(x, (width, *x.shape)) for x in start]
        _, saved = repeat(parts - 1, store, (fixed, stride), (start, saved))
        return repeat(parts, unwind_part, (fixed, count, stride, parts, saved), totals)

    return unwind(levels, fixed, trips, init, totals)


def _checkpoint_plan(state: Leaves) -> tuple[int, int]:
    """The checkpoints in one level, and the number of levels."""
    size = sum(x.size * x.dtype.itemsize for x in state)
    affordable = 0 if jax.export.is_symbolic_dim(size) else CHECKPOINT_BYTES // max(size, 1)
    width = next((width for width in (512, 64, 23) if width <= affordable), 8)
    return width, math.ceil(math.log(LINEAR_TRIPS, width) - 1e-9)


def _inexact(leaves: Leaves) -> list[int]:
    return [i for i, x in enumerate(leaves) if jnp.issubdtype(x.dtype, jnp.inexact)]


def _take(leaves: Sequence[Any], indices: Sequence[int]) -> list[Any]:
    return [leaves[i] for i in indices]


def _put(leaves: Sequence[Any], indices: Sequence[int], values: Sequence[Any]) -> list[Any]:
    return list((dict(enumerate(leaves)) | dict(zip(indices, values, strict=True))).values())
