"""Reductions, running totals and rankings."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.lib.array_utils import normalize_axis_index

from onnx2jax.frontends.shared.dtypes import INT32, INT64
from onnx2jax.frontends.shared.registry import both
from onnx2jax.graph.dtypes import is_float
from onnx2jax.graph.static import Tensor, ints, is_static, is_symbolic, namespace, scalar
from onnx2jax.numerics import reductions
from onnx2jax.numerics.elementwise import widened
from onnx2jax.numerics.indices import ranking


def distinct_axes(x: Tensor, axes: Tensor) -> tuple[int, ...]:
    return tuple({normalize_axis_index(axis, x.ndim) for axis in ints(axes)})


def _reduction(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def rule(x: Tensor, axes: Tensor, *, keep_dims: bool = False) -> Tensor:
        return reduce(x, distinct_axes(x, axes), keepdims=keep_dims)

    return rule


def _accumulated(name: str, x: Tensor, axes: tuple[int, ...], keepdims: bool) -> Tensor:
    wide = widened(x) if is_float(x) and not is_static(x) else x
    result = getattr(namespace(x), name)(wide, axes, dtype=wide.dtype, keepdims=keepdims)
    return result if is_symbolic(x) else result.astype(x.dtype)


def _arg_best(largest: bool) -> Callable[..., Array]:
    def rule(x: Array, axis: Tensor, *, output_type: np.dtype = INT64) -> Array:
        along = normalize_axis_index(scalar(axis), x.ndim)
        return ranking.arg_best(x, along, largest=largest).astype(output_type)

    return rule


def running(total: Callable[..., Array]) -> Callable[..., Array]:
    def rule(x: Array, axis: Tensor, *, exclusive: bool = False, reverse: bool = False) -> Array:
        along = normalize_axis_index(scalar(axis), x.ndim)
        return reductions.running(total, x, along, exclusive, reverse)

    return rule


folding = partial(both, static=["axes"], folds=True)

folding("Sum", "SUM")(_reduction(partial(_accumulated, "sum")))
folding("Prod", "REDUCE_PROD")(_reduction(partial(_accumulated, "prod")))
folding("Max", "REDUCE_MAX")(_reduction(partial(reductions.extreme, largest=True)))
folding("Min", "REDUCE_MIN")(_reduction(partial(reductions.extreme, largest=False)))
folding("All", "REDUCE_ALL")(_reduction(lambda x, axes, keepdims: x.all(axes, keepdims=keepdims)))
folding("Any", "REDUCE_ANY")(_reduction(lambda x, axes, keepdims: x.any(axes, keepdims=keepdims)))
both("Mean", "MEAN", static=["axes"])(_reduction(reductions.mean))
both("ArgMax", "ARG_MAX", static=["axis"])(_arg_best(largest=True))
both("ArgMin", "ARG_MIN", static=["axis"])(_arg_best(largest=False))
both("Cumsum", "CUMSUM", static=["axis"])(running(lax.cumsum))


@both("TopKV2", "TOPK_V2", static=["k"])
def top_k(x: Array, k: Tensor, *, index_type: np.dtype = INT32) -> tuple[Array, Array]:
    """The `k` largest entries and their indices. They are sorted even with `sorted=False`."""
    values, indices = ranking.top_k(x, scalar(k))
    return values, indices.astype(index_type)


@both("Bucketize", "BUCKETIZE", elementwise=True)
def bucketize(x: Array, *, boundaries: tuple[float, ...]) -> Array:
    return jnp.searchsorted(jnp.array(boundaries, np.float32), x, side="right").astype(np.int32)
