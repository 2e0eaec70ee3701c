"""Conversions between the stored forms of tensors and their real numbers."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnx2jax.frontends.tflite.custom_options import numbers
from onnx2jax.frontends.tflite.registry import custom, op
from onnx2jax.jax_support.kernel import materialized
from onnx2jax.numerics.quantized import linear
from onnx2jax.numerics.quantized.fake_quantization import fake_quantize
from onnx2jax.numerics.quantized.linear import Codes, Quantized, exact, straight_through


def _along(values: Any, x: Array, axis: int) -> Array:
    """Scales or zero points lined up with `x`: one in all, or one for each index of an axis."""
    values = jnp.asarray(np.asarray(values, np.float32))
    if not values.ndim:
        return values
    axis = 0 if x.ndim == 1 else axis  # Older files give a bias the axis of its weights.
    if not 0 <= axis < x.ndim or x.shape[axis] != len(values):
        raise ValueError(f"its {len(values)} scales do not fit axis {axis}")
    return values.reshape(-1, *[1] * (x.ndim - 1 - axis))


@op("QUANTIZE", twin_at=1, typed=True)
def quantize(
    x: Array, *, scale: Any, zero_point: Any, quantized_dimension: int, dtype: np.dtype
) -> Codes:
    scale, zero_point = (_along(p, x, quantized_dimension) for p in (scale, zero_point))
    return linear.quantize(x.astype(np.float32), scale, zero_point, dtype)


def by_block(values: Array, shape: Sequence[int], block_shape: Sequence[int]) -> Array:
    """Scales or zero points in the shape of the grid of blocks."""
    grid = [-(-n // max(block, 1)) for n, block in zip(shape, block_shape, strict=False)]
    if len(shape) != len(block_shape) or min(block_shape) < 1 or values.size != math.prod(grid):
        raise ValueError(f"its {values.size} scales do not fit blocks of {list(block_shape)}")
    return values.reshape(grid)


@op("DEQUANTIZE", codes=["x"], buffers=["x", "scales", "zero_points"])
def dequantize(
    x: Quantized,
    scales: Array | None = None,
    zero_points: Array | None = None,
    *,
    scale: Any = 1.0,
    zero_point: Any = 0,
    quantized_dimension: int = 0,
    signed: bool = False,
    block_shape: Sequence[int] = (),
) -> Array:
    """The numbers that codes stand for. With `signed`, uint8 codes are read as int8."""

    def spread(values: Array) -> Array:
        values = by_block(values, exact(x).shape, block_shape)
        for axis, (block, n) in enumerate(zip(block_shape, exact(x).shape, strict=True)):
            values = linear.repeat_blocks(values, block, axis, n)
        return values

    if scales is not None:
        return linear.dequantize(x, *jax.tree.map(spread, (scales, zero_points)))
    x = lax.bitcast_convert_type(exact(x), np.int8) if signed else x
    scale, zero_point = (_along(p, exact(x), quantized_dimension) for p in (scale, zero_point))
    return linear.dequantize(x, scale, zero_point)


@op("DYNAMIC_ROUNDING")
def dynamically_rounded(
    x: Array,
    *,
    symmetric: bool,
    axes: tuple[int, ...],
    depth: int | None = None,
    group: int | None = None,
) -> Array:
    """Rounds to 8 bits that span the range along `axes`, or within each run of `depth` entries.

    `group` is the number of channels in a convolution's group. With several groups, the rounding is
    never symmetric.
    """
    symmetric = symmetric and group in (None, x.shape[-1])
    rows = materialized(lax.stop_gradient(x))
    rows = rows if depth in (None, x.shape[-1]) else rows.reshape(-1, depth)
    low, high = rows.min(axes, keepdims=True, initial=0), rows.max(axes, keepdims=True, initial=0)
    span = jnp.maximum(-low, high) / 127 if symmetric else (high - low) / 255
    scale = jnp.where(span == 0, 1, span)
    zero_point = 0 if symmetric else lax.round(-128 - low / scale)
    codes = jnp.clip(lax.round(rows * (1 / scale)) + zero_point, -128, 127)
    return straight_through(((codes - zero_point) * scale).reshape(x.shape), x)


@custom("aeq.hadamard_rotation")
def hadamard_rotation(x: Array, *, custom_options: bytes) -> Array:
    """Rotates each run of entries by a Hadamard matrix, as the quantiser did to the weights."""
    size, signs = numbers(custom_options, hadamard_size=0, random_binary_vector=[])
    if size < 1 or size & (size - 1) or x.shape[-1] % size or len(signs) < size:
        raise ValueError(f"it cannot rotate runs of {size} entries")
    y = x.reshape(*x.shape[:-1], x.shape[-1] // size, size) * np.array(signs[:size], x.dtype)
    for _ in range(size.bit_length() - 1):
        y = jnp.concatenate([y[..., ::2] + y[..., 1::2], y[..., ::2] - y[..., 1::2]], -1)
    return y.reshape(x.shape) * size**-0.5


@op("FAKE_QUANT", elementwise=True)
def fake_quant(x: Array, *, min: float, max: float, num_bits: int, narrow_range: bool) -> Array:
    bounds = jnp.asarray([min, max], x.dtype)
    return fake_quantize(x, *bounds, num_bits=num_bits, narrow_range=narrow_range)


@op("DENSIFY", learnt=["values"])
def densify(values: Array, *, places: np.ndarray, shape: tuple[int, ...]) -> Array:
    zeros = jnp.zeros(math.prod(shape), values.dtype)
    return zeros.at[places].set(values, unique_indices=True).reshape(shape)
