"""Keeps tensors channels-last from one convolution to the next.

A spatial rule moves the channels to the end and back. When the nodes between two such rules do the
same, every move stands next to its inverse, and XLA removes both.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from numpy.lib.array_utils import normalize_axis_index

from onnx2jax.graph.graph import Graph, Node
from onnx2jax.graph.rewriter import rewrite, rule_of, wrapping
from onnx2jax.numerics.spatial.channels import channels_first, channels_last, with_channels_last


def keep_channels_last(graph: Graph) -> Graph:
    images: set[str] = set()
    elementwise, along_axis = wrapping(_elementwise), wrapping(_along_axis)

    def change(node: Node) -> list[Node]:
        rule = rule_of(node)
        follows = not images.isdisjoint(node.inputs) and not rule.on_host(node)
        if rule.spatial or (follows and (rule.elementwise or rule.along_axis)):
            images.update(node.writes)
        # Random numbers must not depend on the layout.
        if follows and rule.elementwise and not rule.takes_context:
            return [elementwise(node)]
        return [along_axis(node) if follows and rule.along_axis else node]

    return rewrite(graph, change)


def _elementwise(function: Callable[..., Any], *inputs: Any, **attributes: Any) -> Any:
    return with_channels_last(partial(function, **attributes), *inputs)


def _along_axis(function: Callable[..., Any], *inputs: Any, **attributes: Any) -> Any:
    ranks = {x.ndim for x in inputs if isinstance(x, jax.Array)}
    if len(ranks) != 1 or (rank := ranks.pop()) < 3 or "axis" not in attributes:
        return function(*inputs, **attributes)
    axis = (0, rank - 1, *range(1, rank - 1))[normalize_axis_index(attributes["axis"], rank)]
    moved = [channels_last(x) if isinstance(x, jax.Array) else x for x in inputs]
    return jax.tree.map(channels_first, function(*moved, **attributes | {"axis": axis}))
