"""Splits a graph where the work on weights alone ends, so that this work is done only once."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax

from onnx2jax.graph.graph import Graph, Node
from onnx2jax.graph.order import prune
from onnx2jax.graph.registry import alias
from onnx2jax.graph.rewriter import rewrite, rule_of
from onnx2jax.graph.rule import Rule
from onnx2jax.graph.static import Env, is_host_only, to_device
from onnx2jax.jax_support.faults import watched
from onnx2jax.numerics.preparation import for_platform, prepared
from onnx2jax.runtime import edges
from onnx2jax.runtime.context import Context, Setup, values_of
from onnx2jax.runtime.fault_policy import announced, spoilt
from onnx2jax.runtime.interpreter import evaluate, interpret
from onnx2jax.transforms.jaxprs import trace
from onnx2jax.transforms.x64 import with_own_types

Weights = Mapping[str, Any]

MAX_COPIED = 2**28
"""With more bytes of weights, a model's memory matters more than the layout of its matrices."""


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
        twin = first_of.setdefault((node.rule, inputs, node.settings), node)
        same_as.update(zip(node.writes, twin.writes, strict=True))
        early.extend([node] if twin is node else map(alias, node.writes, twin.writes))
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
    """For each input that the node's rule prepares, a node that does so."""
    rule = rule_of(node)
    named = {rule.slot(index): (index, name) for index, name in enumerate(node.inputs) if name}
    for slot in rule.prepare.keys() & named.keys():
        index, name = named[slot]
        step = _preparing(rule.prepare[slot], setup.dtype if rule.may_narrow else None)
        _, *others = (p for p in inspect.signature(rule.prepare[slot]).parameters.values())
        inputs = [named.get(p.name, (0, ""))[1] for p in others if p.kind is not p.KEYWORD_ONLY]
        attributes = {p.name: node.attributes[p.name] for p in others if p.name in node.attributes}
        output = f"{name} (prepared for {node.writes[0]})"
        label = node.name or node.writes[0]
        yield (
            index,
            Node(label, f"{node.op}'s weights", (name, *inputs), (output,), attributes, step),
        )


@functools.cache
def _preparing(function: Callable[..., Any], dtype: Any) -> Rule:
    return Rule(
        lambda *inputs, **settings: prepared(inputs[0], function(*inputs, **settings), dtype),
        typed=True,
    )


def preparer(early: Graph, setup: Setup) -> Callable[[Weights, str | None], dict[str, Any]]:
    """The function from the weights, and their platform if known, to the outputs of `early`."""

    @partial(jax.jit, static_argnums=1)
    def derive(weights: Weights, platform: str | None) -> Any:
        @watched
        def run() -> tuple[_Places, list[jax.Array]]:
            env: Env = {**early.weights, **edges.widened(early, weights)}  # type: ignore[dict-item]
            for node in early.nodes:
                evaluate(Context(node, env, setup, interpret))
            given = {id(x): x for x in jax.tree.leaves(weights)}
            may_copy = sum(x.nbytes for x in given.values()) <= MAX_COPIED
            results = {
                key: for_platform(to_device(x), platform, may_copy)
                for key, x in values_of(early.outputs, env).items()
            }
            leaves, structure = jax.tree.flatten(results)
            distinct = given | {id(x): x for x in leaves}
            places = {key: place for place, key in enumerate(distinct)}
            new = list(distinct.values())[len(given) :]
            return _Places(structure, tuple(places[id(x)] for x in leaves)), new

        with jax.enable_x64(True):
            function = trace(run)
        return with_own_types(setup.finish, function)

    def prepare(weights: Weights, platform: str | None) -> dict[str, Any]:
        (places, new), found = derive(weights, platform)
        arrays = [*jax.tree.leaves(weights), *spoilt(new, announced(found))]
        return jax.tree.unflatten(places.structure, [arrays[i] for i in places.indices])

    return prepare


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Places:
    """Where each result is among the weights and the new arrays. `jax.jit` would copy them all."""

    structure: Any
    indices: tuple[int, ...]
