"""Rewriting a graph: replacing nodes, redirecting tensors, and wrapping rules."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial, wraps
from typing import Any

from onnx2jax.graph.graph import Graph, Node
from onnx2jax.graph.rule import Rule


def rewrite(graph: Graph, change: Callable[[Node], Iterable[Node]]) -> Graph:
    """The graph with `change(node)` in place of each node. A node's subgraphs change first."""
    inner = partial(rewrite, change=change)
    nodes = (new for node in graph.nodes for new in change(node.with_subgraphs(inner)))
    return graph.replace(nodes=tuple(nodes))


def renamed(old: Iterable[str], names: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(names.get(name, name) for name in old)


def redirected(graph: Graph, names: Mapping[str, str]) -> Graph:
    """The graph with every read of a key of `names` redirected to the name that it maps to."""

    def change(node: Node) -> Node:
        if names.keys().isdisjoint(node.reads):
            return node
        node = node.with_subgraphs(partial(redirected, names=names))
        return dataclasses.replace(node, inputs=renamed(node.inputs, names))

    specs = {new: dataclasses.replace(graph.spec(old), name=new) for old, new in names.items()}
    return graph.replace(
        nodes=tuple(map(change, graph.nodes)),
        outputs=renamed(graph.outputs, names),
        updates={weight: names.get(name, name) for weight, name in graph.updates.items()},
        specs={**graph.specs, **specs},
    )


def internal(name: str, purpose: str) -> str:
    """The name of a tensor that a rewrite adds, which users are not shown."""
    return f"{name} (internal: {purpose})"


def is_internal(name: str) -> bool:
    return " (internal: " in name


def absent(name: str, reason: str) -> str:
    """The name of a tensor that has no value, which tells users why."""
    return f"'{name}', which is {reason}"


def is_absent(name: str) -> bool:
    return "', which is " in name


def rule_of(node: Node) -> Rule:
    assert node.rule is not None
    return node.rule


def use_counts(graph: Graph) -> Counter[str]:
    """How many nodes and results need each tensor's values."""
    counts = Counter(graph.results)
    for node in graph.walk():
        counts.update(() if rule_of(node).shape_only else set(node.inputs))
        counts.update(name for subgraph in node.subgraphs for name in subgraph.outputs)
    return counts


def wrapping(wrapper: Callable[..., Any]) -> Callable[[Node], Node]:
    """A function that makes a node compute `wrapper(function, *inputs, **attributes)`.

    Here `function` is that of the node's rule. The new rule keeps the facts and the signature.
    """

    @cache
    def wrapped(rule: Rule) -> Rule:
        @wraps(rule.function)
        def function(*inputs: Any, **attributes: Any) -> Any:
            count = rule.takes_context
            return wrapper(partial(rule.function, *inputs[:count]), *inputs[count:], **attributes)

        return dataclasses.replace(rule, function=function)

    return lambda node: dataclasses.replace(node, rule=wrapped(rule_of(node)))
