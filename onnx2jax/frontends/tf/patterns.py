"""States the facts by which rewrites and analyses know TensorFlow's operators."""

from onnx2jax.frontends.tf import ops as _  # noqa: F401  Importing the rules registers them.
from onnx2jax.frontends.tf.registry import op

op.add_facts("Add AddN AddV2", kind="add")
op.add_facts("Mul", kind="multiply")
op.add_facts("MatMul", kind="matmul")
op.add_facts("Cos Sin", kind="periodic")

op.add_facts(
    """InplaceAdd InplaceSub InplaceUpdate TensorScatterAdd TensorScatterMax TensorScatterMin
    TensorScatterSub TensorScatterUpdate""",
    filled=["x"],
)
op.add_facts("Select SelectV2", filled=["x", "y"])
op.add_facts("StatelessWhile While", filled=["inputs"])

# A quotient that is rounded to a whole number depends on how it was rounded before.
op.add_facts("Bitcast FloorDiv TruncateDiv", typed=True)
