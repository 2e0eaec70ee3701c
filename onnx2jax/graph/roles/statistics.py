"""Finds the means and variances of normalisations that a graph spells out as arithmetic."""

from typing import NamedTuple

import numpy as np

from onnx2jax.graph.analysis import kind_of, only_rearranges
from onnx2jax.graph.dtypes import is_float
from onnx2jax.graph.graph import Graph, Node

Powers = dict[str, float]
"""A product of powers of weights, up to scalars. `gain / sqrt(v + 0.001)` has 1 and -0.5."""

_EXPONENTS = {"negate": 1, "reciprocal": -1, "sqrt": 0.5, "rsqrt": -0.5}


class _Centred(NamedTuple):
    """Data less a mean, and what it has been multiplied by since."""

    mean: str
    factor: Powers


def batch_statistics(graph: Graph) -> set[str]:
    """The means and variances in `(x - mean) * s` and in `x * s + (offset - mean * s)`.

    Here `s` is `1 / sqrt(variance + epsilon)`, perhaps times a learnt gain.
    """
    powers = _powers(graph)
    factors = [found for node in graph.walk() if (found := _factor(node, powers)[1])]
    variances = {name for factor in factors for name, n in factor.items() if n == -0.5}
    scaling = {name for factor in factors for name in factor}
    means = {x.mean for x in _centred(graph, powers).values() if -0.5 in x.factor.values()}
    for node in graph.walk():
        terms = node.inputs if kind_of(node) in ("add", "subtract") else ()
        for term in (powers[name] for name in terms if name in powers):
            is_subtracted = kind_of(node) == "subtract" and not scaling.isdisjoint(term)
            if is_subtracted or not variances.isdisjoint(term):
                means |= term.keys() - scaling
    return means | variances


def folded_statistics(graph: Graph) -> set[str]:
    """The means and deviations in `(x - mean) / deviation`, as folded constants leave them.

    Where the division has become a product, a layer or a bias must follow. A result that is squared
    does not count, since it is the distance from a learnt centre.
    """
    powers = _powers(graph)
    centred, squared, followed = _centred(graph, powers), set[str](), set[str]()
    for node in graph.walk():
        kind, is_layer = kind_of(node), node.rule and node.rule.product
        if kind == "power" or (kind == "multiply" and len(node.reads) == 1):
            squared.update(node.inputs)
        elif is_layer or (kind == "add" and any(map(powers.get, node.inputs))):
            followed.update(node.inputs)
    found: set[str] = set()
    for name, (mean, factor) in centred.items():
        deviations = [weight for weight, n in factor.items() if n < 0]
        if factor and name not in squared and (deviations or name in followed):
            # Of two factors in a row, only the last is a gain.
            found |= {mean, *(deviations or list(factor)[:-1])}
    return found


def _is_copy(node: Node) -> bool:
    """Whether the node gives its first input in another shape or type."""
    rule = node.rule
    if rule is None or rule.kind == "identity" or rule.casts_to or rule.own_gradient:
        return rule is not None
    return not rule.elementwise and (only_rearranges(node) or (rule.folds and rule.typed))


def _powers(graph: Graph) -> dict[str, Powers]:
    """The powers of each tensor that comes from weights alone: empty if it is no such product."""
    floats = {name: x for name, x in graph.weights.items() if is_float(x)}
    powers: dict[str, Powers] = {name: {} for name in graph.weights}
    powers |= {name: {name: 1} for name, x in floats.items() if x.ndim}
    scalars = {name: x for name, x in graph.weights.items() if x.size == 1}

    def combined(node: Node) -> Powers:
        kind, operands = kind_of(node), [powers[name] for name in node.reads]
        if kind in ("multiply", "divide"):
            last = powers[node.inputs[-1]]
            return _product(operands[0], last, -1 if kind == "divide" else 1)
        if kind in _EXPONENTS:
            return _product({}, operands[0], _EXPONENTS[kind])
        if kind == "power":
            stated = scalars.get(node.inputs[-1], np.zeros(()))
            exponent = stated if node.inputs[1:] else np.array(2.0)
            return _product({}, operands[0], exponent.item() if is_float(exponent) else 0)
        # An epsilon is added, or is a lower bound.
        large = [name for name in node.reads if name not in scalars]
        if node.rule and node.rule.elementwise and len(large) <= 1 < len(operands):
            return powers[large[0]] if large else operands[0] or operands[-1]
        return {}

    for node in graph.walk():
        if not (node.inputs and node.writes) or node.inputs[0] not in powers:
            continue
        if _is_copy(node):
            powers[node.writes[0]] = powers[node.inputs[0]]
            if node.inputs[0] in scalars:
                scalars[node.writes[0]] = scalars[node.inputs[0]]
        elif not node.subgraphs and all(name in powers for name in node.inputs):
            powers[node.writes[0]] = combined(node)
        elif all(name in powers for name in node.reads):
            powers[node.writes[0]] = {}
    return powers


def _product(a: Powers, b: Powers, exponent: float) -> Powers:
    """`a * b ** exponent`."""
    return {name: n for name in a | b if (n := a.get(name, 0) + exponent * b.get(name, 0))}


def _factor(node: Node, powers: dict[str, Powers]) -> tuple[str, Powers | None]:
    """The data and its factor, if the node multiplies or divides data by weights."""
    if kind_of(node) in ("multiply", "divide") and len(node.inputs) == 2:
        x, w = node.inputs
        if x not in powers and w in powers:
            return x, _product({}, powers[w], -1 if kind_of(node) == "divide" else 1)
        if kind_of(node) == "multiply" and x in powers and w not in powers:
            return w, powers[x]
    return "", None


def _centred(graph: Graph, powers: dict[str, Powers]) -> dict[str, _Centred]:
    """The tensors that are data less a weight, perhaps multiplied by further weights."""
    centred: dict[str, _Centred] = {}
    negated = {name for node in graph.walk() if kind_of(node) == "negate" for name in node.writes}
    for node in graph.walk():
        if not (node.inputs and node.writes) or node.writes[0] in powers:
            continue
        first, last, (x, factor) = node.inputs[0], node.inputs[-1], _factor(node, powers)
        subtracts = kind_of(node) == ("add" if last in negated else "subtract")
        if subtracts and list(powers.get(last, {}).values()) == [1]:
            centred[node.writes[0]] = _Centred(next(iter(powers[last])), {})
        elif x in centred and factor is not None:
            mean, earlier = centred[x]
            centred[node.writes[0]] = _Centred(mean, _product(earlier, factor, 1))
        elif first in centred and _is_copy(node):
            centred[node.writes[0]] = centred[first]
    return centred
