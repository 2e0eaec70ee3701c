"""Adds the nodes for Assert and CheckNumerics, which run although nothing reads their results."""

from collections.abc import Sequence

import numpy as np

from onnx2jax.errors import printable
from onnx2jax.frontends.tf.parsing.operations import Operation
from onnx2jax.frontends.tf.scope import DOMAIN, Scope, Value
from onnx2jax.graph.dtypes import STRING
from onnx2jax.graph.graph import Node
from onnx2jax.graph.rule import Rule
from onnx2jax.graph.static import Tensor
from onnx2jax.jax_support.faults import escaped, require

MAX_TEXT = 500


def add_assert(scope: Scope, operation: Operation, args: Sequence[Value]) -> list[Value]:
    """Adds an Assert whose message is the constant text in its data. Other data is left out."""
    if scope.store.is_loading:
        return []
    constants = (scope.store.weights.get(scope.read(x)) for x in args[1:])
    texts = [text for x in constants if x is not None and x.dtype == STRING for text in x.flat]
    text = " ".join(" ".join(texts[:MAX_TEXT]).split())[:MAX_TEXT]
    name, token = operation.name, scope.token(operation.name)
    node = Node(name, "Assert", (scope.read(args[0]),), (token,), {"text": text}, _ASSERT, DOMAIN)
    scope.nodes.append(node)
    scope.tokens.append(token)
    return []


def add_check_numerics(scope: Scope, operation: Operation, args: Sequence[Value]) -> list[Value]:
    results = scope.add(operation.name, operation.op, args, 1, **operation.attributes)
    scope.tokens.append(scope.join(operation.name, results))
    return results


def _assert(condition: Tensor, *, text: str) -> Tensor:
    require(condition, f"the assertion failed{': ' * bool(text)}{escaped(printable(text))}")
    return np.True_


_ASSERT = Rule(_assert, maybe_static=["condition"])
