"""Finds where a weight is the matrix of a dense layer, so that a product can be added beside it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from onnx2jax.graph.analysis import cast_type, kind_of
from onnx2jax.graph.dtypes import is_float
from onnx2jax.graph.graph import Graph, Node
from onnx2jax.graph.rewriter import rule_of
from onnx2jax.graph.rule import FactTable

Dims = tuple[int, ...]
Chain = tuple[Node, ...]


class Dense(NamedTuple):
    """How a node multiplies its first input by a matrix. The node may then add a bias."""

    transposed: bool = False  # The matrix arrives as [outputs, inputs].
    x_transposed: bool = False
    scale: float = 1.0
    matrix: int = 1  # The matrix's position among the node's inputs.
    unpacked: tuple[int, int] | None = None  # [inputs, outputs], if the matrix has another shape.
    # If the first input or the result is codes, the positions of its scale and zero point.
    x_grid: tuple[int, ...] = ()
    y_grid: tuple[int, ...] = ()
    flattens: bool = False  # The first input is reshaped to rows of the matrix's depth.
    gives_sums: bool = False  # The inputs are codes, and later nodes apply their scales.


DENSE: FactTable[Callable[[Mapping[str, Any], Dims], Dense | None]] = {}
"""From a node's attributes and the shape of its matrix to how the node is a dense layer."""


class Operand(NamedTuple):
    """A tensor of floats, or of codes with a scale and perhaps a zero point."""

    name: str
    grid: tuple[str, ...] = ()


@dataclass(frozen=True)
class Site:
    """A weight's use in a dense layer: `y` is `scale * x @ matrix` plus terms without it."""

    node: Node
    dense: Dense
    chain: Chain  # The nodes that turn the weight into the node's input.
    x: Operand
    y: Operand
    shape: tuple[int, int]  # [inputs, outputs]
    transposed: bool  # The weight is stored as [outputs, inputs].
    dtype: np.dtype  # The float type that the layer computes in.
    sums: tuple[str, str] | None  # The integer sums and their scale, if `y` is their product.


class Addition(NamedTuple):
    """`x @ down @ up`, to be added to a site's `y`."""

    site: Site
    down: Any
    up: Any


class Repetition(NamedTuple):
    """A node that is no dense layer, to be run again with `change` for `weight`, and added."""

    node: Node
    weight: str
    change: np.ndarray


class Sites:
    """Finds the sites of a graph's weights."""

    def __init__(self, graph: Graph, types: Mapping[str, Any]) -> None:
        """`types` has the shape and dtype of the weights that the graph itself does not hold."""
        self._constants, self._types = graph.weights, {**graph.weights, **types}
        self._producers = {name: node for node in graph.walk() for name in node.writes}
        self._users: dict[str, list[Node]] = defaultdict(list)
        for node in graph.walk():
            for name in dict.fromkeys(node.inputs) if node.rule else ():
                self._users[name].append(node)

    def of(self, weight: str) -> list[Site]:
        return list(self._after(weight, (), self._types[weight].shape, False))

    def _after(self, name: str, chain: Chain, shape: Dims, transposed: bool) -> Iterator[Site]:
        for node in self._users[name]:
            as_dense = DENSE.get(rule_of(node).key)
            if as_dense and (dense := as_dense(node.attributes, shape)):
                is_matrix = node.inputs[dense.matrix : dense.matrix + 1] == (name,)
                if is_matrix and node.inputs.count(name) == 1:
                    yield from self._site(node, dense, chain, shape, transposed)
            elif node.inputs[0] == name and (swaps := self._swaps_axes(node)) is not None:
                after = shape[::-1] if swaps else shape
                yield from self._after(node.outputs[0], (*chain, node), after, transposed != swaps)

    def _swaps_axes(self, node: Node) -> bool | None:
        """True if the node transposes a matrix, False if it copies or decodes one, else `None`."""
        if kind_of(node) in ("identity", "dequantize") or _float_cast(node):
            return False
        if kind_of(node) != "transpose" or not self._constants.keys() >= set(node.inputs[1:]):
            return None
        order = node.attributes.get("perm", (1, 0))
        order = self._constants[node.inputs[1]] if node.inputs[1:] else order
        return {(0, 1): False, (1, 0): True}.get(tuple(int(axis) % 2 for axis in order))  # type: ignore[arg-type]

    def _site(
        self, node: Node, dense: Dense, chain: Chain, shape: Dims, transposed: bool
    ) -> Iterator[Site]:
        shape = dense.unpacked or (shape[::-1] if dense.transposed else shape)
        x, y = (
            Operand(name, tuple(filter(None, (node.inputs[i] for i in grid if node.inputs[i:]))))
            for name, grid in [(node.inputs[0], dense.x_grid), (node.outputs[0], dense.y_grid)]
        )
        path, sums = [*chain, node], None
        if dense.gives_sums:
            source, cast = self._producers.get(x.name), self._only_user(y.name)
            scaling = self._only_user(cast.outputs[0]) if cast and _float_cast(cast) else None
            if not (source and cast and scaling):
                return
            if (kind_of(source), kind_of(scaling)) != ("quantize", "multiply"):
                return
            x, y, path = Operand(source.inputs[0]), Operand(scaling.outputs[0]), [*path, cast]
            sums = cast.outputs[0], scaling.inputs[scaling.inputs[0] == cast.outputs[0]]
            if self._has_more_scales(sums[1], y.name):
                return
        given = (self._types.get(name) for step in path for name in step.inputs)
        floats = [w.dtype for w in given if w is not None and is_float(w) and w.dtype.itemsize > 1]
        casts = list(filter(None, map(_float_cast, path)))
        if len(shape) == 2 and (casts or floats or "dequantize" in map(kind_of, chain)):
            dtype = np.dtype(casts[-1] if casts else floats[0] if floats else np.float32)
            stored = transposed != bool(dense.transposed)
            yield Site(node, dense, chain, x, y, (shape[0], shape[1]), stored, dtype, sums)

    def _has_more_scales(self, scale: str, scaled: str) -> bool:
        """Whether the scales of the two factors are applied one after the other."""
        before, after = self._producers.get(scale), self._only_user(scaled)
        is_product = before is not None and kind_of(before) == "multiply"
        return not is_product and after is not None and kind_of(after) == "multiply"

    def _only_user(self, name: str) -> Node | None:
        return self._users[name][0] if len(self._users[name]) == 1 else None


def _float_cast(node: Node) -> Any:
    """The type that the node casts to, if that is a float of at least 16 bits."""
    dtype = cast_type(node)
    if dtype is None or dtype.kind == "T" or dtype.itemsize == 1:
        return None
    return dtype.type if jnp.issubdtype(dtype, jnp.floating) else None
