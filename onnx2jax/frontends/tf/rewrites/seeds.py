"""Lets `rng=` replace the seeds that a model keeps in variables, as Keras's dropout does."""

import dataclasses

from onnx2jax.frontends.tf.ops.random import RESEED
from onnx2jax.graph.dtypes import is_integer
from onnx2jax.graph.graph import Graph, Node
from onnx2jax.graph.rewriter import rewrite

_SEEDS = ("seed", "key")


def with_seeds_marked(graph: Graph) -> Graph:
    """The graph with a Seed node before each stateless draw whose seed comes from state."""
    if not any(_seed_of(node) is not None for node in graph.walk()):
        return graph
    from_state = {name for name in graph.updates if is_integer(graph.weights[name])}
    _spread(graph, from_state)

    def change(node: Node) -> list[Node]:
        if (index := _seed_of(node)) is None or node.inputs[index] not in from_state:
            return [node]
        seed, name = node.inputs[index], f"{node.writes[0]} (seed)"
        marker = Node(node.name, "Seed", (seed,), (name,), rule=RESEED)
        inputs = (*node.inputs[:index], name, *node.inputs[index + 1 :])
        return [marker, dataclasses.replace(node, inputs=inputs)]

    return rewrite(graph, change)


def _seed_of(node: Node) -> int | None:
    """The position of the seed, if the node is a stateless draw."""
    if not node.rule or not node.op.startswith("Stateless") or "GetKey" in node.op:
        return None
    return next((i for i in range(len(node.inputs)) if node.rule.slot(i) in _SEEDS), None)


def _spread(graph: Graph, found: set[str]) -> None:
    """Adds to `found` the tensors that are computed from its members, other than by drawing."""
    for node in graph.nodes:
        for inner in node.subgraphs:
            pairs = zip(inner.inputs, node.inputs, strict=False)
            found.update(name for name, outer in pairs if outer in found)
            _spread(inner, found)
        if node.subgraphs:
            ends = (zip(node.outputs, inner.outputs, strict=False) for inner in node.subgraphs)
            found.update(name for pairs in ends for name, inner in pairs if inner in found)
        elif _seed_of(node) is None and not (node.rule and node.rule.shape_only):
            found.update(() if found.isdisjoint(node.inputs) else node.writes)
