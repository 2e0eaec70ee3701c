"""The rule and the attributes of a Flex operator, which is one of TensorFlow's."""

from typing import Any

from google.protobuf.message import DecodeError

from onnx2jax.frontends.shared.registry import TENSORFLOW
from onnx2jax.frontends.tf import facts as _  # noqa: F401  Importing it registers the rules.
from onnx2jax.frontends.tf import protos
from onnx2jax.frontends.tf.parsing.parser import Parser
from onnx2jax.frontends.tflite import custom_options
from onnx2jax.frontends.tflite.schema import Operator
from onnx2jax.graph.registry import IDENTITY
from onnx2jax.graph.rule import Rule

_PREFIX = "Flex"


def is_flex(operator: Operator) -> bool:
    return operator.is_custom and operator.op.startswith(_PREFIX)


def rule_of(operator: Operator) -> Rule | None:
    if not is_flex(operator):
        return None
    name = operator.op.removeprefix(_PREFIX)
    return IDENTITY if name == "Identity" else TENSORFLOW.find(name)


def attributes(operator: Operator) -> dict[str, Any]:
    """All the attributes of the TensorFlow node. Options that hold none raise `ValueError`."""
    try:
        node = protos.parse("NodeDef", custom_options.node_def(operator.options["custom_options"]))
    except DecodeError:
        raise ValueError("its options hold no node") from None
    return Parser(protos.parse("MetaGraphDef"), {}).attributes(node, "")
