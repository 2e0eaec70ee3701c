"""Makes the batch norms that use the batch's statistics advance their running ones."""

import dataclasses
import math
from collections.abc import Callable, Mapping

import jax.numpy as jnp
from jax import Array, lax

from onnx2jax.graph.analysis import cast_type, kind_of
from onnx2jax.graph.graph import Graph, Node
from onnx2jax.graph.rewriter import internal
from onnx2jax.graph.roles.weights import uses_of
from onnx2jax.graph.rule import Rule
from onnx2jax.jax_support.faults import require
from onnx2jax.numerics.elementwise import widened
from onnx2jax.numerics.normalization import moments

Latest = dict[str, str]
"""For each statistic that has advanced, the tensor with its newest value."""


def with_running_statistics(graph: Graph, refuse: Callable[[str], None]) -> Graph:
    """The graph with `updates` for those statistics. `refuse` is told why some can have none."""
    stored = _stored_statistics(graph, refuse)

    def advanced(graph: Graph, latest: Latest) -> Graph:
        nodes = []
        for node in graph.nodes:
            if names := stored.get(node):
                inputs = node.inputs[0], *(latest.get(name, name) for name in names)
                outputs = tuple(internal(name, f"after {node.writes[0]}") for name in names)
                momentum = {"momentum": node.attributes.get("momentum", 0.9)}
                step = dataclasses.replace(node, inputs=inputs, outputs=outputs, rule=_ADVANCE)
                nodes.append(dataclasses.replace(step, attributes=momentum))
                latest.update(zip(names, outputs, strict=True))
            inner = [n for subgraph in node.subgraphs for n in subgraph.walk() if n in stored]
            if inner and node.rule and node.rule.chooses:
                node = through_branches(node, sorted({x for n in inner for x in stored[n]}), latest)
            elif inner:
                refuse(f"step cannot advance the statistics of {inner[0]} inside the loop {node}")
            nodes.append(node)
        return graph.replace(nodes=tuple(nodes))

    def through_branches(node: Node, names: list[str], latest: Latest) -> Node:
        def with_statistics(branch: Graph) -> Graph:
            branch = advanced(branch, own := dict(latest))
            outputs = *branch.outputs[: len(node.outputs)], *(own.get(x, x) for x in names)
            return branch.replace(outputs=outputs)

        changed = node.with_subgraphs(with_statistics)
        latest.update({name: internal(name, f"after {node.writes[0]}") for name in names})
        return dataclasses.replace(
            changed, outputs=(*node.outputs, *map(latest.__getitem__, names))
        )

    if not stored:
        return graph
    graph = advanced(graph, updates := dict(graph.updates))
    return graph.replace(updates=updates)


def _stored_statistics(graph: Graph, refuse: Callable[[str], None]) -> dict[Node, tuple[str, ...]]:
    """For each batch norm in training, the weights that are its running mean and variance."""
    norms = [node for node in graph.walk() if kind_of(node) == "batch_norm" and _trains(node)]
    if not norms:
        return {}
    producers, used_as = {n: node for node in graph.walk() for n in node.writes}, uses_of(graph)
    found = {node: tuple(_origin(name, producers) for name in node.inputs[3:5]) for node in norms}
    # A layer that is called twice has the same pair twice.
    owned = [name for names in set(found.values()) for name in names]
    for node, names in list(found.items()):
        own = (n for n in names if owned.count(n) == 1 and "learnt" not in used_as[n])
        if len(graph.weights.keys() & own) == 2:
            continue
        del found[node]
        if set(names).isdisjoint(graph.inputs):  # Else the caller keeps them.
            refuse(
                f"step cannot advance the statistics of {node}, since they are computed, or shared "
                f"with other layers. Export the model without merging equal weights"
            )
    return found


def _trains(node: Node) -> bool:
    by_outputs = any(node.outputs[1:]) and not node.attributes.get("is_test")
    return bool(node.attributes.get("training_mode", by_outputs))


def _origin(name: str, producers: Mapping[str, Node]) -> str:
    """The tensor that `name` is a copy or a cast of."""
    while (node := producers.get(name)) and (kind_of(node) == "identity" or cast_type(node)):
        name = node.inputs[0]
    return name


def _advance(x: Array, mean: Array, variance: Array, *, momentum: float) -> tuple[Array, ...]:
    """The next running statistics. As in PyTorch, the batch's variance counts without bias."""
    axes = 0, *range(1 + mean.ndim, x.ndim)
    count = math.prod(x.shape[axis] for axis in axes)
    count = count if isinstance(count, int) else jnp.asarray(count)
    require(count > 1, "its statistics need more than one value for each channel")
    centre, spread = (p.reshape(mean.shape) for p in moments(lax.stop_gradient(x), axes))
    pairs = (mean, centre), (variance, spread * count / (count - 1))
    return tuple(
        (widened(old) * momentum + new * (1 - momentum)).astype(old.dtype) for old, new in pairs
    )


_ADVANCE = Rule(_advance, buffers=["mean", "variance"])
