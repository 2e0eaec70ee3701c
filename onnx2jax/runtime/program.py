"""`Program`: a graph that is ready to be called. It runs its stages in turn."""

import weakref
from collections.abc import Collection, Hashable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from onnx2jax.errors import DynamicShapeError, InputError, OperatorError
from onnx2jax.graph.graph import Graph
from onnx2jax.graph.static import Env, Value, is_abstract, is_traced, is_unreadable, to_host
from onnx2jax.jax_support.alarms import asked, asking, is_staged
from onnx2jax.jax_support.faults import Fault, report
from onnx2jax.jax_support.settings import setting
from onnx2jax.runtime import edges
from onnx2jax.runtime.context import Setup
from onnx2jax.runtime.fault_policy import undecided
from onnx2jax.runtime.host import Host
from onnx2jax.runtime.meshes import partitioned_by_xla
from onnx2jax.runtime.origins import check_results
from onnx2jax.runtime.stages import Progress, run_stage
from onnx2jax.runtime.state import State, Task, as_known
from onnx2jax.runtime.status_line import StatusLine
from onnx2jax.sizes import capacities
from onnx2jax.sizes.advice import Advice
from onnx2jax.sizes.bounded_stage import Refusal, are_valid
from onnx2jax.sizes.extents import Extents
from onnx2jax.sizes.padded import cut_or_padded

_UNSIZED = Extents(guesses=True)
_INVALID = "a size that is 0, is no multiple of a number, or differs from another"


class Program:
    """Holds one `jax.jit` for all the stages of a graph and of its subgraphs.

    The graph's own weights are the constants. `by_value` are the inputs that decide sizes.
    """

    def __init__(
        self, graph: Graph, setup: Setup, by_value: Collection[str], advice: Advice
    ) -> None:
        self.graph, self.setup, self.advice = graph, setup, advice
        self.by_value = frozenset(by_value)
        self._first = Task(
            weakref.ref(graph), pads=any(node.bound is not None for node in graph.walk())
        )
        stage = partitioned_by_xla(partial(run_stage, setup, graph.weights))
        self._line = StatusLine("compiling")
        self._stage = jax.jit(self._line.started_by(stage), static_argnums=0)
        self._plain: set[Hashable] = set()  # The `_kinds` of inputs that `at_once` serves.

    def __call__(
        self, weights: Any, values: Env, known: Env, rng: Any = None, extents: Extents | None = None
    ) -> list[Value]:
        """The graph's results. Stages are compiled for the shapes of `values`, and for `known`.

        With `extents`, results of a bounded size are `Padded`. A fault is raised if it can be
        read, and else reported.
        """
        task = self._first._replace(known=as_known(known)) if known else self._first
        extents = extents or (_UNSIZED if task.pads else None)
        state = State(task, weights, values, (rng,), extents)
        if (alarms := asked()) is None:
            return self._finish(state)
        if is_traced((weights, values)) and not is_staged():  # A derivative may have to be named.
            state = state.updated(values, extents, has_runs=False)
        with jax.disable_jit(False) if alarms.within == "replayed" else nullcontext():
            with asking(alarms._replace(within=None)):
                results = self._finish(state)
            check_results(alarms, self.setup, state, results)
        return results

    def at_once(self, weights: Any, feeds: Mapping[str, Any]) -> list[Value] | None:
        """The results, if inputs of the same kinds have needed only one stage, with no faults.

        A tiny network would spend as long on checking its inputs again as on all the rest.
        """
        if _kinds(feeds) not in self._plain or jax.debug_nans.value or jax.debug_infs.value:
            return None
        # JAX may still be reading a NumPy input when the call has returned.
        arrays = [x.copy() if type(x) is np.ndarray else x for x in feeds.values()]
        fixed = self._first, tuple(feeds), setting("jax_default_prng_impl")
        try:
            progress, results, faults, _, compared = self._stage(
                fixed, weights, arrays, (None,), None
            )
        finally:
            if self._line.running:
                self._line.stop()
        return None if progress or faults or compared else results  # Other settings may differ.

    def _finish(self, state: State | list[Value]) -> list[Value]:
        while isinstance(state, State):
            try:
                state = self._advance(state)
            finally:
                if self._line.running:
                    self._line.stop()
        return state

    def _advance(self, state: State) -> State | list[Value]:
        """Runs one stage. Gives the state for the next, or the graph's results."""
        task, weights, values, ambient, extents = state
        args = state.arguments()
        # A first stage that would be thrown away is only traced, since it may have side effects.
        if task.waiting is None and task.can_read and is_unreadable(args):
            progress, *_ = self._stage.eval_shape(*args)
            if isinstance(progress, Progress) or (progress and task.pads):
                return state.with_small_inputs_known()
        elif task.waiting is None and extents and extents.may_break_assumptions:
            *_, assumed, _ = self._stage.eval_shape(*args)
            if assumed and not all(are_valid(assumed.bounds, extents.true)):
                return self._finish_exactly(state, extents, _INVALID)

        progress, results, faults, after, compared = self._stage(*args)
        if extents and isinstance(progress, Refusal):
            return self._finish_exactly(state, extents, progress.cause)
        if extents and is_abstract(after.valid):
            faults = [_invalid_sizes(after), *faults]
        elif extents and not to_host(after.valid):
            if extents.counts and len(after.bounds) > len(extents.bounds):
                return state._replace(extents=replace(extents, counts=False))  # Read the counts.
            return self._finish_exactly(state, extents, _INVALID)
        if compared:
            edges.check_wide_enough(task.graph, {name: values[name] for name in compared})
        if faults:
            report(undecided(faults))
        if progress is None:
            is_plain = not (faults or compared or extents or task.graph.max_dims)
            if is_plain and task is self._first and ambient[0] is None and _are_ready(values):
                self._plain.add(_kinds(values))
            return results
        self._line.stop()
        host = Host(self.setup, self.graph.weights, self._finish)
        return host.advance(State(task, weights, values, ambient, after), progress, results)

    def _finish_exactly(self, state: State, extents: Extents, cause: str) -> list[Value]:
        """Goes on with fixed shapes, where a stage cannot work on bounded ones."""
        task, weights, values, *_ = state
        if is_unreadable((weights, list(values.values()), extents)):
            raise DynamicShapeError(
                f"the model cannot work on padded sizes: {cause}. Outside jax.jit, jax.vmap and "
                f"jax.export it runs at the exact size"
            )
        # With exact inputs, the stage may yet work on the padded results of `max_sizes=`.
        pads = task.pads and extents.varies and not any(bound.stays for bound in extents.bounds)
        results = self._finish(state.at_fixed_shapes(extents, pads, _UNSIZED if pads else None))
        if task.pads and not pads:
            full = state.at_fixed_shapes(extents, True, None, padded=True)
            results = self._with_padding(full, results)
        self.advice.note_refusal(cause)
        return capacities.as_padded(task.graph, results, extents)

    def _with_padding(self, full: State, results: list[Value]) -> list[Value]:
        """Exact results, padded to the shapes that they have where `max_sizes=` is reached."""
        try:
            progress, types, *_ = self._stage.eval_shape(*full.arguments())
        except OperatorError:
            return results

        def padded(x: Value, like: Any) -> Value:
            is_alike = isinstance(x, jax.Array) and x.ndim == getattr(like, "ndim", None)
            return cut_or_padded(x, list(map(max, x.shape, like.shape))) if is_alike else x

        return results if progress else list(map(padded, results, types))


def _kinds(values: Mapping[Any, Any]) -> Any:
    try:
        return tuple([(name, type(x), x.shape, x.dtype) for name, x in values.items()])
    except AttributeError:
        return None


def _are_ready(values: Env) -> bool:
    """Whether all the values are concrete arrays that `jax.jit` takes as they are."""
    are_narrow = (isinstance(x, np.ndarray | jax.Array) and x.itemsize < 8 for x in values.values())
    return all(are_narrow) and not is_traced(values)


def _invalid_sizes(extents: Extents) -> Fault:
    message = (
        "a padded size exceeds its capacity, is too small for the model, or differs from a size "
        "that it must equal"
    )
    return Fault(~extents.valid, np.zeros(0, np.int32), message, error=InputError)
