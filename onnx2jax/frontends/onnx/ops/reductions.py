"""Reductions and running totals along axes."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import max_dim, min_dim
from numpy.lib.array_utils import normalize_axis_index

from onnx2jax.frontends.onnx.domains import op
from onnx2jax.frontends.onnx.ops.operands import Ints, axes_of
from onnx2jax.graph.dtypes import is_integer
from onnx2jax.graph.static import Tensor, ints, is_symbolic
from onnx2jax.numerics.elementwise import absolute, widened
from onnx2jax.numerics.indices.ranking import arg_best
from onnx2jax.numerics.normalization import root
from onnx2jax.numerics.reductions import extreme, mean, running

Axes = tuple[int, ...]
Reducer = Callable[[Tensor, Axes], Tensor]


def _register_reduction(name: str, function: Reducer, folds: bool = False) -> None:
    """Registers a function that drops the given axes. It sees floats of at least 32 bits."""

    @op(name, folds=folds, static=["axes"])
    def rule(
        x: Tensor, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        chosen = {normalize_axis_index(a, x.ndim) for a in ints(() if axes is None else axes)}
        reduced = tuple(sorted(chosen) if chosen or noop_with_empty_axes else range(x.ndim))
        y = function(widened(x), reduced)
        y = np.asarray(y, object) if is_symbolic(x) else y.astype(x.dtype)
        kept = [1 if axis in reduced else n for axis, n in enumerate(x.shape)]
        return y.reshape(kept) if keepdims else y


def _extreme(x: Tensor, axes: Axes, largest: bool) -> Tensor:
    if is_symbolic(x):
        return np.frompyfunc(max_dim if largest else min_dim, 2, 1, identity=None).reduce(x, axes)
    return extreme(x, axes, largest=largest)


def _sum_of_squares(x: Array, axes: Axes) -> Array:
    return (x * x).sum(axes)


def _as_float(x: Array) -> Array:
    return x.astype(float) if is_integer(x) else x


_register_reduction("ReduceSum", lambda x, axes: x.sum(axes), folds=True)
_register_reduction("ReduceProd", lambda x, axes: x.prod(axes), folds=True)
_register_reduction("ReduceMax", partial(_extreme, largest=True), folds=True)
_register_reduction("ReduceMin", partial(_extreme, largest=False), folds=True)
_register_reduction("ReduceMean", mean)
_register_reduction("ReduceL1", lambda x, axes: absolute(x).sum(axes))
_register_reduction("ReduceSumSquare", _sum_of_squares)
_register_reduction("ReduceL2", lambda x, axes: root(_sum_of_squares(_as_float(x), axes), 2))
_register_reduction("ReduceLogSum", lambda x, axes: jnp.log(_as_float(x).sum(axes)))
_register_reduction("ReduceLogSumExp", lambda x, axes: jax.nn.logsumexp(_as_float(x), axes))


def _register_search(name: str, largest: bool) -> None:
    @op(name)
    def rule(x: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Array:
        axis = normalize_axis_index(axis, x.ndim)
        # onnxruntime starts from the first entry, and nothing compares better than NaN.
        found = arg_best(x, axis, largest, last=bool(select_last_index), leading_nan_wins=True)
        return (jnp.expand_dims(found, axis) if keepdims else found).astype(np.int64)


_register_search("ArgMax", largest=True)
_register_search("ArgMin", largest=False)


def _register_running(name: str, total: Callable[..., Array]) -> None:
    @op(name, static=["axis"])
    def rule(x: Array, axis: np.ndarray, *, exclusive: int = 0, reverse: int = 0) -> Array:
        (along,) = axes_of(axis, x.ndim)
        return running(total, x, along, bool(exclusive), bool(reverse))


_register_running("CumSum", lax.cumsum)
_register_running("CumProd", lax.cumprod)


@op("LogCumSumExp")
def log_cum_sum_exp(x: Array, *, axis: int = 0) -> Array:
    return running(lax.cumlogsumexp, x, normalize_axis_index(axis, x.ndim))
