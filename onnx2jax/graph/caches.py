"""Follows a language model's cache through the nodes that read and extend it."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from onnx2jax.graph.analysis import downstream
from onnx2jax.graph.graph import Graph, Node
from onnx2jax.graph.rule import FactTable

BRANCH = "use_cache_branch"
"""The input of a merged decoder that is true in all calls but the first."""

WINDOW: FactTable[Callable[[Mapping[str, Any]], int | None]] = {}
"""From a node's attributes to how many tokens its sliding cache holds, if it has one."""

EXTENDS: FactTable[Mapping[int, int]] = {}
"""For an output's position, the position of the input that the output begins with."""

OVERWRITES: FactTable[bool] = {}
"""The rules that can write new tokens into a cache, and leave the old ones where they are."""


def is_overwritten(graph: Graph, past: str, present: str) -> bool:
    """Whether the cache `past` becomes `present` with none of its tokens moved."""

    def keeps_places(node: Node) -> bool:
        rule = node.rule
        return rule is not None and (
            rule.elementwise or rule.kind == "transpose" or rule.key in OVERWRITES
        )

    return present in downstream(graph, [past], keeps_places)


def windows(graph: Graph) -> dict[str, int]:
    """For each input of a node with a sliding cache, how many tokens the cache holds."""
    rules = ((node, WINDOW.get(node.rule.key)) for node in graph.walk() if node.rule)
    sizes = ((node, window(node.attributes)) for node, window in rules if window)
    return {name: size for node, size in sizes if size is not None for name in node.inputs}


def start_of(graph: Graph, name: str) -> str:
    """The earliest tensor that the tensor `name` begins with, in a call that has a cache."""
    while (node := graph.producers.get(name)) and node.rule and name in node.outputs:
        index = node.outputs.index(name)
        source = EXTENDS.get(node.rule.key, {}).get(index, len(node.inputs))
        if node.rule.chooses and node.inputs[:1] == (BRANCH,):
            branch = node.rule.chooses(np.True_, **node.attributes)
            name = start_of(branch, branch.outputs[index])
        elif source < len(node.inputs):
            name = node.inputs[source]
        else:
            break
    return name
