"""Reading and writing at indices, which never count from the end."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.lib.array_utils import normalize_axis_index

from onnx2jax.core.context import Context
from onnx2jax.core.dtypes import is_float
from onnx2jax.core.static import (
    Tensor,
    ints,
    is_host_only,
    namespace_for,
    scalar,
    to_device,
)
from onnx2jax.frontends.shared.arithmetic import divide
from onnx2jax.numerics import indexing
from onnx2jax.numerics.elementwise import widened
from onnx2jax.numerics.faults import reported, watched
from onnx2jax.numerics.scatter import scatter

FIRST_AXIS = np.array(0)


def unwrapped(indices: Array) -> Array:
    """Moves negative indices past the end, where they are out of range for JAX too."""
    indices = indices.astype(np.int32) if indices.dtype.itemsize < 4 else indices
    return jnp.where(indices < 0, jnp.iinfo(indices.dtype).max, indices)


def gather(x: Tensor, indices: Tensor, axis: Tensor = FIRST_AXIS, *, batch_dims: int = 0) -> Tensor:
    along = normalize_axis_index(scalar(axis), x.ndim)
    batch_dims += indices.ndim if batch_dims < 0 else 0
    if not 0 <= batch_dims <= along or x.shape[:batch_dims] != indices.shape[:batch_dims]:
        raise ValueError(f"the inputs do not share {batch_dims} batch axes before axis {along}")
    shape = x.shape[:along] + indices.shape + x.shape[along + 1 :]
    if batch_dims == 0 and namespace_for(shape, x, indices) is np:
        if indices.min(initial=0) < 0:
            raise ValueError(f"the index {indices.min()} is negative")
        return np.take(x, indices, along)
    take = watched(partial(indexing.take, axis=along - batch_dims))
    for _ in range(batch_dims):
        take = jax.vmap(take)  # type: ignore[assignment]
    return reported(take(to_device(x), unwrapped(to_device(indices))))


def one_hot(indices: Array, depth: Tensor, on: Tensor, off: Tensor, *, axis: int = -1) -> Tensor:
    if not -1 <= axis <= indices.ndim:
        raise ValueError(f"the axis {axis} is not between -1 and {indices.ndim}")
    hot = indexing.one_hot(to_device(indices), scalar(depth), True, False, axis)
    return namespace_for(hot.shape, on, off).where(hot, on, off)


def scatter_at(x: Array, indices: Array, updates: Array, reduction: str) -> Array:
    indices = indices[:, None] if indices.ndim == 1 else indices
    if updates.shape != indices.shape[:-1] + x.shape[indices.shape[-1] :]:
        raise ValueError("the updates do not have the shape of what the indices select")
    return scatter(x, jnp.unstack(unwrapped(indices), axis=-1), updates, reduction)


def sparse_to_dense(indices: Array, shape: Tensor, values: Tensor, default: Tensor) -> Tensor:
    if is_host_only(values):
        texts = np.full(ints(shape), default, values.dtype)
        texts[*np.reshape(indices, (-1, texts.ndim)).T] = values
        return texts
    indices = jnp.atleast_1d(indices)
    values = jnp.broadcast_to(values, indices.shape[:1])
    return scatter_at(jnp.full(ints(shape), default), indices, values, "none")


def _by_segment(x: Array, ids: Array, count: int, reduction: str) -> Array:
    """An empty segment gets the reduction's neutral value, which TensorFlow keeps finite."""
    if ids.shape != x.shape[: ids.ndim]:
        raise ValueError("the shape of the data must start with that of the segment ids")
    if reduction in ("min", "max"):
        limits = jnp.finfo(x.dtype) if is_float(x) else jnp.iinfo(x.dtype)
        neutral = limits.max if reduction == "min" else limits.min
    else:
        x, neutral = widened(x), reduction == "mul"
    start = jnp.full((count, *x.shape[ids.ndim :]), neutral, x.dtype)
    return scatter(start, (unwrapped(ids),), x, reduction)


def unsorted_segments(reduction: str) -> Callable[..., Array]:
    return lambda x, ids, count: _by_segment(x, ids, scalar(count), reduction).astype(x.dtype)


def sorted_segments(reduction: str, average: bool = False) -> Callable[..., Array]:
    def rule(ctx: Context, x: Array, ids: Tensor) -> Array:
        count = 1 + scalar(ctx.read(ids.max(initial=-1), "needs the number of its segments"))
        ids = to_device(ids)
        y = _by_segment(x, ids, count, reduction)
        sizes = jnp.bincount(ids, length=count).reshape(count, *[1] * (x.ndim - 1))
        y = divide(y, jnp.maximum(sizes, 1).astype(y.dtype)) if average else y
        return (jnp.where(sizes == 0, 0, y) if reduction in ("min", "max") else y).astype(x.dtype)

    return rule
