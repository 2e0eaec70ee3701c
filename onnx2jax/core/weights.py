"""Sorts a graph's weights into params, buffers and constants, by how the graph uses them."""

from collections import defaultdict
from collections.abc import Collection
from typing import Literal

import jax.numpy as jnp
import numpy as np

from onnx2jax.core.analysis import uses
from onnx2jax.core.dtypes import STRING, fits, is_float
from onnx2jax.core.graph import Graph, Node
from onnx2jax.core.static import SMALL

Role = Literal["param", "buffer", "constant"]
Use = Literal["buffer", "learnt", "setting", "operand"]

MASK_FILL = 1e4
"""No learnt weight is this negative, but an additive attention mask is."""


def roles(graph: Graph, shape_arithmetic: Collection[str]) -> dict[str, Role]:
    used_as = _uses(graph)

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
        if x.dtype.itemsize == 1 or ("learnt" not in used_as[name] and _is_mask(x)):
            return "buffer"
        return "param"

    return {name: role(name, x) for name, x in graph.weights.items()}


def _is_mask(x: np.ndarray) -> bool:
    return is_float(x) and not x.min() > -MASK_FILL / 1.01


def _uses(graph: Graph) -> dict[str, set[Use]]:
    """How each weight is used, looking through the nodes that only reshape or cast it."""
    nodes = list(graph.walk())
    producers = {name: node for node in nodes for name in node.writes}
    used_as: dict[str, set[Use]] = defaultdict(set)

    def is_bias(node: Node) -> bool:
        """Whether the node adds to a product that has one output feature."""
        products = [producers[name] for name in node.inputs if name in producers]
        weights = [graph.weights.get(p.inputs[-1]) for p in products if p.op == "MatMul"]
        return node.op.startswith("Add") and any(
            w is not None and w.shape[-1:] == (1,) for w in weights
        )

    for node in reversed(nodes):
        inherited = set().union(*(used_as[name] for name in node.writes)) & {"buffer", "learnt"}
        for index, (name, rule, slot) in enumerate(uses(node)):
            if slot in rule.buffers:
                used_as[name].add("buffer")
            elif slot in rule.learnt or rule.product or is_bias(node):
                used_as[name].add("learnt")
            elif slot in rule.static or slot in rule.maybe_static:
                used_as[name].add("setting")
            else:
                used_as[name].add("operand")
            others = map(rule.slot, range(1, len(node.inputs)))
            if index == 0 and rule.folds and all(other in rule.static for other in others):
                used_as[name] |= inherited
    return used_as
