"""Finds additive masks: the weights that rule out entries by making them very negative.

A learnt bias may stand in the same place. A mask is told from such a bias by a pattern of values
that no optimiser produces.
"""

from collections.abc import Collection

import jax.numpy as jnp
import numpy as np

from onnx2jax.graph.analysis import fixed_tensors, kind_of, uses
from onnx2jax.graph.dtypes import extremes
from onnx2jax.graph.graph import Graph, Node

_MILDEST_FILL = -100  # Swin masks its windows with this.
_USUAL_FILL = -9000  # BERT's is -10,000, and other biases may have been added to it.
_INFINITE_FILL = -1e9


def masks(graph: Graph, candidates: Collection[str]) -> set[str]:
    """The masks among the `candidates`, which are float weights."""
    deep = [name for name in candidates if extremes(graph.weights[name]).min() <= _MILDEST_FILL]
    # An exporter folds the mask of a batch with no padding into zeros, with one head.
    tables = {n: x for n in candidates if (x := graph.weights[n]).ndim == 4 and x.shape[1] == 1}
    blank = {n for n, x in tables.items() if not (n.endswith(("weight", "bias")) or x.any())}
    if not (deep or blank):
        return set()
    scores, biases = _scores_and_biases(graph)

    def is_mask(name: str) -> bool:
        x = graph.weights[name]
        fill, is_table = float(x.min()), min(x.shape[-2:], default=0) > 1 and x.ndim > 1
        if fill <= max(float(jnp.finfo(x.dtype).min), -1e30):
            return True
        is_zero = x == 0
        if (is_zero | (x == x.min())).all():
            is_placed = name in scores or (is_table and name not in biases)
            return fill <= _INFINITE_FILL or (is_placed and bool(is_zero.any()))
        # A causal mask that was merged with a bias for distances.
        is_shut, is_open = x <= _USUAL_FILL, np.abs(x) < -_USUAL_FILL / 10
        has_gap = is_shut.any() and (is_shut | is_open).all() and is_open.any(-1).all()
        return name in scores and is_table and bool(has_gap) and is_shut.sum() >= x.size / 4

    return {*filter(is_mask, deep), *(blank & scores - biases)}


def _scores_and_biases(graph: Graph) -> tuple[set[str], set[str]]:
    """The tensors that reach a softmax through no layer, and the biases of layers."""
    fixed, layers = fixed_tensors(graph, graph.weights), set[str]()
    for node in graph.walk():
        if node.rule and node.rule.product and not fixed.isdisjoint(node.inputs[:2]):
            layers.update(node.writes)

    def adds_bias(node: Node) -> bool:
        return kind_of(node) == "add" and not layers.isdisjoint(node.inputs)

    scores: set[str] = set()
    biases: set[str] = set()
    for node in reversed(list(graph.walk())):
        if adds_bias(node) or not biases.isdisjoint(fixed.intersection(node.writes)):
            biases.update(node.inputs)
        elif node.rule and node.rule.product:
            scores.update(name for name, _, slot in uses(node) if slot == "attention_bias")
        elif kind_of(node) == "softmax" or not scores.isdisjoint(node.writes):
            scores.update(node.inputs, *(subgraph.outputs for subgraph in node.subgraphs))
    return scores, biases
