"""Drops the unused results of branches and loops, and finds the loops that merely count."""

import dataclasses
from collections.abc import Collection, Iterable, Sequence

from onnx2jax.frontends.shared.arithmetic import binary
from onnx2jax.frontends.shared.reachability import reachable
from onnx2jax.graph.graph import Graph, Node


def simplified(graph: Graph, kept: Collection[str] = ()) -> Graph:
    """The sorted graph with only what its results and the `kept` tensors need.

    TensorFlow makes branches and loops return intermediate values for its own gradients, in lists
    that grow and in optionals. Left in, these values would force a loop to be unrolled.
    """
    live, nodes = {*graph.results, *kept}, []
    for node in reversed(graph.nodes):
        used = [index for index, name in enumerate(node.outputs) if name in live]
        if used:
            replacements = _loop(node, used) if "body" in node.attributes else [_branch(node, used)]
            for replacement in reversed(replacements):
                live.update(replacement.reads)
                nodes.append(replacement)
    return graph.replace(nodes=tuple(reversed(nodes)))


def _take(names: Sequence[str], indices: Iterable[int]) -> tuple[str, ...]:
    return tuple(names[index] for index in indices)


def _branch(node: Node, used: Sequence[int]) -> Node:
    if not (node.rule and node.rule.chooses):
        return node.with_subgraphs(simplified)
    node = node.with_subgraphs(lambda g: simplified(g.replace(outputs=_take(g.outputs, used))))
    return dataclasses.replace(node, outputs=_take(node.outputs, used))


def _loop(node: Node, used: Sequence[int]) -> list[Node]:
    cond, body = simplified(node.attributes["cond"]), node.attributes["body"]
    tested = cond.replace(inputs=()).captures
    used = [*used, *(index for index, name in enumerate(cond.inputs) if name in tested)]
    needs = {name: producer.reads for name, producer in body.producers.items()}
    needs |= {name: (update,) for name, update in zip(body.inputs, body.outputs, strict=True)}
    live = reachable(_take(body.inputs, used), needs)
    used = [index for index, name in enumerate(body.inputs) if name in live]

    cond = cond.replace(inputs=_take(cond.inputs, used))
    body = body.replace(inputs=_take(body.inputs, used), outputs=_take(body.outputs, used))
    hoisted, cond = _invariant_nodes(cond)
    counters = _counters(cond, body)
    node = dataclasses.replace(
        node,
        inputs=(*_take(node.inputs, used), *(name for _, *pair in counters for name in pair)),
        outputs=_take(node.outputs, used),
        attributes={
            "cond": cond,
            "body": simplified(body),
            "counters": tuple(index for index, _, _ in counters),
        },
    )
    return [*hoisted, node]


def _invariant_nodes(cond: Graph) -> tuple[list[Node], Graph]:
    """The nodes that a condition computes alike on every trip, and the condition without them."""
    # A condition runs at least once, so hoisting a node from it adds no work and no fault.
    varying, hoisted, rest = set(cond.inputs), [], []
    for node in cond.nodes:
        if node.rule and not node.rule.takes_context and varying.isdisjoint(node.reads):
            hoisted.append(node)
        else:
            varying.update(node.writes)
            rest.append(node)
    return hoisted, cond.replace(nodes=tuple(rest))


def _computes(node: Node, function: str) -> bool:
    return node.rule is not None and node.rule.function is binary(function)


def _counters(cond: Graph, body: Graph) -> list[tuple[int, str, str]]:
    """Each counter's index, bound and step, if the loop runs while all are below fixed bounds."""
    counters, tests, seen = [], list(cond.outputs), set()
    while tests:
        test = cond.producers.get(tests.pop())
        if test is None or len(test.inputs) != 2 or test in seen:
            return []
        seen.add(test)
        if _computes(test, "logical_and"):
            tests += test.inputs
            continue
        counter, bound = test.inputs
        if not _computes(test, "less") or counter not in cond.inputs or bound not in cond.captures:
            return []
        index = cond.inputs.index(counter)
        update = body.producers.get(body.outputs[index])
        if update is None or not _computes(update, "add") or len(update.inputs) != 2:
            return []
        if update.inputs[0] != body.inputs[index] or update.inputs[1] not in body.captures:
            return []
        counters.append((index, bound, update.inputs[1]))
    return counters
