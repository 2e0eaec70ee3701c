"""If, Loop, Scan and SequenceMap."""

from collections.abc import Collection, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from onnx2jax.frontends.onnx.domains import op
from onnx2jax.graph.graph import Graph, Node
from onnx2jax.graph.static import Value
from onnx2jax.jax_support.faults import reported, watched
from onnx2jax.numerics.indices.ranges import require_lengths
from onnx2jax.runtime import control
from onnx2jax.runtime.context import Context


def _chosen(cond: Value, *, then_branch: Graph, else_branch: Graph) -> Graph:
    return then_branch if cond.item() else else_branch


@op("If", maybe_static=["cond"], chooses=_chosen)
def if_(ctx: Context, cond: Value, *, then_branch: Graph, else_branch: Graph) -> tuple[Value, ...]:
    return tuple(control.switch(ctx, cond, [else_branch, then_branch]))


def _open_ended_rows(node: Node, fixed: Collection[str]) -> Sequence[int]:
    """A Loop's scan outputs, unless shapes and constants alone decide its trips."""
    body: Graph = node.attributes["body"]
    proceed = body.outputs[0]
    while proceed in body.producers and body.producers[proceed].op == "Identity":
        proceed = body.producers[proceed].inputs[0]
    limit, cond = (*node.inputs, "", "")[:2]
    runs_to_limit = (not cond or cond in fixed) and (proceed == body.inputs[1] or proceed in fixed)
    rows = range(len(body.inputs) - 2, len(node.outputs))
    return () if limit in fixed and runs_to_limit else rows


@op("Loop", maybe_static=["limit", "cond", "init"], sized=_open_ended_rows)
def loop(
    ctx: Context, limit: Value = None, cond: Value = None, *init: Value, body: Graph
) -> tuple[Value, ...]:
    # Old exporters give the trip number and the condition a dimension, and a body may rely on it.
    trip_shape, cond_shape = (body.spec(name).shape for name in body.inputs[:2])
    cond_shape = cond.shape if cond_shape is None and cond is not None else cond_shape
    true = np.ones(1 if cond_shape else (), bool)
    stacked = [i for i, name in enumerate(ctx.node.outputs) if name and i >= len(init)]

    def step(ctx: Context, trip: Value, state: list[Value]) -> tuple[Value, list, list]:
        proceed, *results = ctx.call(body, trip[None] if trip_shape else trip, true, *state)
        return proceed, results[: len(state)], [results[i] for i in stacked]

    results = control.loop(ctx, step, list(init), limit, true if cond is None else cond)
    placed = dict(zip([*range(len(init)), *stacked], results, strict=True))
    return tuple(map(placed.get, range(len(ctx.node.outputs))))


@op("Scan", since=9)
def scan(
    ctx: Context,
    *inputs: Array,
    body: Graph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Array, ...]:
    count = len(inputs) - num_scan_inputs
    xs = _moved(inputs[count:], scan_input_axes, to_front=True)
    results = _scan(ctx, body, inputs[:count], _flipped(xs, scan_input_directions))
    ys = _flipped(results[count:], scan_output_directions)
    return (*results[:count], *_moved(ys, scan_output_axes, to_front=False))


@op("Scan", since=8, static=["lengths"])
def scan_batched(
    ctx: Context,
    lengths: np.ndarray | None,
    *inputs: Array,
    body: Graph,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
) -> tuple[Array, ...]:
    count, (batch, steps) = len(inputs) - num_scan_inputs, inputs[-1].shape[:2]

    def one(length: int, *inputs: Array) -> list[Array]:
        xs = _flipped([x[:length] for x in inputs[count:]], directions)
        results = _scan(ctx, body, inputs[:count], xs)
        ys = [jnp.zeros((steps, *y.shape[1:]), y.dtype).at[:length].set(y) for y in results[count:]]
        return [*results[:count], *ys]

    if lengths is None and not ctx.between_stages:
        return tuple(reported(jax.vmap(watched(partial(one, steps)))(*inputs)))
    lengths = np.full(batch, steps) if lengths is None else lengths
    require_lengths(lengths, steps)
    items = [one(int(lengths[b]), *(x[b] for x in inputs)) for b in range(batch)]
    return tuple(jnp.stack(parts) for parts in zip(*items, strict=True))


def _scan(ctx: Context, body: Graph, init: Sequence[Array], xs: Sequence[Array]) -> list[Array]:
    if any(x.shape[0] != xs[0].shape[0] for x in xs):
        raise ValueError("the scanned inputs differ in length")
    return control.scan(ctx, body, list(init), list(xs))


def _flipped(arrays: Sequence[Array], directions: Sequence[int]) -> list[Array]:
    pairs = zip(arrays, directions or [0] * len(arrays), strict=True)
    return [x[::-1] if backwards else x for x, backwards in pairs]


def _moved(arrays: Sequence[Array], axes: Sequence[int], to_front: bool) -> list[Array]:
    pairs = zip(arrays, axes or [0] * len(arrays), strict=True)
    return [jnp.moveaxis(x, *((axis, 0) if to_front else (0, axis))) for x, axis in pairs]


@op("SequenceMap", since=17)
def sequence_map(
    ctx: Context, first: list[Value], *others: Value, body: Graph
) -> tuple[Value, ...]:
    columns = [x if isinstance(x, list) else [x] * len(first) for x in (first, *others)]
    rows = [ctx.call(body, *items) for items in zip(*columns, strict=True)]
    return tuple([row[i] for row in rows] for i in range(len(body.outputs)))
