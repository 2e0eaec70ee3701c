"""Keras's lookups mask a token by the largest int64, which no bin holds. Any large one will do."""

import dataclasses

import numpy as np

from onnx2jax.core.dtypes import saturate
from onnx2jax.core.graph import Graph, Node
from onnx2jax.core.rule import Rule

_COUNTS = ("Bincount", "DenseBincount", "RaggedBincount", "OneHot")
_SATURATE = Rule(saturate, folds=True, maybe_static=["x"])


def with_narrow_sentinels(graph: Graph) -> Graph:
    """Lets such a number fit 32 bits, if it is only counted and so reaches no result itself."""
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
