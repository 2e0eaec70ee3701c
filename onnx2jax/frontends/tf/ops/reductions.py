"""Reductions, running totals, sorting and searching."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.lib.array_utils import normalize_axis_index

from onnx2jax.core.dtypes import canonical, is_float
from onnx2jax.core.static import Tensor, ints, is_static, is_symbolic, namespace, scalar
from onnx2jax.frontends.tf.ops.shapes import INT32
from onnx2jax.frontends.tf.registry import op
from onnx2jax.numerics import ranking, reductions
from onnx2jax.numerics.elementwise import widened

INT64 = np.dtype(np.int64)


def _axes(x: Tensor, axes: Tensor) -> tuple[int, ...]:
    return tuple({normalize_axis_index(axis, x.ndim) for axis in ints(axes)})


def _accumulated(name: str, x: Tensor, axes: Tensor, keep_dims: bool) -> Tensor:
    reduce = getattr(namespace(x), name)
    wide = widened(x) if is_float(x) and not is_static(x) else x
    result = reduce(wide, _axes(x, axes), dtype=wide.dtype, keepdims=keep_dims)
    return result if is_symbolic(x) else result.astype(x.dtype)


@op("Sum", static=["axes"], folds=True)
def sum_(x: Tensor, axes: Tensor, *, keep_dims: bool = False) -> Tensor:
    return _accumulated("sum", x, axes, keep_dims)


@op("Prod", static=["axes"], folds=True)
def product(x: Tensor, axes: Tensor, *, keep_dims: bool = False) -> Tensor:
    return _accumulated("prod", x, axes, keep_dims)


@op("Mean", static=["axes"])
def mean(x: Array, axes: Tensor, *, keep_dims: bool = False) -> Array:
    return reductions.mean(x, _axes(x, axes), keep_dims)


@op("EuclideanNorm", static=["axes"])
def euclidean_norm(x: Array, axes: Tensor, *, keep_dims: bool = False) -> Array:
    squares = jnp.abs(widened(x)) ** 2
    return jnp.sqrt(jnp.sum(squares, _axes(x, axes), keepdims=keep_dims)).astype(x.dtype)


@op("Max", static=["axes"], folds=True)
def max_(x: Tensor, axes: Tensor, *, keep_dims: bool = False) -> Tensor:
    return reductions.extreme(x, _axes(x, axes), largest=True, keepdims=keep_dims)


@op("Min", static=["axes"], folds=True)
def min_(x: Tensor, axes: Tensor, *, keep_dims: bool = False) -> Tensor:
    return reductions.extreme(x, _axes(x, axes), largest=False, keepdims=keep_dims)


@op("All", static=["axes"], folds=True)
def all_(x: Tensor, axes: Tensor, *, keep_dims: bool = False) -> Tensor:
    return x.all(_axes(x, axes), keepdims=keep_dims)


@op("Any", static=["axes"], folds=True)
def any_(x: Tensor, axes: Tensor, *, keep_dims: bool = False) -> Tensor:
    return x.any(_axes(x, axes), keepdims=keep_dims)


@op("ArgMax", static=["axis"])
def arg_max(x: Array, axis: Tensor, *, output_type: np.dtype = INT64) -> Array:
    along = normalize_axis_index(scalar(axis), x.ndim)
    return ranking.arg_best(x, along, largest=True).astype(canonical(output_type))


@op("ArgMin", static=["axis"])
def arg_min(x: Array, axis: Tensor, *, output_type: np.dtype = INT64) -> Array:
    along = normalize_axis_index(scalar(axis), x.ndim)
    return ranking.arg_best(x, along, largest=False).astype(canonical(output_type))


def _running(total: Callable[..., Array]) -> Callable[..., Array]:
    def rule(x: Array, axis: Tensor, *, exclusive: bool = False, reverse: bool = False) -> Array:
        along = normalize_axis_index(scalar(axis), x.ndim)
        return reductions.running(total, x, along, exclusive, reverse)

    return rule


op("Cumsum", static=["axis"])(_running(lax.cumsum))
op("Cumprod", static=["axis"])(_running(lax.cumprod))
op("CumulativeLogsumexp", static=["axis"])(_running(lax.cumlogsumexp))


@op("TopKV2", static=["k"])
def top_k(x: Array, k: Tensor, *, index_type: np.dtype = INT32) -> tuple[Array, Array]:
    """The result is always sorted, which `sorted=False` allows."""
    values, indices = ranking.top_k(x, scalar(k))
    return values, indices.astype(canonical(index_type))


@op("InTopKV2")
def in_top_k(predictions: Array, targets: Array, k: Array) -> Array:
    chosen = jnp.take_along_axis(predictions, targets[:, None], 1, mode="fill")
    valid = (targets >= 0) & (targets < predictions.shape[1]) & jnp.isfinite(predictions).all(1)
    return valid & (jnp.sum(predictions > chosen, 1) < k)


@op("LowerBound")
def lower_bound(rows: Array, values: Array, *, out_type: np.dtype = INT32) -> Array:
    found = jax.vmap(jnp.searchsorted)(rows, values)
    return jnp.where(jnp.isnan(values), 0, found).astype(canonical(out_type))


@op("UpperBound")
def upper_bound(rows: Array, values: Array, *, out_type: np.dtype = INT32) -> Array:
    search = jax.vmap(lambda row, v: jnp.searchsorted(row, v, side="right"))
    return search(rows, values).astype(canonical(out_type))


@op("Bucketize", elementwise=True)
def bucketize(x: Array, *, boundaries: tuple[float, ...]) -> Array:
    return jnp.searchsorted(jnp.array(boundaries, np.float32), x, side="right").astype(np.int32)
