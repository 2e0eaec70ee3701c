"""Writing into an array by index, with exact gradients where indices repeat."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from onnx2jax.numerics.elementwise import widened
from onnx2jax.numerics.indices.indexing import positions
from onnx2jax.numerics.indices.ranges import Integers, index_type


def scatter(x: Array, index: Sequence[Integers], updates: Array, reduction: str) -> Array:
    """Combines `updates` into `x[index]`, where `index` has one array for each leading axis.

    The reduction is none (the last write wins), add, mul, min, max or mean (which counts the old
    value too). An update whose index is negative or out of range is left out.
    """
    if reduction not in _REDUCTIONS:
        raise ValueError(f"the reduction '{reduction}' is unknown; use one of {list(_REDUCTIONS)}")
    if x.dtype == bool:
        reduction = {"add": "max", "mul": "min"}.get(reduction, reduction)
    leading, row = x.shape[: len(index)], x.shape[len(index) :]
    grid = updates.shape[: updates.ndim - len(row)]
    if len(index) > x.ndim or updates.shape != (*grid, *row):
        raise ValueError(f"updates of shape {updates.shape} do not end in the slices' shape {row}")
    if 0 in x.shape or 0 in grid:
        return x

    size = math.prod(leading)
    slots, valid = jnp.zeros(grid, index_type(size + math.prod(grid))), jnp.ones(grid, bool)
    for indices, n in zip(index, leading, strict=True):
        position = jnp.broadcast_to(positions(indices, n, from_end=False), grid)
        slots, valid = slots * n + position, valid & (position < n)
    slots = jnp.where(valid, slots, size).ravel()
    rows = updates.astype(x.dtype).reshape(slots.size, *row)
    return _REDUCTIONS[reduction](x.reshape(size, *row), slots, rows).reshape(x.shape)


def _per_row(values: Array, rows: Array) -> Array:
    return jnp.expand_dims(values, range(1, rows.ndim))


def _set_where(keep: Array, x: Array, slots: Array, rows: Array) -> Array:
    """Writes the rows to keep, whose slots must differ. Each other row gets its own dead slot."""
    slots = jnp.where(keep, slots, x.shape[0] + jnp.arange(slots.size, dtype=slots.dtype))
    return x.at[slots].set(rows, mode="drop", unique_indices=True)


def _replace(x: Array, slots: Array, rows: Array) -> Array:
    if slots.size == 1:
        return x.at[slots].set(rows, mode="drop", unique_indices=True)
    # XLA leaves the order of writes open, so only the last one to each slot is made.
    order = jnp.arange(slots.size, dtype=slots.dtype)
    last = jnp.full(x.shape[0], -1, order.dtype).at[slots].max(order, mode="drop")
    return _set_where(last.at[slots].get(mode="fill") == order, x, slots, rows)


def _add(x: Array, slots: Array, rows: Array) -> Array:
    return widened(x).at[slots].add(widened(rows), mode="drop").astype(x.dtype)


@jax.custom_jvp
def _multiply(x: Array, slots: Array, rows: Array) -> Array:
    return x.at[slots].multiply(rows, mode="drop")


@_multiply.defjvp
def _multiply_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Differentiates a running product over each slot's rows, with no division by a zero."""
    (x, slots, rows), (dx, _, d_rows) = primals, tangents
    order = jnp.argsort(slots)
    slots = slots[order]
    is_last = jnp.append(slots[1:] != slots[:-1], True)

    def extend(left: Any, right: Any) -> tuple[Array, Array]:
        return right[0], jnp.where(left[0] == right[0], left[1], 1) * right[1]

    def product(x: Array, rows: Array) -> Array:
        _, running = lax.associative_scan(extend, (_per_row(slots, rows), rows[order]))
        return x * _set_where(is_last, jnp.ones_like(x), slots, running)

    return jax.jvp(product, (x, rows), (dx, d_rows))


def _mean(x: Array, slots: Array, rows: Array) -> Array:
    counts = _per_row(jnp.ones(x.shape[0], slots.dtype).at[slots].add(1, mode="drop"), rows)
    if jnp.issubdtype(x.dtype, jnp.floating):
        total = _add(widened(x), slots, widened(rows))
        return (total / counts.astype(total.dtype)).astype(x.dtype)
    if not jnp.issubdtype(x.dtype, jnp.integer):
        raise ValueError(f"the reduction 'mean' needs integers or floats, not {x.dtype}")
    # Quotients and remainders are summed apart, because the plain sum could overflow.
    wide = x.dtype if x.dtype.itemsize >= 4 else jnp.int32
    old, rows, counts = x.astype(wide), rows.astype(wide), counts.astype(wide)
    divisors = counts.at[slots].get(mode="clip")
    quotients = _add(lax.div(old, counts), slots, lax.div(rows, divisors))
    remainders = _add(lax.rem(old, counts), slots, lax.rem(rows, divisors))
    return (quotients + remainders // counts).astype(x.dtype)


_REDUCTIONS: dict[str, Any] = {
    "none": _replace,
    "add": _add,
    "mul": _multiply,
    "min": lambda x, slots, rows: x.at[slots].min(rows, mode="drop"),
    "max": lambda x, slots, rows: x.at[slots].max(rows, mode="drop"),
    "mean": _mean,
}
