"""Stops XLA from computing a residual stream again in every block.

XLA may copy cheap elementwise work into each user. Where every sum feeds the next, as in a
ResNet, each block would redo those of all the blocks before it.
"""

from collections.abc import Callable
from typing import Any

import jax

from onnx2jax.graph.graph import Graph, Node
from onnx2jax.graph.rewriter import rewrite, rule_of, use_counts, wrapping
from onnx2jax.jax_support.kernel import materialized

LARGE = 4096


def keep_shared_results(graph: Graph) -> Graph:
    counts = use_counts(graph)
    multiplied = {name for node in graph.walk() if rule_of(node).product for name in node.inputs}
    kept = wrapping(_kept)

    def change(node: Node) -> list[Node]:
        is_shared = any(name in multiplied and counts[name] > 1 for name in node.writes)
        return [kept(node) if is_shared and rule_of(node).elementwise else node]

    return rewrite(graph, change)


def _kept(function: Callable[..., Any], *inputs: Any, **attributes: Any) -> Any:
    y = function(*inputs, **attributes)
    if not isinstance(y, jax.Array) or (isinstance(y.size, int) and y.size < LARGE):
        return y
    return materialized(y)
