"""Reading arrays by index.

A negative index counts from the end, and one out of range is a fault.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.export import is_symbolic_dim
from jax.typing import ArrayLike
from numpy.lib.array_utils import normalize_axis_index

from onnx2jax.numerics.faults import require


def positions(indices: ArrayLike, size: Any) -> Array:
    """Indices as int32 counted from the start. Every one that is out of range becomes `size`."""
    index = jnp.asarray(indices)
    index = index.astype(jnp.int32) if index.dtype.itemsize < 4 else index
    end = jnp.asarray(size, index.dtype)
    index = jnp.where(index < 0, index + end, index)
    return jnp.where((index < 0) | (index > end), end, index).astype(jnp.int32)


def checked(indices: ArrayLike, size: Any, from_end: bool = True) -> Array:
    """The `positions` of indices that must be in range, and may be negative only if `from_end`."""
    xp: Any = np if isinstance(indices, np.ndarray) and not is_symbolic_dim(size) else jnp
    index = xp.asarray(indices)
    index = index if index.dtype.kind == "i" else index.astype(int)
    wide = np.promote_types(index.dtype, np.int32)
    low, high = index.min(initial=0).astype(wide), index.max(initial=-1).astype(wide)
    end = xp.asarray(size, wide)
    message = "the index {} is out of range for an axis of size {}"
    is_within = (low >= (-end if from_end else 0)) & (high < end)
    require(is_within, message, xp.where(high < end, low, high), end)
    return positions(indices, size)


def _readable(x: Array, axes: Sequence[int]) -> Array:
    """XLA cannot gather from an empty axis, so such an axis gets one out-of-range entry."""
    if all(x.shape[axis] != 0 for axis in axes):
        return x
    missing = jnp.zeros(1, x.dtype).at[jnp.ones((), int)].get(mode="fill")
    return jnp.full([1 if n == 0 and a in axes else n for a, n in enumerate(x.shape)], missing)


def take(x: Array, indices: ArrayLike, axis: int) -> Array:
    """The slices of `x` along `axis` that `indices` name."""
    axis = normalize_axis_index(axis, x.ndim)
    return jnp.take(_readable(x, [axis]), checked(indices, x.shape[axis]), axis, mode="fill")


def take_along(x: Array, indices: Array, axis: int) -> Array:
    """One element of `x` for each index. Their other axes broadcast."""
    index = checked(indices, x.shape[axis])
    return jnp.take_along_axis(_readable(x, [axis % x.ndim]), index, axis, mode="fill")


def gather_nd(x: Array, indices: Array, batch_dims: int = 0) -> Array:
    """The slices of `x` that the tuples on the last axis of `indices` name."""
    grid, depth = indices.shape[:-1], indices.shape[-1]
    if not 0 <= batch_dims <= len(grid) or batch_dims + depth > x.ndim:
        raise ValueError(
            f"index tuples of {depth} with batch_dims={batch_dims} do not fit the data's rank"
        )
    if any(n not in (m, 1) for n, m in zip(grid[:batch_dims], x.shape, strict=False)):
        raise ValueError(f"the data and indices differ in their first {batch_dims} dimensions")
    grid = (*x.shape[:batch_dims], *grid[batch_dims:])
    index = [lax.broadcasted_iota(jnp.int32, grid, axis) for axis in range(batch_dims)]
    index += [checked(indices[..., i], x.shape[batch_dims + i]) for i in range(depth)]
    if not index:
        return jnp.broadcast_to(x, (*grid, *x.shape))
    return _readable(x, range(len(index))).at[tuple(index)].get(mode="fill")


def one_hot(indices: Array, depth: Any, on: ArrayLike, off: ArrayLike, axis: int) -> Array:
    """`on` at each index along a new axis. An index outside [0, depth) gives a row of `off`."""
    axis = normalize_axis_index(axis, indices.ndim + 1)
    index = jnp.expand_dims(jnp.where(indices < 0, -1, positions(indices, depth)), axis)
    classes = [depth if a == axis else 1 for a in range(index.ndim)]
    return jnp.where(index == lax.broadcasted_iota(jnp.int32, classes, axis), on, off)


def reverse_sequence(x: Array, lengths: Array, time_axis: int, batch_axis: int) -> Array:
    """Reverses the first `lengths[b]` steps of each batch item `b`."""
    x = jnp.moveaxis(x, (batch_axis, time_axis), (0, 1))
    steps, ends = jnp.arange(x.shape[1]), lengths[:, None]
    source = jnp.where(steps < ends, ends - 1 - steps, steps)
    reversed_ = take_along(x, jnp.expand_dims(source, range(2, x.ndim)), 1)
    return jnp.moveaxis(reversed_, (0, 1), (batch_axis, time_axis))


def true_positions(mask: Array) -> tuple[Array, Array]:
    """The flat positions at which `mask` holds, padded with zeros to its size, and their count."""
    flat = mask.ravel()
    slots = jnp.where(flat, jnp.cumsum(flat, dtype=int) - 1, flat.size)
    found = jnp.zeros(flat.size, int).at[slots].set(jnp.arange(flat.size), mode="drop")
    return found, flat.sum(dtype=int)
