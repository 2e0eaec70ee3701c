"""Finds the slices whose width does not depend on where they start, such as `x[t : t + 2]`."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from onnx2jax.graph.dtypes import is_integer
from onnx2jax.graph.graph import Graph, Node
from onnx2jax.graph.limits import MAX_RANK
from onnx2jax.graph.rewriter import rewrite

Polynomial = Mapping[tuple[str, ...], int]
"""For each product of tensors, its coefficient."""

_SLICES = "StridedSlice StridedSliceGrad TensorStridedSliceUpdate STRIDED_SLICE FlexStridedSlice"
_SIGNS = {
    **dict.fromkeys(["Add", "AddV2", "ADD"], (1, 1)),
    **dict.fromkeys(["Sub", "SUB"], (1, -1)),
    **dict.fromkeys(["Neg", "NEG"], (-1,)),
    "Identity": (1,),
    "RESHAPE": (1, 0),  # TFLite's converter packs a single bound so.
}
_MAX_TERMS = 8


def with_widths(graph: Graph, replaced: set[str]) -> Graph:
    """The graph with each such slice's widths as an attribute, and their factors as inputs."""
    slices = set(_SLICES.split()) - replaced
    if not any(n.op in slices and {*n.inputs[1:3]} - graph.weights.keys() for n in graph.walk()):
        return graph
    packs = {node.outputs[0]: node.inputs for node in graph.walk() if node.op in ("Pack", "PACK")}
    known = _polynomials(graph)

    def change(node: Node) -> list[Node]:
        if node.op not in slices or len(node.inputs) < 4:
            return [node]
        widths, (begin, end, strides) = {}, node.inputs[1:4]
        if begin in packs and end in packs:
            bounds = list(zip(packs[begin], packs[end], strict=False))
        else:  # The vectors themselves may differ by a known one.
            bounds = [(begin, end)] * min(np.size(graph.weights.get(strides, ())), MAX_RANK)
        for position, names in enumerate(bounds):
            start, stop = (known.get(name, {(name,): 1}) for name in names)
            width = _sum((-1, 1), [start, stop])
            if start.keys() - width.keys() - {()}:
                widths[position] = width
        if not widths:
            return [node]
        factors = sorted({name for width in widths.values() for term in width for name in term})
        listed = tuple(
            (position, tuple((n, *map(factors.index, term)) for term, n in width.items()))
            for position, width in widths.items()
        )
        attributes = {**node.attributes, "widths": listed}
        return [dataclasses.replace(node, inputs=(*node.inputs, *factors), attributes=attributes)]

    return rewrite(graph, change)


def _polynomials(graph: Graph) -> dict[str, Polynomial]:
    """The tensors that are small polynomials of other tensors."""
    changing = {*graph.trainable, *graph.overridable}
    known: dict[str, Polynomial] = {
        name: {(): int(x)}
        for name, x in graph.weights.items()
        if x.ndim == 0 and is_integer(x) and name not in changing
    }
    for node in graph.walk():
        operands = [known.get(name, {(name,): 1}) for name in node.inputs]
        if node.op in _SIGNS and len(operands) == len(_SIGNS[node.op]):
            result = _sum(_SIGNS[node.op], operands)
        elif node.op in ("Mul", "MUL") and len(operands) == 2:
            first, second = operands
            shifted = [{tuple(sorted(a + b)): n for b, n in second.items()} for a in first]
            result = _sum(tuple(first.values()), shifted)
        else:
            continue
        is_small = all(len(term) < _MAX_TERMS and abs(n) < 2**63 for term, n in result.items())
        if is_small and len(result) <= _MAX_TERMS:
            known[node.outputs[0]] = result
    return known


def _sum(weights: tuple[int, ...], parts: Sequence[Polynomial]) -> Polynomial:
    total: Counter[tuple[str, ...]] = Counter()
    for weight, part in zip(weights, parts, strict=True):
        total.update({term: weight * n for term, n in part.items()})
    return {term: n for term, n in total.items() if n}
