"""Finds the fixed frequencies and tables with which a model encodes positions."""

import itertools
from collections import defaultdict
from collections.abc import Collection

import jax.numpy as jnp
import numpy as np

from onnx2jax.graph.graph import Graph
from onnx2jax.graph.positions import counted_tensors, sole_weights


def rotary_weights(graph: Graph, learnable: Collection[str]) -> set[str]:
    """The `learnable` weights that are frequencies of positions, or tables of angles."""
    counted, source_of = counted_tensors(graph, learnable), sole_weights(graph, learnable)
    scaling, ends = set(), defaultdict(set)
    for node in graph.walk():
        rule, source = node.rule, source_of.get(node.writes[0])
        if rule is None or rule.shape_only:
            continue
        if source and (rule.product or rule.kind == "multiply"):
            is_counting = any(x in counted and x not in graph.weights for x in node.inputs)
            scaling.update([source] * _are_frequencies(graph.weights[source], is_counting))
        if source is None or rule.kind == "periodic":
            for name in node.reads:
                ends[source_of.get(name)].add(rule.kind)
    found = {name for name in scaling if ends[name] == {"periodic"}}
    return found - set(map(source_of.get, graph.results)) | _angle_tables(graph, learnable)


def _are_frequencies(w: np.ndarray, is_counting: bool) -> bool:
    """Whether a weight is a vector that scales counted positions, or that is an ordered series."""
    if w.size != max(w.shape, default=1):
        return False
    # Positions that are not counted look like any float input, so then the values must tell.
    if is_counting or w.size < 3 or not w.min() > 0:
        return is_counting
    # Tuning may sort a few entries by chance, but neither many nor into a geometric series.
    steps = np.diff(np.log(w.ravel().astype(np.float64)))
    is_geometric = np.ptp(steps) < max(4 * float(jnp.finfo(w.dtype).eps), 1e-4)
    return bool(abs(np.sign(steps).mean()) == 1 and (is_geometric or w.size >= 32))


def _angle_tables(graph: Graph, learnable: Collection[str]) -> set[str]:
    """The weights that pair up as the cosines and sines of the positions from 0 on."""

    def starts_with(value: int) -> list[str]:
        tables = ((name, np.squeeze(graph.weights[name])) for name in learnable)
        return [n for n, x in tables if x.ndim == 2 and (x[0] == value).all() and x[1].any()]

    def is_pair(cos: np.ndarray, sin: np.ndarray) -> bool:
        return cos.shape == sin.shape and np.allclose(np.hypot(cos, sin, dtype=float), 1, 2e-2)

    pairs = itertools.product(starts_with(1), starts_with(0))
    return {x for a, b in pairs if is_pair(graph.weights[a], graph.weights[b]) for x in (a, b)}
