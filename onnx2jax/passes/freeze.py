"""Splits a graph where the work on weights alone ends, so that this work is done only once."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any

from onnx2jax.graph.graph import Graph, Node
from onnx2jax.graph.order import prune
from onnx2jax.graph.registry import alias
from onnx2jax.graph.rewriter import rewrite, rule_of
from onnx2jax.graph.rule import Rule
from onnx2jax.graph.static import is_host_only
from onnx2jax.numerics.preparation import prepared
from onnx2jax.runtime.context import Setup


def split(graph: Graph, weights: Collection[str], setup: Setup) -> tuple[Graph, Graph]:
    """The part that `weights` and constants decide, and the rest, which captures its outputs."""
    constant = {name for name, x in graph.weights.items() if not is_host_only(x)}
    derived = set(weights)
    early: list[Node] = []
    first_of: dict[Hashable, Node] = {}
    same_as: dict[str, str] = {}

    def is_early(*names: str) -> bool:
        return all(not name or name in constant or name in derived for name in names)

    def do_early(node: Node) -> None:
        # Unrolled loops do the same to one weight many times.
        inputs = tuple(same_as.get(name, name) for name in node.inputs)
        first = first_of.setdefault((node.rule, inputs, node.settings), node)
        same_as.update(zip(node.writes, first.writes, strict=True))
        early.extend([node] if first is node else map(alias, node.writes, first.writes))
        derived.update(node.writes)

    def change(node: Node) -> list[Node]:
        rule = rule_of(node)
        sizes = (name for i, name in enumerate(node.inputs) if rule.slot(i) in rule.static)
        is_pure = not (rule.foreign or rule.sized or rule.on_host(node))
        # An index in a branch or a loop body is out of range only if that part runs.
        may_fault = bool(rule.checks or rule.maybe_static) and node.writes[0] not in graph.producers
        if is_pure and not (rule.takes_context or may_fault) and is_early(*node.inputs):
            if rule.shape_only or derived.isdisjoint(node.inputs):
                early.append(node)
                constant.update(node.writes)
                return [node]
            if derived.isdisjoint(sizes):
                do_early(node)
                return []
        inputs = list(node.inputs)
        for index, step in _preparations(node, setup):
            if is_early(*step.inputs) and step.inputs[0] in derived:
                do_early(step)
                inputs[index] = step.outputs[0]
        return [dataclasses.replace(node, inputs=tuple(inputs))]

    rest = prune(rewrite(graph, change))
    handed_over = tuple(name for name in rest.captures if name in derived)
    return prune(Graph(tuple(early), (), handed_over, graph.weights, narrowed=graph.narrowed)), rest


def _preparations(node: Node, setup: Setup) -> Iterator[tuple[int, Node]]:
    """For each input that the node's rule prepares: its position, and a node that prepares it."""
    rule = rule_of(node)
    named = {rule.slot(index): (index, name) for index, name in enumerate(node.inputs) if name}
    for slot in filter(named.__contains__, rule.prepare):
        index, name = named[slot]
        step = _preparing(rule.prepare[slot], setup.dtype if rule.may_narrow else None)
        _, *others = inspect.signature(rule.prepare[slot]).parameters.values()
        inputs = [named.get(p.name, (0, ""))[1] for p in others if p.kind is not p.KEYWORD_ONLY]
        attributes = {p.name: node.attributes[p.name] for p in others if p.name in node.attributes}
        output = f"{name} (prepared as {slot} of {node.writes[0]})"
        label, op = node.name or node.writes[0], f"{node.op}'s weights"
        yield index, Node(label, op, (name, *inputs), (output,), attributes, step)


@functools.cache
def _preparing(function: Callable[..., Any], dtype: Any) -> Rule:
    def prepare(*inputs: Any, **settings: Any) -> Any:
        return prepared(inputs[0], function(*inputs, **settings), dtype)

    return Rule(prepare, typed=True)
