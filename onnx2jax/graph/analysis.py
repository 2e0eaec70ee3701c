"""What the structure of a graph tells about its tensors before any is traced."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from operator import attrgetter

import numpy as np

from onnx2jax.graph.dtypes import is_float
from onnx2jax.graph.graph import Graph, Node
from onnx2jax.graph.rule import Kind, Rule

TINY = 16
"""The most elements in a graph input or a float weight that may still be shape arithmetic."""


def uses(node: Node) -> Iterator[tuple[str, Rule, str]]:
    """Each input of a node, with the node's rule and the parameter that receives the input."""
    if node.rule:
        for index, name in enumerate(node.inputs):
            if name:
                yield name, node.rule, node.rule.slot(index)


def kind_of(node: Node) -> Kind | None:
    return node.rule.kind if node.rule else None


def cast_type(node: Node) -> np.dtype | None:
    """The type that the node casts to, if it is a cast."""
    return node.rule.casts_to(node.attributes) if node.rule and node.rule.casts_to else None


def is_shape_only(node: Node) -> bool:
    return bool(node.rule and node.rule.shape_only)


def upstream(
    graph: Graph, names: Iterable[str], needs: Callable[[Node], Iterable[str]] = attrgetter("reads")
) -> set[str]:
    """The `names` and the tensors whose values reach them, by way of what each node `needs`."""
    found = set(names)
    for node in reversed(list(graph.walk())):
        if not (found.isdisjoint(node.writes) or is_shape_only(node)):
            found.update(needs(node))
    return found


def downstream(graph: Graph, names: Iterable[str], passes: Callable[[Node], bool]) -> set[str]:
    """The `names` and the tensors that their values reach, through each node that `passes`."""
    found = set(names)
    for node in graph.walk():
        if not (found.isdisjoint(node.reads) or is_shape_only(node)) and passes(node):
            found.update(node.writes)
    return found


def only_rearranges(node: Node) -> bool:
    """Whether the node reshapes or casts its first input."""
    rule = node.rule
    others = range(1, len(node.inputs))
    return rule is not None and rule.folds and all(rule.slot(i) in rule.static for i in others)


def fixed_tensors(graph: Graph, sources: Collection[str], *, any_rule: bool = True) -> set[str]:
    """The tensors that `sources` and shapes decide, by any rule or by shape arithmetic alone."""
    fixed = set(sources)
    for node in graph.walk():
        rule = node.rule
        if rule is None or (rule.takes_context and not rule.folds):
            continue
        allowed = any_rule or (rule.folds and not rule.sized)
        if rule.shape_only or (allowed and fixed.issuperset(node.reads)):
            fixed.update(node.writes)
    return fixed


def wanted_tensors(graph: Graph, fixed: Collection[str]) -> set[str]:
    """The `fixed` tensors that some size is computed from."""
    wanted: set[str] = set()
    for node in reversed(list(graph.walk())):
        is_wanted = not wanted.isdisjoint(node.writes)
        for name, rule, slot in uses(node):
            decides = slot in rule.static or (rule.sized and node.writes[0] in fixed)
            if name in fixed and (decides or (is_wanted and not rule.shape_only)):
                wanted.add(name)
    return wanted


def shape_arithmetic(graph: Graph) -> set[str]:
    """The tensors that decide sizes and come from shapes, small weights and small inputs alone."""
    flowing = flowing_tensors(graph)

    def could_be_a_size(name: str) -> bool:
        x = graph.weights[name] if name in graph.weights else graph.spec(name)
        if name in graph.trainable or x.dtype is None or x.shape is None or len(x.shape) > 2:
            return False
        size = math.prod(n if isinstance(n, int) else math.inf for n in x.shape)
        if not is_float(x):
            return size <= TINY or name in graph.weights
        # A float that also reaches an output has a gradient, which folding would lose.
        return (size <= TINY and name not in flowing) or (size == 1 and name in graph.weights)

    sources = list(filter(could_be_a_size, [*graph.weights, *graph.inputs]))
    return wanted_tensors(graph, fixed_tensors(graph, sources, any_rule=False))


def flowing_tensors(graph: Graph) -> set[str]:
    """The tensors whose values reach an output other than as shapes or sizes."""

    def values(node: Node) -> Iterator[str]:
        yield from (name for subgraph in node.subgraphs for name in subgraph.outputs)
        yield from (name for name, rule, slot in uses(node) if slot not in rule.static)

    return upstream(graph, graph.results, values)
