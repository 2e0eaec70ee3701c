"""Reductions, running totals and rankings."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.lib.array_utils import normalize_axis_index

from onnx2jax.frontends.shared.shapes import INT32
from onnx2jax.graph.dtypes import is_float
from onnx2jax.graph.static import Tensor, ints, is_static, is_symbolic, namespace, scalar
from onnx2jax.numerics import reductions
from onnx2jax.numerics.elementwise import widened
from onnx2jax.numerics.indices import ranking

INT64 = np.dtype(np.int64)


def distinct_axes(x: Tensor, axes: Tensor) -> tuple[int, ...]:
    return tuple({normalize_axis_index(axis, x.ndim) for axis in ints(axes)})


def _accumulated(name: str, x: Tensor, axes: Tensor, keep_dims: bool) -> Tensor:
    reduce = getattr(namespace(x), name)
    wide = widened(x) if is_float(x) and not is_static(x) else x
    result = reduce(wide, distinct_axes(x, axes), dtype=wide.dtype, keepdims=keep_dims)
    return result if is_symbolic(x) else result.astype(x.dtype)


def sum_(x: Tensor, axes: Tensor, *, keep_dims: bool = False) -> Tensor:
    return _accumulated("sum", x, axes, keep_dims)


def product(x: Tensor, axes: Tensor, *, keep_dims: bool = False) -> Tensor:
    return _accumulated("prod", x, axes, keep_dims)


def mean(x: Array, axes: Tensor, *, keep_dims: bool = False) -> Array:
    return reductions.mean(x, distinct_axes(x, axes), keep_dims)


def max_(x: Tensor, axes: Tensor, *, keep_dims: bool = False) -> Tensor:
    return reductions.extreme(x, distinct_axes(x, axes), largest=True, keepdims=keep_dims)


def min_(x: Tensor, axes: Tensor, *, keep_dims: bool = False) -> Tensor:
    return reductions.extreme(x, distinct_axes(x, axes), largest=False, keepdims=keep_dims)


def all_(x: Tensor, axes: Tensor, *, keep_dims: bool = False) -> Tensor:
    return x.all(distinct_axes(x, axes), keepdims=keep_dims)


def any_(x: Tensor, axes: Tensor, *, keep_dims: bool = False) -> Tensor:
    return x.any(distinct_axes(x, axes), keepdims=keep_dims)


def arg_max(x: Array, axis: Tensor, *, output_type: np.dtype = INT64) -> Array:
    along = normalize_axis_index(scalar(axis), x.ndim)
    return ranking.arg_best(x, along, largest=True).astype(output_type)


def arg_min(x: Array, axis: Tensor, *, output_type: np.dtype = INT64) -> Array:
    along = normalize_axis_index(scalar(axis), x.ndim)
    return ranking.arg_best(x, along, largest=False).astype(output_type)


def running(total: Callable[..., Array]) -> Callable[..., Array]:
    def rule(x: Array, axis: Tensor, *, exclusive: bool = False, reverse: bool = False) -> Array:
        along = normalize_axis_index(scalar(axis), x.ndim)
        return reductions.running(total, x, along, exclusive, reverse)

    return rule


def top_k(x: Array, k: Tensor, *, index_type: np.dtype = INT32) -> tuple[Array, Array]:
    """The `k` largest entries and their indices. They are sorted even with `sorted=False`."""
    values, indices = ranking.top_k(x, scalar(k))
    return values, indices.astype(index_type)


def bucketize(x: Array, *, boundaries: tuple[float, ...]) -> Array:
    return jnp.searchsorted(jnp.array(boundaries, np.float32), x, side="right").astype(np.int32)
