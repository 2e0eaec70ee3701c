"""Rewrites of a graph for speed. Each is optional: the graph means the same without it."""

from collections.abc import Mapping

import jax

from onnx2jax.core.graph import Graph


def optimise(graph: Graph, weights: Mapping[str, jax.ShapeDtypeStruct], dtype: str | None) -> Graph:
    return graph
