"""Quantised tensors, and the rounding that imitates quantisation in training."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnx2jax.frontends.shared.dtypes import FLOAT32
from onnx2jax.frontends.tf.registry import op
from onnx2jax.numerics.quantized.fake_quantization import fake_quantize, level_step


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
    """The numbers that codes stand for. With the axis -1, one range serves the whole tensor."""
    shape = () if axis == -1 else (-1, *[1] * (x.ndim - 1 - axis))
    low, high = low.reshape(shape), high.reshape(shape)
    first, last = float(jnp.iinfo(x.dtype).min), float(jnp.iinfo(x.dtype).max)
    levels, step = x.astype(np.float32), level_step(low, high, last - first)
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


op("FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel", buffers=["low", "high"])(
    fake_quantize
)


@op("FakeQuantWithMinMaxArgs", elementwise=True)
def fake_quantize_fixed(
    x: Array, *, min: float = -6.0, max: float = 6.0, num_bits: int = 8, narrow_range: bool = False
) -> Array:
    low, high = jnp.asarray(min, x.dtype), jnp.asarray(max, x.dtype)
    return fake_quantize(x, low, high, num_bits=num_bits, narrow_range=narrow_range)
