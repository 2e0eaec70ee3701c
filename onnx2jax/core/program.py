"""A graph that is ready to be called: all of a model but its weights."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np

from onnx2jax.core import analysis, padding
from onnx2jax.core.graph import Graph
from onnx2jax.core.hoisting import FixedWeights, Hoisted
from onnx2jax.core.ordering import prune
from onnx2jax.core.stages import Shortcut, Stages
from onnx2jax.core.static import SMALL, Value, is_host_only
from onnx2jax.core.tracer import Ambient, Env
from onnx2jax.errors import DynamicShapeError

Weights = Mapping[str, Any]


class Program:
    """Runs `graph`, or `tuned`, which computes the same faster. Their weights are the constants."""

    def __init__(self, graph: Graph, tuned: Graph, by_value: Collection[str]) -> None:
        self.graph, self.tuned, self.by_value = graph, tuned, frozenset(by_value)
        self._stages: dict[tuple[Graph, bool], Stages] = {}
        self._padded = any(node.bound is not None for node in graph.walk())
        self._padded_inside = any(
            node.bound is not None for n in graph.nodes for g in n.subgraphs for node in g.walk()
        )

    @cached_property
    def pure(self) -> Graph:
        """The tuned graph without its updates of weights."""
        return prune(self.tuned.replace(updates={})) if self.tuned.updates else self.tuned

    def run(
        self, graph: Graph, weights: Weights, values: Env, known: Env, rng: Any
    ) -> Sequence[Value]:
        """The results of one of this program's graphs."""
        # An inner `checkify` would hide errors from the caller's, so it serves plain calls alone.
        if self._padded_inside:
            weights = dict(weights)
        checked = self._padded_inside and not is_traced((weights, values, rng))
        stages = self._stages.get((graph, checked)) or self._new_stages(graph, checked)
        ambient = None if rng is None else Ambient(rng)
        try:
            results = stages(weights, values, known, ambient)
        except DynamicShapeError:
            # Inside the caller's jit a stage's results cannot be read, but concrete inputs can.
            concrete = {name: np.asarray(x) for name, x in values.items() if _is_readable(x)}
            if not concrete:
                raise
            values = {name: x for name, x in values.items() if name not in concrete}
            results = stages(weights, values, known | concrete, ambient)
        if self._padded:
            padding.raise_on_overflow(graph, results)
        return results

    def shortcut(self, weights: Weights, values: Env) -> Shortcut | None:
        """After a run of `pure` on these values, a quicker way to repeat it for similar ones."""
        if self._padded or not isinstance(weights, FixedWeights):
            return None
        return self._stages[self.pure, False].shortcut(weights, values)

    def _new_stages(self, graph: Graph, checked: bool) -> Stages:
        fixed = analysis.fixed_tensors(graph, [*graph.weights, *self.by_value])
        wanted = analysis.wanted_tensors(graph, fixed)
        stages = Stages(graph, graph.weights, wanted, padding.jit_and_check if checked else Hoisted)
        return self._stages.setdefault((graph, checked), stages)


def is_traced(tree: Any) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(tree))


def _is_readable(x: Value) -> bool:
    is_array = isinstance(x, jax.Array | np.ndarray) and not is_host_only(x)
    return is_array and not is_traced(x) and x.size <= SMALL
