"""Finds the arithmetic on positions and masks, which is part of a model's structure."""

import dataclasses
from collections.abc import Collection

import numpy as np

from onnx2jax.core.analysis import kind_of
from onnx2jax.core.dtypes import is_float
from onnx2jax.core.graph import Graph, Node
from onnx2jax.core.rewriting import rewrite, rule_of

MASK_FILL = 1e4
"""No learnt weight is this negative, but an additive attention mask is."""


def is_mask(x: np.ndarray) -> bool:
    return is_float(x) and x.size > 0 and not x.min() > -MASK_FILL / 1.01


def kept_wide(graph: Graph) -> Graph:
    """Spares the products of angles, positions and masks, which no narrow float could hold."""
    floats = {name for name, x in graph.weights.items() if is_float(x) and x.size > 1}
    counted, source_of = counted_tensors(graph, floats), sole_weights(graph, floats)
    masks = {name for name, x in graph.weights.items() if x.size < 2**24 and is_mask(x)}
    angles: set[str] = set()
    for node in graph.walk():
        if (
            node.rule
            and node.rule.folds
            and not _is_shape(node)
            and masks.intersection(node.inputs)
        ):
            masks.update(node.writes)
    for node in reversed(list(graph.walk())):
        if kind_of(node) == "periodic" or not angles.isdisjoint(node.writes):
            angles.update(() if _is_shape(node) else node.inputs)

    def spared(node: Node) -> list[Node]:
        rule, is_angle = rule_of(node), node.writes[0] in angles and node.writes[0] in source_of
        if rule.product and (is_angle or any(x in masks or x in counted for x in node.inputs[:2])):
            return [dataclasses.replace(node, rule=dataclasses.replace(rule, product=False))]
        return [node]

    return rewrite(graph, spared)


def _is_shape(node: Node) -> bool:
    return bool(node.rule and node.rule.shape_only)


def counted_tensors(graph: Graph, floats: Collection[str]) -> set[str]:
    """The tensors that come from shapes, integers and small constants alone."""
    integers = (
        s.name for s in map(graph.spec, graph.inputs) if s.dtype is not None and not is_float(s)
    )
    small = (name for name, x in graph.weights.items() if name not in floats and _is_plain(x))
    counted = {*integers, *small}
    for node in graph.walk():
        is_pure = node.rule and not (node.subgraphs or node.rule.foreign or node.rule.buffers)
        if _is_shape(node) or (is_pure and counted.issuperset(node.reads)):
            counted.update(node.writes)
    return counted


def _is_plain(x: np.ndarray) -> bool:
    """Not the codes of a quantised weight."""
    return x.size <= 1 or x.dtype == bool or (x.dtype.kind in "iu" and x.itemsize > 1)


def sole_weights(graph: Graph, floats: Collection[str]) -> dict[str, str]:
    """For each tensor that comes from just one of the float weights, up to a sine, that weight."""
    source_of = {name: name for name in floats}
    mixed: set[str] = set()
    for node in graph.walk():
        reads = () if _is_shape(node) else node.reads
        sources = {source_of[name] for name in reads if name in source_of}
        if len(sources) > 1 or not mixed.isdisjoint(reads):
            mixed.update(node.writes)
        elif sources and kind_of(node) != "periodic":
            source_of.update(dict.fromkeys(node.writes, sources.pop()))
    return source_of
