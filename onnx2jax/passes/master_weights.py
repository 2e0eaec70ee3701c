"""Holds 16-bit weights in float32, so that an optimiser's small steps are not rounded away."""

from collections.abc import Mapping

import numpy as np
from jax import Array

from onnx2jax.graph.graph import Graph, Node
from onnx2jax.graph.order import prune
from onnx2jax.graph.rewriter import internal, redirected
from onnx2jax.graph.rule import Rule
from onnx2jax.graph.runs import ANONYMOUS
from onnx2jax.runtime.context import Context


def with_master_weights(graph: Graph, types: Mapping[str, np.dtype]) -> Graph:
    """The graph with float32 weights, which it casts to their `types` in the file.

    With `dtype="float32"` such a cast does not round, and only gives later tensors their types.
    """
    if not types:
        return graph
    weights = {n: np.asarray(x, np.float32) if n in types else x for n, x in graph.weights.items()}
    halves = {name: internal(name, "16 bits") for name in types}
    wide = {name: internal(name, "next value") for name in types if name in graph.updates}
    changed = redirected(graph, halves)
    nodes = (
        *(_cast(name, halves[name], dtype) for name, dtype in types.items()),
        *changed.nodes,
        *(_cast(changed.updates[name], wide[name], np.dtype(np.float32)) for name in wide),
    )
    graph = graph.replace(nodes=nodes, updates={**changed.updates, **wide})
    return prune(graph).replace(weights=weights)


def _cast(source: str, result: str, dtype: np.dtype) -> Node:
    return Node(source, "Cast", (source,), (result,), {"to": dtype.name}, _CAST)


def _converted(ctx: Context, x: Array, *, to: str) -> Array:
    """A cast that takes `ctx`, so that freezing does not prepare a weight from its rounded form."""
    return x.astype(to)


_CAST = Rule(_converted, folds=True, casts_to=lambda attributes: np.dtype(attributes["to"]))
ANONYMOUS[_CAST.key] = True
