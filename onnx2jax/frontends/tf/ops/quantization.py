"""Quantised tensors, and the rounding that training with them imitates."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnx2jax.frontends.tf.ops.random import FLOAT32
from onnx2jax.frontends.tf.registry import op


def _step(low: Array, high: Array, count: float) -> Array:
    """The distance between levels, to the last bit as TensorFlow finds it.

    A symmetric range puts zero halfway between two levels, so that bit decides where all of them
    lie. The barriers keep XLA from rearranging the divisions.
    """
    divisor = lax.optimization_barrier(jnp.full(low.shape, count, low.dtype))
    return lax.optimization_barrier((high - low) / divisor)


@op("Dequantize", buffers=["x", "low", "high"])
def dequantize(
    x: Array,
    low: Array,
    high: Array,
    *,
    mode: str = "MIN_COMBINED",
    narrow_range: bool = False,
    axis: int = -1,
    dtype: np.dtype = FLOAT32,
) -> Array:
    """The axis -1 means that one range serves the whole tensor."""
    shape = () if axis == -1 else (-1, *[1] * (x.ndim - 1 - axis))
    low, high = low.reshape(shape), high.reshape(shape)
    first, last = float(jnp.iinfo(x.dtype).min), float(jnp.iinfo(x.dtype).max)
    levels, step = x.astype(np.float32), _step(low, high, last - first)
    if mode == "MIN_COMBINED":
        y = (levels - first) * step + low
    elif mode == "MIN_FIRST":
        start = jnp.where(step == 0, low, lax.round(low / jnp.where(step == 0, 1, step)) * step)
        y = levels * step + (start - first * step)
    elif mode == "SCALED":
        y = levels * (
            jnp.maximum(low / (first + narrow_range), high / last) if first else high / last
        )
    else:
        raise ValueError(f"the mode '{mode}' is not MIN_COMBINED, MIN_FIRST or SCALED")
    return y.astype(dtype)


def _with_gradient_of(value: Array, other: Array) -> Array:
    return lax.stop_gradient(value) + (other - lax.stop_gradient(other))


@op("FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel", buffers=["low", "high"])
def fake_quantize(
    x: Array, low: Array, high: Array, *, num_bits: int = 8, narrow_range: bool = False
) -> Array:
    """The range moves so that zero is one of the levels, and gradients ignore the rounding."""
    steps = 2**num_bits - 1 - narrow_range
    unset = (low == 0) & (high == 0)
    scale = lax.stop_gradient(jnp.where(unset, 1, _step(low, high, steps)))
    zero = lax.round(jnp.clip(-low / scale, 0, steps))
    start, end = (
        _with_gradient_of(-zero * scale, low),
        _with_gradient_of((steps - zero) * scale, high),
    )
    clamped = jnp.where(x < start, start, jnp.where(x > end, end, x))
    rounded = (jnp.floor((clamped - start) / scale + 0.5) - zero) * scale
    return jnp.where(
        unset, _with_gradient_of(jnp.zeros_like(x), x), _with_gradient_of(rounded, clamped)
    )


@op("FakeQuantWithMinMaxArgs", elementwise=True)
def fake_quantize_fixed(
    x: Array, *, min: float = -6.0, max: float = 6.0, num_bits: int = 8, narrow_range: bool = False
) -> Array:
    low, high = jnp.asarray(min, x.dtype), jnp.asarray(max, x.dtype)
    return fake_quantize(x, low, high, num_bits=num_bits, narrow_range=narrow_range)
