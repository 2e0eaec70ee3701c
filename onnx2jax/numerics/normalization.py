"""Normalisations. Narrow floats are computed in float32, and a result has the type of `x`."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from onnx2jax.numerics.elementwise import widened
from onnx2jax.numerics.spatial.pool import sum_pool

Axes = int | Sequence[int]


def moments(x: Array, axes: Axes) -> tuple[Array, Array]:
    """The mean and variance, with the axes kept. Two passes avoid cancellation."""
    x = widened(x)
    mean = jnp.mean(x, axes, keepdims=True)
    return mean, jnp.mean(jnp.square(x - mean), axes, keepdims=True)


def batch_norm(
    x: Array, scale: Array | None, bias: Array | None, mean: Array, variance: Array, epsilon: float
) -> Array:
    """Normalises with given statistics. All operands broadcast against `x`."""
    factor = lax.rsqrt(widened(variance) + epsilon)
    y = (widened(x) - mean) * (factor if scale is None else factor * scale)
    return (y if bias is None else y + bias).astype(x.dtype)


def layer_norm(
    x: Array, scale: Array | None, bias: Array | None, axes: Axes, epsilon: float
) -> Array:
    return batch_norm(x, scale, bias, *moments(x, axes), epsilon)


def rms_norm(x: Array, scale: Array | None, axes: Axes, epsilon: float) -> Array:
    wide = widened(x)
    y = wide * lax.rsqrt(jnp.mean(jnp.square(wide), axes, keepdims=True) + epsilon)
    return (y if scale is None else y * scale).astype(x.dtype)


def group_norm(
    x: Array, scale: Array, bias: Array, groups: int, epsilon: float, axis: int = 1
) -> Array:
    """Normalises each sample's groups of channels. The parameters are by channel or by group."""
    axis, channels = axis % x.ndim, x.shape[axis]
    if groups < 1 or channels % groups:
        raise ValueError(f"{channels} channels do not divide into {groups} groups")
    grouped = x.reshape(*x.shape[:axis], groups, channels // groups, *x.shape[axis + 1 :])
    scale, bias = (p.reshape(groups, -1, *[1] * (x.ndim - axis - 1)) for p in (scale, bias))
    axes = [a for a in range(1, grouped.ndim) if a != axis]
    return layer_norm(grouped, scale, bias, axes, epsilon).reshape(x.shape)


def local_response_norm(
    x: Array, size: int, alpha: float, beta: float, bias: float, axis: int = -1
) -> Array:
    """Divides by `(bias + alpha * s) ** beta`, where `s` sums the squares of `size` channels."""
    wide = widened(x)
    window = [size if a == axis % x.ndim else 1 for a in range(x.ndim)]
    padding, ones = [((n - 1) // 2, n // 2) for n in window], [1] * x.ndim
    sums = sum_pool(jnp.square(wide)[None, ..., None], window, ones, padding, ones)[0, ..., 0]
    return (wide * (bias + alpha * sums) ** -beta).astype(x.dtype)


def root(x: Array, p: float) -> Array:
    """The `p`th root of a sum of powers. As for PyTorch's norms, the slope at 0 is 0."""
    if p == 1:
        return x
    safe = jnp.where(x == 0, 1, x)
    return jnp.where(x == 0, 0, jnp.sqrt(safe) if p == 2 else safe ** (1 / p))
