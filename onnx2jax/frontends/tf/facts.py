"""States the facts by which rewrites and analyses know TensorFlow's operators."""

from onnx2jax.frontends.tf import ops  # noqa: F401  Importing the rules registers them.
from onnx2jax.frontends.tf.registry import op
from onnx2jax.graph.dense_sites import DENSE, Dense
from onnx2jax.graph.roles.weights import FILLED
from onnx2jax.graph.runs import ANONYMOUS
from onnx2jax.runtime.interpreter import TAKES_SIZES

op.add_facts("AddN", kind="add")
op.add_facts("Inv Reciprocal", kind="reciprocal")
op.add_facts("Rsqrt", kind="rsqrt")
op.add_facts("LogSoftmax Softmax", kind="softmax")
op.add_facts("MatMul", kind="matmul")
op.add_facts("Cos Sin", kind="periodic")
op.add_to(DENSE, "MatMul", lambda a, _: Dense(a.get("transpose_b"), a.get("transpose_a")))
op.add_to(
    DENSE,
    "BatchMatMul BatchMatMulV2 BatchMatMulV3",
    lambda a, _: Dense(a.get("adj_y"), a.get("adj_x")),
)

op.add_to(
    FILLED,
    """InplaceAdd InplaceSub InplaceUpdate MatrixBandPart TensorScatterAdd TensorScatterMax
    TensorScatterMin TensorScatterSub TensorScatterUpdate""",
    ["x"],
)
op.add_to(FILLED, "Select SelectV2", ["x", "y"])
op.add_to(FILLED, "StatelessWhile While", ["inputs"])
op.add_to(ANONYMOUS, "ConcatV2 Pack Slice StridedSlice", True)
op.add_to(TAKES_SIZES, "Range", ["start", "limit"])

op.add_facts(
    """FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel
    PreventGradient StopGradient""",
    own_gradient=True,
)
