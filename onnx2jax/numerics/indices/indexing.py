"""Reading arrays by index.

An index out of range is a fault. A negative one counts from the end, unless `from_end` is false.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.export import is_symbolic_dim
from jax.typing import ArrayLike
from numpy.lib.array_utils import normalize_axis_index

from onnx2jax.numerics.indices.ranges import (
    Integers,
    counting,
    index_type,
    require_between,
    require_lengths,
    signed,
)


def positions(indices: Integers, size: Any, from_end: bool = True) -> Array:
    """Indices counted from the start. An index out of range becomes `size`."""
    xp: Any = jnp if isinstance(indices, Array) or is_symbolic_dim(size) else np
    index = xp.asarray(signed(indices, size))
    end = xp.asarray(size, index.dtype)
    index = xp.where(index < 0, index + end, index) if from_end else index
    return jnp.asarray(xp.where((index < 0) | (index > end), end, index).astype(index_type(size)))


def require_indices(indices: Integers, size: Any, from_end: bool = True) -> None:
    """Reports a fault unless all the indices are in range for an axis of that size."""
    message = "the index {} is out of range for an axis of size {}"
    require_between(indices, -size if from_end else 0, size - 1, message, size)


def checked(indices: Integers, size: Any, from_end: bool = True) -> Array:
    """The `positions` of indices that must be in range."""
    require_indices(indices, size, from_end)
    return positions(indices, size, from_end)


def readable(x: Array, axes: Sequence[int]) -> Array:
    """`x`, or if some of `axes` are empty, which XLA cannot read, zeros with one entry on them."""
    if all(x.shape[axis] != 0 for axis in axes):
        return x
    return jnp.zeros([1 if n == 0 and a in axes else n for a, n in enumerate(x.shape)], x.dtype)


def take(
    x: Array, indices: Integers, axis: int, from_end: bool = True, batch_dims: int = 0
) -> Array:
    """The slices of `x` along `axis` that `indices` name. Both have the `batch_dims` first."""
    axis = normalize_axis_index(axis, x.ndim)
    read: Any = partial(jnp.take, axis=axis - batch_dims, mode="clip")
    for _ in range(batch_dims):
        read = jax.vmap(read)
    return read(readable(x, [axis]), checked(indices, x.shape[axis], from_end))


def take_along(x: Array, indices: Integers, axis: int) -> Array:
    """One element of `x` for each index. The other axes broadcast."""
    index = checked(indices, x.shape[axis])
    return jnp.take_along_axis(readable(x, [axis % x.ndim]), index, axis, mode="clip")


def checked_tuples(indices: Integers, shape: Sequence[Any], from_end: bool = True) -> list[Array]:
    """The positions along each leading axis of `shape`, from tuples on the last axis."""
    return [checked(indices[..., i], shape[i], from_end) for i in range(indices.shape[-1])]


def gather_nd(x: Array, indices: Integers, batch_dims: int = 0, from_end: bool = True) -> Array:
    """The slices of `x` that the tuples on the last axis of `indices` name."""
    grid, depth = indices.shape[:-1], indices.shape[-1]
    if not 0 <= batch_dims <= len(grid) or batch_dims + depth > x.ndim:
        raise ValueError(
            f"index tuples of {depth} with batch_dims={batch_dims} do not fit the data's rank"
        )
    if any(n not in (m, 1) for n, m in zip(grid[:batch_dims], x.shape, strict=False)):
        raise ValueError(f"the data and indices differ in their first {batch_dims} dimensions")
    grid = (*x.shape[:batch_dims], *grid[batch_dims:])
    index = [lax.broadcasted_iota(index_type(grid[a]), grid, a) for a in range(batch_dims)]
    index += checked_tuples(indices, x.shape[batch_dims:], from_end)
    if not index:
        return jnp.broadcast_to(x, (*grid, *x.shape))
    return readable(x, range(len(index))).at[tuple(index)].get(mode="clip")


def one_hot(indices: Array, depth: Any, on: ArrayLike, off: ArrayLike, axis: int) -> Array:
    """`on` at each index along a new axis. An index outside [0, depth) gives a row of `off`."""
    axis = normalize_axis_index(axis, indices.ndim + 1)
    index = jnp.expand_dims(positions(indices, depth, from_end=False), axis)
    classes = [depth if a == axis else 1 for a in range(index.ndim)]
    return jnp.where(index == lax.broadcasted_iota(index.dtype, classes, axis), on, off)


def reverse_sequence(x: Array, lengths: Integers, time_axis: int, batch_axis: int) -> Array:
    """Reverses the first `lengths[b]` steps of each batch item `b`."""
    x = jnp.moveaxis(x, (batch_axis, time_axis), (0, 1))
    require_lengths(lengths, x.shape[1])
    steps = counting(x.shape[1])
    ends = lengths.astype(steps.dtype)[:, None]
    source = jnp.expand_dims(jnp.where(steps < ends, ends - 1 - steps, steps), range(2, x.ndim))
    reversed_ = jnp.take_along_axis(x, source, 1, mode="clip")
    return jnp.moveaxis(reversed_, (0, 1), (batch_axis, time_axis))


def true_positions(mask: Array) -> tuple[Array, Array]:
    """The flat positions at which `mask` holds, padded with zeros to its size, and their count."""
    flat = mask.ravel()
    slots = jnp.where(flat, jnp.cumsum(flat, dtype=int) - 1, flat.size)
    found = jnp.zeros(flat.size, int).at[slots].set(jnp.arange(flat.size), mode="drop")
    return found, flat.sum(dtype=int)
