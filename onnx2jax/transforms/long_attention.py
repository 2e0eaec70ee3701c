"""Finds long attention in a traced function, and replaces it by a call of one kernel.

Attention is a product, steps that treat each query's scores alone, and a second product. A fused
operator and an exporter's nodes both give such equations, whatever masks, caps and casts they have.
The kernel replays the equations for a block of queries at a time.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Var, primitives

from onnx2jax.jax_support.compat import KEEPS_BARRIERS
from onnx2jax.jax_support.equations import (
    CALLS,
    CONTROL,
    all_eqns,
    bind,
    repeat_p,
    result_type,
    variables,
)
from onnx2jax.jax_support.kernel import Kernel, dimension_numbers, kernel_p
from onnx2jax.transforms.jaxprs import Closure, Code, Replay, Rules, bind_through, body_of, trace
from onnx2jax.transforms.rowwise import bind_rows, operand_axes

LONG, LARGE = 2**19, 2**24
"""With fewer scores for one head, or in all, blocks cost more time than their memory is worth."""
LEAST_ROWS = 64
CPU_BLOCK, DEVICE_BLOCK = 2**23 if KEEPS_BARRIERS else 2**22, 2**26
"""The scores in a block: enough to keep the device busy."""

_OF_SOFTMAX = {"exp", "reduce_sum"}

Place = tuple[Any, int | None]
"""A value of the jaxpr, and its axis for the queries if it has one."""


@dataclass(frozen=True, eq=False)
class Attention:
    """The equations from the queries, keys, values and masks to the result."""

    operands: Sequence[Place]
    steps: Sequence[tuple[Place, JaxprEqn, Sequence[Place]]]
    scores: int  # How many there are, over all heads.

    def __call__(self, count: int, *args: Array) -> Array:
        """The result for `count` queries."""
        env = dict(zip(self.operands, args, strict=True))
        for place, eqn, sources in self.steps:
            values = [env[atom, a] if isinstance(atom, Var) else atom.val for atom, a in sources]
            env[place] = bind_rows(eqn, place[1] or 0, count, *values)
        return env[place]


def _in_blocks(block: int, *args: Array, attention: Attention, finish: Replay) -> list[Array]:
    """Attention by blocks of about `block` scores, which a gradient computes again."""
    (result, axis), axes = attention.steps[-1][0], [axis for _, axis in attention.operands]
    assert axis is not None
    length = result.aval.shape[axis]
    blocks = max(min(-(-attention.scores // block), length // LEAST_ROWS), 1)
    count = -(-length // blocks)

    def split(x: Array, axis: int) -> Array:
        widths = [(0, (blocks * count - length) * (a == axis)) for a in range(x.ndim)]
        x = jnp.pad(x, widths, "edge").reshape(*x.shape[:axis], blocks, count, *x.shape[axis + 1 :])
        return jnp.moveaxis(x, axis, 0)

    @partial(jax.checkpoint, prevent_cse=blocks == 1)
    def attend(rows: Mapping[int, Array]) -> Array:
        operands = [rows.get(i, x) for i, x in enumerate(args)]
        return finish(trace(partial(attention, count), *operands), *operands)

    if blocks == 1:
        return [attend({})]
    y = lax.map(attend, {i: split(args[i], a) for i, a in enumerate(axes) if a is not None})
    y = lax.collapse(jnp.moveaxis(y, 0, axis), axis, axis + 2)
    return [lax.slice_in_dim(y, 0, length, axis=axis)]


ATTENTION = Kernel("attention", partial(_in_blocks, DEVICE_BLOCK))
ATTENTION.register("cpu", partial(_in_blocks, CPU_BLOCK))


def with_attention_kernels(function: Closure, finish: Replay) -> Closure:
    """The function with a kernel for each long attention. `finish` will compute each block."""
    eqns = list(all_eqns(function.code.eqns))
    summed = [_size(e.invars[0]) for e in eqns if e.primitive is lax.reduce_sum_p]
    weights = [_size(found[0]) for found in map(_weighed_axis, eqns) if found]
    if not weights or min(weights) > max(summed, default=0):  # No product takes a softmax.
        return function

    def in_body(body: Closure, *args: Array) -> Any:
        return with_attention_kernels(body, finish)(*args)

    def inlined(body: Closure, *args: Array) -> Any:
        return body(*args, rules=rules)

    rules: Rules = {
        **dict.fromkeys(CALLS, partial(bind_through, inlined)),
        **dict.fromkeys([*CONTROL, primitives.remat_p], partial(bind_through, in_body)),
        # A custom derivative would still compute all the scores at once.
        **dict.fromkeys([primitives.custom_jvp_call_p, primitives.custom_vjp_call_p], bind),
        lax.iota_p: _spread_iota,
        repeat_p: lambda eqn, *xs: eqn.params["trips"].unrolled(
            partial(inlined, body_of(eqn)), *xs
        ),
    }
    flat = trace(partial(inlined, function), *(var.aval for var in function.code.inputs))
    code = flat.code.pruned()
    calls = {}
    for eqn, attention in _attentions(code):
        operands = [var for var, _ in attention.operands]
        kernel = partial(ATTENTION, attention=attention, finish=finish)
        (call,) = trace(kernel, *(var.aval for var in operands)).code.eqns
        calls[eqn] = call.replace(invars=operands, outvars=eqn.outvars, source_info=eqn.source_info)
    code = replace(code, eqns=[calls.get(eqn, eqn) for eqn in code.eqns]).pruned()
    kernels = (e.params["call"].kernel for e in all_eqns(code.eqns) if e.primitive is kernel_p)
    return Closure(flat.captured, code) if ATTENTION in kernels else function


def _size(atom: Any) -> int:
    """The number of entries, or 0 if that is symbolic."""
    return atom.aval.size if isinstance(atom.aval.size, int) else 0


def _spread_iota(eqn: JaxprEqn) -> Array:
    """An iota as a broadcast vector, so that a block can take its part of a mask's positions."""
    result, axis = result_type(eqn), eqn.params["dimension"]
    return lax.broadcast_in_dim(lax.iota(result.dtype, result.shape[axis]), result.shape, [axis])


def _weighed_axis(eqn: JaxprEqn) -> tuple[Var, int, int] | None:
    """For a product that may end a long attention: its weights, query axis and scores per head."""
    numbers = dimension_numbers(eqn)
    if not numbers or len(numbers[0][0]) != 1:
        return None
    if not all(sizes := list(map(_size, eqn.invars))):
        return None
    side = sizes[1] > sizes[0]
    shape, weights = result_type(eqn).shape, eqn.invars[side]
    free = [a for a in range(len(shape)) if (operand_axes(eqn, a) or ())[not side] is None]
    axis = max(free, key=shape.__getitem__, default=None)
    if axis is None or not isinstance(weights, Var) or shape[axis] < 2 * LEAST_ROWS:
        return None
    area = shape[axis] * weights.aval.shape[numbers[0][side][0]]  # type: ignore[attr-defined]
    return (weights, axis, area) if area >= LONG and sizes[side] > LARGE else None


def _attentions(code: Code) -> Iterator[tuple[JaxprEqn, Attention]]:
    """Each long attention of the code, with its last product."""
    producers = {var: eqn for eqn in code.eqns for var in eqn.outvars}
    order = {eqn: index for index, eqn in enumerate(code.eqns)}
    users: dict[Var, set[Any]] = defaultdict(set, {v: {None} for v in variables(code.outputs)})
    for eqn in code.eqns:
        for var in variables(eqn.invars):
            users[var].add(eqn)

    for last in code.eqns:
        if not (found := _weighed_axis(last)):
            continue
        weights, axis, area = found
        steps = sorted(_steps(last, axis, producers), key=lambda step: order[step[1]])
        # A small value that does not come from the scores is computed outside the kernel.
        scored: set[Var] = set()
        kept = []
        for place, eqn, sources in steps:
            var = place[0]
            if not scored.isdisjoint(variables(eqn.invars)) or (
                dimension_numbers(eqn) and _size(var) >= area
            ):
                scored.add(var)
            if var in scored or _size(var) >= area:
                kept.append((place, eqn, sources))
        eqns, made = {eqn for _, eqn, _ in kept}, {place for place, _, _ in kept}
        needs = [p for _, _, sources in kept for p in sources if isinstance(p[0], Var)]
        operands = [place for place in dict.fromkeys(needs) if place not in made]
        is_private = all(users[var] <= eqns for var in scored - set(last.outvars))
        names = {eqn.primitive.name for eqn in eqns}
        is_softmax = weights in scored and names >= _OF_SOFTMAX
        if is_softmax and is_private and scored.isdisjoint(var for var, _ in operands):
            yield last, Attention(operands, kept, _size(weights))


def _steps(
    last: JaxprEqn, axis: int, producers: Mapping[Var, JaxprEqn]
) -> Iterator[tuple[Place, JaxprEqn, list[Place]]]:
    """The equations that lead to `last` row by row, as far back as any other product."""
    pending, seen = [(last.outvars[0], axis)], set()
    while pending:
        place = var, axis = pending.pop()
        eqn = producers.get(var)
        if place in seen or eqn is None or (axes := operand_axes(eqn, axis)) is None:
            continue
        seen.add(place)
        sources = list(zip(eqn.invars, axes, strict=True))
        yield place, eqn, sources
        if eqn is last or not dimension_numbers(eqn):
            pending += [(atom, a) for atom, a in sources if a is not None and isinstance(atom, Var)]
