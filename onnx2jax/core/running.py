"""Runs the stages of a graph in turn, and reads values between them."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from onnx2jax.core import static, varying
from onnx2jax.core.advice import Advice
from onnx2jax.core.context import Ambient, Context, Env, Setup
from onnx2jax.core.dtypes import narrow
from onnx2jax.core.extents import Extents
from onnx2jax.core.graph import Graph, Node
from onnx2jax.core.stages import Progress, Refusal, Task, as_result, freeze, thaw
from onnx2jax.core.static import SMALL, Value, is_host_only, is_static, is_traced, is_unreadable
from onnx2jax.core.tracer import evaluate, interpret
from onnx2jax.errors import DynamicShapeError, OperatorError
from onnx2jax.numerics.settings import setting


@dataclass(frozen=True, eq=False)
class Runner:
    stage: Callable[..., Any]  # `run_stage`, jitted.
    setup: Setup
    constants: Mapping[Any, np.ndarray]
    unbounded: Extents | None  # For inputs of exact sizes. Nodes may still add bounded ones.
    advice: Advice

    def __call__(
        self,
        graph: Graph,
        weights: Any,
        values: Env,
        known: Env,
        ambient: Ambient,
        extents: Extents | None = None,
        is_trip: bool = False,
    ) -> list[Value]:
        extents = extents or self.unbounded
        if setting("jax_disable_jit") and not (extents or is_traced((weights, values, ambient))):
            env = {**self.constants, **weights, **values, **known}
            self._between_stages(graph.nodes, env, ambient)
            return [as_result(env[name]) for name in graph.results]
        task = Task(graph, None, freeze(known), (), setting("jax_default_prng_impl"), is_trip)
        return self._from(task, weights, values, ambient, extents)

    def _from(
        self, task: Task, weights: Any, values: Env, ambient: Ambient, extents: Extents | None
    ) -> list[Value]:
        """The graph's results, from a stage on."""
        arrays: list[Value] = [{} if _stays_outside(task, x) else x for x in values.values()]
        progress, results, after = self.stage(
            task._replace(keys=tuple(values)), weights, arrays, ambient, extents
        )
        if extents and (cause := _cause_for_exact_sizes(task, progress, after)):
            return self._exactly(task, weights, values, ambient, extents, cause)
        if progress is None:
            return results
        if task.waiting is None and task.can_read and is_unreadable((arrays, results)):
            # Inside the caller's jit no result can be read, but their small concrete inputs can.
            small = {key: np.asarray(x) for key, x in values.items() if _is_small(x)}
            task = task._replace(known=task.known + freeze(small), can_read=False)
            rest = {key: x for key, x in values.items() if key not in small}
            return self._from(task, weights, rest, ambient, extents)
        values = {key: x for key, x in values.items() if key in progress.needed}
        values.update(zip(progress.computed, results, strict=True))
        try:
            return self._after(progress, task, weights, values, ambient, after)
        except jax.errors.TracerArrayConversionError:
            raise DynamicShapeError(progress.message) from None

    def _after(
        self,
        progress: Progress,
        task: Task,
        weights: Any,
        values: Env,
        ambient: Ambient,
        extents: Extents | None,
    ) -> list[Value]:
        """Reads what the next stage needs, and runs the nodes that no stage can hold."""
        sizes = extents or Extents()
        read = {key: static.to_host(sizes.trimmed(values.pop(key))) for key in progress.reads}
        if progress.host_nodes or not any(progress.waiting):
            env = {**self.constants, **weights, **thaw(progress.known, sizes.exact), **values}
            for name in {name for node in progress.host_nodes for name in node.reads}:
                self.advice.note_padding_seen(name, env[name], sizes)
                env[name] = sizes.trimmed(env[name])
            self._between_stages(progress.host_nodes, env, ambient)
            if not any(progress.waiting):
                return [as_result(sizes.trimmed(env[name])) for name in task.graph.results]
            for node in progress.host_nodes:
                values |= {name: as_result(env[name]) for name in node.writes}
                sizes = varying.with_padded_rows(node, values, sizes) if extents else sizes
        sizes, read = sizes.bounding(read)
        task = task._replace(waiting=progress.waiting, known=progress.known + freeze(read))
        return self._from(task, weights, values, ambient, extents and sizes)

    def _exactly(
        self, task: Task, weights: Any, values: Env, ambient: Ambient, extents: Extents, cause: str
    ) -> list[Value]:
        """Goes on with true shapes, where a stage cannot work on bounded ones."""
        is_bounded = any(not bound.stays for bound in extents.bounds)
        if is_bounded and is_unreadable((weights, list(values.values()), extents)):
            raise DynamicShapeError(
                f"the model cannot work on padded sizes: {cause}. Outside jax.jit, jax.vmap and "
                f"jax.export it runs at the exact size"
            )
        values = {key: extents.trimmed(x) for key, x in values.items()}
        task = task._replace(known=freeze(thaw(task.known, extents.exact)))
        results = self._from(task, weights, values, ambient, self.unbounded if is_bounded else None)
        self.advice.note_refusal(cause, is_bounded)
        return varying.as_padded(task.graph, results) if is_bounded else results

    def _between_stages(self, nodes: Collection[Node], env: Any, ambient: Ambient) -> None:
        try:
            for node in nodes:
                evaluate(Context(node, env, self.setup, self._subgraph, ambient, True))
        except OperatorError as error:
            if isinstance(error.__cause__, jax.errors.TracerArrayConversionError):
                raise error.__cause__ from None
            raise

    def _subgraph(self, ctx: Context, graph: Graph, env: Env) -> list[Value]:
        if not ctx.between_stages:
            return interpret(ctx, graph, env)
        env = {key: x for key, x in env.items() if x is not self.constants.get(key, ...)}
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
        return varying.trimmed(
            self(graph, {}, values, known, ctx.ambient, extents, bool(graph.inputs))
        )


def _cause_for_exact_sizes(task: Task, progress: Any, after: Extents | None) -> str | None:
    if isinstance(progress, Refusal) or after is None:
        return progress.cause
    if progress and not task.can_read and all(bound.stays for bound in after.bounds):
        return progress.message.partition(", and values cannot be read")[0]
    is_valid = static.is_abstract(after.valid) or static.to_host(after.valid)
    return None if is_valid else "a size is 0, or differs from another that it must equal"


def _stays_outside(task: Task, x: Value) -> bool:
    """In a loop, a list that passed through a stage would compile it for each of its lengths."""
    return is_host_only(x) or (task.is_trip and isinstance(x, list))


def _is_small(x: Value) -> bool:
    is_array = isinstance(x, jax.Array | np.ndarray) and not is_host_only(x)
    return is_array and not is_traced(x) and x.size <= SMALL
