"""What happens between two stages: values are read, and nodes that no stage can hold are run."""

import dataclasses
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from onnx2jax.errors import DynamicShapeError
from onnx2jax.graph import static
from onnx2jax.graph.graph import Graph, Node
from onnx2jax.graph.static import Env, Value, is_host_only, is_static, is_unreadable
from onnx2jax.jax_support.faults import report, watched
from onnx2jax.jax_support.settings import setting
from onnx2jax.runtime import edges
from onnx2jax.runtime.context import Ambient, Context, Setup, values_of
from onnx2jax.runtime.fault_policy import undecided
from onnx2jax.runtime.interpreter import evaluate, interpret
from onnx2jax.runtime.stages import Progress, as_result
from onnx2jax.runtime.state import State, Task, as_known, from_known
from onnx2jax.sizes import capacities
from onnx2jax.sizes.extents import Extents


class Host(NamedTuple):
    setup: Setup
    constants: Mapping[Any, np.ndarray]
    finish: Callable[[State], list[Value]]  # Runs all the stages of a subgraph.

    def advance(
        self, state: State, progress: Progress, computed: list[Value]
    ) -> State | list[Value]:
        """From what a stage has left, the state for the next stage, or the graph's results."""
        values = {key: x for key, x in state.values.items() if key in progress.needed}
        values.update(zip(progress.computed, computed, strict=True))
        weights = {key: x for key, x in state.weights.items() if key in progress.needed}
        try:
            return self._advance(state._replace(weights=weights), values, progress)
        except static.Unreadable:
            raise DynamicShapeError(
                f"{progress.cause}, and values cannot be read inside jax.jit, jax.vmap or "
                f"jax.export. Call the model outside them (it is compiled already, and jax.grad "
                f"works), or convert it with {progress.option}, or with outputs=[...] to cut the "
                f"graph before this node"
            ) from None

    def _advance(self, state: State, values: Env, progress: Progress) -> State | list[Value]:
        task, sizes = state.task, state.extents or Extents()
        read = {key: static.to_host(sizes.trimmed(values.pop(key))) for key in progress.reads}
        if progress.host_nodes or not any(progress.waiting):
            given = {**state.weights, **from_known(progress.known, sizes.exact)}
            needed = {name for node in progress.host_nodes for name in node.reads}
            env = given | {k: sizes.trimmed(x) if k in needed else x for k, x in values.items()}
            env = self._evaluate(state, progress.host_nodes, env)
            if not any(progress.waiting):
                outputs = (values.get(name, env[name]) for name in task.graph.results)
                results = _at_edge(task, list(map(sizes.as_output, outputs)))
                return capacities.as_padded(task.graph, results, sizes)
            for node in progress.host_nodes:
                made = values_of(node.writes, env)
                values |= zip(made, _results(made.values()), strict=True)
                sizes = capacities.with_padded_rows(node, values, sizes) if task.pads else sizes
        sizes, read = sizes.bounding(read)
        known = progress.known + as_known(read)
        return state.updated(values, state.extents and sizes, waiting=progress.waiting, known=known)

    def _evaluate(self, state: State, nodes: Iterable[Node], given: Env) -> Env:
        """The given values, and those of the nodes."""
        setup = dataclasses.replace(self.setup, pads=state.task.pads, x64=jax.enable_x64.value)
        with jax.enable_x64(True):
            env = {**self.constants, **edges.widened(state.task.graph, given)}
        ambient = Ambient(*state.ambient)
        for node in nodes:
            evaluate(Context(node, env, setup, self._subgraph, ambient, between_stages=True))
        return env

    def _subgraph(self, ctx: Context, graph: Graph, env: Env) -> list[Value]:
        """Runs a branch or one trip as a call of its own, unless a rule is tracing it."""
        if not ctx.between_stages:
            return interpret(ctx, graph, env)
        env = {key: x for key, x in env.items() if x is not self.constants.get(key, ...)}
        numbers = {k: np.asarray(x) for k, x in env.items() if is_static(x) and not is_host_only(x)}
        # What a loop carries changes with every trip, so no stage is compiled for its value.
        known = {key: x for key, x in numbers.items() if key not in graph.inputs}
        values = {k: numbers.get(k, x) for k, x in env.items() if k not in known}
        growing = capacities.growing_axes(graph, values, ctx.env.setdefault((graph, "shapes"), {}))
        extents = None
        if growing and not setting("jax_disable_jit") and not is_unreadable(values):
            values, extents = capacities.in_buckets(graph, values, growing)
        with jax.enable_x64(ctx.setup.x64):
            task = Task(weakref.ref(graph), as_known(known), is_main=False)
            return capacities.unpadded(self.finish(State(task, {}, values, ctx.ambient, extents)))


def _results(values: Iterable[Value]) -> list[Value]:
    with jax.enable_x64(True):
        return list(map(as_result, values))


def _at_edge(task: Task, values: list[Value]) -> list[Value]:
    """The graph's results as the caller gets them: on the device, and narrowed if x64 is off."""
    if jax.enable_x64.value or not task.is_main:
        return _results(values)
    with jax.enable_x64(True):
        results, found = watched(edges.narrowed)(task.graph, _results(values))
    report(undecided(found))
    return results
