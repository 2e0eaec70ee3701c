"""The StableHLO operators that converters write where TFLite has no operator of its own.

`combine` names the one operation in the subgraph of a scatter or of a reduction.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnx2jax.frontends.tflite.registry import op
from onnx2jax.graph.dtypes import is_float
from onnx2jax.graph.graph import Graph
from onnx2jax.graph.static import to_device
from onnx2jax.jax_support.shard_map import vary_together
from onnx2jax.numerics.spatial import pool
from onnx2jax.numerics.spatial.windows import Window
from onnx2jax.runtime.context import Context

Ints = Sequence[int]

COMBINERS = {
    name: combine
    for combine, names in {
        "add": "ADD STABLEHLO_ADD",
        "mul": "MUL STABLEHLO_MULTIPLY",
        "max": "MAXIMUM LOGICAL_OR STABLEHLO_MAXIMUM",
        "min": "MINIMUM LOGICAL_AND STABLEHLO_MINIMUM",
    }.items()
    for name in names.split()
}
_DIRECTIONS = lax.eq, lax.ne, lax.ge, lax.gt, lax.le, lax.lt
_TOTAL_ORDER = 2

op("STABLEHLO_ADD", elementwise=True, kind="add")(lambda x, y: x + y)
op("STABLEHLO_MULTIPLY", elementwise=True, kind="multiply")(lambda x, y: x * y)
op("STABLEHLO_MAXIMUM", elementwise=True)(lambda x, y: lax.max(x, y))
op("STABLEHLO_MINIMUM", elementwise=True)(lambda x, y: lax.min(x, y))
op("STABLEHLO_AND", elementwise=True)(lambda x, y: x & y)
op("STABLEHLO_SHIFT_LEFT", elementwise=True)(lambda x, y: x << y)


@op("STABLEHLO_COMPARE", elementwise=True)
def compare(x: Array, y: Array, *, comparison_direction: int, compare_type: int) -> Array:
    def rank(x: Array) -> Array:
        """An integer in the total order of floats, which has -0 before 0, and NaN at its ends."""
        bits = lax.bitcast_convert_type(lax.stop_gradient(x), f"int{8 * x.itemsize}")
        return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)

    operands = map(rank, (x, y)) if compare_type == _TOTAL_ORDER and is_float(x) else (x, y)
    return _DIRECTIONS[comparison_direction](*operands)


@op("STABLEHLO_PAD")
def pad(
    x: Array,
    fill: Array,
    *,
    edge_padding_low: Ints,
    edge_padding_high: Ints,
    interior_padding: Ints,
) -> Array:
    widths = zip(edge_padding_low, edge_padding_high, interior_padding, strict=True)
    return lax.pad(x, fill.reshape(()), list(widths))


def _index_vectors(indices: Array, axis: int) -> Array:
    return indices[..., None] if axis == indices.ndim else jnp.moveaxis(indices, axis, -1)


@op("STABLEHLO_GATHER")
def gather(
    x: Array,
    starts: Array,
    *,
    offset_dims: Ints,
    collapsed_slice_dims: Ints,
    start_index_map: Ints,
    index_vector_dim: int,
    slice_sizes: Ints,
) -> Array:
    """The slices at `starts`. One that sticks out is moved inside."""
    numbers = lax.GatherDimensionNumbers(
        tuple(offset_dims), tuple(collapsed_slice_dims), tuple(start_index_map)
    )
    starts = _index_vectors(starts, index_vector_dim)
    return lax.gather(x, starts, numbers, tuple(slice_sizes), mode="clip")


@op("STABLEHLO_SCATTER")
def scatter(
    x: Array,
    starts: Array,
    updates: Array,
    *,
    update_window_dims: Ints,
    inserted_window_dims: Ints,
    scatter_dims_to_operand_dims: Ints,
    index_vector_dim: int,
    combine: str,
) -> Array:
    """`x` with the updates at `starts`. One that sticks out is dropped."""
    numbers = lax.ScatterDimensionNumbers(
        update_window_dims, inserted_window_dims, scatter_dims_to_operand_dims
    )
    function = lax.scatter if combine == "replace" else getattr(lax, f"scatter_{combine}")
    return function(x, _index_vectors(starts, index_vector_dim), updates, numbers, mode="drop")


@op("STABLEHLO_REDUCE_WINDOW")
def reduce_window(
    x: Array,
    start: Array,
    *,
    window_dimensions: Ints,
    window_strides: Ints,
    base_dilations: Ints,
    window_dilations: Ints,
    padding: Ints,
    combine: str,
) -> Array:
    ones, edges, start = (1,) * x.ndim, padding or (0, 0) * x.ndim, start.reshape(())
    gaps = [step - 1 for step in base_dilations or ones]
    x = lax.pad(x, start, list(zip(edges[::2], edges[1::2], gaps, strict=True)))[None, ..., None]
    how = window_dimensions, window_strides or ones, [(0, 0)] * len(ones), window_dilations or ones
    if combine == "max" and is_float(x):
        y = pool.max_pool(x, *how)
    else:
        y = pool.slide(getattr(lax, combine), x, start, Window.of(*how))
    return getattr(lax, combine)(y[0, ..., 0], start)


@op("STABLEHLO_SORT")
def sort(ctx: Context, *operands: Array, dimension: int, comparator: Graph) -> tuple[Array, ...]:
    """A stable sort. It is a bitonic network, since JAX's own sort takes no comparison."""
    rows = [jnp.moveaxis(x, dimension, -1) for x in operands]
    length, keys = rows[0].shape[-1], lax.stop_gradient(rows)
    levels = max(length - 1, 0).bit_length()
    places = jnp.arange(2**levels, dtype=np.int32)

    def is_less(a: Array, b: Array) -> Array:
        pairs = [jnp.take_along_axis(x, i, -1, mode="clip").ravel() for x in keys for i in (a, b)]
        return jax.vmap(lambda *xs: to_device(ctx.call(comparator, *xs)[0]))(*pairs).reshape(
            a.shape
        )

    def exchange(own: Array, spans: Any) -> tuple[Array, None]:
        run, distance = spans
        other = own[..., places ^ distance]
        is_real = jnp.maximum(own, other) < length  # The others fill up a power of two.
        less, more = is_real & is_less(own, other), is_real & is_less(other, own)
        is_first = jnp.where(less == more, own < other, less)
        wants_first = (places & distance == 0) == (places & run == 0)
        return jnp.where(is_first == wants_first, own, other), None

    order = jnp.broadcast_to(places, (*rows[0].shape[:-1], len(places)))
    if spans := [(2 << i, 1 << j) for i in range(levels) for j in range(i, -1, -1)]:
        order = lax.scan(exchange, vary_together(order, keys), np.array(spans, np.int32))[0]
    taken = (jnp.take_along_axis(x, order[..., :length], -1, mode="clip") for x in rows)
    return tuple(jnp.moveaxis(x, -1, dimension) for x in taken)
