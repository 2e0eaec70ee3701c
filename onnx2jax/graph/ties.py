"""Finds the matrices that are stored several times, and makes a graph read only the first."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from onnx2jax.graph.dtypes import is_float
from onnx2jax.graph.graph import Graph, Node
from onnx2jax.graph.order import prune
from onnx2jax.graph.registry import alias
from onnx2jax.graph.rewriter import redirected
from onnx2jax.graph.rule import Rule

Ties = Mapping[str, tuple[Any, bool]]
"""For each copy of a matrix: the first one's name, and whether the copy is its transpose."""


def find_copies(arrays: Mapping[Any, Any]) -> dict[Any, tuple[Any, bool]]:
    """The `Ties` among arrays: each float matrix that equals an earlier one, or its transpose.

    A matrix with one value throughout is no copy, since separate layers often start so.
    """
    firsts: dict[Hashable, list[Any]] = {}
    ties = {}
    for name, array in arrays.items():
        if not (is_float(array) and array.size) or sum(size > 1 for size in array.shape) < 2:
            continue
        x = _bits(array)
        sample = x.diagonal() if x.ndim == 2 else x.flat[:64]  # Transposing keeps the diagonal.
        alike = firsts.setdefault((array.dtype, *sorted(x.shape), sample.tobytes()), [])
        ways = ((first, flips) for first in alike for flips in (False, True)[: 1 + (x.ndim == 2)])
        tie = next((w for w in ways if np.array_equal(_bits(arrays[w[0]]), x.T if w[1] else x)), ())
        if not tie:
            alike.append(name)
        elif x.min() != x.max():
            ties[name] = tie
    return ties


def _bits(x: Any) -> np.ndarray:
    return np.asarray(x).view(f"u{x.dtype.itemsize}")


def copies_of(ties: Ties, arrays: Mapping[Any, Any]) -> dict[Any, Any]:
    """The value of each copy whose first matrix is among `arrays`."""
    return {
        name: arrays[first].T if transposed else arrays[first]
        for name, (first, transposed) in ties.items()
        if first in arrays
    }


def tied(graph: Graph, ties: Ties) -> Graph:
    """The graph with each copy computed from the first matrix. `origins` keeps its place."""
    ties = {name: tie for name, tie in ties.items() if name in graph.weights}
    if not ties:
        return graph
    made = [
        Node(name, "Transpose", (first,), (name,), rule=_TRANSPOSE) if flips else alias(name, first)
        for name, (first, flips) in ties.items()
    ]
    equal = {name: first for name, (first, transposed) in ties.items() if not transposed}
    weights = {name: x for name, x in graph.weights.items() if name not in ties}
    graph = graph.replace(
        nodes=(*made, *redirected(graph, equal).nodes),
        weights=weights,
        overridable=graph.overridable - ties.keys(),
    )
    return prune(graph).replace(weights=weights)


def _transposed(x: Any) -> Any:
    return x.T


_TRANSPOSE = Rule(_transposed, folds=True, kind="transpose", passes_codes=slice(1))
