"""Folds a batch normalisation into the weights of the convolution before it.

A frozen model folds once. A gradient need not keep the convolution's result, nor sum over it.
"""

import dataclasses

from jax import Array, lax

from onnx2jax.graph.graph import Graph, Node
from onnx2jax.graph.order import prune
from onnx2jax.graph.rewriter import rewrite, rule_of, use_counts
from onnx2jax.graph.rule import Rule
from onnx2jax.jax_support.kernel import materialized
from onnx2jax.numerics.elementwise import widened


def fold_batch_norms(graph: Graph) -> Graph:
    counts = use_counts(graph)
    convs = {node.writes[0]: node for node in graph.walk() if rule_of(node).kind == "conv"}

    def change(node: Node) -> list[Node]:
        if not _is_inference(node) or node.inputs[0] not in convs or counts[node.inputs[0]] > 1:
            return [node]
        conv, result = convs[node.inputs[0]], node.outputs[0]
        x, w, b = (*conv.inputs, "")[:3]
        folded = f"{result} (kernel)", f"{result} (bias)"
        epsilon = {"epsilon": node.attributes.get("epsilon", 1e-5)}
        return [
            Node(node.name, "FoldBatchNorm", (w, b, *node.inputs[1:]), folded, epsilon, _FOLD),
            dataclasses.replace(conv, inputs=(x, *folded), outputs=(result,)),
        ]

    return prune(rewrite(graph, change)) if convs else graph


def _is_inference(node: Node) -> bool:
    by_channel = node.attributes.get("spatial", 1) and not node.attributes.get("training_mode")
    return rule_of(node).kind == "batch_norm" and by_channel and node.writes == node.outputs[:1]


def _fold(
    w: Array, b: Array | None, scale: Array, bias: Array, mean: Array, var: Array, *, epsilon: float
) -> tuple[Array, Array]:
    factor = widened(scale) * lax.rsqrt(widened(var) + epsilon)
    shift = (-widened(mean) if b is None else widened(b) - mean) * factor + bias
    # As a matrix, since XLA sums slowly over axes of size 1 when it differentiates for `factor`.
    matrix = lax.collapse(w, 1) * factor[:, None]
    matrix, shift = materialized((matrix.astype(w.dtype), shift.astype(w.dtype)))
    return matrix.reshape(w.shape), shift


_FOLD = Rule(_fold)
