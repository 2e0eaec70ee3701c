"""Batch, instance, layer, group and other normalisations."""

from collections.abc import Sequence
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.lib.array_utils import normalize_axis_index
from onnx import TensorProto

from onnx2jax.frontends.onnx.choices import check_choice
from onnx2jax.frontends.onnx.domains import op
from onnx2jax.frontends.onnx.tensors import dtype_of
from onnx2jax.numerics import normalization as numerics
from onnx2jax.numerics.elementwise import absolute, widened
from onnx2jax.numerics.spatial.channels import with_channels_last
from onnx2jax.runtime.context import Context

AFFINE, STATISTICS = ("scale", "bias"), ("mean", "variance")


@op("BatchNormalization", since=14, learnt=AFFINE, buffers=STATISTICS, spatial=True)
def batch_normalization(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Array | tuple[Array, ...]:
    """The result and, in training, the new running statistics and then the batch's own."""
    if not training_mode:
        parameters = (_after_batch(p, x) for p in (scale, bias, mean, variance))
        return with_channels_last(partial(numerics.batch_norm, epsilon=epsilon), x, *parameters)
    batch = numerics.moments(x, (0, *range(1 + mean.ndim, x.ndim)))
    y = numerics.batch_norm(x, _after_batch(scale, x), _after_batch(bias, x), *batch, epsilon)
    saved = [statistic.reshape(mean.shape) for statistic in batch]
    pairs = zip((mean, variance), saved, strict=True)
    running = [widened(old) * momentum + new * (1 - momentum) for old, new in pairs]
    return y, *(statistic.astype(mean.dtype) for statistic in (*running, *saved))


@op("BatchNormalization", learnt=AFFINE, buffers=STATISTICS, spatial=True)
def batch_normalization_by_outputs(
    ctx: Context,
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    is_test: int = 0,
    spatial: int = 1,
    **attributes: float,
) -> Array | tuple[Array, ...]:
    """The old form, which trains if it has outputs for statistics. Shapes imply `spatial`."""
    trains = any(ctx.node.outputs[1:]) and not is_test
    return batch_normalization(x, scale, bias, mean, variance, training_mode=trains, **attributes)


def _after_batch(p: Array, x: Array) -> Array:
    """Lines up a parameter with the axes of `x` that follow the batch."""
    if p.shape == (1,) and x.ndim > 1 and isinstance(x.shape[1], int) and x.shape[1] != 1:
        raise ValueError(f"a parameter has 1 entry for {x.shape[1]} channels")
    return p.reshape(*p.shape, *[1] * (x.ndim - 1 - p.ndim))


@op("InstanceNormalization", kind="instance_norm", learnt=AFFINE)
def instance_normalization(x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5) -> Array:
    scale, bias = _after_batch(scale, x), _after_batch(bias, x)
    return numerics.layer_norm(x, scale, bias, range(2, x.ndim), epsilon)


@op("GroupNormalization", since=18, learnt=AFFINE)
def group_normalization(
    x: Array,
    scale: Array,
    bias: Array,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = TensorProto.FLOAT,
) -> Array:
    """Normalises by group. The parameters' shapes show whether they are by group or by channel."""
    y = numerics.group_norm(_stashed(x, stash_type), scale, bias, num_groups, epsilon)
    return y.astype(x.dtype)


@op("LayerNormalization", since=17, learnt=AFFINE)
def layer_normalization(
    x: Array,
    scale: Array,
    bias: Array | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = TensorProto.FLOAT,
) -> tuple[Array, Array, Array]:
    mean, variance = numerics.moments(_stashed(x, stash_type), axes_from(axis, x))
    y = numerics.batch_norm(x, scale, bias, mean, variance, epsilon)
    dtype = dtype_of(stash_type)
    return y, mean.astype(dtype), lax.rsqrt(variance + epsilon).astype(dtype)


@op("RMSNormalization", since=23, learnt=["scale"])
def rms_normalization(
    x: Array,
    scale: Array,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = TensorProto.FLOAT,
) -> Array:
    y = numerics.rms_norm(_stashed(x, stash_type), scale, axes_from(axis, x), epsilon)
    return y.astype(scale.dtype)


def _stashed(x: Array, stash_type: int) -> Array:
    """`x` with at least the precision that the node asks for its statistics."""
    return x.astype(np.float64) if stash_type == TensorProto.DOUBLE else widened(x)


def axes_from(axis: int, x: Array) -> tuple[int, ...]:
    return tuple(range(normalize_axis_index(axis, x.ndim), x.ndim))


@op("LpNormalization")
def lp_normalization(x: Array, *, axis: int = -1, p: int = 2) -> Array:
    check_choice("p", p, (1, 2))
    wide = widened(x)
    # Dividing by the largest entry changes no result, and keeps the squares in range.
    peak = lax.stop_gradient(jnp.max(jnp.abs(wide), axis, keepdims=True, initial=0))
    wide = wide / jnp.where((peak == 0) | jnp.isinf(peak), 1, peak)
    norm = numerics.root(jnp.sum(absolute(wide) ** p, axis, keepdims=True), p)
    return (wide / jnp.where(norm == 0, jnp.inf, norm)).astype(x.dtype)


@op("MeanVarianceNormalization", since=9)
def mean_variance_normalization(
    x: Array, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Array:
    mean, variance = numerics.moments(x, tuple(axes or range(x.ndim)))
    return ((x - mean) / (numerics.root(variance, 2) + epsilon)).astype(x.dtype)


@op("MeanVarianceNormalization")
def mean_variance_normalization_by_flags(
    x: Array, *, across_channels: int = 0, normalize_variance: int = 1
) -> Array:
    axes = [axis for axis in range(x.ndim) if axis != 1 or across_channels]
    if normalize_variance:
        return mean_variance_normalization(x, axes=axes)
    return (x - numerics.moments(x, axes)[0]).astype(x.dtype)


@op("LRN")
def lrn(
    x: Array, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Array:
    if size < 1:
        raise ValueError(f"size must be positive, not {size}")
    return numerics.local_response_norm(x, size, alpha / size, beta, bias, axis=1)
