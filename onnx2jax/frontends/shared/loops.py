"""A loop with one subgraph for its condition and one for its body."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import jax
import numpy as np

from onnx2jax.graph.dtypes import is_integer
from onnx2jax.graph.graph import Graph
from onnx2jax.graph.static import Value, from_dims, is_static, scalar
from onnx2jax.numerics.indices.ranges import is_ordered
from onnx2jax.runtime import control
from onnx2jax.runtime.context import Context, values_of

_COUNTERS = "", "counters"
"""The key under which a body finds each counter of its loop, with its first and last values."""


def counts_within(ctx: Context, index: Any, size: Any) -> bool:
    """Whether `index` is a counter of the loop around the node, and stays in `range(size)`."""
    counters = ctx.env.get(_COUNTERS, ())
    return any(
        x is index and is_ordered(0, first) and is_ordered(last, size - 1)
        for x, first, last in counters
    )


def run_while(
    ctx: Context,
    inputs: Sequence[Value],
    cond: Graph,
    body: Graph,
    counters: Sequence[int],
    truth: Callable[[Value], Value],
) -> tuple[Value, ...]:
    """The loop's final state. `inputs` are the first state, then each counter's bound and step."""
    init, extra = list(inputs[: len(body.inputs)]), inputs[len(body.inputs) :]
    ranges = list(zip([init[index] for index in counters], extra[::2], extra[1::2], strict=True))
    trips = _trip_count(ranges)

    def proceeds(ctx: Context, state: list[Value]) -> Value:
        return truth(ctx.call(cond, *state)[0]) if trips is None else np.True_

    def step(ctx: Context, trip: Value, state: list[Value]) -> tuple[Value, list, list]:
        env = values_of(body.captures, ctx.env) | dict(zip(body.inputs, state, strict=True))
        if trips is not None and not ctx.between_stages:
            env[_COUNTERS] = [
                (state[index], scalar(start), scalar(start) + (trips - 1) * scalar(stride))
                for index, (start, _, stride) in zip(counters, ranges, strict=True)
            ]
        state = ctx.run(ctx, body, env)
        return proceeds(ctx, state), state, []

    if trips is None:
        return tuple(control.loop(ctx, step, init, None, proceeds(ctx, init)))
    final = list(control.loop(ctx, step, init, from_dims(trips), np.True_))
    # The counters stay static, since sizes after the loop may come from them.
    for index, (start, _, stride) in zip(counters, ranges, strict=True):
        end = from_dims(scalar(start) + trips * scalar(stride))
        final[index] = end if object in (end.dtype, start.dtype) else end.astype(start.dtype)
    return tuple(final)


def _trip_count(ranges: Sequence[tuple[Value, Value, Value]]) -> Any:
    """How often all counters are below their bounds, or `None` if that is not static."""
    counts = []
    for values in ranges:
        if not all(is_static(x) and is_integer(x) and x.ndim == 0 for x in values):
            return None
        start, bound, stride = map(scalar, values)
        if not isinstance(stride, int) or stride <= 0:
            return None
        counts.append(jax.core.max_dim((bound - start + stride - 1) // stride, 0))
    return reduce(jax.core.min_dim, counts) if counts else None
