"""Reading and writing at indices, which never count from the end."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.lib.array_utils import normalize_axis_index

from onnx2jax.frontends.shared.arithmetic import divide
from onnx2jax.frontends.shared.registry import both
from onnx2jax.graph.dtypes import is_float
from onnx2jax.graph.static import (
    Tensor,
    ints,
    is_host_only,
    is_symbolic,
    namespace_for,
    scalar,
    to_device,
)
from onnx2jax.jax_support.faults import require
from onnx2jax.numerics.elementwise import widened
from onnx2jax.numerics.indices import indexing
from onnx2jax.numerics.indices.ranges import index_type, require_between, signed
from onnx2jax.numerics.indices.scatter import scatter
from onnx2jax.runtime.context import Context

FIRST_AXIS = np.array(0)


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
    indices = to_device(indices) if is_symbolic(indices) else indices
    return indexing.take(to_device(x), indices, along, from_end=False, batch_dims=batch_dims)


@both("OneHot", "ONE_HOT", static=["depth"])
def one_hot(indices: Array, depth: Tensor, on: Tensor, off: Tensor, *, axis: int = -1) -> Tensor:
    if not -1 <= axis <= indices.ndim:
        raise ValueError(f"the axis {axis} is not between -1 and {indices.ndim}")
    hot = indexing.one_hot(to_device(indices), scalar(depth), True, False, axis)
    return namespace_for(hot.shape, on, off).where(hot, on, off)


def scatter_at(
    x: Array, indices: Tensor, updates: Array, reduction: str, lenient: bool = False
) -> Array:
    """Combines `updates` into `x`. If `lenient`, an index out of range is passed over."""
    indices = indices[:, None] if indices.ndim == 1 else indices
    if updates.shape != indices.shape[:-1] + x.shape[indices.shape[-1] :]:
        raise ValueError("the updates do not have the shape of what the indices select")
    if lenient:
        return scatter(x, jnp.unstack(jnp.asarray(indices), axis=-1), updates, reduction)
    return scatter(x, indexing.checked_tuples(indices, x.shape, from_end=False), updates, reduction)


def sparse_to_dense(indices: Tensor, shape: Tensor, values: Tensor, default: Tensor) -> Tensor:
    if is_host_only(values):
        texts = np.full(ints(shape), default, values.dtype)
        places = np.ravel_multi_index(tuple(np.reshape(indices, (-1, texts.ndim)).T), texts.shape)
        texts.reshape(-1)[places] = values
        return texts
    indices = indices if indices.ndim else indices[None]
    values = jnp.broadcast_to(values, indices.shape[:1])
    return scatter_at(jnp.full(ints(shape), default), indices, values, "none")


def _by_segment(x: Array, ids: Tensor, count: int, reduction: str) -> Array:
    """Each segment's reduction. An empty one gets the neutral value, which is kept finite."""
    if ids.shape != x.shape[: ids.ndim]:
        raise ValueError("the shape of the data must start with that of the segment ids")
    if reduction in ("min", "max"):
        limits = jnp.finfo(x.dtype) if is_float(x) else jnp.iinfo(x.dtype)
        neutral = limits.max if reduction == "min" else limits.min
    else:
        x, neutral = widened(x), reduction == "mul"
    start = jnp.full((count, *x.shape[ids.ndim :]), neutral, x.dtype)
    return scatter(start, (ids,), x, reduction)


def _unsorted_segments(reduction: str) -> Callable[..., Array]:
    def rule(x: Array, ids: Tensor, count: Tensor) -> Array:
        """Each segment's reduction, without the entries whose id is negative."""
        size, message = scalar(count), "the segment id {} is out of range for {} segments"
        require_between(signed(ids, size).max(initial=-1), -1, size - 1, message, size)
        return _by_segment(x, ids, size, reduction).astype(x.dtype)

    return rule


def sorted_segments(reduction: str, average: bool = False) -> Callable[..., Array]:
    def rule(ctx: Context, x: Array, ids: Tensor) -> Array:
        count = 1 + scalar(ctx.read(ids.max(initial=-1), "needs the number of its segments"))
        for steps in (ids[:1], ids[1:] - ids[:-1]):
            require(steps >= 0, "the segment ids are negative or not in order")
        ids = to_device(ids)
        y = _by_segment(x, ids, count, reduction)
        sizes = jnp.zeros(count, index_type(ids.size)).at[ids].add(1)
        sizes = sizes.reshape(count, *[1] * (x.ndim - 1))
        y = divide(y, jnp.maximum(sizes, 1).astype(y.dtype)) if average else y
        return (jnp.where(sizes == 0, 0, y) if reduction in ("min", "max") else y).astype(x.dtype)

    return rule


unsorted = partial(both, static=["count"], checks=["ids"])

unsorted("UnsortedSegmentSum", "UNSORTED_SEGMENT_SUM")(_unsorted_segments("add"))
unsorted("UnsortedSegmentProd", "UNSORTED_SEGMENT_PROD")(_unsorted_segments("mul"))
unsorted("UnsortedSegmentMin", "UNSORTED_SEGMENT_MIN")(_unsorted_segments("min"))
unsorted("UnsortedSegmentMax", "UNSORTED_SEGMENT_MAX")(_unsorted_segments("max"))
both("SegmentSum", "SEGMENT_SUM", maybe_static=["ids"])(sorted_segments("add"))
