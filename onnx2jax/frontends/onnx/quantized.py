"""Marks the codes, scales and zero points of quantised operators as buffers."""

import inspect
from collections.abc import Callable, Collection
from typing import Any

from onnx2jax.graph.graph import Graph
from onnx2jax.graph.registry import Function, Registry


def quantized(
    registry: Registry, *ops: str, codes: Collection[str] = (), **facts: Any
) -> Callable[[Function], Function]:
    """Registers a rule whose weights are buffers where they are `codes`, scales or zero points."""

    def register(function: Function) -> Function:
        names = inspect.signature(function).parameters
        buffers = [*codes, *(name for name in names if name.endswith(("scale", "zero_point")))]
        return registry(*ops, codes=codes, buffers=buffers, typed=True, **facts)(function)

    return register


def with_scales_as_buffers(graph: Graph) -> Graph:
    """The graph with buffers for the scales that a plain Mul applies to integer products."""
    producers = {name: node for node in graph.walk() for name in node.writes}

    def operands(name: str, *ops: str) -> tuple[str, ...]:
        return producers[name].inputs if name in producers and producers[name].op in ops else ()

    def is_product(name: str) -> bool:
        return any(operands(x, "MatMulInteger", "ConvInteger") for x in operands(name, "Cast"))

    factors = [operands(name, "Mul") for name in producers]
    found = {x for pair in factors if any(map(is_product, pair)) for x in pair if not is_product(x)}
    pending = list(found)
    while pending:
        name = pending.pop()
        sources = {*operands(name, "Mul"), *operands(name, "Cast", "Identity", "Reshape")[:1]}
        pending += sources - found
        found |= sources
    scales = dict.fromkeys(found.intersection(graph.weights), False)
    return graph.replace(trainable={**scales, **graph.trainable}) if scales else graph
