"""A graph that is ready to be called: it runs its stages in turn, and reads values between them."""

import dataclasses
from collections.abc import Collection, Iterable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from onnx2jax.errors import DynamicShapeError, InputError, OperatorError
from onnx2jax.graph import static
from onnx2jax.graph.dtypes import STRING, X64_ADVICE
from onnx2jax.graph.graph import Graph, Node
from onnx2jax.graph.static import (
    SMALL,
    Env,
    Value,
    is_host_only,
    is_static,
    is_traced,
    is_unreadable,
)
from onnx2jax.jax_support.faults import Fault, report, watched
from onnx2jax.jax_support.settings import is_wide, setting
from onnx2jax.runtime import edges
from onnx2jax.runtime.context import Ambient, Context, Setup, values_of
from onnx2jax.runtime.fault_policy import undecided
from onnx2jax.runtime.interpreter import evaluate, interpret
from onnx2jax.runtime.known import as_known, from_known
from onnx2jax.runtime.meshes import partitioned_by_xla
from onnx2jax.runtime.stages import Outcome, Progress, Task, as_result, run_stage
from onnx2jax.sizes import capacities
from onnx2jax.sizes.advice import Advice
from onnx2jax.sizes.bounded_stage import Refusal, are_valid
from onnx2jax.sizes.extents import Extents
from onnx2jax.sizes.padded import Padded, cut_or_padded
from onnx2jax.transforms.x64 import put

_INVALID = "a size that is 0, or differs from another that it must equal"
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
        self._pads = any(node.bound is not None for node in graph.walk())
        stage = partitioned_by_xla(partial(run_stage, setup, graph.weights))
        self._stage = jax.jit(stage, static_argnums=0)
        self._is_plain = _is_plain(graph) and not self._pads
        self._takes_64_bits = any(is_wide(graph.spec(name)) for name in graph.inputs)
        self._at_once = jax.jit(
            partial(_in_one_stage, graph, self._stage, advice), static_argnums=0
        )

    def __call__(self, weights: Any, values: Env, known: Env, rng: Any) -> list[Value]:
        """The graph's results. Stages are compiled for the shapes of `values`, and for `known`.

        A fault is raised if it can be read, and else reported.
        """
        graph, extents, arrays = self.graph, None, [*values.values()]
        is_usual = self._is_plain and not known and len(arrays) == len(graph.inputs)
        for x in arrays:
            is_usual = is_usual and not isinstance(x, _UNUSUAL)
        if is_usual and self._takes_64_bits:
            arrays = list(map(put, arrays))
        prng = setting("jax_default_prng_impl")
        if is_usual and (outcome := self._at_once(prng, weights, arrays, rng)) is not None:
            if outcome[1]:
                report(undecided(outcome[1]))
            return outcome[0]
        capacities.check_max_dims(graph, values)
        if any(isinstance(x, Padded) for x in values.values()):
            values, extents = capacities.from_padded(graph, values)
            return self.run(graph, weights, values, known, Ambient(rng), extents)
        self.advice.note_shapes(graph, values)
        if graph.max_dims and not is_unreadable((weights, values, rng)):
            values, extents = capacities.in_buckets(graph, values, graph.max_dims)
        results = self.run(graph, weights, values, known, Ambient(rng), extents)
        return results if extents is None else capacities.unpadded(results)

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
        is_main, prng = graph is self.graph, setting("jax_default_prng_impl")
        is_trip, pads = not is_main and bool(graph.inputs), is_main and self._pads
        task = Task(graph, None, as_known(known), (), prng, is_trip, is_main=is_main, pads=pads)
        extents = extents or (Extents() if pads else None)
        if setting("jax_disable_jit") and not (extents or is_traced((weights, values, ambient))):
            env = self._between_stages(task, graph.nodes, {**weights, **values, **known}, ambient)
            return _at_edge(task, [env[name] for name in graph.results])
        return self._finish(_State(task, weights, values, ambient, extents))

    def _finish(self, state: _State | list[Value]) -> list[Value]:
        while isinstance(state, _State):
            state = self._advance(state)
        return state

    def _advance(self, state: _State) -> _State | list[Value]:
        """Runs one stage. Gives the state for the next, or the graph's results."""
        task, weights, values, ambient, extents = state
        args = _arguments(state)
        # A stage that has run cannot take back its side effects, so its trace is looked at first.
        if task.waiting is None and task.can_read and is_unreadable(args[1:]):
            progress = self._stage.eval_shape(*args).progress
            if isinstance(progress, Progress) or (progress and task.pads):
                return _with_small_inputs_known(state)
        elif task.waiting is None and extents and extents.may_break_assumptions:
            assumed = self._stage.eval_shape(*args).extents
            if assumed and not all(are_valid(assumed.bounds, extents.true)):
                return self._finish_exactly(state, extents, _INVALID)
        outcome = self._stage(*args)
        progress, results, after = outcome.progress, outcome.results, outcome.extents
        if extents and (cause := _cause_for_exact_sizes(outcome)):
            return self._finish_exactly(state, extents, cause)
        _check_wide_enough(task.graph, values, outcome.compared)
        report(undecided([*_invalid_sizes(after), *outcome.faults]))
        if progress is None:
            return results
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
            given = {**weights, **from_known(progress.known, sizes.exact)}
            needed = {name for node in progress.host_nodes for name in node.reads}
            env = given | {k: sizes.trimmed(x) if k in needed else x for k, x in values.items()}
            env = self._between_stages(task, progress.host_nodes, env, ambient)
            if not any(progress.waiting):
                outputs = (values.get(name, env[name]) for name in task.graph.results)
                results = _at_edge(task, list(map(sizes.as_output, outputs)))
                return capacities.as_padded(task.graph, results, sizes)
            for node in progress.host_nodes:
                made = values_of(node.writes, env)
                values |= zip(made, _results(made.values()), strict=True)
                sizes = capacities.with_padded_rows(node, values, sizes) if task.pads else sizes
        sizes, read = sizes.bounding(read)
        task = task._replace(waiting=progress.waiting, known=progress.known + as_known(read))
        return _State(task, weights, values, ambient, extents and sizes)

    def _finish_exactly(self, state: _State, extents: Extents, cause: str) -> list[Value]:
        """Goes on with fixed shapes, where a stage cannot work on bounded ones."""
        task, weights, values, *_ = state
        if is_unreadable((weights, list(values.values()), extents)):
            raise DynamicShapeError(
                f"the model cannot work on padded sizes: {cause}. Outside jax.jit, jax.vmap and "
                f"jax.export it runs at the exact size"
            )
        # Without the inputs' sizes, those of `max_sizes=` get another try.
        pads = task.pads and extents.varies and not any(bound.stays for bound in extents.bounds)
        results = self._finish(_resized(state, extents, pads, Extents() if pads else None))
        if task.pads and not pads:
            results = self._with_padding(_resized(state, extents, True, None, padded=True), results)
        self.advice.note_refusal(cause)
        return capacities.as_padded(task.graph, results, extents)

    def _with_padding(self, full: _State, results: list[Value]) -> list[Value]:
        """Exact results, padded to the shapes that they have where `max_sizes=` is reached."""
        try:
            outcome = self._stage.eval_shape(*_arguments(full))
        except OperatorError:
            return results

        def padded(x: Value, like: Any) -> Value:
            is_alike = isinstance(x, jax.Array) and x.ndim == getattr(like, "ndim", None)
            return cut_or_padded(x, list(map(max, x.shape, like.shape))) if is_alike else x

        return results if outcome.progress else list(map(padded, results, outcome.results))

    def _between_stages(self, task: Task, nodes: Collection[Node], env: Any, ambient: Any) -> Env:
        """The values of `env`, and those of the nodes."""
        setup = dataclasses.replace(self.setup, pads=task.pads, x64=jax.enable_x64.value)
        with jax.enable_x64(True):
            env = {**self.graph.weights, **edges.widened(task.graph, env)}
        for node in nodes:
            evaluate(Context(node, env, setup, self._subgraph, ambient, between_stages=True))
        return env

    def _subgraph(self, ctx: Context, graph: Graph, env: Env) -> list[Value]:
        """Between stages, each branch or trip is a call of its own."""
        if not ctx.between_stages:
            return interpret(ctx, graph, env)
        env = {key: x for key, x in env.items() if x is not self.graph.weights.get(key, ...)}  # type: ignore[call-overload]
        numbers = {k: np.asarray(x) for k, x in env.items() if is_static(x) and not is_host_only(x)}
        # What a loop carries changes with every trip, so no stage is compiled for its value.
        known = {key: x for key, x in numbers.items() if key not in graph.inputs}
        values = {k: numbers.get(k, x) for k, x in env.items() if k not in known}
        growing = capacities.growing_axes(graph, values, ctx.env.setdefault((graph, "shapes"), {}))
        extents = None
        if growing and not setting("jax_disable_jit") and not is_unreadable(values):
            values, extents = capacities.in_buckets(graph, values, growing)
        with jax.enable_x64(ctx.setup.x64):
            return capacities.unpadded(self.run(graph, {}, values, known, ctx.ambient, extents))


def _is_plain(graph: Graph) -> bool:
    """Whether it takes arrays of exact sizes."""
    specs = map(graph.spec, graph.inputs)
    if any(x.kind != "tensor" or x.optional or x.dtype is None or x.dtype == STRING for x in specs):
        return False
    return not graph.max_dims


def _in_one_stage(
    graph: Graph, stage: Any, advice: Advice, prng: str, weights: Any, arrays: Any, rng: Any
) -> Any:
    """The results and faults, if one stage gives them. Jitted, it spares the steps above."""
    if setting("jax_disable_jit"):
        return None
    advice.note_shapes(
        graph, dict(zip(graph.inputs, jax.tree.map(jax.typeof, arrays), strict=True))
    )
    args = Task(graph, None, (), graph.inputs, prng), weights, arrays, Ambient(rng), None
    if stage.eval_shape(*args).progress:
        return None
    outcome = stage(*args)
    return outcome.results, outcome.faults


def _arguments(state: _State) -> tuple[Any, ...]:
    """Those of the jitted stage."""
    task, weights, values, ambient, extents = state
    arrays: list[Value] = [{} if _stays_outside(task, key, x) else x for key, x in values.items()]
    return task._replace(keys=tuple(values)), weights, jax.tree.map(put, arrays), ambient, extents


def _results(values: Iterable[Value]) -> list[Value]:
    with jax.enable_x64(True):
        return list(map(as_result, values))


def _at_edge(task: Task, values: list[Value]) -> list[Value]:
    """The graph's results as the caller gets them, where no stage has seen to that."""
    if jax.enable_x64.value or not task.is_main:
        return _results(values)
    with jax.enable_x64(True):
        results, found = watched(edges.narrowed)(task.graph, _results(values))
    report(undecided(found))
    return results


def _resized(
    state: _State, extents: Extents, pads: bool, rest: Extents | None, padded: bool = False
) -> _State:
    """The state with fixed shapes: the true ones, or if `padded`, the bounds of `max_sizes=`."""
    known = as_known(from_known(state.task.known, partial(extents.exact, padded=padded)))
    values = {key: extents.trimmed(x, padded) for key, x in state.values.items()}
    task = state.task._replace(known=known, pads=pads)
    return state._replace(task=task, values=values, extents=rest)


def _cause_for_exact_sizes(outcome: Outcome) -> str | None:
    if isinstance(outcome.progress, Refusal):
        return outcome.progress.cause
    valid = outcome.extents.valid if outcome.extents else True
    is_valid = static.is_abstract(valid) or static.to_host(valid)
    return None if is_valid else _INVALID


def _invalid_sizes(extents: Extents | None) -> list[Fault]:
    if extents is None or not static.is_abstract(extents.valid):
        return []
    message = (
        "a padded size exceeds its capacity, is too small for the model, or differs from a size "
        "that it must equal"
    )
    return [Fault(~extents.valid, np.zeros(0, np.int32), message, error=InputError)]


def _check_wide_enough(graph: Graph, values: Env, compared: Collection[Any]) -> None:
    for name in compared:
        if is_traced(values[name]):
            raise InputError(
                f"the model compares the input {graph.spec(name)} with constants beyond 32 bits, "
                f"but jax.jit or jax.vmap has narrowed it. Call the model outside them with a "
                f"NumPy array, or {X64_ADVICE}"
            )


def _stays_outside(task: Task, key: object, x: Value) -> bool:
    """In a loop, a list that passed through a stage would compile it for each of its lengths."""
    return is_host_only(x) or (task.is_trip and isinstance(key, str) and isinstance(x, list))


def _with_small_inputs_known(state: _State) -> _State:
    """Inside the caller's jit no result can be read, but their small concrete inputs can."""

    def is_small(x: Value) -> bool:
        is_array = isinstance(x, jax.Array | np.ndarray) and not is_host_only(x)
        return is_array and not is_traced(x) and x.size <= SMALL

    small = {key: np.asarray(x) for key, x in state.values.items() if is_small(x)}
    task = state.task._replace(known=state.task.known + as_known(small), can_read=False)
    rest = {key: x for key, x in state.values.items() if key not in small}
    return state._replace(task=task, values=rest)
