"""States the facts by which rewrites and analyses know ONNX's operators."""

from collections.abc import Mapping
from typing import Any

from onnx2jax.frontends.onnx.domains import microsoft, op
from onnx2jax.frontends.onnx.ops.quantization import as_factor  # The import registers all rules.
from onnx2jax.graph.caches import EXTENDS, OVERWRITES, WINDOW
from onnx2jax.graph.dense_sites import DENSE, Dense
from onnx2jax.graph.roles.weights import FILLED
from onnx2jax.graph.rule import Rule
from onnx2jax.graph.runs import ANONYMOUS
from onnx2jax.passes.freeze import ONLY_PREPARED
from onnx2jax.passes.packed_factors import AS_FACTOR
from onnx2jax.runtime.interpreter import MAY_BE_TRACED, TAKES_SIZES

op.add_facts("Add", kind="add")
op.add_facts("Sub", kind="subtract")
op.add_facts("Neg", kind="negate")
op.add_facts("Mul", kind="multiply")
op.add_facts("Div", kind="divide")
op.add_facts("Reciprocal", kind="reciprocal")
op.add_facts("Pow", kind="power")
op.add_facts("Sqrt", kind="sqrt")
op.add_facts("LogSoftmax Softmax", kind="softmax")
op.add_facts("MatMul", kind="matmul")
op.add_facts("Cos Sin", kind="periodic")
op.add_facts("Conv", kind="conv")
op.add_facts("BatchNormalization", kind="batch_norm")
op.add_facts("Identity", kind="identity")
op.add_facts("BitCast", kind="bitcast")
op.add_facts("Transpose", kind="transpose")
op.add_facts("DynamicQuantizeLinear", kind="quantize")
for registry in (op, microsoft):
    registry.add_facts("QuantizeLinear", kind="quantize")
    registry.add_facts("DequantizeLinear", kind="dequantize")

op.add_to(FILLED, "Scatter ScatterElements ScatterND Trilu", ["x"])
op.add_to(FILLED, "GRU RNN", ["h"])
op.add_to(FILLED, "LSTM", ["h", "c"])
op.add_to(FILLED, "Loop", ["init"])
op.add_to(FILLED, "Where", ["x", "y"])

op.add_facts("BitCast CastLike DynamicScale RandomUniformLike", typed=True)
microsoft.add_facts("GroupQueryAttention MultiHeadAttention", product=True)

op.add_to(ANONYMOUS, "BatchNormalization Dropout LinearAttention MaxPool Split", True)
op.add_to(TAKES_SIZES, "Range", ["start", "limit"])
microsoft.add_to(MAY_BE_TRACED, "GroupQueryAttention SparseAttention", ["total_length"])
microsoft.add_to(ONLY_PREPARED, "MatMulNBits MatMulBnb4", ["scales", "zero_points", "absmax"])
op.add_to(AS_FACTOR, "DequantizeLinear", Rule(as_factor, typed=True))

microsoft.add_to(
    WINDOW,
    "GroupQueryAttention",
    lambda a: a.get("local_window_size", 0) if a.get("sliding_window_cache") else None,
)
op.add_to(EXTENDS, "Concat Identity", {0: 0})
op.add_to(EXTENDS, "Attention", {1: 4, 2: 5})
microsoft.add_to(EXTENDS, "Attention", {1: 4})
microsoft.add_to(EXTENDS, "GroupQueryAttention", {1: 3, 2: 4})
microsoft.add_to(EXTENDS, "MultiHeadAttention", {1: 6, 2: 7})
op.add_to(OVERWRITES, "ScatterElements ScatterND TensorScatter", True)
microsoft.add_to(OVERWRITES, "GroupQueryAttention", True)

op.add_facts(
    """DepthToSpace Expand Flatten Gather GatherElements GatherND Identity MaxPool ReduceMax
    ReduceMin Relu Reshape Resize Slice SpaceToDepth Split Squeeze Tile Transpose Unsqueeze""",
    passes_codes=slice(1),
)
op.add_facts("Add Clip Concat Max Min Mul Sub", passes_codes=slice(None))
op.add_facts("Pad", passes_codes=slice(0, 3, 2))
op.add_facts("Where", passes_codes=slice(1, 3))


def _gemm(attributes: Mapping[str, Any], _: Any) -> Dense | None:
    if attributes.get("transBatchA") or attributes.get("transBatchB"):
        return None
    get = attributes.get
    return Dense(bool(get("transB")), bool(get("transA")), get("alpha", 1.0))


def _quantized_gemm(attributes: Mapping[str, Any], _: Any) -> Dense | None:
    dense = _gemm(attributes, _)
    return dense and dense._replace(matrix=3, x_grid=(1, 2), y_grid=(7, 8))


def _blocked(attributes: Mapping[str, Any], _: Any) -> Dense:
    shape = attributes["K"], attributes["N"]
    return Dense(unpacked=shape if attributes.get("transB", 1) else shape[::-1])


op.add_to(DENSE, "Gemm MatMul", _gemm)
op.add_to(DENSE, "MatMulInteger", lambda *_: Dense(gives_sums=True))
op.add_to(DENSE, "QLinearMatMul", lambda *_: Dense(matrix=3, x_grid=(1, 2), y_grid=(6, 7)))
microsoft.add_to(DENSE, "DynamicQuantizeMatMul FusedMatMul TransposeMatMul", _gemm)
microsoft.add_to(DENSE, "MatMulIntegerToFloat", lambda *_: Dense(x_grid=(2, 4)))
microsoft.add_to(DENSE, "QGemm", _quantized_gemm)
microsoft.add_to(DENSE, "MatMulBnb4 MatMulNBits", _blocked)
microsoft.add_to(DENSE, "MatMulBlockQuantizedFp8Weight", lambda *_: Dense(transposed=True))
microsoft.add_to(
    DENSE, "MatMulBlockQuantizedFp4Weight", lambda _, b: Dense(unpacked=(2 * b[-1], b[0]))
)
