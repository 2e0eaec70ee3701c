"""The standard's linear quantisation, and its integer products."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from numpy.lib.array_utils import normalize_axis_index

from onnx2jax.frontends.onnx import windows
from onnx2jax.frontends.onnx.domains import microsoft, op
from onnx2jax.frontends.onnx.quantized import quantized
from onnx2jax.frontends.onnx.tensors import dtype_of
from onnx2jax.graph.dtypes import is_float, is_integer
from onnx2jax.numerics.preparation import Prepared, preparation
from onnx2jax.numerics.quantized import linear as numerics
from onnx2jax.numerics.quantized.bits import in_groups, regroup
from onnx2jax.numerics.quantized.linear import Codes, Factor, Quantized, centered, exact, rearranged
from onnx2jax.numerics.quantized.packed_matrix import packed
from onnx2jax.numerics.spatial import channels


@quantized(microsoft, "QuantizeLinear", twin_at=1)
@quantized(op, "QuantizeLinear", since=10, twin_at=1)
def quantize_linear(
    x: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Codes:
    dtype = dtype_of(output_dtype) if output_dtype else getattr(zero_point, "dtype", jnp.uint8)
    if zero_point is not None and zero_point.dtype != dtype:
        raise ValueError(f"output_dtype is {dtype}, but the zero point is {zero_point.dtype}")
    working = dtype_of(precision) if precision else _arithmetic_type(scale)
    steps = x.astype(working) / spread(scale, x, axis, block_size).astype(working)
    zero_point = None if zero_point is None else spread(zero_point, x, axis, block_size)
    return numerics.to_codes(steps, zero_point, dtype, bool(saturate))


def as_factor(x: Quantized, scale: Array, zero_point: Array | None = None, **how: Any) -> Any:
    """DequantizeLinear for a product's factor. Integers in blocks down the columns stay packed."""
    block, is_matrix = how.get("block_size"), not isinstance(x, Codes) and x.ndim == scale.ndim == 2
    if not (block and is_matrix and how.get("axis") in (0, -2) and is_float(scale)):
        return dequantize_linear(x, scale, zero_point, **how)
    like, codes = jax.eval_shape(partial(dequantize_linear, **how), x, scale, zero_point), exact(x)
    is_narrow = is_integer(codes) and codes.dtype.itemsize == 1
    if not is_narrow or scale.size == 1 or scale.dtype != like.dtype:
        return dequantize_linear(x, scale, zero_point, **how)
    info = jnp.iinfo(codes.dtype)

    def unsigned(x: Array) -> Array:
        return (x.T.astype(jnp.int32) - info.min).astype(jnp.uint8)

    blocks = in_groups(unsigned(codes), len(scale), block)
    data = regroup(blocks, info.bits, 8, -(-block * info.bits // 8))
    if zero_point is None and info.min == 0:
        zero_point = jnp.zeros(scale.shape, jnp.uint8)
    zeros = None if zero_point is None else unsigned(jnp.broadcast_to(zero_point, scale.shape))
    return packed(data, scale.T, zeros, rows=len(codes), bits=info.bits, block=block)


@quantized(microsoft, "DequantizeLinear", codes=["x"])
@quantized(op, "DequantizeLinear", since=10, codes=["x"])
def dequantize_linear(
    x: Quantized,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Array:
    dtype = dtype_of(output_dtype) if output_dtype else _arithmetic_type(scale)
    zero_point = None if zero_point is None else spread(zero_point, exact(x), axis, block_size)
    y = numerics.dequantize(x, spread(scale, exact(x), axis, block_size), zero_point)
    return y.astype(dtype)


def _arithmetic_type(scale: Array) -> Any:
    """The scale's own type, unless that is an integer or a bare exponent."""
    return scale.dtype if is_float(scale) and scale.dtype.itemsize > 1 else jnp.float32


def spread(p: Array, x: Array, axis: int, block_size: int = 0) -> Array:
    """Lines up scales or zero points with `x`: one in all, for each index, or for each block."""
    if p.size == 1:
        return p.reshape(())
    axis = normalize_axis_index(axis, x.ndim)
    if block_size and p.ndim == x.ndim:
        return numerics.repeat_blocks(p, block_size, axis, x.shape[axis])
    if block_size or p.shape != (x.shape[axis],):
        raise ValueError(
            f"a scale or zero point of shape {list(p.shape)} suits neither axis {axis} nor "
            f"block_size {block_size}"
        )
    return p.reshape(-1, *[1] * (x.ndim - axis - 1))


@quantized(op, "DynamicQuantizeLinear", since=11, twin_at=3)
def dynamic_quantize_linear(x: Array) -> tuple[Array, ...]:
    codes, scale, zero_point = numerics.quantize_dynamically(x)
    return codes.exact, scale, zero_point, codes.twin


@preparation
def integer_matrix(b: Quantized, *, transB: int = 0) -> Factor | Quantized:
    """Integer codes as a product's `Factor`. QLinearMatMul's 8-bit floats stay as they are."""
    b = rearranged(jnp.transpose, b) if transB else b
    return b if is_float(exact(b)) else Factor.of(b, -min(exact(b).ndim, 2))


integer_product = partial(quantized, codes=["a", "b"], prepare={"b": integer_matrix})


@integer_product(op, "MatMulInteger", since=10, twin_at=1)
def matmul_integer(
    a: Quantized, b: Any, a_zero_point: Array | None = None, b_zero_point: Array | None = None
) -> Codes:
    # As in NumPy, a vector is a matrix whose extra axis does not show in the result.
    b = integer_matrix(b)
    extra = [axis for axis, x in [(-2, exact(a)), (-1, b.signed)] if x.ndim == 1]
    a = rearranged(jnp.atleast_2d, a)
    b = jax.tree.map(lambda x: x[..., None], b) if -1 in extra else b
    a_zero_point = None if a_zero_point is None else _by_row(a_zero_point)
    y = numerics.matmul(a, a_zero_point, b, b_zero_point)
    return rearranged(lambda y: y.squeeze(extra), y)


def _by_row(p: Array) -> Array:
    return p.reshape(()) if p.size == 1 else p[:, None] if p.ndim == 1 else p


def scale_of_product(a_scale: Array, b_scale: Array) -> Array:
    """The scale of a matrix product, from scales by row and by column."""
    b_scale = b_scale.reshape(()) if b_scale.size == 1 else b_scale
    return _by_row(a_scale).astype(jnp.float32) * b_scale.astype(jnp.float32)


def requantized(sums: Array, scale: Array, y_scale: Array, y_zero_point: Array) -> Codes:
    """The codes of an integer product's result, from its sums and their scale."""
    steps = sums * (scale / _by_row(y_scale).astype(scale.dtype))
    return numerics.to_codes(steps, _by_row(y_zero_point), y_zero_point.dtype)


@integer_product(op, "QLinearMatMul", since=10, twin_at=1, exact=True)
def qlinear_matmul(
    a: Quantized,
    a_scale: Array,
    a_zero_point: Array,
    b: Quantized,
    b_scale: Array,
    b_zero_point: Array,
    y_scale: Array,
    y_zero_point: Array,
) -> Codes:
    factor = integer_matrix(b)
    if not isinstance(factor, Factor):
        sums = centered(a, _by_row(a_zero_point)) @ centered(factor, b_zero_point)
    elif is_float(exact(a)):
        sums = centered(a, _by_row(a_zero_point)) @ factor.centered(b_zero_point)
    else:
        sums = centered(matmul_integer(a, Prepared(factor), a_zero_point, b_zero_point))
    return requantized(sums, scale_of_product(a_scale, b_scale), y_scale, y_zero_point)


@preparation
def _integer_kernel(w: Quantized) -> Factor:
    return Factor.of(rearranged(windows.kernel_last, w), range(exact(w).ndim - 1))


integer_conv = partial(quantized, twin_at=1, prepare={"w": _integer_kernel})


@integer_conv(op, "ConvInteger", since=10, codes=["x", "w"])
def conv_integer(
    x: Quantized,
    w: Quantized,
    x_zero_point: Array | None = None,
    w_zero_point: Array | None = None,
    **window: Any,
) -> Codes:
    y = _convolve(rearranged(channels.channels_last, x), x_zero_point, w, w_zero_point, **window)
    return rearranged(channels.channels_first, y)


@integer_conv(microsoft, "QLinearConv", codes=["x", "w", "b"])
@integer_conv(op, "QLinearConv", since=10, codes=["x", "w", "b"])
def qlinear_conv(
    x: Quantized,
    x_scale: Array,
    x_zero_point: Array,
    w: Quantized,
    w_scale: Array,
    w_zero_point: Array,
    y_scale: Array,
    y_zero_point: Array,
    b: Quantized | None = None,
    *,
    channels_last: int = 0,
    **window: Any,
) -> Codes:
    x = x if channels_last else rearranged(channels.channels_last, x)
    sums = with_bias(_convolve(x, x_zero_point, w, w_zero_point, **window), b)
    y = requantized(sums, scale_of_product(x_scale, w_scale), y_scale, y_zero_point)
    return y if channels_last else rearranged(channels.channels_first, y)


def with_bias(sums: Codes, bias: Quantized | None) -> Array:
    """The sums of an integer product as float32, once an int32 bias is added exactly."""
    if bias is not None:
        sums = Codes(sums.exact + exact(bias), sums.twin + centered(bias))
    return centered(sums)


def _convolve(
    x: Quantized,
    x_zero_point: Array | None,
    w: Quantized,
    w_zero_point: Array | None,
    *,
    group: int = 1,
    **window: Any,
) -> Codes:
    """The integer convolution of channels-last `x` with a kernel in ONNX's layout."""
    if x_zero_point is not None and x_zero_point.size != 1:
        raise ValueError("the input must have a single zero point")
    x_zero_point = None if x_zero_point is None else x_zero_point.reshape(())
    kernel = _integer_kernel(w)
    at = windows.place_window(exact(x).shape[1:-1], kernel.signed.shape[:-2], **window)
    return numerics.convolve(x, x_zero_point, kernel, w_zero_point, groups=group, **at)
