"""Microscaling (MX) formats: blocks of narrow numbers that share a power of two."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from onnx2jax.numerics.quantized.bits import in_groups
from onnx2jax.numerics.quantized.linear import repeat_blocks, straight_through


class Format(NamedTuple):
    mantissa_bits: int
    min_exponent: int
    max_exponent: int
    largest: float


FORMATS = {
    "fp8_e5m2": Format(2, -14, 15, 57344),
    "fp8_e4m3": Format(3, -6, 8, 448),
    "fp6_e3m2": Format(2, -2, 4, 28),
    "fp6_e2m3": Format(3, 0, 2, 7.5),
    "fp4_e2m1": Format(1, 0, 2, 6),
    "int8": Format(6, 0, 0, 127 / 64),
}


def block_scales(x: Array, axis: int, block_size: int, max_exponent: int) -> Array:
    """For each block, the power of two that gives its largest element `max_exponent`."""
    if block_size <= 0:
        raise ValueError(f"the block size must be positive, not {block_size}")
    sizes = jnp.moveaxis(jnp.abs(lax.stop_gradient(x).astype(jnp.float32)), axis, -1)
    length = sizes.shape[-1]
    largest = in_groups(sizes, -(-length // block_size), min(block_size, length)).max(-1, initial=0)
    return jnp.moveaxis(_power_of_two(_exponent(largest) - max_exponent), -1, axis)


def round_trip(
    x: Array, axis: int, block_size: int, element: Format, to_integer: Callable[[Array], Array]
) -> Array:
    """`x` as the format holds it. The gradient passes straight through."""
    scales = block_scales(x, axis, block_size, element.max_exponent)
    scales = repeat_blocks(scales, block_size, axis, x.shape[axis])
    scaled = lax.stop_gradient(x).astype(jnp.float32) / scales
    exponent = jnp.maximum(_exponent(scaled), element.min_exponent)
    step = _power_of_two(exponent - element.mantissa_bits)
    rounded = jnp.clip(to_integer(scaled / step) * step, -element.largest, element.largest)
    return straight_through((rounded * scales).astype(x.dtype), x)


def _exponent(x: Array) -> Array:
    return (lax.bitcast_convert_type(x, jnp.int32) >> 23 & 255) - 127


def _power_of_two(exponent: Array) -> Array:
    """`2 ** exponent`: exact, unlike `exp2`, and never subnormal, which XLA would flush."""
    return lax.bitcast_convert_type(jnp.maximum(exponent + 127, 1) << 23, jnp.float32)
