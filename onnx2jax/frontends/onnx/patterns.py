"""States the facts by which rewrites and analyses know ONNX's operators."""

from onnx2jax.frontends.onnx import ops as _  # noqa: F401  Importing the rules registers them.
from onnx2jax.frontends.onnx.domains import microsoft, op

op.add_facts("Add", kind="add")
op.add_facts("Mul", kind="multiply")
op.add_facts("MatMul", kind="matmul")
op.add_facts("Cos Sin", kind="periodic")
op.add_facts("Conv", kind="conv")
op.add_facts("BatchNormalization", kind="batch_norm")

op.add_facts("Scatter ScatterElements ScatterND", filled=["x"])
op.add_facts("GRU LSTM RNN", filled=["h", "c"])
op.add_facts("Loop", filled=["init"])
op.add_facts("Where", filled=["x", "y"])

op.add_facts("BitCast CastLike DynamicScale RandomUniformLike", typed=True)
microsoft.add_facts("GroupQueryAttention MultiHeadAttention", product=True)

op.add_facts(
    """DepthToSpace Expand Flatten Gather GatherElements GatherND Identity MaxPool ReduceMax
    ReduceMin Relu Reshape Resize Slice SpaceToDepth Split Squeeze Tile Transpose Unsqueeze""",
    passes_codes=slice(1),
)
op.add_facts("Add Clip Concat Max Min Mul Sub", passes_codes=slice(None))
op.add_facts("Pad", passes_codes=slice(0, 3, 2))
op.add_facts("Where", passes_codes=slice(1, 3))
