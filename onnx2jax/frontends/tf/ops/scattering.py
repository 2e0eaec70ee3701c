"""Writing at indices: scatters, segment reductions and counts."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from onnx2jax.core.context import Context
from onnx2jax.core.dtypes import canonical, is_float
from onnx2jax.core.static import (
    Tensor,
    ints,
    is_host_only,
    namespace,
    namespace_for,
    scalar,
    to_device,
)
from onnx2jax.frontends.tf.ops.arithmetic import divide
from onnx2jax.frontends.tf.ops.gathering import check_policy, unwrapped
from onnx2jax.frontends.tf.registry import op
from onnx2jax.numerics.elementwise import widened
from onnx2jax.numerics.scatter import scatter


def _scatter_nd(x: Array, indices: Array, updates: Array, reduction: str) -> Array:
    indices = indices[:, None] if indices.ndim == 1 else indices
    if updates.shape != indices.shape[:-1] + x.shape[indices.shape[-1] :]:
        raise ValueError("the updates do not have the shape of what the indices select")
    return scatter(x, jnp.unstack(unwrapped(indices), axis=-1), updates, reduction)


def _tensor_scatter(reduction: str, negate: bool = False) -> Callable[..., Array]:
    def rule(x: Array, indices: Array, updates: Array, *, bad_indices_policy: str = "") -> Array:
        check_policy(bad_indices_policy)
        return _scatter_nd(x, indices, -updates if negate else updates, reduction)

    return rule


op("TensorScatterUpdate")(_tensor_scatter("none"))
op("TensorScatterSub")(_tensor_scatter("add", negate=True))
op("TensorScatterMin")(_tensor_scatter("min"))
op("TensorScatterMax")(_tensor_scatter("max"))
scatter_add = op("TensorScatterAdd")(_tensor_scatter("add"))


@op("ScatterNd", static=["shape"])
def scatter_nd(
    indices: Array, updates: Array, shape: Tensor, *, bad_indices_policy: str = ""
) -> Array:
    zeros = jnp.zeros(ints(shape), updates.dtype)
    return scatter_add(zeros, indices, updates, bad_indices_policy=bad_indices_policy)


@op("SparseToDense", static=["shape"])
def sparse_to_dense(indices: Array, shape: Tensor, values: Tensor, default: Tensor) -> Tensor:
    if is_host_only(values):
        texts = np.full(ints(shape), default, values.dtype)
        texts[*np.reshape(indices, (-1, texts.ndim)).T] = values
        return texts
    indices = jnp.atleast_1d(indices)
    values = jnp.broadcast_to(values, indices.shape[:1])
    return _scatter_nd(jnp.full(ints(shape), default), indices, values, "none")


@op("InplaceUpdate")
def update_rows(x: Array, rows: Array, values: Array) -> Array:
    return scatter(x, (rows % x.shape[0],), values, "none")


@op("InplaceAdd")
def add_to_rows(x: Array, rows: Array, values: Array) -> Array:
    return scatter(x, (rows % x.shape[0],), values, "add")


@op("InplaceSub")
def subtract_from_rows(x: Array, rows: Array, values: Array) -> Array:
    return add_to_rows(x, rows, -values)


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


def _unsorted_segments(reduction: str) -> Callable[..., Array]:
    return lambda x, ids, count: _by_segment(x, ids, scalar(count), reduction).astype(x.dtype)


def _sorted_segments(reduction: str, average: bool = False) -> Callable[..., Array]:
    def rule(ctx: Context, x: Array, ids: Tensor) -> Array:
        count = 1 + scalar(ctx.read(ids.max(initial=-1), "needs the number of its segments"))
        ids = to_device(ids)
        y = _by_segment(x, ids, count, reduction)
        sizes = jnp.bincount(ids, length=count).reshape(count, *[1] * (x.ndim - 1))
        y = divide(y, jnp.maximum(sizes, 1).astype(y.dtype)) if average else y
        return (jnp.where(sizes == 0, 0, y) if reduction in ("min", "max") else y).astype(x.dtype)

    return rule


for _name, _reduction in {"Sum": "add", "Prod": "mul", "Min": "min", "Max": "max"}.items():
    op(f"UnsortedSegment{_name}", static=["count"])(_unsorted_segments(_reduction))
    op(f"Segment{_name}", maybe_static=["ids"])(_sorted_segments(_reduction))
op("SegmentMean", maybe_static=["ids"])(_sorted_segments("add", average=True))


@op("Bincount", static=["size"])
def bincount(x: Array, size: Tensor, weights: Array) -> Array:
    return dense_bincount(x.ravel(), size, weights.ravel())


@op("DenseBincount", static=["size"])
def dense_bincount(x: Array, size: Tensor, weights: Array, *, binary_output: bool = False) -> Array:
    """A matrix is counted row by row. No weights at all stand for ones."""
    rows = (jnp.arange(x.shape[0])[:, None],) if x.ndim == 2 else ()
    shape = *x.shape[: len(rows)], scalar(size)
    return counted(shape, (*rows, unwrapped(x)), weights, binary_output)


def counted(shape: tuple, index: tuple[Array, ...], weights: Array, is_binary: bool) -> Array:
    bins = jnp.zeros(shape, weights.dtype).at[index]
    if is_binary:
        return bins.set(1, mode="drop")
    return bins.add(1 if weights.size == 0 else weights, mode="drop")


@op("DynamicStitch", "ParallelDynamicStitch", folds=True)
def dynamic_stitch(ctx: Context, *inputs: Tensor) -> Tensor:
    half = len(inputs) // 2
    parts, tail = inputs[half:], inputs[half].shape[inputs[0].ndim :]
    indices = [ctx.env[name] for name in ctx.node.inputs[:half]]
    places = namespace(*indices).concatenate([i.ravel() for i in indices])
    rows = [x.reshape(math.prod(i.shape), *tail) for i, x in zip(indices, parts, strict=True)]
    count = 1 + scalar(ctx.read(places.max(initial=-1), "needs the largest of its indices"))
    if namespace_for((count, *tail), places, *rows) is np:
        merged = np.zeros((count, *tail), np.result_type(*rows))
        merged[places] = np.concatenate(rows)
        return merged
    zeros = jnp.zeros((count, *tail), canonical(parts[0].dtype))
    return scatter(zeros, (unwrapped(to_device(places)),), jnp.concatenate(to_device(rows)), "none")
