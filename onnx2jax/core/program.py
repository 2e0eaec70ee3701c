"""A graph that is ready to be called. It runs its stages, and reads values between them."""

from collections.abc import Collection
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.core import padding, static
from onnx2jax.core.context import Ambient, Context, Env, Setup
from onnx2jax.core.dtypes import narrow
from onnx2jax.core.graph import Graph, Node
from onnx2jax.core.meshes import partitioned_by_xla
from onnx2jax.core.stages import Task, as_result, freeze, run_stage, thaw
from onnx2jax.core.static import SMALL, Value, is_abstract, is_host_only, is_static, is_traced
from onnx2jax.core.tracer import evaluate, interpret
from onnx2jax.errors import DynamicShapeError, OperatorError
from onnx2jax.numerics.settings import setting


class Program:
    """The graph's own weights are the constants. `by_value` are the inputs that decide sizes."""

    def __init__(self, graph: Graph, setup: Setup, by_value: Collection[str]) -> None:
        self.graph, self.setup, self.by_value = graph, setup, frozenset(by_value)
        stage = partitioned_by_xla(partial(run_stage, setup, graph.weights))
        self._stage = padding.jit_with_checks(graph, stage)

    def __call__(self, weights: Any, values: Env, known: Env, rng: Any) -> list[Value]:
        """The graph's results. Stages are compiled for the shapes of `values`, and for `known`."""
        return self._run(self.graph, weights, values, known, Ambient(rng))

    def _run(self, graph: Graph, weights: Any, values: Env, known: Env, ambient: Ambient) -> Any:
        if setting("jax_disable_jit") and not is_traced((weights, list(values.values()), ambient)):
            env = {**self.graph.weights, **weights, **values, **known}
            return self._run_between_stages(graph, graph.nodes, env, ambient)
        task = Task(graph, None, freeze(known), tuple(values), setting("jax_default_prng_impl"))
        while True:
            arrays: list[Value] = [{} if is_host_only(x) else x for x in values.values()]
            progress, results = self._stage(task, weights, arrays, ambient)
            if progress is None:
                return results
            if task.waiting is None and (small := _readable_instead(values, weights)):
                rest = {key: x for key, x in values.items() if key not in small}
                return self._run(graph, weights, rest, known | small, ambient)
            values = {key: x for key, x in values.items() if key in progress.needed}
            values.update(zip(progress.computed, results, strict=True))
            try:
                read = {key: static.to_host(values.pop(key)) for key in progress.reads}
                if progress.host_nodes or not any(progress.waiting):
                    env = {**self.graph.weights, **weights, **thaw(progress.known), **values}
                    results = self._run_between_stages(graph, progress.host_nodes, env, ambient)
                    if not any(progress.waiting):
                        return results
                    written = (name for node in progress.host_nodes for name in node.writes)
                    values |= {name: as_result(env[name]) for name in written}
            except jax.errors.TracerArrayConversionError:
                raise DynamicShapeError(progress.message) from None
            frozen = progress.known + freeze(read)
            task = task._replace(waiting=progress.waiting, known=frozen, keys=tuple(values))

    def _run_between_stages(
        self, graph: Graph, nodes: Collection[Node], env: Any, ambient: Ambient
    ) -> list[Value]:
        """Adds the nodes' outputs to `env`, and returns the graph's results that it then has."""
        try:
            for node in nodes:
                evaluate(Context(node, env, self.setup, self._run_subgraph, ambient, True))
        except OperatorError as error:
            if isinstance(error.__cause__, jax.errors.TracerArrayConversionError):
                raise error.__cause__ from None
            raise
        return [as_result(env[name]) for name in graph.results if name in env]

    def _run_subgraph(self, ctx: Context, graph: Graph, env: Env) -> list[Value]:
        if not ctx.between_stages:
            return interpret(ctx, graph, env)
        env = {key: x for key, x in env.items() if x is not self.graph.weights.get(key, ...)}  # type: ignore[call-overload]
        numbers = {
            key: np.asarray(x) for key, x in env.items() if is_static(x) and not is_host_only(x)
        }
        # What a loop carries changes with every trip, so no stage is compiled for its value.
        known = {key: x for key, x in numbers.items() if key not in graph.inputs}
        values = {
            k: narrow(numbers[k]) if k in numbers else x for k, x in env.items() if k not in known
        }
        return self._run(graph, {}, values, known, ctx.ambient)


def _readable_instead(values: Env, weights: Any) -> Env:
    """Inside the caller's jit no result can be read, but their small concrete inputs can."""
    arrays = {k: x for k, x in values.items() if isinstance(x, jax.Array | np.ndarray)}
    small = {
        k: x for k, x in arrays.items() if not (is_host_only(x) or is_traced(x)) and x.size <= SMALL
    }
    probes = jax.tree.leaves((list(arrays.values()), weights))
    is_stuck = small and (any(map(is_abstract, probes)) or is_abstract(jnp.zeros(())))
    return {key: np.asarray(x) for key, x in small.items()} if is_stuck else {}
