"""Reading and writing at indices: gathers, scatters, segment reductions and counts."""

import math
from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array

from onnx2jax.frontends.shared import gathers as shared
from onnx2jax.frontends.tf.registry import op
from onnx2jax.graph.static import (
    Tensor,
    ints,
    is_symbolic,
    namespace,
    namespace_for,
    scalar,
    to_device,
)
from onnx2jax.jax_support.faults import require
from onnx2jax.numerics.indices import indexing
from onnx2jax.numerics.indices.ranges import counting
from onnx2jax.numerics.indices.scatter import scatter
from onnx2jax.runtime.context import Context


def _is_lenient(bad_indices_policy: str) -> bool:
    """Whether the policy passes over an index out of range."""
    if bad_indices_policy not in ("", "DEFAULT", "ERROR", "IGNORE"):
        raise ValueError(f"the policy '{bad_indices_policy}' is not DEFAULT, ERROR or IGNORE")
    return bad_indices_policy == "IGNORE"


op("Gather", "GatherV2", static=["axis"], checks=["indices"], folds=True)(shared.gather)


@op("GatherNd", checks=["indices"])
def gather_by_policy(x: Array, indices: Tensor, *, bad_indices_policy: str = "") -> Array:
    if not _is_lenient(bad_indices_policy):
        return indexing.gather_nd(x, indices, from_end=False)
    axes = range(indices.shape[-1])
    index = tuple(indexing.positions(indices[..., a], x.shape[a], from_end=False) for a in axes)
    return indexing.readable(x, axes).at[index].get(mode="fill", fill_value=0)


@op("ReverseSequence", checks=["lengths"])
def reverse_sequence(x: Array, lengths: Array, *, seq_dim: int, batch_dim: int = 0) -> Array:
    return indexing.reverse_sequence(x, lengths, seq_dim, batch_dim)


@op("UnravelIndex", folds=True)
def unravel_index(indices: Tensor, dims: Tensor) -> Tensor:
    xp = namespace(indices, dims)
    require((indices >= 0) & (indices < dims.prod()), "an index is out of range for the shape")
    return xp.stack(xp.unravel_index(indices, tuple(dims))).astype(indices.dtype)


scattering = partial(op, checks=["indices"])


def _tensor_scatter(reduction: str, negate: bool = False) -> Callable[..., Array]:
    def rule(x: Array, indices: Array, updates: Array, *, bad_indices_policy: str = "") -> Array:
        updates = -updates if negate else updates
        return shared.scatter_at(x, indices, updates, reduction, _is_lenient(bad_indices_policy))

    return rule


scattering("TensorScatterUpdate")(_tensor_scatter("none"))
scattering("TensorScatterSub")(_tensor_scatter("add", negate=True))
scattering("TensorScatterMin")(_tensor_scatter("min"))
scattering("TensorScatterMax")(_tensor_scatter("max"))
scatter_add = scattering("TensorScatterAdd")(_tensor_scatter("add"))


@scattering("ScatterNd", static=["shape"])
def scatter_nd(
    indices: Array, updates: Array, shape: Tensor, *, bad_indices_policy: str = ""
) -> Array:
    zeros = jnp.zeros(ints(shape), updates.dtype)
    return scatter_add(zeros, indices, updates, bad_indices_policy=bad_indices_policy)


@scattering("SparseToDense", static=["shape"])
def sorted_to_dense(
    indices: Tensor,
    shape: Tensor,
    values: Tensor,
    default: Tensor,
    *,
    validate_indices: bool = True,
) -> Tensor:
    if validate_indices and indices.ndim:
        rows = indices[:, None] if indices.ndim == 1 else indices
        is_later: Tensor = False
        for column in rows.T[::-1]:
            is_later = (column[1:] > column[:-1]) | ((column[1:] == column[:-1]) & is_later)
        require(is_later, "an index is repeated or out of order")
    return shared.sparse_to_dense(indices, shape, values, default)


op("InplaceUpdate")(lambda x, rows, values: scatter(x, (rows % x.shape[0],), values, "none"))
op("InplaceAdd")(lambda x, rows, values: scatter(x, (rows % x.shape[0],), values, "add"))
op("InplaceSub")(lambda x, rows, values: scatter(x, (rows % x.shape[0],), -values, "add"))

op("SegmentProd", maybe_static=["ids"])(shared.sorted_segments("mul"))
op("SegmentMin", maybe_static=["ids"])(shared.sorted_segments("min"))
op("SegmentMax", maybe_static=["ids"])(shared.sorted_segments("max"))
op("SegmentMean", maybe_static=["ids"])(shared.sorted_segments("add", average=True))


@op("Bincount", static=["size"])
def bincount(x: Array, size: Tensor, weights: Array) -> Array:
    return dense_bincount(x.ravel(), size, weights.ravel())


@op("DenseBincount", static=["size"])
def dense_bincount(x: Array, size: Tensor, weights: Array, *, binary_output: bool = False) -> Array:
    """The total weight of each value, row by row for a matrix. Empty weights stand for ones."""
    rows = (counting(x.shape[0])[:, None],) if x.ndim == 2 else ()
    shape = *x.shape[: len(rows)], scalar(size)
    return counted(shape, rows, x, weights, binary_output)


def counted(shape: tuple, rows: tuple, x: Array, weights: Array, is_binary: bool) -> Array:
    """The total weight of each value of `x` in each row. Values past the bins are left out."""
    require(x >= 0, "it cannot count the negative value {}", x.min(initial=0))
    columns = indexing.positions(x, shape[-1], from_end=False)
    bins = jnp.zeros(shape, weights.dtype).at[*rows, columns]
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
    places = to_device(places) if is_symbolic(places) else places
    indexing.require_indices(places, count, from_end=False)
    if namespace_for((count, *tail), places, *rows) is np:
        merged = np.zeros((count, *tail), np.result_type(*rows))
        merged[places] = np.concatenate(rows)
        return merged
    zeros = jnp.zeros((count, *tail), parts[0].dtype)
    return scatter(zeros, (places,), jnp.concatenate(to_device(rows)), "none")
