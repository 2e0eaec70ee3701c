"""A graph that is ready to be called."""

from collections.abc import Collection
from functools import partial
from typing import Any

import jax

from onnx2jax.core import size_limits, varying
from onnx2jax.core.advice import Advice
from onnx2jax.core.context import Ambient, Env, Setup
from onnx2jax.core.extents import Extents
from onnx2jax.core.graph import Graph
from onnx2jax.core.meshes import partitioned_by_xla
from onnx2jax.core.padded import Padded
from onnx2jax.core.running import Runner
from onnx2jax.core.stages import run_stage
from onnx2jax.core.static import Value, is_unreadable


class Program:
    """The graph's own weights are the constants. `by_value` are the inputs that decide sizes."""

    def __init__(self, graph: Graph, setup: Setup, by_value: Collection[str]) -> None:
        self.graph, self.setup, self.by_value = graph, setup, frozenset(by_value)
        pads = any(node.bound is not None for node in graph.walk())
        stage = partitioned_by_xla(partial(run_stage, setup, graph.weights))
        jitted = size_limits.jit_with_checks(stage) if pads else jax.jit(stage, static_argnums=0)
        self._advice = Advice()
        self.run = Runner(jitted, setup, graph.weights, Extents() if pads else None, self._advice)

    def __call__(self, weights: Any, values: Env, known: Env, rng: Any) -> list[Value]:
        """The graph's results. Stages are compiled for the shapes of `values`, and for `known`."""
        graph, extents = self.graph, None
        varying.check_limits(graph, values)
        if any(isinstance(x, Padded) for x in values.values()):
            values, extents = varying.from_padded(graph, values)
            return self.run(graph, weights, values, known, Ambient(rng), extents)
        self._advice.note_shapes(graph, values)
        if graph.limits and not is_unreadable((weights, values, rng)):
            values, extents = varying.in_buckets(graph, values, graph.limits)
        results = self.run(graph, weights, values, known, Ambient(rng), extents)
        return results if extents is None else varying.trimmed(results)
