"""Finds the arithmetic on positions and masks, which is part of a model's structure."""

import dataclasses
from collections.abc import Collection
from functools import cache, partial

import numpy as np

from onnx2jax.graph.analysis import cast_type, downstream, is_shape_only, kind_of, upstream
from onnx2jax.graph.dtypes import is_float
from onnx2jax.graph.graph import Graph, Node
from onnx2jax.graph.rewriter import rewrite, rule_of

MASK_FILL = 1e4
"""No learnt weight is this negative, but an additive attention mask is."""


def kept_exact(graph: Graph, is_narrowed: bool) -> Graph:
    """The graph with `exact` set on the products that stand for integers or make angles.

    Examples are a product that counts positions, and one of positions and rotary frequencies.
    With a narrow `dtype=`, products of masks are exact too, and those of quantised values are not.
    """
    if not any(rule_of(node).product for node in graph.walk()):
        return graph
    floats = {name for name, x in graph.weights.items() if is_float(x) and x.size > 1}
    wide = counted_tensors(graph, floats) | (_masks(graph) if is_narrowed else set())
    stepped = set() if is_narrowed else _stepped(graph)
    angles, ends = _plain_angles(graph, floats), _before_angles_or_integers(graph)
    exact = cache(partial(dataclasses.replace, exact=True))

    def marked(node: Node) -> list[Node]:
        rule, result = rule_of(node), node.writes[0]
        is_exact = rule.product and (
            result in angles
            or (result in ends and not rule.spatial)
            or not wide.isdisjoint(node.inputs[:2])
            or sum(name in stepped for name in node.inputs) > 1
        )
        return [dataclasses.replace(node, rule=exact(rule)) if is_exact else node]

    return rewrite(graph, marked)


def _masks(graph: Graph) -> set[str]:
    floats = (name for name, x in graph.weights.items() if is_float(x) and 0 < x.size < 2**24)
    masks = (name for name in floats if not graph.weights[name].min() > -MASK_FILL / 1.01)
    return downstream(graph, masks, lambda node: rule_of(node).folds)


def _stepped(graph: Graph) -> set[str]:
    """The floats that are whole numbers of a quantisation's steps."""
    stepped: set[str] = set()
    for node in graph.walk():
        rule = rule_of(node)
        is_moved = (rule.passes_codes or rule.kind == "transpose") and node.inputs[0] in stepped
        if rule.kind == "dequantize" or rule.own_gradient or is_moved:
            stepped.update(node.writes)
    return stepped


def _plain_angles(graph: Graph, floats: Collection[str]) -> set[str]:
    """The tensors that lead to a sine or a cosine, and come from at most one of the `floats`."""
    ends = [name for node in graph.walk() if kind_of(node) == "periodic" for name in node.inputs]
    if not ends:
        return set()
    mixed = downstream(graph, floats, lambda _: True) - sole_weights(graph, floats).keys()
    return upstream(graph, ends, lambda node: node.inputs) - mixed


def _before_angles_or_integers(graph: Graph) -> set[str]:
    """The tensors that reach a sine, a cosine or a cast to integers without meeting other data."""
    found: set[str] = set()
    for node in reversed(list(graph.walk())):
        rule, data = rule_of(node), {x for x in node.inputs if x and x not in graph.weights}
        target = cast_type(node)
        is_end = rule.kind == "periodic" or (target is not None and target.kind in "iu")
        is_step = (rule.elementwise or rule.passes_codes) and not found.isdisjoint(node.writes)
        if is_end or (is_step and len(data) == 1):
            found.update(data)
    return found


def counted_tensors(graph: Graph, floats: Collection[str]) -> set[str]:
    """The tensors that come from shapes, integers and small constants alone."""
    integers = (
        s.name for s in map(graph.spec, graph.inputs) if s.dtype is not None and not is_float(s)
    )
    small = (name for name, x in graph.weights.items() if name not in floats and _is_plain(x))
    counted = {*integers, *small}
    for node in graph.walk():
        is_pure = node.rule and not (node.subgraphs or node.rule.foreign or node.rule.buffers)
        if is_shape_only(node) or (is_pure and counted.issuperset(node.reads)):
            counted.update(node.writes)
    return counted


def _is_plain(x: np.ndarray) -> bool:
    """Whether a weight is a scalar, booleans or wide integers, and so holds no codes."""
    return x.size <= 1 or x.dtype == bool or (x.dtype.kind in "iu" and x.itemsize > 1)


def sole_weights(graph: Graph, floats: Collection[str]) -> dict[str, str]:
    """For each tensor that depends on just one weight among `floats`, that weight.

    The result of a sine or a cosine counts as depending on none.
    """
    source_of = {name: name for name in floats}
    mixed: set[str] = set()
    for node in graph.walk():
        reads = () if is_shape_only(node) else node.reads
        sources = {source_of[name] for name in reads if name in source_of}
        if len(sources) > 1 or not mixed.isdisjoint(reads):
            mixed.update(node.writes)
        elif sources and kind_of(node) != "periodic":
            source_of.update(dict.fromkeys(node.writes, sources.pop()))
    return source_of
