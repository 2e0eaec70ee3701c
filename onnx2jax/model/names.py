"""Finds weights and tensors by their own names, or by those of their nodes."""

import fnmatch
import re
from collections.abc import Collection
from typing import NamedTuple

from onnx2jax.errors import InputError
from onnx2jax.graph.branches import inner_tensors
from onnx2jax.graph.graph import Graph, Node
from onnx2jax.graph.rewriter import is_internal
from onnx2jax.model.graph_options import resolve, tensors_of


class Found(NamedTuple):
    """The names that `Model.find` gives, in the graph's order."""

    weights: list[str]
    tensors: list[str]


def find(graph: Graph, weights: Collection[str], glob: str) -> Found:
    if not isinstance(glob, str):
        raise InputError(f"find takes one pattern, such as '*attn*', not {glob!r}")
    pattern, exact = re.compile(fnmatch.translate(glob)), graph.aliases.get(glob, glob)

    def matches(*names: str) -> bool:
        return any(name in (glob, exact) or pattern.match(name) for name in names if name)

    users = users_of(graph, weights)
    owners = dict.fromkeys(graph.inputs, "") | {n: x.name for n, x in graph.producers.items()}
    nodes = {name: node.name for node in graph.walk() for name in node.writes}
    owners |= {name: nodes[x.names[0]] for name, x in inner_tensors(graph).items()}
    found = Found(
        [name for name, nodes in users.items() if matches(name, *(node.name for node in nodes))],
        [name for name, node in owners.items() if matches(name, node) and not is_internal(name)],
    )
    if not any(found) and not set("*?[") & set(glob):
        names = [*weights, *tensors_of(graph), *owners, *(node.name for node in graph.walk())]
        resolve(graph, "find", glob, dict.fromkeys(names))
    return found


def users_of(graph: Graph, weights: Collection[str]) -> dict[str, list[Node]]:
    """For each weight, the nodes that it passes through until it meets the inputs' data."""
    users: dict[str, list[Node]] = {}
    sources: dict[str, tuple[str, ...]] = dict.fromkeys(graph.weights, ())
    sources |= {name: (name,) for name in weights}
    for node in graph.walk():
        used = tuple(dict.fromkeys(w for name in node.inputs for w in sources.get(name, ())))
        used = () if node.rule and node.rule.shape_only else used
        for name in used:
            users.setdefault(name, []).append(node)
        if all(name in sources for name in node.reads):
            sources.update(dict.fromkeys(node.writes, used))
    return users | {name: [] for name in weights if name not in users}
