"""Finds weights and tensors by their own names, or by those of their nodes and layers."""

import fnmatch
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import accumulate
from typing import Any, NamedTuple, NoReturn

from onnx2jax.errors import InputError, listed, nearest
from onnx2jax.graph import analysis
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
    chosen.update(*(nodes for name, nodes in _later_calls(graph, users) if matches(name)))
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
        if _is_tensor(graph, weights, name) or not _is_group(graph, name):
            found.append(name)
        else:
            inner = inner_tensors(graph)
            one_sided = {n for n, x in inner.items() if len(x.names) < len(x.choice.subgraphs)}
            matches = [n for n in find(graph, weights, name).tensors if n not in one_sided]
            found += matches or _refuse(graph, "taps", name, "tensor")
    return list(dict.fromkeys(found))


def chosen_patches(
    graph: Graph, weights: Collection[str], patches: Mapping[str, Any]
) -> dict[str, Any]:
    """The patches, with the output of each of a layer's calls in place of the layer."""
    found: dict[str, Any] = {}
    for key, patch in patches.items():
        names = [key]
        if not _is_tensor(graph, weights, key) and (nodes := _members(graph).get(key)):
            later = list(_later_calls(graph, users_of(graph, weights)))
            calls = [x for name, x in later if name == key]
            # PyTorch numbers only a node's innermost module, so calls of a block are not apart.
            is_mixed = any(x <= nodes for _, x in later) and calls
            calls = [nodes.union(*calls)] if is_mixed else [nodes, *calls]
            names = [_output_of(graph, weights, key, call) for call in calls]
        if twice := found.keys() & names:
            raise InputError(f"patches names the tensor '{min(twice)}' twice")
        found |= dict.fromkeys(names, patch)
    return found


def _output_of(graph: Graph, weights: Collection[str], layer: str, nodes: set[Node]) -> str:
    """The one tensor that depends on data and leaves the nodes."""
    others = (x for x in graph.walk() if x not in nodes and not (x.rule and x.rule.shape_only))
    graphs = (graph, *(inner for node in graph.walk() for inner in node.subgraphs))
    leaving = set[str]().union(*(x.inputs for x in others), *(x.outputs for x in graphs))
    leaving -= analysis.fixed_tensors(graph, [*graph.weights, *weights])
    public = {name: name for name in graph.producers if not is_internal(name)}
    public |= {own: name for name, x in inner_tensors(graph).items() for own in x.names}
    made = (name for node in graph.walk() if node in nodes for name in node.writes)
    outputs = list(dict.fromkeys(public[n] for n in made if n in leaving and n in public))
    if len(outputs) != 1:
        advice = f"one of {listed([repr(x) for x in outputs], 5)}" if outputs else "a tensor"
        raise InputError(f"the layer '{layer}' has {len(outputs)} outputs to patch; name {advice}")
    return outputs[0]


def _members(graph: Graph) -> dict[str, set[Node]]:
    """The nodes of each layer."""
    members: dict[str, set[Node]] = {}
    for node in graph.walk():
        for layer in _layers_of(node):
            members.setdefault(layer, set()).add(node)
    return members


def _later_calls(graph: Graph, users: Mapping[str, list[Node]]) -> Iterator[tuple[str, set[Node]]]:
    """The nodes of each later call of a module, such as `fc_1`, with the module's name.

    Another module may have such a name too. It then has weights or operators of its own.
    """
    members, applied = _members(graph), dict[Node, set[str]]()
    for name, using in users.items():
        for node in using if not name.startswith("/") else ():  # Each call has its own constants.
            applied.setdefault(node, set()).add(name)

    def weights(layer: str) -> set[str]:
        return {name for node in members[layer] for name in applied.get(node, ())}

    for layer, nodes in members.items():
        first = re.sub(r"_\d+$", "", layer)
        if first == layer or first not in members or not weights(layer) <= weights(first):
            continue
        # PyTorch stores equal weights once, and gives them their own names through an Identity.
        has_own = any(name.startswith(f"{layer}.") for node in nodes for name in node.inputs)
        # Keras numbers different layers in this way too, and PyTorch's names start with a slash.
        is_call = weights(layer) or all(node.name.startswith("/") for node in nodes)
        if is_call and not has_own and {x.op for x in nodes} <= {x.op for x in members[first]}:
            inside = (name for name in members if f"{name}.".startswith(f"{layer}."))
            yield from ((first + name.removeprefix(layer), members[name]) for name in inside)


def _is_tensor(graph: Graph, weights: Collection[str], name: str) -> bool:
    own = graph.aliases.get(name, name)
    is_main = own in graph.producers or own in tensors_of(graph, weights)
    return is_main or own in inner_tensors(graph)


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
