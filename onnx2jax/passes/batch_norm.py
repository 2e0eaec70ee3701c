"""Folds an ONNX BatchNormalization into the weights of the convolution before it.

A plain call then does it once. A gradient need not keep the convolution's result, nor sum over it.
"""

import dataclasses

from jax import Array, lax

from onnx2jax.core.graph import Graph, Node
from onnx2jax.core.ordering import prune
from onnx2jax.core.registry import Rule
from onnx2jax.numerics.elementwise import widened
from onnx2jax.numerics.platforms import materialized
from onnx2jax.passes.rewriting import rule_of, use_counts


def fold_batch_norms(graph: Graph) -> Graph:
    counts, nodes = use_counts(graph), []
    for node in graph.nodes:
        conv = graph.producers.get(node.inputs[0]) if _is_inference(node) else None
        if (
            conv
            and conv.operator == "Conv"
            and rule_of(conv).product
            and counts[node.inputs[0]] == 1
        ):
            x, w, b = (*conv.inputs, "")[:3]
            folded = f"{node.outputs[0]} (kernel)", f"{node.outputs[0]} (bias)"
            epsilon = {"epsilon": node.attributes.get("epsilon", 1e-5)}
            fold = dataclasses.replace(node, inputs=(w, b, *node.inputs[1:]), outputs=folded)
            nodes.append(dataclasses.replace(fold, rule=_FOLD, attributes=epsilon))
            nodes.append(dataclasses.replace(conv, inputs=(x, *folded), outputs=node.outputs[:1]))
        else:
            nodes.append(node)
    return graph if len(nodes) == len(graph.nodes) else prune(graph.replace(nodes=tuple(nodes)))


def _is_inference(node: Node) -> bool:
    """A rule of the user's own has no `buffers`."""
    is_ours = node.operator == "BatchNormalization" and bool(rule_of(node).buffers)
    by_channel = node.attributes.get("spatial", 1) and not node.attributes.get("training_mode")
    return is_ours and bool(by_channel) and node.writes == node.outputs[:1]


def _fold(
    w: Array, b: Array | None, scale: Array, bias: Array, mean: Array, var: Array, *, epsilon: float
) -> tuple[Array, Array]:
    factor = widened(scale) * lax.rsqrt(widened(var) + epsilon)
    shift = (-widened(mean) if b is None else widened(b) - mean) * factor + bias
    # As a matrix, since XLA sums slowly over axes of size 1 when it differentiates for `factor`.
    kernel = lax.collapse(w, 1) * factor[:, None]
    kernel, shift = materialized((kernel.astype(w.dtype), shift.astype(w.dtype)))
    return kernel.reshape(w.shape), shift


_FOLD = Rule(_fold)
