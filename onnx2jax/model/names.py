"""Finds weights and tensors by their own names, or by those of their nodes and layers."""

import fnmatch
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple, NoReturn

from onnx2jax.errors import InputError, nearest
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
    chosen = {node for node in graph.walk() if matches(*_names_of(node))}
    owners = {**dict.fromkeys(graph.inputs), **graph.producers}
    nodes = {name: node for node in graph.walk() for name in node.writes}
    owners |= {name: nodes[x.names[0]] for name, x in inner_tensors(graph).items()}
    found = Found(
        [name for name, nodes in users.items() if matches(name) or chosen.intersection(nodes)],
        [n for n, node in owners.items() if (matches(n) or node in chosen) and not is_internal(n)],
    )
    if not any(found) and not is_pattern(glob):
        names = [*weights, *tensors_of(graph), *owners, *_all_names(graph)]
        resolve(graph, "find", glob, dict.fromkeys(names))
    return found


def is_pattern(glob: str) -> bool:
    return not set("*?[").isdisjoint(glob)


def chosen_weights(
    graph: Graph, option: str, names: Iterable[str], weights: Collection[str]
) -> list[str]:
    """The names, with the weights that `find` gives in place of each pattern or layer."""
    found: list[str] = []
    for name in names:
        is_group = graph.aliases.get(name, name) not in weights and _is_group(graph, name)
        matches = find(graph, weights, name).weights if is_group else [name]
        found += matches or _refuse(graph, option, name, "weight")
    return found


def chosen_taps(graph: Graph, weights: Collection[str], names: Iterable[str]) -> list[str]:
    """The names, with the tensors that `find` gives in place of each pattern or layer."""
    found: list[str] = []
    for name in names:
        own = graph.aliases.get(name, name)
        is_main = own in graph.producers or own in tensors_of(graph, weights)
        if is_main or own in (inner := inner_tensors(graph)) or not _is_group(graph, name):
            found.append(name)
        else:
            one_sided = {n for n, x in inner.items() if len(x.names) < len(x.choice.subgraphs)}
            matches = [n for n in find(graph, weights, name).tensors if n not in one_sided]
            found += matches or _refuse(graph, "taps", name, "tensor")
    return list(dict.fromkeys(found))


def _is_group(graph: Graph, name: str) -> bool:
    return is_pattern(name) or any(name in _layers_of(node) for node in graph.walk())


def _refuse(graph: Graph, option: str, glob: str, kind: str) -> NoReturn:
    close = nearest(glob, _all_names(graph))
    raise InputError(f"{option} finds no {kind} for '{glob}'. The closest layers are {close}")


def _layers_of(node: Node) -> Iterator[str]:
    """The full name of each layer that the node is in."""
    return accumulate(node.layer.split(".") if node.path else (), "{}.{}".format)


def _names_of(node: Node) -> tuple[str, ...]:
    return node.name, *_layers_of(node)


def _all_names(graph: Graph) -> Collection[str]:
    return dict.fromkeys(name for node in graph.walk() for name in _names_of(node) if name)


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
