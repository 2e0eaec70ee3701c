"""A graph that is ready to be called: it runs its stages in turn, and reads values between them."""

from collections.abc import Collection
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from onnx2jax.core import max_sizes, static, varying
from onnx2jax.core.advice import Advice
from onnx2jax.core.bounded_stages import Refusal
from onnx2jax.core.context import Ambient, Context, Env, Setup, values_of
from onnx2jax.core.dtypes import STRING, narrow
from onnx2jax.core.extents import Extents
from onnx2jax.core.graph import Graph, Node
from onnx2jax.core.known import packed, unpacked
from onnx2jax.core.meshes import partitioned_by_xla
from onnx2jax.core.padded import Padded
from onnx2jax.core.stages import Progress, Task, as_result, run_stage
from onnx2jax.core.static import SMALL, Value, is_host_only, is_static, is_traced, is_unreadable
from onnx2jax.core.tracer import evaluate, interpret
from onnx2jax.errors import DynamicShapeError
from onnx2jax.numerics.settings import setting

_UNUSUAL = Padded, jax.core.Tracer


class _State(NamedTuple):
    """A call, before one of its stages."""

    task: Task
    weights: Any
    values: Env
    ambient: Ambient
    extents: Extents | None


class Program:
    """The graph's own weights are the constants. `by_value` are the inputs that decide sizes."""

    def __init__(
        self, graph: Graph, setup: Setup, by_value: Collection[str], advice: Advice
    ) -> None:
        self.graph, self.setup, self.advice = graph, setup, advice
        self.by_value = frozenset(by_value)
        pads = any(node.bound is not None for node in graph.walk())
        stage = partitioned_by_xla(partial(run_stage, setup, graph.weights))
        self._stage = max_sizes.jit_with_checks(stage) if pads else jax.jit(stage, static_argnums=0)
        # For inputs of exact sizes. Nodes may still add bounded ones.
        self._unbounded = Extents() if pads else None
        self._is_plain = _is_plain(graph) and not pads
        self._at_once = jax.jit(
            partial(_in_one_stage, graph, self._stage, advice), static_argnums=0
        )

    def __call__(self, weights: Any, values: Env, known: Env, rng: Any) -> list[Value]:
        """The graph's results. Stages are compiled for the shapes of `values`, and for `known`."""
        graph, extents, arrays = self.graph, None, [*values.values()]
        is_usual = self._is_plain and not known and len(arrays) == len(graph.inputs)
        for x in arrays:
            is_usual = is_usual and not isinstance(x, _UNUSUAL)
        prng = setting("jax_default_prng_impl")
        if is_usual and (results := self._at_once(prng, weights, arrays, rng)) is not None:
            return results
        varying.check_max_dims(graph, values)
        if any(isinstance(x, Padded) for x in values.values()):
            values, extents = varying.from_padded(graph, values)
            return self.run(graph, weights, values, known, Ambient(rng), extents)
        self.advice.note_shapes(graph, values)
        if graph.max_dims and not is_unreadable((weights, values, rng)):
            values, extents = varying.in_buckets(graph, values, graph.max_dims)
        results = self.run(graph, weights, values, known, Ambient(rng), extents)
        return results if extents is None else varying.trimmed(results)

    def run(
        self,
        graph: Graph,
        weights: Any,
        values: Env,
        known: Env,
        ambient: Ambient,
        extents: Extents | None = None,
    ) -> list[Value]:
        """Runs the graph or a subgraph. With `extents`, results of a bounded size are `Padded`."""
        extents = extents or self._unbounded
        if setting("jax_disable_jit") and not (extents or is_traced((weights, values, ambient))):
            env = {**self.graph.weights, **weights, **values, **known}
            self._between_stages(graph.nodes, env, ambient)
            return [as_result(env[name]) for name in graph.results]
        is_trip = graph is not self.graph and bool(graph.inputs)
        task = Task(graph, None, packed(known), (), setting("jax_default_prng_impl"), is_trip)
        return self._finish(_State(task, weights, values, ambient, extents))

    def _finish(self, state: _State | list[Value]) -> list[Value]:
        while isinstance(state, _State):
            state = self._advance(state)
        return state

    def _advance(self, state: _State) -> _State | list[Value]:
        """Runs one stage. Gives the state for the next, or the graph's results."""
        task, weights, values, ambient, extents = state
        arrays: list[Value] = [{} if _stays_outside(task, k, x) else x for k, x in values.items()]
        progress, results, after = self._stage(
            task._replace(keys=tuple(values)), weights, arrays, ambient, extents
        )
        if extents and (cause := _cause_for_exact_sizes(task, progress, after)):
            return self._finish_exactly(state, extents, cause)
        if progress is None:
            return results
        if task.waiting is None and task.can_read and is_unreadable((arrays, results)):
            return _with_small_inputs_known(state)
        values = {key: x for key, x in values.items() if key in progress.needed}
        values.update(zip(progress.computed, results, strict=True))
        weights = {key: x for key, x in weights.items() if key in progress.needed}
        try:
            return self._read(progress, _State(task, weights, values, ambient, after))
        except static.Unreadable:
            raise DynamicShapeError(
                f"{progress.cause}, and values cannot be read inside jax.jit, jax.vmap or "
                f"jax.export. Call the model outside them (it is compiled already, and jax.grad "
                f"works), or convert it with {progress.option}, or with outputs=[...] to cut the "
                f"graph before this node"
            ) from None

    def _read(self, progress: Progress, state: _State) -> _State | list[Value]:
        """Reads what the next stage needs, and runs the nodes that no stage can hold."""
        task, weights, values, ambient, extents = state
        sizes = extents or Extents()
        read = {key: static.to_host(sizes.trimmed(values.pop(key))) for key in progress.reads}
        if progress.host_nodes or not any(progress.waiting):
            given = {**self.graph.weights, **weights, **unpacked(progress.known, sizes.exact)}
            needed = {name for node in progress.host_nodes for name in node.reads}
            env = given | {k: sizes.trimmed(x) if k in needed else x for k, x in values.items()}
            self._between_stages(progress.host_nodes, env, ambient)
            if not any(progress.waiting):
                outputs = (values.get(name, env[name]) for name in task.graph.results)
                return varying.as_padded(
                    task.graph, [as_result(sizes.as_output(x)) for x in outputs], sizes
                )
            for node in progress.host_nodes:
                values |= {key: as_result(x) for key, x in values_of(node.writes, env).items()}
                sizes = varying.with_padded_rows(node, values, sizes) if extents else sizes
        sizes, read = sizes.bounding(read)
        task = task._replace(waiting=progress.waiting, known=progress.known + packed(read))
        return _State(task, weights, values, ambient, extents and sizes)

    def _finish_exactly(self, state: _State, extents: Extents, cause: str) -> list[Value]:
        """Goes on with fixed shapes, where a stage cannot work on bounded ones."""
        task, weights, values, ambient, _ = state
        if extents.varies and is_unreadable((weights, list(values.values()), extents)):
            raise DynamicShapeError(
                f"the model cannot work on padded sizes: {cause}. Outside jax.jit, jax.vmap and "
                f"jax.export it runs at the exact size"
            )
        # Without the inputs' sizes, those of `max_sizes=` get another try.
        values = {key: extents.trimmed(x, padded=True) for key, x in values.items()}
        known = packed(unpacked(task.known, partial(extents.exact, padded=True)))
        rest = self._unbounded if extents.varies else None
        results = self._finish(_State(task._replace(known=known), weights, values, ambient, rest))
        self.advice.note_refusal(cause, extents.varies)
        return varying.as_padded(task.graph, results, extents)

    def _between_stages(self, nodes: Collection[Node], env: Any, ambient: Ambient) -> None:
        for node in nodes:
            evaluate(Context(node, env, self.setup, self._subgraph, ambient, between_stages=True))

    def _subgraph(self, ctx: Context, graph: Graph, env: Env) -> list[Value]:
        """Between stages, each branch or trip is a call of its own."""
        if not ctx.between_stages:
            return interpret(ctx, graph, env)
        env = {key: x for key, x in env.items() if x is not self.graph.weights.get(key, ...)}  # type: ignore[call-overload]
        numbers = {k: np.asarray(x) for k, x in env.items() if is_static(x) and not is_host_only(x)}
        # What a loop carries changes with every trip, so no stage is compiled for its value.
        known = {key: x for key, x in numbers.items() if key not in graph.inputs}
        values = {
            k: narrow(numbers[k]) if k in numbers else x for k, x in env.items() if k not in known
        }
        growing = varying.growing_axes(graph, values, ctx.env.setdefault((graph, "shapes"), {}))
        extents = None
        if growing and not setting("jax_disable_jit") and not is_unreadable(values):
            values, extents = varying.in_buckets(graph, values, growing)
        return varying.trimmed(self.run(graph, {}, values, known, ctx.ambient, extents))


def _is_plain(graph: Graph) -> bool:
    """Whether it takes arrays of exact sizes."""
    specs = map(graph.spec, graph.inputs)
    if any(x.kind != "tensor" or x.optional or x.dtype is None or x.dtype == STRING for x in specs):
        return False
    return not graph.max_dims


def _in_one_stage(
    graph: Graph, stage: Any, advice: Advice, prng: str, weights: Any, arrays: Any, rng: Any
) -> Any:
    """The results, if one stage gives them. Jitted, it spares a small model the steps above."""
    if setting("jax_disable_jit"):
        return None
    advice.note_shapes(
        graph, dict(zip(graph.inputs, jax.tree.map(jax.typeof, arrays), strict=True))
    )
    task = Task(graph, None, (), graph.inputs, prng)
    progress, results, _ = stage(task, weights, arrays, Ambient(rng), None)
    return None if progress else results


def _cause_for_exact_sizes(task: Task, progress: Any, after: Extents | None) -> str | None:
    if isinstance(progress, Refusal) or after is None:
        return progress.cause
    if progress and not task.can_read and not after.varies:
        return progress.cause
    is_valid = static.is_abstract(after.valid) or static.to_host(after.valid)
    return None if is_valid else "a size is 0, or differs from another that it must equal"


def _stays_outside(task: Task, key: object, x: Value) -> bool:
    """In a loop, a list that passed through a stage would compile it for each of its lengths."""
    return is_host_only(x) or (task.is_trip and isinstance(key, str) and isinstance(x, list))


def _with_small_inputs_known(state: _State) -> _State:
    """Inside the caller's jit no result can be read, but their small concrete inputs can."""

    def is_small(x: Value) -> bool:
        is_array = isinstance(x, jax.Array | np.ndarray) and not is_host_only(x)
        return is_array and not is_traced(x) and x.size <= SMALL

    small = {key: np.asarray(x) for key, x in state.values.items() if is_small(x)}
    task = state.task._replace(known=state.task.known + packed(small), can_read=False)
    rest = {key: x for key, x in state.values.items() if key not in small}
    return state._replace(task=task, values=rest)
