"""Writing at indices: scatters, segment reductions and counts."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from onnx2jax.core.context import Context
from onnx2jax.core.dtypes import canonical
from onnx2jax.core.static import (
    Tensor,
    ints,
    namespace,
    namespace_for,
    scalar,
    to_device,
)
from onnx2jax.frontends.shared.gathering import (
    scatter_at,
    sorted_segments,
    sparse_to_dense,
    unsorted_segments,
    unwrapped,
)
from onnx2jax.frontends.tf.ops.gathering import check_policy
from onnx2jax.frontends.tf.registry import op
from onnx2jax.numerics.scatter import scatter


def _tensor_scatter(reduction: str, negate: bool = False) -> Callable[..., Array]:
    def rule(x: Array, indices: Array, updates: Array, *, bad_indices_policy: str = "") -> Array:
        check_policy(bad_indices_policy)
        return scatter_at(x, indices, -updates if negate else updates, reduction)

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


op("SparseToDense", static=["shape"])(sparse_to_dense)


@op("InplaceUpdate")
def update_rows(x: Array, rows: Array, values: Array) -> Array:
    return scatter(x, (rows % x.shape[0],), values, "none")


@op("InplaceAdd")
def add_to_rows(x: Array, rows: Array, values: Array) -> Array:
    return scatter(x, (rows % x.shape[0],), values, "add")


@op("InplaceSub")
def subtract_from_rows(x: Array, rows: Array, values: Array) -> Array:
    return add_to_rows(x, rows, -values)


for _name, _reduction in {"Sum": "add", "Prod": "mul", "Min": "min", "Max": "max"}.items():
    op(f"UnsortedSegment{_name}", static=["count"])(unsorted_segments(_reduction))
    op(f"Segment{_name}", maybe_static=["ids"])(sorted_segments(_reduction))
op("SegmentMean", maybe_static=["ids"])(sorted_segments("add", average=True))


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
