"""Keeps the assertions that a graph's results wait for, without changing the rest of the graph."""

import dataclasses
from collections.abc import Mapping
from functools import partial

import numpy as np

from onnx2jax.errors import warn
from onnx2jax.graph.assertion_tokens import AFTER, after, is_token, joined
from onnx2jax.graph.graph import Graph, Node
from onnx2jax.graph.order import prune
from onnx2jax.graph.rewriter import redirected, renamed, rewrite
from onnx2jax.graph.rule import Rule
from onnx2jax.graph.static import Value
from onnx2jax.graph.validation import unsupported_operators
from onnx2jax.runtime.context import Context, Pause


def with_assertions(graph: Graph) -> Graph:
    """The graph with each result reading the tokens that it waits for. The inputs stay the same."""
    if not graph.waits:
        return graph
    graph = _isolated(graph)
    tokens = {name: sorted(graph.waits.get(name, ())) for name in graph.outputs}
    of_all = sorted(set().union(*tokens.values()))

    def waiting(node: Node) -> list[Node]:
        own = sorted({token for name in node.writes for token in tokens.get(name, ())})
        given = [i for i, name in enumerate(node.inputs) if name]
        if not (own and given):
            return [node]
        # The node keeps the result's name, and the passes still find its weights.
        index = min(given, key=lambda i: node.inputs[i] in graph.weights)
        wait = after(node.writes[0], node.inputs[index], own)
        inputs = (*node.inputs[:index], *wait.outputs, *node.inputs[index + 1 :])
        return [wait, dataclasses.replace(node, inputs=inputs)]

    updates = {name: after(name, value, of_all) for name, value in graph.updates.items()}
    return graph.replace(
        nodes=(*(new for node in graph.nodes for new in waiting(node)), *updates.values()),
        updates={name: node.outputs[0] for name, node in updates.items()},
    )


def without_assertions(graph: Graph) -> Graph:
    """The graph without its assertions, and without the weights that only assertions need."""
    if not graph.waits:
        return graph

    def change(node: Node) -> list[Node]:
        return [joined(node.writes[0], ())] if all(map(is_token, node.writes)) else [node]

    sources = {node.outputs[0]: node.inputs[0] for node in graph.walk() if node.rule is AFTER}
    return prune(rewrite(redirected(graph, sources), change))


def _isolated(graph: Graph) -> Graph:
    """The graph with each assertion as one node, which also computes what only assertions need."""
    bare = without_assertions(graph)
    needed = {name for node in bare.walk() for name in node.writes if not is_token(name)}
    carried = {name for node in graph.walk() for inner in node.subgraphs for name in inner.inputs}
    available = {*needed, *carried, *graph.inputs, *graph.weights}
    private: dict[str, Node] = {}

    def change(node: Node) -> list[Node]:
        if not needed.isdisjoint(node.writes):
            return [node]
        private.update((name, node) for name in node.writes if not is_token(name))
        token = next(filter(is_token, node.writes), None)
        if token is None or all(map(is_token, node.reads)):
            return [node]
        check = _own_graph(node, token, private)
        if not all(name in available or is_token(name) for name in check.captures):
            return [joined(token, ())]  # The user has cut off the part that it checks.
        if unknown := unsupported_operators(check):
            warn(f"the assertion of {node} is left out: there is no rule for {', '.join(unknown)}")
            return [joined(token, ())]
        return [Node(node.name, "Assertion", (), (token,), {"check": check}, _ASSERTION)]

    return rewrite(graph, change)


def _own_graph(node: Node, token: str, private: Mapping[str, Node]) -> Graph:
    """A graph of renamed copies of the node and of the `private` nodes that it needs."""
    found, stack = {node: None}, list(node.reads)
    while stack:
        if (producer := private.get(stack.pop())) and producer not in found:
            found[producer] = None
            stack += producer.reads
    graph = prune(Graph(tuple(found), (), (token,)))
    own = {name for x in graph.walk() for name in x.writes}
    own.update(name for x in graph.walk() for inner in x.subgraphs for name in inner.inputs)
    return _copy(graph, {name: f"{token}/{name}" for name in own})


def _copy(graph: Graph, names: Mapping[str, str]) -> Graph:
    def copy(node: Node) -> Node:
        inputs, outputs = renamed(node.inputs, names), renamed(node.outputs, names)
        node = node.with_subgraphs(partial(_copy, names=names))
        return dataclasses.replace(node, inputs=inputs, outputs=outputs)

    nodes = tuple(map(copy, graph.nodes))
    return Graph(nodes, renamed(graph.inputs, names), renamed(graph.outputs, names))


def _run(ctx: Context, *, check: Graph) -> Value:
    try:
        ctx.call(check)
    except Pause as pause:
        if ctx.setup.can_read:
            raise
        warn(f"inside jax.jit, the assertion of node '{ctx.node.name}' is left out: {pause.cause}")
    return np.True_


_ASSERTION = Rule(_run)
