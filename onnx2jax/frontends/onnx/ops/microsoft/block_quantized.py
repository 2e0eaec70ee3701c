"""onnxruntime's operators for weights of a few bits, with a scale for each block."""

import math
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.lib.array_utils import normalize_axis_index

from onnx2jax.frontends.onnx.choices import check_choice
from onnx2jax.frontends.onnx.domains import microsoft
from onnx2jax.graph.dtypes import is_float
from onnx2jax.numerics.elementwise import widened
from onnx2jax.numerics.indices.indexing import require_indices
from onnx2jax.numerics.preparation import preparation
from onnx2jax.numerics.quantized.bits import regroup
from onnx2jax.numerics.quantized.linear import dequantize, quantize, repeat_blocks
from onnx2jax.numerics.quantized.packed_matrix import Packed, packed, product
from onnx2jax.numerics.quantized.row_formats import SmallFloats

_FP4 = np.array([0, 0.0625, 8, 12, 4, 6, 2, 3]) / 12
_NF4 = """-1 -0.6961928 -0.52507305 -0.3949175 -0.28444138 -0.18477343 -0.091050036 0
    0.0795803 0.1609302 0.2461123 0.33791524 0.44070983 0.562617 0.72295684 1"""
_BNB4_VALUES = np.array([[*_FP4, *-_FP4], [*map(float, _NF4.split())]], np.float32)
"""What the codes of bitsandbytes' two types stand for."""

biased_product = partial(microsoft, learnt=["bias"], product=True)


@preparation
def _nbits_matrix(
    b: Array,
    scales: Array,
    zero_points: Array | None = None,
    g_idx: Array | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,  # It allows a less exact product, and does not ask for one.
    weight_prepacked: int = 0,
) -> Array | Packed:
    check_choice("bits", bits, range(2, 9))
    check_choice("weight_prepacked", weight_prepacked, [0])
    if b.size == 0:
        return jnp.zeros((K, N), scales.dtype)
    blocks = -(-K // max(block_size, 1))
    if 8 * b.size != N * blocks * block_size * bits:
        raise ValueError(f"the weights are not {N} rows of {blocks} blocks of {block_size} codes")
    if zero_points is not None and not is_float(zero_points):
        zero_points = regroup(zero_points.reshape(N, -1), 8, bits, blocks)
    if g_idx is not None:
        require_indices(g_idx, blocks, from_end=False)
    zeros = None if zero_points is None else zero_points.reshape(N, blocks)
    data, scales = b.reshape(N, blocks, -1), scales.reshape(N, blocks)
    return packed(data, scales, zeros, g_idx, rows=K, bits=bits, block=block_size)


@biased_product(
    "MatMulNBits", buffers=["b", "scales", "zero_points", "g_idx"], prepare={"b": _nbits_matrix}
)
def matmul_nbits(
    a: Array,
    b: Array,
    scales: Array,
    zero_points: Array | None = None,
    g_idx: Array | None = None,
    bias: Array | None = None,
    **layout: Any,
) -> Array:
    y = product(a, _nbits_matrix(b, scales, zero_points, g_idx, **layout))
    return y if bias is None else y + bias


@preparation
def _bnb4_matrix(
    b: Array,
    absmax: Array,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
) -> Array | Packed:
    check_choice("quant_type", quant_type, (0, 1))
    if absmax.size != -(-N * K // max(block_size, 1)):
        raise ValueError(
            f"{absmax.size} scales do not suit {N * K} codes in blocks of {block_size}"
        )
    block = math.gcd(K, block_size)  # The stored blocks run on from one row into the next.
    codes = jnp.stack([b >> 4, b & 15], -1).ravel()[: N * K].reshape(N, -1, block)
    scales = jnp.repeat(absmax.ravel(), block_size // block)[: N * K // block].reshape(N, -1)
    data, values = regroup(codes, 4, 8, -(-block // 2)), tuple(_BNB4_VALUES[quant_type].tolist())
    matrix = packed(data, scales, rows=K, bits=4, block=block, values=values)
    return matrix if transB else matrix.decoded().T.astype(absmax.dtype)


@microsoft("MatMulBnb4", buffers=["b", "absmax"], product=True, prepare={"b": _bnb4_matrix})
def matmul_bnb4(a: Array, b: Array, absmax: Array, **layout: Any) -> Array:
    return product(a, _bnb4_matrix(b, absmax, **layout))


@biased_product("MatMulBlockQuantizedFp4Weight", buffers=["b", "scales", "overall", "a_scale"])
def matmul_fp4(
    a: Array,
    b: Array,
    scales: Array,
    overall: Array,
    a_scale: Array | None = None,  # The operator's definition gives it no effect.
    bias: Array | None = None,
    *,
    block_size: int = 16,
) -> Array:
    scales = widened(lax.bitcast_convert_type(scales, jnp.float8_e4m3fn)) * overall.reshape(())
    return _decoded_product(widened(a), b, scales, bias, block_size).astype(a.dtype)


@biased_product("MatMulBlockQuantizedFp8Weight", buffers=["b", "scales", "a_scale"])
def matmul_fp8(
    a: Array,
    b: Array,
    scales: Array,
    a_scale: Array | None = None,
    bias: Array | None = None,
    *,
    block_size: int = 128,
) -> Array:
    x = widened(a)
    if a_scale is not None:
        x = dequantize(quantize(x, a_scale, None, jnp.float8_e4m3fn), a_scale)
    return _decoded_product(x, b, scales, bias, block_size).astype(a.dtype)


def _decoded_product(
    x: Array, codes: Array, scales: Array, bias: Array | None, block: int
) -> Array:
    x, codes = lax.optimization_barrier((x, codes))  # Or a loop would hold all layers decoded.
    y = SmallFloats((1, block))(x.reshape(-1, x.shape[-1]), scales, codes)
    y = y.reshape(*x.shape[:-1], len(codes))
    return y if bias is None else y + bias


@microsoft("GatherBlockQuantized", buffers=["data", "scales", "zero_points"])
def gather_block_quantized(
    data: Array,
    indices: Array,
    scales: Array,
    zero_points: Array | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Array:
    """Gathers codes, and decodes only those. By definition, an index out of range gives zeros."""
    axis, blocked = (normalize_axis_index(a, data.ndim) for a in (gather_axis, quantize_axis))
    size, is_packed = data.shape[axis], data.dtype == jnp.uint8
    rows = jnp.where(indices < 0, indices + size, indices).ravel()
    if is_packed:
        check_choice("bits", bits, (2, 4, 8))
        if bits < 8 and axis == data.ndim - 1:
            raise ValueError("it cannot gather along the packed axis")
        if zero_points is None:
            zero_points = jnp.full(scales.shape, 2 ** (bits - 1), jnp.uint8)
        else:
            zero_points = regroup(zero_points, 8, bits, scales.shape[-1])
    codes = jnp.take(data, rows, axis, mode="clip")
    codes = regroup(codes, 8, bits, data.shape[-1] * 8 // bits) if is_packed else codes

    def spread(x: Array) -> Array:
        if axis == blocked:
            return jnp.take(x, rows // (block_size or size), axis, mode="clip")
        x, length = jnp.take(x, rows, axis, mode="clip"), codes.shape[blocked]
        return repeat_blocks(x, block_size or length, blocked, length)

    y = dequantize(codes, spread(scales), None if zero_points is None else spread(zero_points))
    y = jnp.where(lax.broadcast_in_dim((rows >= 0) & (rows < size), y.shape, [axis]), y, 0)
    return y.reshape(*y.shape[:axis], *indices.shape, *y.shape[axis + 1 :]).astype(scales.dtype)
