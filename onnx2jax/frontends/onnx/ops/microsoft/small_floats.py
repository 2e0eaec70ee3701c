"""onnxruntime's products with weights that are 4-bit or 8-bit floats, scaled in blocks."""

import jax.numpy as jnp
from jax import Array, lax

from onnx2jax.frontends.onnx.domains import microsoft
from onnx2jax.numerics.elementwise import widened
from onnx2jax.numerics.quantized.linear import dequantize, quantize
from onnx2jax.numerics.quantized.row_formats import SmallFloats


@microsoft(
    "MatMulBlockQuantizedFp4Weight",
    buffers=["b", "scales", "overall", "a_scale"],
    learnt=["bias"],
    product=True,
)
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
    return _product(widened(a), b, scales, bias, block_size).astype(a.dtype)


@microsoft(
    "MatMulBlockQuantizedFp8Weight",
    buffers=["b", "scales", "a_scale"],
    learnt=["bias"],
    product=True,
)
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
    return _product(x, b, scales, bias, block_size).astype(a.dtype)


def _product(x: Array, codes: Array, scales: Array, bias: Array | None, block_size: int) -> Array:
    x, codes = lax.optimization_barrier((x, codes))  # Or a loop would hold all layers decoded.
    y = SmallFloats((1, block_size))(x.reshape(-1, x.shape[-1]), scales, codes)
    y = y.reshape(*x.shape[:-1], len(codes))
    return y if bias is None else y + bias
