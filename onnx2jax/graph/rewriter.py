"""Rewriting a graph: replacing nodes, redirecting tensors, and wrapping rules."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial, wraps
from typing import Any

from onnx2jax.graph.graph import Graph, Node
from onnx2jax.graph.rule import Rule

Wrapper = Callable[..., Any]
"""`wrapper(function, *inputs, **attributes)` computes a node by means of its rule's function."""


def rewrite(graph: Graph, change: Callable[[Node], Iterable[Node]]) -> Graph:
    """The graph with `change(node)` in place of each node. A node's subgraphs change first."""
    inner = partial(rewrite, change=change)
    nodes = (new for node in graph.nodes for new in change(node.with_subgraphs(inner)))
    return graph.replace(nodes=tuple(nodes))


def redirected(graph: Graph, names: Mapping[str, str]) -> Graph:
    """The graph with every read of a key of `names` redirected to the name that it maps to."""

    def moved(reads: Iterable[str]) -> tuple[str, ...]:
        return tuple(names.get(name, name) for name in reads)

    def change(node: Node) -> Node:
        if names.keys().isdisjoint(node.reads):
            return node
        node = node.with_subgraphs(partial(redirected, names=names))
        return dataclasses.replace(node, inputs=moved(node.inputs))

    specs = {new: dataclasses.replace(graph.spec(old), name=new) for old, new in names.items()}
    return graph.replace(
        nodes=tuple(map(change, graph.nodes)),
        outputs=moved(graph.outputs),
        updates=dict(zip(graph.updates, moved(graph.updates.values()), strict=True)),
        specs={**graph.specs, **specs},
    )


def internal(name: str, purpose: str) -> str:
    """The name of a tensor that a rewrite adds, which users are not shown."""
    return f"{name} (internal: {purpose})"


def is_internal(name: str) -> bool:
    return " (internal: " in name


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


class Wrapping:
    """Gives a node a rule that computes through a wrapper, with the same facts and signature."""

    def __init__(self, wrapper: Wrapper) -> None:
        self._wrapper = wrapper
        self._rules: dict[Rule, Rule] = {}

    def __call__(self, node: Node) -> Node:
        rule = rule_of(node)
        if rule not in self._rules:

            @wraps(rule.function)
            def function(*inputs: Any, **attributes: Any) -> Any:
                count = rule.takes_context
                inner = partial(rule.function, *inputs[:count])
                return self._wrapper(inner, *inputs[count:], **attributes)

            self._rules[rule] = dataclasses.replace(rule, function=function)
        return dataclasses.replace(node, rule=self._rules[rule])
