"""Conversions to the narrow number formats."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from onnx2jax.numerics.elementwise import clamp, widened


def saturating_cast(x: Array, dtype: DTypeLike, saturate: bool = True) -> Array:
    """Converts to `dtype`. A float of 8 bits or fewer stops at its largest finite values.

    Without `saturate`, such a float overflows to infinity or NaN instead, if it has either.
    """
    dtype = jnp.dtype(dtype)
    if dtype == x.dtype or dtype.itemsize > 1 or not jnp.issubdtype(dtype, jnp.floating):
        return x.astype(dtype)
    info, x = jnp.finfo(dtype), _as_wide_float(x)
    if saturate or info.bits < 8:
        x = clamp(x, float(info.min), float(info.max))
    return x.astype(dtype)


def to_power_of_two(x: Array, rounding: str, saturate: bool = True) -> Array:
    """Converts magnitudes to float8_e8m0fnu, rounding "up", "down" or to the "nearest".

    A value out of range gives the nearest end of the range, or NaN without `saturate`.
    """
    x = lax.stop_gradient(_as_wide_float(x))
    info = jnp.finfo(x.dtype)
    one = 1 << info.nmant
    carries = {"up": one - 1, "nearest": one // 2, "down": 0}
    if rounding not in carries:
        raise ValueError(f"the rounding mode '{rounding}' is unknown; use one of {list(carries)}")
    # This works on the bits, because XLA may flush the smallest power, 2**-127, to zero.
    bits = lax.bitcast_convert_type(x, jnp.dtype(f"uint{info.bits}")) << 1 >> 1
    exponent = ((bits + carries[rounding]) >> info.nmant).astype(jnp.int32) - info.maxexp + 128
    if info.bits == 32:  # 2**-127 is subnormal here, so the step up to 2**-126 lies elsewhere.
        step = {"up": one // 2 + 1, "nearest": one * 3 // 4, "down": one}[rounding]
        exponent = jnp.where(bits < step, 0, exponent)
    smallest = one // 2 if info.bits == 32 else (info.maxexp - 128) << info.nmant
    outside = (bits < smallest) | (jnp.abs(x) > 2.0**127)
    code = jnp.where(jnp.isnan(x) | (outside & (not saturate)), 255, jnp.clip(exponent, 0, 254))
    return lax.bitcast_convert_type(code.astype(jnp.uint8), jnp.float8_e8m0fnu)


def _as_wide_float(x: Array) -> Array:
    return widened(x) if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(jnp.float32)
