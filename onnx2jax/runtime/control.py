"""Branches and loops over subgraphs, for the control-flow rules of every frontend."""

from collections import ChainMap
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, count
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnx2jax.errors import OperatorError
from onnx2jax.graph.dtypes import STRING
from onnx2jax.graph.graph import Graph
from onnx2jax.graph.static import (
    Value,
    from_dims,
    is_host_only,
    is_static,
    scalar,
    to_device,
    to_host,
)
from onnx2jax.jax_support import faults
from onnx2jax.jax_support.faults import Fault
from onnx2jax.jax_support.shard_map import vary_together
from onnx2jax.numerics.loops import while_loop
from onnx2jax.runtime.context import Context, Pause
from onnx2jax.sizes.max_sizes import pad_to_bound
from onnx2jax.transforms.jaxprs import Closure, trace

Step = Callable[[Context, Value, list[Value]], tuple[Value, list[Value], list[Value]]]
"""One trip: from the context, trip number and state to whether to go on, the state, and rows."""

MAX_UNROLLED_TRIPS = 256
"""A loop that changes shape and runs longer is stepped from the host, to bound the program."""

MAX_SCANNED_TRIPS = 1024
"""A longer fixed loop without rows is a while loop, whose gradient does not store every trip."""

_State = tuple[list[Value], list[Fault]]

Obstacle = Pause | OperatorError
"""Why a subgraph cannot be traced ahead of time, which matters only if the subgraph is to run."""


def attempt(ctx: Context, function: Callable[..., Any], *args: Any) -> Closure | Obstacle:
    """Traces `function(ctx, *args)`, which runs a subgraph that the node may not need.

    The closure gives the function's results and its faults.
    """

    def traced(*args: Any) -> Any:
        results, found = faults.watched(function)(ctx.replace(between_stages=False), *args)
        if any(map(is_host_only, jax.tree.leaves(results, lambda x: isinstance(x, dict)))):
            raise Pause.for_host(ctx.node)
        return vary_together(jax.tree.map(to_device, (results, found)), _outer_values(ctx), args)

    try:
        return trace(traced, *args)
    except (Pause, OperatorError) as obstacle:
        return obstacle


def switch(ctx: Context, index: Value, branches: Sequence[Graph]) -> list[Value]:
    """Runs `branches[index]`. A static index traces that branch alone."""
    reason = "chooses between branches that differ in shape"
    if not is_static(index) and not ctx.between_stages:
        index = index.reshape(()).astype(np.int32)
        inside = [_within(ctx, index == number) for number in range(len(branches))]
        traced: Any = list(map(attempt, inside, [partial(_call, graph) for graph in branches]))
        if pause := next((x for x in traced if isinstance(x, Pause)), None):
            raise pause
        if error := next((x for x in traced if isinstance(x, OperatorError)), None):
            reason = f"has a branch that fails: {error}. Only its condition tells if that one runs"
        elif all(_types(x.result_types[0]) == _types(traced[0].result_types[0]) for x in traced):
            return faults.reported(lax.switch(index, [partial(_branch, traced, x) for x in traced]))
    return ctx.call(branches[int(scalar(ctx.read(index, reason)))])


def _call(graph: Graph, ctx: Context) -> list[Value]:
    return ctx.call(graph)


def _branch(branches: Sequence[Closure], taken: Closure) -> tuple[list[Value], list[Fault]]:
    """The results of one branch, and the faults of all, since their types must agree."""
    results, own = taken()
    found = (own if x is taken else faults.unfailed(x.result_types[1]) for x in branches)
    return vary_together((results, list(chain(*found))))


class _Body(NamedTuple):
    """A trip that was traced once. `body(number, live, state, *rows)` gives what a `Step` does.

    The state is the loop's values, and the faults so far.
    """

    trip: Closure
    stops_early: bool
    init: _State
    vary: Callable[[Any], Any]  # Gives a value the type that it needs under `shard_map`.

    def __call__(self, *args: Any) -> Any:
        return _advance(self.trip, *self.vary(args))

    @property
    def rows(self) -> list[Any]:
        return self.trip.result_types[0][2]


def _advance(
    trip: Callable[..., Any], number: Array, live: Array, state: _State, *rows: Any
) -> Any:
    """Runs one trip. A fault joins those in the state, and ends the loop."""
    (proceed, values, results), found = trip(number, live, state[0], *rows)
    proceed = proceed & ~faults.any_failed(found) if found else proceed
    return proceed, (values, faults.merged(state[1], found)), results


def loop(ctx: Context, step: Step, init: list[Value], limit: Value, proceed: Value) -> list[Value]:
    """Runs `step` while it proceeds, and at most `limit` times unless `limit` is `None`.

    Returns the last state, then each of the step's rows, stacked over the trips.
    """
    results = _loop(ctx, step, init, None if limit is None else limit.reshape(()), proceed)
    if ctx.node.bound is not None and not ctx.setup.pads:
        ctx.note_size(from_dims(results[len(init)].shape[0]))
    return results


def _loop(ctx: Context, step: Step, init: list[Value], limit: Value, proceed: Value) -> list[Value]:
    proceed = proceed.reshape(())
    body = _traced_body(ctx, step, init, others=[x for x in (limit, proceed) if not is_static(x)])
    if not isinstance(body, _Body):
        return _stepped_loop(ctx, step, init, limit, proceed, body)

    if is_static(limit) and is_static(proceed) and not body.stops_early and not _pads(ctx):
        trips = jax.core.max_dim(scalar(limit), 0) if proceed else 0
        if body.rows or jax.export.is_symbolic_dim(trips) or trips <= MAX_SCANNED_TRIPS:
            return _scanned_loop(body, trips)
    state = body.vary((_trip_number(0), to_device(proceed), body.init))
    if body.rows and _pads(ctx):
        return _padded_loop(ctx, body, state, limit)
    trips, _, final = _open_loop(ctx, body, state, limit)
    if not body.rows:
        return faults.reported(final)
    option = "max_loop_iterations=n to pad the rows"
    trips = ctx.read(trips, "has as many rows as trips, which depend on data", option)
    return _scanned_loop(body, scalar(trips))


def _pads(ctx: Context) -> bool:
    return ctx.node.bound is not None and ctx.setup.pads


def scan(ctx: Context, graph: Graph, init: list[Value], xs: list[Array]) -> list[Value]:
    """Runs `graph(*state, *rows)` over the rows of `xs`. Returns what `loop` does."""

    def step(ctx: Context, _: Value, state: list[Value], *rows: Array) -> tuple[Value, list, list]:
        results = ctx.call(graph, *state, *rows)
        return np.True_, results[: len(state)], results[len(state) :]

    def indexing_step(ctx: Context, trip: Value, state: list[Value]) -> tuple[Value, list, list]:
        return step(ctx, trip, state, *(x[trip] if x.shape[0] else x.sum(0) for x in xs))

    trips, rows = xs[0].shape[0], [jnp.zeros(x.shape[1:], x.dtype) for x in xs]
    body = _traced_body(ctx, step, init, *rows, others=xs)
    if not isinstance(body, _Body):
        return _stepped_loop(ctx, indexing_step, init, from_dims(trips), np.True_, body)
    return _scanned_loop(body, trips, *xs)


def _trip_number(number: int) -> Array:
    return jnp.asarray(number, np.int64)


def _within(ctx: Context, live: Array | None = None, trip: Value = None) -> Context:
    """The context inside a branch or a trip."""
    ambient = ctx.ambient if live is None else ctx.ambient.within(live)
    if trip is not None:
        number: Value = np.uint32(trip) if is_static(trip) else trip
        ambient = ambient._replace(trips=(*ambient.trips, number))
    return ctx.replace(ambient=ambient)


def _outer_values(ctx: Context) -> tuple[dict[str, Value], Any]:
    """The traced values that reach the node's subgraphs from outside."""
    names = (name for graph in ctx.node.subgraphs for name in graph.captures)
    env = ctx.env
    return {name: to_device(env[name]) for name in names if not is_static(env[name])}, ctx.ambient


def _types(tree: Any) -> Any:
    return jax.tree.structure(tree), [(x.shape, x.dtype) for x in jax.tree.leaves(tree)]


def _traced_body(
    ctx: Context, step: Callable[..., Any], init: list[Value], *rows: Array, others: Any
) -> _Body | Obstacle | None:
    """The traced trip, if one trace can serve every trip. `others` are the loop's other inputs."""
    if ctx.between_stages or is_host_only(init):
        return None
    always, init = [], to_device(init)
    (outer, ambient), init = used = vary_together((_outer_values(ctx), init), others)

    def vary(tree: Any) -> Any:
        return vary_together(tree, used, others)

    def trip(ctx: Context, number: Array, live: Array, state: list[Value], *rows: Array) -> Any:
        proceed, state, results = step(_within(ctx, live, number), number, state, *rows)
        always.append(is_static(proceed) and proceed.all())
        return to_device(proceed).reshape(()), state, results

    inside = ctx.replace(env=ChainMap(outer, ctx.env), ambient=ambient)
    traced = attempt(inside, trip, *vary((_trip_number(0), jnp.bool(True), init, *rows)))
    if not isinstance(traced, Closure):
        return traced  # The body may need the trip number's value, or may never run at all.
    (_, values, _), found = traced.result_types
    state = init, vary(faults.unfailed(found))
    return _Body(traced, not always[0], state, vary) if _types(values) == _types(init) else None


def _scanned_loop(body: _Body, trips: Any, *xs: Array) -> list[Value]:
    """Runs a known number of trips as a `lax.scan`."""

    def step(state: _State, item: Any) -> tuple[_State, list[Value]]:
        return body(item[0], jnp.bool(True), state, *item[1])[1:]

    final, rows = lax.scan(step, body.init, (jnp.arange(trips, dtype=np.int64), xs))
    return [*faults.reported(final), *rows]


def _running(limit: Array | None, live: Array | None, state: Any) -> Array:
    trip, proceed, _ = state
    return proceed & (True if limit is None else trip < limit) & (True if live is None else live)


def _open_loop(ctx: Context, body: _Body, state: Any, limit: Value) -> Any:
    """Goes on from `state` (trip number, condition, values) until the loop ends."""
    # The stage's transformations cannot reach into this loop's own derivative, so the trip is
    # finished here. With bounded sizes, that waits until the loop is rebuilt for the capacities.
    finish = Closure.__call__ if ctx.setup.sizes else ctx.setup.finish

    def cond(fixed: Any, state: Any) -> Array:
        return _running(fixed[1], fixed[2], state)

    def step(fixed: Any, state: Any) -> Any:
        number, _, values = state
        trip = partial(finish, *fixed[0].opened())
        return number + 1, *_advance(trip, number, cond(fixed, state), values)[:2]

    return while_loop(cond, step, (body.trip, to_device(limit), ctx.ambient.live), state)


def _padded_loop(ctx: Context, body: _Body, state: Any, limit: Value) -> list[Value]:
    """Collects the rows of the first trips, then runs the loop on to its true end."""
    length = _padded_length(ctx, limit)

    def skip(_: Array, state: Any) -> Any:
        return state, body.vary([jnp.zeros(x.shape, x.dtype) for x in body.rows])

    def run(running: Array, state: Any) -> Any:
        proceed, values, rows = body(state[0], running, state[2])
        return (state[0] + 1, proceed, values), rows

    def step(state: Any, _: None) -> Any:
        running = _running(to_device(limit), ctx.ambient.live, state)
        return lax.cond(running, run, skip, running, state)

    state, stacked = lax.scan(step, state, length=length)
    trips, _, final = _open_loop(ctx, body, state, limit)
    return [*faults.reported(final), *_pad_rows(ctx, length, trips, stacked)]


def _padded_length(ctx: Context, limit: Value) -> Any:
    if not is_static(limit):
        return ctx.node.bound
    return jax.core.max_dim(jax.core.min_dim(scalar(limit), ctx.node.bound), 0)


def _pad_rows(ctx: Context, length: int, trips: Array, rows: list[Array]) -> list[Array]:
    ctx.note_size(trips)
    return pad_to_bound(length, trips, rows, [0] * len(rows), ctx.setup.sizes)


def _stepped_loop(
    ctx: Context, step: Step, state: list[Value], limit: Value, proceed: Value, why: Obstacle | None
) -> list[Value]:
    """Runs the trips in Python: unrolled inside a stage, or each as a jitted call between them."""

    def pause(trips: str) -> Pause:
        problem = (
            f"has a body that fails: {why}. It runs" if why else "has values that change shape,"
        )
        return why if isinstance(why, Pause) else Pause(f"{ctx.node} {problem} {trips}")

    def value(x: Value) -> Any:
        if ctx.between_stages or (is_static(x) and x.dtype != object):
            return scalar(to_host(x))
        raise pause("over trips that depend on data")

    last, collected = None if limit is None else value(limit), []
    for trip in count():
        if (last is not None and trip >= last) or not value(proceed):
            break
        if trip == MAX_UNROLLED_TRIPS and not ctx.between_stages:
            raise pause(f"over more than {trip} trips")
        number = np.asarray(trip, np.int64)
        proceed, state, rows = step(_within(ctx, trip=number), number, state)
        collected.append(to_device(rows))

    if collected:
        stacked = [jnp.stack(rows) for rows in zip(*collected, strict=True)]
    else:
        stacked = _no_rows(ctx, step, state)
    if _pads(ctx):
        stacked = _pad_rows(ctx, _padded_length(ctx, limit), _trip_number(trip), stacked)
    return [*state, *stacked]


def _no_rows(ctx: Context, step: Step, state: list[Value]) -> list[Array]:
    """The stacked rows of a loop that never ran: empty, and shaped as a first trip would be."""
    outputs = ctx.node.outputs
    places = [i - len(outputs) for i in range(len(state), len(outputs)) if outputs[i]]
    if not places:
        return []
    traced = attempt(ctx, lambda ctx: step(ctx, np.zeros((), np.int64), state)[2])
    body = ctx.node.subgraphs[-1]
    declared = [body.spec(body.outputs[place]) for place in places]
    return list(map(_empty, traced.result_types[0] if isinstance(traced, Closure) else declared))


def _empty(row: Any) -> Value:
    shape = [0 if dim is None or isinstance(dim, str) else dim for dim in row.shape or ()]
    if row.dtype == STRING:
        return np.empty((0, *shape), STRING)
    return jnp.zeros((0, *shape), row.dtype or np.float32)
