"""Finds the length of text at which a model changes its tables, as Phi-3 does its rotary ones."""

import bisect
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from onnx2jax.errors import OperatorError
from onnx2jax.graph.graph import Graph, Node
from onnx2jax.graph.order import prune
from onnx2jax.graph.static import Env
from onnx2jax.passes.branches import take_fixed_branches
from onnx2jax.runtime.context import Context, Setup
from onnx2jax.runtime.interpreter import evaluate, interpret

LONGEST = 2**20

Feeds = Callable[[int], Mapping[str, np.ndarray]]
"""From a number of tokens to the inputs that tell it to the model."""


class Switch(NamedTuple):
    """Keys that were made for a text of up to `limit` tokens do not serve a longer one."""

    limit: int
    conditions: tuple[tuple[str, bool], ...]  # Each with its value for a longer text.

    def taken(self, graph: Graph, is_long: bool) -> Graph:
        """The graph with the tables for long texts, or with those for short ones."""
        values = {name: np.array(value == is_long) for name, value in self.conditions}
        return prune(take_fixed_branches(graph, values))


def switch_of(graph: Graph, feeds: Feeds) -> Switch | None:
    """The choices between weights that the number of tokens decides, if they change at one."""
    found = {}
    for node in filter(partial(_chooses_weights, graph), graph.nodes):
        part = prune(graph.replace(inputs=tuple(feeds(1)), outputs=node.inputs[:1], updates={}))
        is_plain = all(x.rule and not (x.rule.foreign or x.subgraphs) for x in part.nodes)
        if is_plain and set(part.captures) <= part.weights.keys():
            # A `Decoder` may be made inside a trace. A condition that fails is left to its call.
            with jax.ensure_compile_time_eval(), jax.enable_x64(True), suppress(OperatorError):
                found[node.inputs[0]] = _change(partial(_holds, part, feeds))
    changes = {name: change for name, change in found.items() if change}
    if len(limits := {limit for limit, _ in changes.values()}) != 1:
        return None
    return Switch(limits.pop(), tuple((name, value) for name, (_, value) in changes.items()))


def _chooses_weights(graph: Graph, node: Node) -> bool:
    reads = (name for branch in node.subgraphs for name in branch.captures)
    is_computed = (name in graph.producers or name in graph.inputs for name in reads)
    return bool(node.rule and node.rule.chooses) and not any(is_computed)


def _holds(condition: Graph, feeds: Feeds, length: int) -> bool:
    env: Env = {**condition.weights, **feeds(length)}  # type: ignore[dict-item]
    for node in condition.nodes:
        evaluate(Context(node, env, Setup(), interpret, between_stages=True))
    return bool(np.all(env[condition.outputs[0]]))


def _change(holds: Callable[[int], bool]) -> tuple[int, bool] | None:
    """The last length with a condition's first value, and the value that it has from then on."""
    first = holds(1)
    limit = bisect.bisect(range(1, LONGEST), False, key=lambda n: holds(n) != first)
    samples = (n + more for n in (limit // 2 + 1, limit, 2 * limit) for more in range(3))
    if limit == LONGEST - 1 or any((holds(n) != first) != (n > limit) for n in samples):
        return None
    return limit, not first
