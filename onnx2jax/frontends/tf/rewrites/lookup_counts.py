"""Rewrites that let the counts of Keras's lookups fit inside `jax.jit`."""

import dataclasses

import numpy as np

from onnx2jax.graph.dtypes import is_integer
from onnx2jax.graph.graph import Graph, Node
from onnx2jax.graph.registry import alias
from onnx2jax.graph.rewriter import rewrite
from onnx2jax.graph.rule import Rule

_SIZE_OF_WHERE = Rule(
    lambda x, *, out_type=np.int32: ((x != 0).sum(dtype=out_type) * x.ndim).astype(out_type),
    folds=True,
)


def with_plain_counts(graph: Graph) -> Graph:
    """Replaces `size(where(x))`, where it is only compared, by a sum that has a static shape."""
    nodes = list(graph.walk())
    masks = {node.outputs[0]: node.inputs for node in nodes if node.op == "Where" and node.outputs}
    used_otherwise = {name for node in nodes if node.op != "Equal" for name in node.inputs}

    def change(node: Node) -> list[Node]:
        is_count = node.op == "Size" and len(node.inputs) == 1 and node.inputs[0] in masks
        if not is_count or not used_otherwise.isdisjoint(node.outputs):
            return [node]
        return [dataclasses.replace(node, inputs=masks[node.inputs[0]], rule=_SIZE_OF_WHERE)]

    return rewrite(graph, change) if masks else graph


def with_fixed_bins(graph: Graph) -> Graph:
    """Replaces a number of bins `min(most, max(least, n))` by `most`, if `least >= most`."""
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
