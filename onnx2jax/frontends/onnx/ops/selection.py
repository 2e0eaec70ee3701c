"""Operators whose results have a size that depends on the data."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.lib.array_utils import normalize_axis_index

from onnx2jax.frontends.onnx.domains import op
from onnx2jax.graph.dtypes import is_float
from onnx2jax.graph.static import Tensor, is_host_only, is_static, namespace
from onnx2jax.jax_support.faults import require
from onnx2jax.numerics.elementwise import widened
from onnx2jax.numerics.indices import indexing
from onnx2jax.numerics.indices.distinct import distinct
from onnx2jax.runtime.context import Context


def _true_positions(mask: Tensor) -> tuple[Tensor, Tensor]:
    if is_static(mask):
        return np.flatnonzero(mask), np.array(np.count_nonzero(mask))
    return indexing.true_positions(mask)


@op("NonZero", folds=True, sized=[0])
def non_zero(ctx: Context, x: Tensor) -> Tensor:
    found, count = _true_positions(x != "" if is_host_only(x) else x.astype(bool))
    (found,) = ctx.trim(count, [found], [0])
    xp = namespace(found)
    if x.ndim == 0 or x.size == 0:
        return xp.zeros((x.ndim, found.size), found.dtype)
    return xp.stack(xp.unravel_index(found, x.shape))


@op("Compress", sized=[0], maybe_static=["condition"])
def compress(ctx: Context, x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    x, axis = (x.ravel(), 0) if axis is None else (x, normalize_axis_index(axis, x.ndim))
    if condition.ndim != 1:
        raise ValueError("the condition must have one dimension")
    found, count = _true_positions(condition[: x.shape[axis]])
    if ctx.node.bound is None:  # Without a bound, only the kept entries need be read.
        (found,) = ctx.trim(count, [found], [0])
    kept = np.take(x, found, axis) if is_static(x) else jnp.take(x, found, axis, mode="clip")
    return kept if ctx.node.bound is None else ctx.trim(count, [kept], [axis])[0]


@op("Unique", sized=[0, 1, 3])
def unique(
    ctx: Context, x: Tensor, *, axis: int | None = None, sorted: int = 1
) -> tuple[Tensor, ...]:
    keys = widened(x)
    if is_host_only(x):  # Ranks stand for the strings, and sort alike.
        keys = jnp.asarray(np.unique(x, return_inverse=True)[1].reshape(x.shape), int)
    elif is_float(x) and (axis is None or x.ndim == 1):
        keys = _nan_as_least(jnp.ravel(keys))
    elif is_float(x):  # With NaN, onnxruntime's result depends on the shape of its search tree.
        require(~jnp.isnan(keys), "slices that hold NaN have no order")
    found: tuple[Tensor, ...] = distinct(keys, axis, bool(sorted))
    _, first, inverse, counts, count = found
    values = np.take(x, np.asarray(first), axis) if is_host_only(x) else jnp.take(x, first, axis)
    count = np.asarray(count) if is_host_only(x) else count
    along = 0 if axis is None else axis % x.ndim
    values, first, counts = ctx.trim(count, [values, first, counts], [along, 0, 0])
    return values, first, inverse, counts


def _nan_as_least(x: Array) -> Array:
    """The keys by which onnxruntime tells floats apart.

    Its search takes NaN to equal the least value so far, and all values to equal a leading NaN.
    """
    if x.size == 0:
        return x
    x = lax.stop_gradient(x)
    least = lax.cummin(jnp.where(jnp.isnan(x), jnp.inf, x))
    return jnp.where(jnp.isnan(x[0]), 0, jnp.where(jnp.isnan(x), least, x))
