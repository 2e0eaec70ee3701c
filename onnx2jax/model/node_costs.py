"""Finds each node's output, weights and operations, from one trace of a model."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cache, partial
from itertools import chain
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend.core import JaxprEqn, primitives

from onnx2jax.errors import printable
from onnx2jax.graph import analysis
from onnx2jax.graph.graph import Node
from onnx2jax.jax_support.equations import inner_jaxprs, result_type
from onnx2jax.jax_support.kernel import kernel_p, plainly
from onnx2jax.model.blueprint import Blueprint
from onnx2jax.model.layers import Costs, Entry, total
from onnx2jax.model.names import users_of
from onnx2jax.model.tensor_types import traced
from onnx2jax.transforms.jaxprs import Closure, trace

_UNUSED = Node("unused", "weights", (), ())


class _Product(NamedTuple):
    stack: str  # JAX's name stack.
    terms: int
    is_open: bool  # It is in a `while` loop.


class Measured(NamedTuple):
    entries: list[Entry]
    notes: list[str]  # What the figures leave out.


def measured(
    blueprint: Blueprint, feeds: Mapping[str, Any], copies: Collection[str] = ()
) -> Measured:
    """An entry for each node. Feeds are arrays or their types. The `copies` are not counted."""
    graph = blueprint.graph
    types = {
        n: jax.ShapeDtypeStruct(x.shape, graph.narrowed.get(n, x).dtype)
        for n, x in blueprint.weights.items()
    }
    found = traced(graph, {**types, **feeds}, as_called=True)
    outputs = found.descriptions
    waiting = [node for node in graph.nodes if node.writes[0] not in outputs]
    fixed = analysis.fixed_tensors(graph, [*graph.weights, *types])
    nodes = [node for node in graph.walk() if node.writes]
    costs: dict[Node, list[Costs]] = defaultdict(list)
    for name, users in users_of(graph, [name for name in types if name not in copies]).items():
        # A weight counts where it first meets data, in a branch that runs if there is one.
        meeting = [node for node in users if node.writes[0] not in fixed] or users or [_UNUSED]
        owner = max(meeting, key=lambda node: not outputs.keys().isdisjoint(node.writes))
        x = blueprint.weights[name]
        learnt = x.size * (name in blueprint.params)
        costs[owner].append(Costs(learnt, x.size - learnt, x.size * x.dtype.itemsize))

    locate, notes, counted = locator(nodes), [], set[Node]()
    for product in _products(found.eqns, ""):
        node = locate(product.stack)
        if not (node and node.rule) or node.writes[0] in fixed:
            continue
        # After a product of codes, further ones only correct for zero points.
        if node.rule.product or (node.rule.codes and node not in counted):
            counted.add(node)
            costs[node].append(Costs(operations=2 * product.terms))
            notes += ["A loop whose length depends on data counts as one trip."] * product.is_open
    if waiting:
        notes.append(
            f"Shapes and operations from {waiting[0]} on are left out, where they depend on data."
        )

    def output(node: Node) -> str:
        is_data = node.writes and node.writes[0] not in fixed
        return outputs.get(node.writes[0], "?" if node in unknown else "") if is_data else ""

    unknown = {x for node in waiting for x in graph.replace(nodes=(node,)).walk()}
    entries = [Entry(node, output(node), total(costs[node])) for node in (*nodes, _UNUSED)]
    return Measured(entries, list(dict.fromkeys(notes)))


def locator(nodes: Iterable[Node]) -> Callable[[str], Node | None]:
    """A function that gives the innermost of the nodes that one of JAX's name stacks names."""
    # A frontend may make several nodes of one, with one label. The one that multiplies has it.
    nodes = sorted((node for node in nodes if node.writes), key=_multiplies)
    # What a pass adds beside a node may have only that node's name.
    labels = {_parts(x.name): x for x in nodes} | {_parts(x.label): x for x in nodes}
    longest = max(map(len, labels), default=0)

    @cache
    def locate(stack: str) -> Node | None:
        parts, start, found = _parts(stack), 0, None
        while start < len(parts):
            ends = range(min(start + longest, len(parts)), start, -1)
            label = next((parts[start:end] for end in ends if parts[start:end] in labels), ())
            start, found = start + (len(label) or 1), labels[label] if label else found
        return found

    return locate


def _multiplies(node: Node) -> tuple[bool, bool]:
    return (node.rule.product, bool(node.rule.codes)) if node.rule else (False, False)


def _parts(stack: str) -> tuple[str, ...]:
    """The names in a name stack. XLA may drop an empty one."""
    return tuple(filter(None, printable(stack).split("/")))


def _products(eqns: Iterable[JaxprEqn], outer: str) -> Iterator[_Product]:
    """The products among the equations and inside them. A choice has its costliest branch's."""
    for eqn in eqns:
        stack, primitive = f"{outer}/{eqn.source_info.name_stack}", eqn.primitive
        if (terms := _terms(eqn)) is not None:
            yield _Product(stack, terms, False)
            continue
        bodies = list(map(Closure.of, inner_jaxprs(eqn)))
        if primitive is kernel_p:
            bodies = [trace(partial(plainly, eqn), *(atom.aval for atom in eqn.invars))]
        inner = [list(_products(body.code.eqns, stack)) for body in bodies]
        if primitive is primitives.cond_p:
            inner = [max(inner, key=lambda found: sum(x.terms for x in found))]
        trips = eqn.params["length"] if primitive is primitives.scan_p else 1
        for x in chain(*inner):
            yield _Product(x.stack, x.terms * trips, x.is_open or primitive is primitives.while_p)


def _terms(eqn: JaxprEqn) -> int | None:
    """How many products of two numbers a matrix product or a convolution adds up."""
    shapes: list[Any] = [getattr(atom.aval, "shape", ()) for atom in eqn.invars]
    is_packed = eqn.primitive is kernel_p and eqn.params["call"].kernel.is_packed
    if is_packed or eqn.primitive.name == "routed":
        return result_type(eqn).size * shapes[0][-1]
    if eqn.primitive is lax.dot_general_p:
        (summed, _), _ = eqn.params["dimension_numbers"]
        return result_type(eqn).size * math.prod(shapes[0][axis] for axis in summed)
    if eqn.primitive is lax.conv_general_dilated_p:
        given, _, made = eqn.params["dimension_numbers"]
        # A transposed convolution applies its kernel at each place of its input.
        is_transposed = max(eqn.params["lhs_dilation"], default=1) > 1
        shape, axes = (shapes[0], given) if is_transposed else (result_type(eqn).shape, made)
        return math.prod(shapes[1]) * math.prod(shape[axis] for axis in (axes[0], *axes[2:]))
    return None
