"""States the facts by which rewrites and analyses know TFLite's operators."""

from onnx2jax.frontends.tflite import ops  # noqa: F401  Importing the rules registers them.
from onnx2jax.frontends.tflite.ops import packed_weights
from onnx2jax.frontends.tflite.registry import op
from onnx2jax.graph.dense_sites import DENSE, Dense
from onnx2jax.graph.roles.weights import FILLED
from onnx2jax.graph.runs import ANONYMOUS
from onnx2jax.passes.freeze import ONLY_PREPARED
from onnx2jax.passes.packed_factors import AS_FACTOR, TAKES_PACKED
from onnx2jax.runtime.interpreter import TAKES_SIZES

op.add_facts("ADD_N", kind="add")
op.add_facts("RSQRT", kind="rsqrt")
op.add_facts("LOG_SOFTMAX SOFTMAX", kind="softmax")
op.add_facts("COS SIN", kind="periodic")
op.add_facts("DEQUANTIZE", kind="dequantize")

op.add_to(DENSE, "BATCH_MATMUL", lambda a, _: Dense(bool(a.get("adj_y")), bool(a.get("adj_x"))))
op.add_to(DENSE, "FULLY_CONNECTED", lambda a, _: Dense(True, flattens=not a.get("keep_num_dims")))

AS_FACTOR[packed_weights.DECODED.key] = packed_weights.FACTOR
ONLY_PREPARED[packed_weights.DECODED.key] = ["scales", "zero_points"]
ANONYMOUS[packed_weights.DECODED.key] = True
op.add_to(TAKES_PACKED, "BATCH_MATMUL EMBEDDING_LOOKUP FULLY_CONNECTED", packed_weights.suits)

op.add_to(FILLED, "DYNAMIC_UPDATE_SLICE SET_ROW", ["x"])
op.add_to(FILLED, "SELECT SELECT_V2", ["x", "y"])
op.add_to(FILLED, "WHILE", ["inputs"])
op.add_to(ANONYMOUS, "PACK SLICE STRIDED_SLICE", True)
op.add_to(TAKES_SIZES, "RANGE", ["start", "limit"])

op.add_facts("DYNAMIC_ROUNDING FAKE_QUANT", own_gradient=True)
op.add_facts(
    """BATCH_TO_SPACE_ND BROADCAST_TO DEPTH_TO_SPACE EXPAND_DIMS GATHER GATHER_ND MIRROR_PAD RESHAPE
    RESIZE_NEAREST_NEIGHBOR REVERSE_SEQUENCE REVERSE_V2 SLICE SPACE_TO_DEPTH SQUEEZE STRIDED_SLICE
    TILE TRANSPOSE""",
    passes_codes=slice(1),
)
