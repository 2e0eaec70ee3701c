"""Lets XLA multiply by a reciprocal wherever the last digit of a quotient cannot matter.

The rules divide exactly, at a cost, since Floor or Equal would make a whole step of that digit.
"""

from collections.abc import Callable
from typing import Any

from jax import Array

from onnx2jax.core.dtypes import is_float
from onnx2jax.core.graph import Graph, Node
from onnx2jax.core.static import is_static, to_device
from onnx2jax.passes.rewriting import Wrapping, map_nodes, rule_of

# The results of these are inexact anyway, as those of all products are.
_INEXACT = {"Erf", "Exp", "Gelu", "GlobalAveragePool", "Sigmoid", "Softmax", "Tanh"}
_CONTINUOUS = {"Add", "AddV2", "Concat", "MaxPool", "Mul", "Relu", "Reshape", "Sub", "Transpose"}


def relax_divisions(graph: Graph) -> Graph:
    exact = set(graph.results)
    for node in reversed(list(graph.walk())):
        rule = rule_of(node)
        exact.update(name for subgraph in node.subgraphs for name in subgraph.outputs)
        is_tolerant = node.op in _CONTINUOUS and exact.isdisjoint(node.writes)
        if not (is_tolerant or node.op in _INEXACT or rule.product or rule.shape_only):
            exact.update(node.inputs)
    relaxed = Wrapping(_relaxed)

    def change(node: Node) -> list[Node]:
        is_division = node.op in ("Div", "RealDiv") and rule_of(node).elementwise
        return [relaxed(node) if is_division and exact.isdisjoint(node.writes) else node]

    return map_nodes(graph, change)


def _relaxed(divide: Callable[..., Array], a: Any, b: Any, **attributes: Any) -> Array:
    return divide(a, b, **attributes) if is_static(a) or not is_float(a) else a / to_device(b)
