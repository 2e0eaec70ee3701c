"""Sorts a graph's weights into params, buffers and constants, by how the graph uses them."""

import re
from collections import defaultdict
from collections.abc import Collection
from typing import Literal

import jax.numpy as jnp
import numpy as np

from onnx2jax.graph.analysis import kind_of, only_rearranges, uses
from onnx2jax.graph.dtypes import STRING, fits, is_fill, is_float
from onnx2jax.graph.graph import Graph, Node
from onnx2jax.graph.roles.masks import masks
from onnx2jax.graph.roles.rotary import rotary_weights
from onnx2jax.graph.roles.statistics import batch_statistics, folded_statistics
from onnx2jax.graph.rule import FactTable
from onnx2jax.graph.static import SMALL

Role = Literal["param", "fixed", "buffer", "constant"]
"""A "fixed" weight is a buffer that would be a param but for `trainable=`."""

Use = Literal["buffer", "learnt", "setting", "operand"]

LEARNT: FactTable[Collection[str]] = {}
"""Inputs whose weights are learnt even with one element. If a product names none, all are."""

FILLED: FactTable[Collection[str]] = {}
"""Inputs where a weight with one value throughout is a mere filling, and is not learnt."""

_OF_PYTORCH = re.compile(r"^val_\d|^onnx::|/Constant(_\d+)?_output|weight\.\d+$|running_mean")


def roles(graph: Graph, shape_arithmetic: Collection[str]) -> dict[str, Role]:
    """The role of each weight. The weights in `shape_arithmetic` are constants."""
    used_as = uses_of(graph)

    def role(name: str, x: np.ndarray) -> Role:
        if name in graph.trainable or name in graph.updates:
            return "param" if graph.trainable.get(name) and is_float(x) else "buffer"
        if x.dtype == STRING or name in shape_arithmetic or x.size == 0 or not fits(x):
            return "constant"
        if "buffer" in used_as[name]:
            return "buffer"
        if x.size <= SMALL and used_as[name] == {"setting"}:
            return "constant"
        if not jnp.issubdtype(x.dtype, jnp.inexact):
            return "constant" if x.size <= SMALL else "buffer"
        if x.size == 1 and (x.ndim == 0 or "learnt" not in used_as[name]):
            return "constant"
        return "buffer" if x.dtype.itemsize == 1 else "param"

    found = {name: role(name, x) for name, x in graph.weights.items()}
    params = {name for name, x in graph.weights.items() if found[name] == "param" and is_float(x)}
    unlayered = {name for name in params if "learnt" not in used_as[name]}
    structure = params & (batch_statistics(graph) | folded_statistics(graph))
    structure |= params & _absent_gains(graph)
    structure |= masks(graph, unlayered)
    structure |= {*rotary_weights(graph, params - structure), *_fillings(graph, params)}
    return found | dict.fromkeys(structure - graph.trainable.keys(), "buffer")


def _absent_gains(graph: Graph) -> set[str]:
    """The ones and zeros that PyTorch gives a norm with no weight and no bias, and a group norm.

    Only their names tell them from those of a layer that has not been trained yet.
    """
    found: set[str] = set()
    for node in (x for x in graph.walk() if kind_of(x) in ("batch_norm", "instance_norm")):
        names = node.inputs[1:3]
        is_of_pytorch = any(map(_OF_PYTORCH.search, node.inputs[1:4]))
        is_unnamed = not any(name.endswith(("weight", "bias")) for name in names)
        if is_of_pytorch and is_unnamed and graph.weights.keys() >= {*names}:
            scale, bias = map(graph.weights.__getitem__, names)
            found.update(names if (scale == 1).all() and not bias.any() else ())
    return found


def _fillings(graph: Graph, params: Collection[str]) -> list[str]:
    """The weights with one value throughout that only fill what a node then overwrites or skips."""
    used_otherwise = set(graph.results)
    for node in reversed(list(graph.walk())):
        used_otherwise.update(name for subgraph in node.subgraphs for name in subgraph.outputs)
        is_passed_on = used_otherwise.isdisjoint(node.writes) and only_rearranges(node)
        for name, rule, slot in uses(node):
            if not (slot in FILLED.get(rule.key, ()) or rule.shape_only or is_passed_on):
                used_otherwise.add(name)
    return [name for name in params if name not in used_otherwise and is_fill(graph.weights[name])]


def uses_of(graph: Graph) -> dict[str, set[Use]]:
    """How each weight is used, looking through the nodes that only reshape or cast it."""
    nodes = list(graph.walk())
    producers = {name: node for node in nodes for name in node.writes}
    used_as: dict[str, set[Use]] = defaultdict(set)

    def is_bias(node: Node) -> bool:
        """Whether the node adds to a product that has one output feature."""
        before = [producers[name] for name in node.inputs if name in producers]
        factors = (name for p in before if kind_of(p) == "matmul" for name in p.inputs[1:])
        shapes = (graph.weights[name].shape for name in factors if name in graph.weights)
        return kind_of(node) == "add" and any(shape[-1:] == (1,) for shape in shapes)

    for node in reversed(nodes):
        inherited = set().union(*(used_as[name] for name in node.writes)) & {"buffer", "learnt"}
        for index, (name, rule, slot) in enumerate(uses(node)):
            learnt = LEARNT.get(rule.key, ())
            if slot in rule.buffers:
                used_as[name].add("buffer")
            elif slot in learnt or (rule.product and not learnt) or is_bias(node):
                used_as[name].add("learnt")
            elif slot in rule.static or slot in rule.maybe_static:
                used_as[name].add("setting")
            else:
                used_as[name].add("operand")
            if index == 0 and only_rearranges(node):
                used_as[name] |= inherited
    return used_as
