"""Rewrites that let the counts of Keras's lookups work with 32 bits, and inside `jax.jit`."""

import dataclasses

import numpy as np

from onnx2jax.core.dtypes import is_integer, saturate
from onnx2jax.core.graph import Graph, Node
from onnx2jax.core.registry import alias
from onnx2jax.core.rewriting import rewrite
from onnx2jax.core.rule import Rule

_COUNTS = ("Bincount", "DenseBincount", "RaggedBincount", "OneHot")
_SATURATE = Rule(saturate, folds=True, maybe_static=["x"])


def with_narrow_sentinels(graph: Graph) -> Graph:
    """A masked token is the largest int64. If it is only counted, any number past the bins does."""
    scalars = ((name, x) for name, x in graph.weights.items() if x.shape == ())
    largest = {name for name, x in scalars if x.dtype == np.int64 and x == 2**63 - 1}
    nodes = []
    for node in graph.nodes:
        if node.op == "Identity" and largest.issuperset(node.inputs):
            largest.update(node.outputs)
        if node.op == "SelectV2" and largest & set(node.inputs[1:2]) and _is_counted(graph, node):
            name = f"{node.outputs[0]} (mask)"
            nodes.append(Node(node.name, "Saturate", node.inputs[1:2], (name,), rule=_SATURATE))
            node = dataclasses.replace(node, inputs=(node.inputs[0], name, *node.inputs[2:]))
        nodes.append(node)
    return graph.replace(nodes=tuple(nodes))


def _is_counted(graph: Graph, select: Node) -> bool:
    reached = set(select.outputs)
    for node in graph.nodes:
        stops = node.op in _COUNTS or (node.rule and node.rule.shape_only)
        if not stops and not reached.isdisjoint(node.reads):
            reached.update(node.writes)
    return reached.isdisjoint(graph.results)


def with_fixed_bins(graph: Graph) -> Graph:
    """The number of bins is `min(most, max(least, n))`, where both bounds are often the same."""
    maxima = {node.outputs[0]: node for node in graph.walk() if node.op == "Maximum"}
    changing = {*graph.trainable, *graph.overridable}

    def bound(node: Node) -> np.ndarray | None:
        is_fixed = len(node.inputs) == 2 and node.inputs[0] not in changing
        x = graph.weights.get(node.inputs[0]) if is_fixed else None
        return x if x is not None and x.shape == () and is_integer(x) else None

    sizes = {n.inputs[n.op == "RaggedBincount" :][1:2] for n in graph.walk() if "Bincount" in n.op}

    def change(node: Node) -> list[Node]:
        if node.op == "Minimum" and node.outputs in sizes and (most := bound(node)) is not None:
            least = bound(maxima[node.inputs[1]]) if node.inputs[1] in maxima else None
            if least is not None and least >= most:
                return [alias(node.outputs[0], node.inputs[0])]
        return [node]

    return rewrite(graph, change) if sizes else graph
