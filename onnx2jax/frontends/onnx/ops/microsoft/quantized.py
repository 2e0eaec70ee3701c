"""The 8-bit operators that onnxruntime's quantisers and optimiser write."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from onnx2jax.frontends.onnx.domains import microsoft
from onnx2jax.frontends.onnx.ops import quantization as integers
from onnx2jax.frontends.onnx.ops.microsoft.attention import attend_to_self
from onnx2jax.frontends.onnx.ops.microsoft.fused import embed_layer_normalization, standard
from onnx2jax.frontends.onnx.ops.pool import average_pool, global_average_pool
from onnx2jax.frontends.onnx.ops.quantization import integer_matrix, integer_product, matmul_integer
from onnx2jax.frontends.onnx.ops.rnn import lstm
from onnx2jax.frontends.onnx.quantized import quantized
from onnx2jax.numerics.elementwise import leaky_relu
from onnx2jax.numerics.preparation import Prepared
from onnx2jax.numerics.quantized import linear
from onnx2jax.numerics.quantized.linear import Codes, Quantized, dequantize, exact, quantize
from onnx2jax.numerics.spatial import channels


def _unary(name: str, function: Callable[..., Array]) -> None:
    @quantized(microsoft, name, codes=["x"], twin_at=1)
    def rule(
        x: Quantized,
        x_scale: Array,
        x_zero_point: Array | None,
        y_scale: Array,
        y_zero_point: Array | None = None,
        *,
        channels_last: int = 0,
        **attributes: Any,
    ) -> Codes:
        y = integers.dequantize_linear(x, x_scale, x_zero_point)
        y = function(channels.channels_first(y) if channels_last else y, **attributes)
        y = channels.channels_last(y) if channels_last else y
        return quantize(y, y_scale, y_zero_point, exact(x).dtype)


def _binary(name: str, function: Callable[[Array, Array], Array]) -> None:
    @quantized(microsoft, name, codes=["a", "b"], twin_at=1)
    def rule(
        a: Quantized,
        a_scale: Array,
        a_zero_point: Array | None,
        b: Quantized,
        b_scale: Array,
        b_zero_point: Array | None,
        y_scale: Array,
        y_zero_point: Array | None = None,
    ) -> Codes:
        y = function(dequantize(a, a_scale, a_zero_point), dequantize(b, b_scale, b_zero_point))
        return quantize(y, y_scale, y_zero_point, exact(a).dtype)


_unary("QLinearAveragePool", average_pool)
_unary("QLinearGlobalAveragePool", global_average_pool)
_unary("QLinearLeakyRelu", lambda x, alpha=0.01: leaky_relu(x, alpha))
_unary("QLinearSigmoid", jax.nn.sigmoid)
_unary("QLinearSoftmax", lambda x, opset, axis=-1: standard("Softmax", opset)(x, axis=axis))
_binary("QLinearAdd", jnp.add)
_binary("QLinearMul", jnp.multiply)


@quantized(microsoft, "QLinearConcat", codes=["parts"], twin_at=1)
def qlinear_concat(y_scale: Array, y_zero_point: Array, *parts: Any, axis: int) -> Codes:
    triples = zip(parts[::3], parts[1::3], parts[2::3], strict=True)
    y = jnp.concatenate([dequantize(*triple) for triple in triples], axis)
    return quantize(y, y_scale, y_zero_point, y_zero_point.dtype)


@quantized(microsoft, "QLinearWhere", codes=["a", "b"], twin_at=1)
def qlinear_where(
    condition: Array,
    a: Quantized,
    a_scale: Array,
    a_zero_point: Array,
    b: Quantized,
    b_scale: Array,
    b_zero_point: Array,
    y_scale: Array,
    y_zero_point: Array,
) -> Codes:
    sides = dequantize(a, a_scale, a_zero_point), dequantize(b, b_scale, b_zero_point)
    return quantize(jnp.where(condition, *sides), y_scale, y_zero_point, y_zero_point.dtype)


@integer_product(
    microsoft, "QGemm", codes=["a", "b", "c"], twin_at=lambda n: 1 if any(n.inputs[7:8]) else None
)
def qgemm(
    a: Quantized,
    a_scale: Array,
    a_zero_point: Array,
    b: Quantized,
    b_scale: Array,
    b_zero_point: Array | None = None,
    c: Quantized | None = None,
    y_scale: Array | None = None,
    y_zero_point: Array | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Quantized:
    a = linear.rearranged(jnp.transpose, a) if transA else a
    factor = Prepared(integer_matrix(b, transB=transB))
    sums = integers.with_bias(matmul_integer(a, factor, a_zero_point, b_zero_point), c)
    scale = integers.scale_of_product(alpha * a_scale, b_scale)
    if y_scale is None:
        return sums * scale
    if y_zero_point is None:
        raise ValueError("a result with a scale also needs a zero point")
    return integers.requantized(sums, scale, y_scale, y_zero_point)


@integer_product(microsoft, "MatMulIntegerToFloat", learnt=["bias"])
def matmul_integer_to_float(
    a: Quantized,
    b: Quantized,
    a_scale: Array,
    b_scale: Array,
    a_zero_point: Array | None = None,
    b_zero_point: Array | None = None,
    bias: Array | None = None,
) -> Array:
    sums = linear.centered(matmul_integer(a, b, a_zero_point, b_zero_point))
    y = sums * integers.scale_of_product(a_scale, b_scale)
    return (y if bias is None else y + bias).astype(b_scale.dtype)


@integer_product(microsoft, "DynamicQuantizeMatMul", codes=["b"], learnt=["bias"])
def dynamic_quantize_matmul(
    a: Array,
    b: Quantized,
    b_scale: Array,
    b_zero_point: Array | None = None,
    bias: Array | None = None,
) -> Array:
    codes, scale, zero_point = linear.quantize_dynamically(a)
    return matmul_integer_to_float(codes, b, scale, b_scale, zero_point, b_zero_point, bias)


@quantized(
    microsoft, "QAttention", codes=["x", "w"], learnt=["bias"], prepare={"w": integer_matrix}
)
def qattention(
    x: Quantized,
    w: Quantized,
    bias: Array,
    x_scale: Array,
    w_scale: Array,
    mask: Array | None = None,
    x_zero_point: Array | None = None,
    w_zero_point: Array | None = None,
    past: Array | None = None,
    **attributes: Any,
) -> tuple[Array, ...]:
    qkv = matmul_integer_to_float(x, w, x_scale, w_scale, x_zero_point, w_zero_point, bias)
    return attend_to_self(qkv, mask, past, None, None, **attributes)


@microsoft("QEmbedLayerNormalization", buffers=["quantization"])
def qembed_layer_normalization(
    ids: Array, segment_ids: Array | None, *quantization: Any, epsilon: float = 1e-12
) -> tuple[Array, ...]:
    """EmbedLayerNormalization. `quantization` is five tables, a mask, scales and zero points."""
    triples = zip(quantization[:5], quantization[6:11], quantization[11:], strict=True)
    tables: list[Any] = [None if x is None else dequantize(x, *rest) for x, *rest in triples]
    inputs: list[Any] = [ids, segment_ids, *tables, quantization[5]]
    return embed_layer_normalization(*inputs, epsilon=epsilon)


@dataclass(frozen=True)
class _GateWeights:
    """Stands in for an LSTM's float matrix. A product with it quantises the other operand."""

    codes: Array
    scale: Array
    zero_point: Array
    dtype = jnp.float32

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def __rmatmul__(self, x: Array) -> Array:
        return dynamic_quantize_matmul(x, self.codes, self.scale, self.zero_point)


@microsoft("DynamicQuantizeLSTM", buffers=["w", "r", "quantization"], learnt=["b", "p"])
def dynamic_quantize_lstm(
    x: Array,
    w: Array,
    r: Array,
    b: Array | None,
    lengths: Array | None,
    h: Array | None,
    c: Array | None,
    p: Array | None,
    *quantization: Array,
    **layer: Any,
) -> tuple[Array, ...]:
    parts = (w, *quantization[:2]), (r, *quantization[2:])
    weights: Any = [Prepared(list(map(_GateWeights, *arrays))) for arrays in parts]
    return lstm(x, weights[0], weights[1], b, lengths, h, c, p, **layer)
