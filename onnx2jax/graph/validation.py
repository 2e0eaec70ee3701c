"""Checks before tracing that each node fits a rule, and that JAX has each input's type."""

from collections import Counter

from onnx2jax.errors import ModelError, UnsupportedError
from onnx2jax.graph.analysis import flowing_tensors
from onnx2jax.graph.dtypes import check_supported
from onnx2jax.graph.graph import Graph
from onnx2jax.graph.rewriter import rule_of


def unsupported_operators(graph: Graph) -> Counter[str]:
    return Counter(node.operator for node in graph.walk() if node.rule is None)


def validate(graph: Graph) -> None:
    if unknown := unsupported_operators(graph):
        first = next(node for node in graph.walk() if node.rule is None)
        counts = ", ".join(f"{op} ({n} node{'s' * (n > 1)})" for op, n in sorted(unknown.items()))
        raise UnsupportedError(
            f"unsupported operators: {counts}. The first is {first}. Give each a lowering with "
            f"rules={{('{first.domain}', '{first.op}'): function}}, or cut the graph around them "
            f"with outputs= or inputs="
        )
    seen = set()
    for node in graph.walk():
        rule = rule_of(node)
        usage = (rule, len(node.inputs), *node.attributes)
        if usage not in seen:
            seen.add(usage)
            try:
                rule.signature.bind(*[None] * rule.takes_context, *node.inputs, **node.attributes)
            except TypeError as error:
                raise ModelError(f"{node} has wrong inputs or attributes: {error}") from None
    for name in sorted(flowing_tensors(graph).intersection(graph.inputs)):
        check_supported(graph.spec(name).dtype)
