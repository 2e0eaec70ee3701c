"""Branches and loops over subgraphs, for the control-flow rules of every frontend."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnx2jax.core.dtypes import canonical, saturate
from onnx2jax.core.graph import Graph
from onnx2jax.core.padding import pad_to_bound
from onnx2jax.core.static import (
    Value,
    from_dims,
    is_host_only,
    is_static,
    scalar,
    to_device,
    to_host,
)
from onnx2jax.core.tracer import Context, Pause
from onnx2jax.errors import OperatorError
from onnx2jax.numerics.loops import while_loop
from onnx2jax.numerics.sharding import vary_together

Step = Callable[[Context, Value, list[Value]], tuple[Value, list[Value], list[Value]]]
"""One trip: from the context, trip number and state to whether to go on, the state, and rows.

It reaches outer values through the context that it is given, and closes over no traced value.
"""

MAX_UNROLLED_TRIPS = 256
"""A loop that changes shape and runs longer is stepped from the host, to bound the program."""

MAX_SCANNED_TRIPS = 1024
"""A longer fixed loop without rows is a while loop, whose gradient does not store every trip."""


def switch(ctx: Context, index: Value, branches: Sequence[Graph], *args: Value) -> list[Value]:
    """Runs `branches[index]`. A static index traces that branch alone."""
    if not is_static(index) and not ctx.run_stages:
        try:
            return _traced_switch(ctx, index.reshape(()).astype(int), branches, args)
        except (TypeError, OperatorError):
            pass  # The branches differ in shape, or one does not fit these inputs.
    index = ctx.read(index, "chooses between branches that differ in shape or fail")
    return ctx.call(branches[int(scalar(index))], *args)


def _traced_switch(
    ctx: Context, index: Array, branches: Sequence[Graph], args: Sequence[Value]
) -> list[Value]:
    def run(number: int) -> list[Value]:
        results = _within(ctx, index == number).call(branches[number], *args)
        if is_host_only(results):
            raise Pause(ctx.node, "works on strings or maps")
        return vary_together(to_device(results), _outer_values(ctx), args)

    return lax.switch(index, [partial(run, number) for number in range(len(branches))])


def loop(ctx: Context, step: Step, init: list[Value], limit: Value, proceed: Value) -> list[Value]:
    """Runs `step` while it proceeds, at most `limit` times if that is not `None`.

    Returns the last state, then each of the step's rows, stacked over the trips.
    """
    limit = None if limit is None else saturate(limit).reshape(())
    proceed = proceed.reshape(())
    probed = _probe(ctx, step, init)
    if probed is None:
        return _stepped_loop(ctx, step, init, limit, proceed)
    rows, stops_early = probed
    init = vary_together(to_device(init), _outer_values(ctx))

    if is_static(limit) and is_static(proceed) and not stops_early and ctx.node.bound is None:
        trips = jax.core.max_dim(scalar(limit), 0) if proceed else 0
        if rows or jax.export.is_symbolic_dim(trips) or trips <= MAX_SCANNED_TRIPS:
            return _scanned_loop(ctx, step, init, trips)
    state = (_trip_number(0), to_device(proceed), init)
    if rows and ctx.node.bound is not None:
        return _padded_loop(ctx, step, state, limit, rows)
    trips, _, final = _open_loop(ctx, step, state, limit)
    if not rows:
        return final
    trips = ctx.read(trips, "has as many rows as trips, which depend on data")
    return _scanned_loop(ctx, step, init, scalar(trips))


def scan(ctx: Context, body: Graph, init: list[Value], xs: list[Array]) -> list[Value]:
    """Runs `body(*state, *rows)` over the rows of `xs`. Returns what `loop` does."""

    def step_on(rows: Sequence[Array]) -> Step:
        def step(ctx: Context, _: Value, state: list[Value]) -> tuple[Value, list, list]:
            results = ctx.call(body, *state, *rows)
            return np.True_, results[: len(state)], results[len(state) :]

        return step

    def indexing_step(ctx: Context, trip: Value, state: list[Value]) -> tuple[Value, list, list]:
        rows = [x[trip] if x.shape[0] else x.sum(0) for x in xs]
        return step_on(rows)(ctx, trip, state)

    def traced_step(state: list[Value], item: Any) -> tuple[list[Value], list[Value]]:
        return _trip(ctx, step_on(item[1]), item[0], state)[1:]

    trips = xs[0].shape[0]
    if _probe(ctx, step_on([jnp.zeros(x.shape[1:], x.dtype) for x in xs]), init) is None:
        return _stepped_loop(ctx, indexing_step, init, from_dims(trips), np.True_)
    init = vary_together(init, _outer_values(ctx), xs)
    final, rows = lax.scan(traced_step, init, (jnp.arange(trips), xs))
    return [*final, *rows]


def _trip_number(number: int) -> Array:
    return jnp.asarray(number, canonical(np.int64))


def _within(ctx: Context, live: Array | None = None, trip: Value = None) -> Context:
    """The context inside a branch or a trip."""
    ambient = ctx.ambient
    if live is not None:
        ambient = ambient._replace(live=live if ambient.live is None else live & ambient.live)
    if trip is not None:
        number: Value = np.uint32(trip) if is_static(trip) else trip
        ambient = ambient._replace(trips=(*ambient.trips, number))
    return ctx.replace(ambient=ambient)


def _trip(ctx: Context, step: Step, trip: Value, state: list[Value]) -> tuple[Array, list, list]:
    proceed, state, rows = step(_within(ctx, trip=trip), trip, state)
    state = vary_together(to_device(state), _outer_values(ctx), trip)
    return to_device(proceed).reshape(()), state, to_device(rows)


def _outer_values(ctx: Context) -> dict[str, Value]:
    """The traced values that the node's subgraphs capture."""
    names = (name for graph in ctx.node.subgraphs for name in graph.captures)
    return {name: to_device(ctx.env[name]) for name in names if not is_static(ctx.env[name])}


def _probe(ctx: Context, step: Step, init: list[Value]) -> tuple[list[Any], bool] | None:
    """The types of the rows, and whether a trip can end the loop.

    `None` if one traced body cannot serve every trip.
    """
    conditions = []

    def one_trip(trip: Array, state: list[Value]) -> Any:
        proceed, state, rows = step(_within(ctx, trip=trip), trip, state)
        conditions.append(is_static(proceed) and proceed.all())
        return None if is_host_only([*state, *rows]) else to_device([state, rows])

    def types(tree: Any) -> Any:
        return jax.tree.structure(tree), [(x.shape, x.dtype) for x in jax.tree.leaves(tree)]

    if ctx.run_stages or is_host_only(init):
        return None
    try:
        after = jax.eval_shape(one_trip, _trip_number(0), to_device(init))
    except (Pause, OperatorError):
        return None  # The body may need the trip number's value, or may never run at all.
    if after is None or types(after[0]) != types(to_device(init)):
        return None
    return after[1], not conditions[0]


def _scanned_loop(ctx: Context, step: Step, init: list[Value], trips: Any) -> list[Value]:
    def body(state: list[Value], trip: Array) -> tuple[list[Value], list[Value]]:
        return _trip(ctx, step, trip, state)[1:]

    final, rows = lax.scan(body, init, jnp.arange(trips, dtype=canonical(np.int64)))
    return [*final, *rows]


def _running(limit: Array | None, live: Array | None, state: Any) -> Array:
    trip, proceed, _ = state
    return proceed & (True if limit is None else trip < limit) & (True if live is None else live)


def _open_loop(ctx: Context, step: Step, state: Any, limit: Value) -> Any:
    """Goes on from `state` (trip number, condition, values) until the loop ends."""
    captures = {name for graph in ctx.node.subgraphs for name in graph.captures}
    known = {name: ctx.env[name] for name in captures if is_static(ctx.env[name])}
    bare = Context(ctx.node, {}, wanted=ctx.wanted)

    def cond(fixed: Any, state: Any) -> Array:
        _, ambient, limit = fixed
        return _running(limit, ambient.live, state)

    def body(fixed: Any, state: Any) -> Any:
        (outer, ambient, _), (trip, _, values) = fixed, state
        inner = _within(bare.replace(env={**known, **outer}, ambient=ambient), cond(fixed, state))
        return vary_together((trip + 1, *_trip(inner, step, trip, values)[:2]), state)

    return while_loop(cond, body, (_outer_values(ctx), ctx.ambient, to_device(limit)), state)


def _padded_loop(
    ctx: Context, step: Step, state: Any, limit: Value, rows: list[Any]
) -> list[Value]:
    """Collects the rows of the first trips, then runs the loop on to its true end."""
    length = _padded_length(ctx, limit)

    def skip(state: Any) -> Any:
        return vary_together((state, [jnp.zeros(row.shape, row.dtype) for row in rows]), state)

    def run(running: Array, state: Any) -> Any:
        proceed, values, rows = _trip(_within(ctx, running), step, state[0], state[2])
        return vary_together(((state[0] + 1, proceed, values), rows), state)

    def body(state: Any, _: None) -> Any:
        running = _running(to_device(limit), ctx.ambient.live, state)
        # `where` would let NaN from a trip that is not taken into the gradient.
        return lax.cond(running, partial(run, running), skip, state)

    state, stacked = lax.scan(body, vary_together(state), length=length)
    trips, _, final = _open_loop(ctx, step, state, limit)
    return [*final, *_pad_rows(ctx, length, trips, stacked)]


def _padded_length(ctx: Context, limit: Value) -> Any:
    if not is_static(limit):
        return ctx.node.bound
    return jax.core.max_dim(jax.core.min_dim(scalar(limit), ctx.node.bound), 0)


def _pad_rows(ctx: Context, length: int, trips: Array, rows: list[Array]) -> list[Array]:
    ctx.env[ctx.node.size_output] = trips
    return pad_to_bound(ctx.node, length, trips, rows, [0] * len(rows))


def _stepped_loop(
    ctx: Context, step: Step, state: list[Value], limit: Value, proceed: Value
) -> list[Value]:
    """Runs the trips in Python: unrolled inside a stage, or each as a jitted call between them."""

    def value(x: Value) -> Any:
        if ctx.run_stages or (is_static(x) and x.dtype != object):
            return scalar(to_host(x))
        raise Pause(ctx.node, "has values that change shape, over trips that depend on data")

    last, collected = None if limit is None else value(limit), []
    for trip in count():
        if (last is not None and trip >= last) or not value(proceed):
            break
        if trip == MAX_UNROLLED_TRIPS and not ctx.run_stages:
            raise Pause(ctx.node, f"has values that change shape, over more than {trip} trips")
        number = np.asarray(trip, np.int64)
        proceed, state, rows = step(_within(ctx, trip=number), number, state)
        collected.append(to_device(rows))

    if collected:
        stacked = [jnp.stack(rows) for rows in zip(*collected, strict=True)]
    else:
        stacked = _no_rows(ctx, step, state)
    if ctx.node.bound is not None:
        stacked = _pad_rows(ctx, _padded_length(ctx, limit), _trip_number(trip), stacked)
    return [*state, *stacked]


def _no_rows(ctx: Context, step: Step, state: list[Value]) -> list[Array]:
    """The stacked rows of a loop that never ran: empty, and shaped as a first trip would be."""
    names = [name for name in ctx.node.outputs[len(state) :] if name]
    if not names:
        return []
    traced = ctx.replace(run_stages=None)
    try:
        rows = jax.eval_shape(lambda: to_device(step(traced, np.zeros((), np.int64), state)[2]))
    except (Pause, OperatorError):
        return [jnp.zeros(0)] * len(names)
    return [jnp.zeros((0, *row.shape), row.dtype) for row in rows]
