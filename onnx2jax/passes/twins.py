"""Lets gradients pass through the codes that a quantised graph computes and consumes.

Each such tensor gets a float32 twin (see `Codes`) that passes through the same operators. The
tensor itself keeps its name and type, and XLA drops the twins where no derivative is taken.
"""

import dataclasses
from collections.abc import Iterator

import jax.numpy as jnp

from onnx2jax.graph.graph import Graph, Node
from onnx2jax.graph.order import prune
from onnx2jax.graph.rewriter import rewrite, rule_of
from onnx2jax.graph.rule import Rule
from onnx2jax.numerics.quantized.linear import Codes, centered, straight_through

_AS_FLOAT = Rule(centered, elementwise=True)
_WITH_TANGENT = Rule(straight_through, elementwise=True, typed=True)
_PAIR = Rule(lambda exact, twin: (Codes(exact, twin),))


def twinned(graph: Graph) -> set[str]:
    """The tensors that get a twin."""
    return set(_rewritten(graph)[1])


def add_twins(graph: Graph) -> Graph:
    return _rewritten(graph)[0]


def _rewritten(graph: Graph) -> tuple[Graph, dict[str, str]]:
    twins: dict[str, str] = {}

    def change(node: Node) -> list[Node]:
        rule = rule_of(node)
        if rule.codes or rule.twin_at:
            return _with_twins(node, rule, twins)
        if rule.casts_to and node.inputs[0] in twins:
            return _cast(node, rule.casts_to(node.attributes), twins)
        if rule.passes_codes:
            return [node, *_repeated_for_twins(node, rule.passes_codes, twins)]
        return [node]

    has_twins = any(rule_of(node).twin_at for node in graph.walk())
    return prune(rewrite(graph, change)) if has_twins else graph, twins


def _new_twin(name: str, twins: dict[str, str]) -> str:
    return twins.setdefault(name, f"{name} (twin)")


def _with_twins(node: Node, rule: Rule, twins: dict[str, str]) -> list[Node]:
    """The nodes for a quantised operator that reads its inputs' twins and writes its result's."""
    inputs, outputs, pairs = list(node.inputs), node.outputs, []
    for index, name in enumerate(node.inputs):
        if name in twins and rule.slot(index) in rule.codes:
            inputs[index] = f"{node.writes[0]} (codes {index})"
            pairs.append(Node(node.name, "Pair", (name, twins[name]), (inputs[index],), rule=_PAIR))
    position = rule.twin_at(node) if callable(rule.twin_at) else rule.twin_at
    if position and outputs[0]:
        outputs = (*outputs, *[""] * (position - len(outputs)), _new_twin(outputs[0], twins))
    return [*pairs, dataclasses.replace(node, inputs=tuple(inputs), outputs=outputs)]


def _cast(node: Node, dtype: jnp.dtype | None, twins: dict[str, str]) -> list[Node]:
    """The nodes for a cast of codes. A float gets the twin's tangent, and an integer the twin."""
    (result,), twin = node.outputs, twins[node.inputs[0]]
    if dtype is None or dtype.kind == "T":
        return [node]
    if jnp.issubdtype(dtype, jnp.integer):
        twins[result] = twin
    if not jnp.issubdtype(dtype, jnp.floating) or dtype.itemsize == 1:
        return [node]
    plain = f"{result} (no tangent)"
    return [
        dataclasses.replace(node, outputs=(plain,)),
        Node(node.name, "StraightThrough", (plain, twin), (result,), rule=_WITH_TANGENT),
    ]


def _repeated_for_twins(node: Node, passed: slice, twins: dict[str, str]) -> Iterator[Node]:
    """A copy of the node that does to the twins what the node does to the `passed` inputs."""
    inputs = list(node.inputs)
    positions = [i for i in range(len(inputs))[passed] if inputs[i]]
    if not any(inputs[i] in twins for i in positions):
        return
    for i in positions:
        inputs[i] = twins.get(inputs[i], f"{node.writes[0]} (float input {i})")
        if node.inputs[i] not in twins:
            yield Node(node.name, "AsFloat", (node.inputs[i],), (inputs[i],), rule=_AS_FLOAT)
    results = node.outputs if rule_of(node).along_axis else node.outputs[:1]
    outputs = tuple(name and _new_twin(name, twins) for name in results)
    if any(outputs):
        yield dataclasses.replace(node, inputs=tuple(inputs), outputs=outputs)
