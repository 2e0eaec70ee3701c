"""Splits a graph where the work on weights alone ends, so that this work is done only once."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from typing import Any

from onnx2jax.graph.dtypes import Types, is_float
from onnx2jax.graph.graph import Graph, Node
from onnx2jax.graph.order import prune
from onnx2jax.graph.registry import alias
from onnx2jax.graph.rewriter import internal, rewrite, rule_of
from onnx2jax.graph.rule import FactTable, Rule
from onnx2jax.graph.static import is_host_only
from onnx2jax.numerics.dense import Matrix, matrix
from onnx2jax.numerics.narrow_products import MAX_WIDENED
from onnx2jax.numerics.preparation import HALVES, MIN_LATE, Prepared, prepared
from onnx2jax.runtime.context import Setup

Views = Mapping[str, Node]
"""By their results, the nodes that only widen or transpose a weight."""

ONLY_PREPARED: FactTable[Collection[str]] = {}
"""The further inputs of a rule's only preparation that the rule itself does not read."""


def split(graph: Graph, weights: Types, setup: Setup) -> tuple[Graph, Graph]:
    """The part that `weights` and constants decide, and the rest, which captures its outputs."""
    constant = {name for name, x in graph.weights.items() if not is_host_only(x)}
    derived = set(weights)
    early: list[Node] = []
    first_of: dict[Hashable, Node] = {}
    same_as: dict[str, str] = {}
    views: dict[str, Node] = {}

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
                if _is_view(node, weights):
                    views[node.writes[0]] = node
                return []
        inputs, before = list(node.inputs), []
        # A lookup reads few entries of a table, so it needs no transposed or widened copy of it.
        for index, name in enumerate(inputs if rule.looks_up else ()):
            if name in views:
                inputs[index] = internal(name, f"input {index} of {node.writes[0]}")
                before.append(dataclasses.replace(views[name], outputs=(inputs[index],)))
        steps = [
            *_preparations(node, setup, views),
            *_conversions(node, setup, weights, views, graph.halves),
        ]
        for index, step in steps:
            if is_early(*step.inputs) and step.inputs[0] in derived:
                do_early(step)
                spent = ONLY_PREPARED.get(rule.key, ())
                inputs = ["" if rule.slot(i) in spent else x for i, x in enumerate(inputs)]
                inputs[index] = step.outputs[0]
        return [*before, dataclasses.replace(node, inputs=tuple(inputs))]

    rest = prune(rewrite(graph, change))
    handed_over = tuple(name for name in rest.captures if name in derived)
    first = Graph(tuple(early), (), handed_over, graph.weights, narrowed=graph.narrowed)
    return prune(first.replace(halves=graph.halves)), rest


def _is_view(node: Node, weights: Types) -> bool:
    """Whether a node only widens a weight, or transposes a matrix, that is not small."""
    rule, like = rule_of(node), weights.get(node.inputs[0])
    if like is None or like.size < MIN_LATE:
        return False
    if rule.casts_to:
        return like.dtype in HALVES and rule.casts_to(node.attributes) == "float32"
    swaps = not node.inputs[1:] and tuple(node.attributes.get("perm", (1, 0))) == (1, 0)  # type: ignore[arg-type]
    return rule.kind == "transpose" and swaps and like.ndim == 2 and like.size > MAX_WIDENED


def _preparations(node: Node, setup: Setup, views: Views) -> Iterator[tuple[int, Node]]:
    """For each input that the node's rule prepares: its position, and a node that prepares it."""
    rule = rule_of(node)
    named = {rule.slot(index): (index, name) for index, name in enumerate(node.inputs) if name}
    for slot in filter(named.__contains__, rule.prepare):
        (index, name), function = named[slot], rule.prepare[slot]
        if function is matrix and name in views and rule_of(views[name]).kind == "transpose":
            name, function = views[name].inputs[0], _transposed_matrix
        step = _preparing(function, setup.dtype if rule.may_narrow else None)
        _, *others = inspect.signature(function).parameters.values()
        inputs = [named.get(p.name, (0, ""))[1] for p in others if p.kind is not p.KEYWORD_ONLY]
        attributes = {p.name: node.attributes[p.name] for p in others if p.name in node.attributes}
        yield index, _step(node, index, (name, *inputs), attributes, step)


def _conversions(
    node: Node, setup: Setup, weights: Types, views: Views, halves: Collection[str]
) -> Iterator[tuple[int, Node]]:
    """The same for the weights of a rule that has no preparation, if each call converts them."""
    rule = rule_of(node)
    for index, name in enumerate(() if rule.prepare or rule.typed else node.inputs):
        like = weights.get(views[name].inputs[0] if name in views else name)
        if like is None or like.size < MIN_LATE or rule.slot(index) in rule.buffers:
            continue
        is_narrowed = bool(rule.product and is_float(like) and setup.dtype in HALVES)
        is_half = like.dtype in HALVES or name in halves
        is_table = rule.looks_up and name in halves and like.size > MAX_WIDENED
        if is_narrowed or (rule.product and is_half) or is_table:
            yield index, _step(node, index, (name,), {"is_narrowed": is_narrowed}, _UNCHANGED)


def _step(node: Node, index: int, inputs: tuple[str, ...], attributes: Any, rule: Rule) -> Node:
    output = f"{inputs[0]} (prepared as input {index} of {node.writes[0]})"
    label, op = node.name or node.writes[0], f"{node.op}'s weights"
    return Node(label, op, inputs, (output,), attributes, rule, scopes=node.scopes)


def _transposed_matrix(w: Any) -> Matrix:
    return Matrix(w, True)


def _unchanged(w: Any, *, is_narrowed: bool) -> Prepared:
    return dataclasses.replace(prepared(w, w, None), is_late=is_narrowed)


_UNCHANGED = Rule(_unchanged, typed=True)


@functools.cache
def _preparing(function: Callable[..., Any], dtype: Any) -> Rule:
    def prepare(*inputs: Any, **settings: Any) -> Any:
        return prepared(inputs[0], function(*inputs, **settings), dtype)

    return Rule(prepare, typed=True)
