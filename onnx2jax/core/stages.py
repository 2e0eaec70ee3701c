"""Runs a graph as jitted stages, and reads the sizes that depend on data between them.

A stage traces every node that it can. Most graphs finish in the first. A node that needs a value
pauses, its dependants wait, and the stage returns what the next one needs.
"""

from __future__ import annotations

import threading
from collections import ChainMap, OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import jax
import numpy as np

from onnx2jax.core import static
from onnx2jax.core.dtypes import STRING, is_float, narrow
from onnx2jax.core.graph import Graph, Node
from onnx2jax.core.hoisting import FixedWeights, Hoisted
from onnx2jax.core.meshes import partitioned_by_xla
from onnx2jax.core.static import Value, is_host_only, is_static
from onnx2jax.core.tracer import Ambient, Context, Env, Pause, evaluate
from onnx2jax.errors import DynamicShapeError, InputError, OperatorError

MAX_STAGES_CACHED = 128
"""Compiled stages that one graph keeps. The one that was used least recently goes first."""

Shortcut = Callable[[list[Any]], Sequence[Value]]

Known = tuple[tuple[Hashable, np.dtype, tuple[int, ...], Hashable], ...]
"""Static values in a hashable form: key, dtype, shape and contents."""


@jax.tree_util.register_static
@dataclass(frozen=True)
class Progress:
    """What a stage leaves to do. It is the static part of the jitted function's result."""

    waiting: bytes = b""  # A flag for each node of the graph; empty once all are done.
    known: Known = ()
    computed: tuple[Hashable, ...] = ()  # The keys of the values that the stage returns.
    reads: tuple[Hashable, ...] = ()  # Those of them that the next stage needs statically.
    needed: frozenset[Hashable] = frozenset()
    host_nodes: tuple[Node, ...] = ()
    cause: tuple[Node, str] | None = None


class Stages:
    """A graph with its compiled stages."""

    def __init__(
        self,
        graph: Graph,
        constants: Mapping[str, np.ndarray],
        wanted: Collection[str],
        compile: Callable[[Callable[..., Any]], Callable[..., Any]] = jax.jit,
    ) -> None:
        self.graph, self._constants, self._wanted = graph, constants, wanted
        self._compile = compile
        self._all_nodes = bytes([True] * len(graph.nodes))
        self._compiled: OrderedDict[Hashable, Callable[..., Any]] = OrderedDict()
        self._subgraphs: dict[Graph, Stages] = {}
        self._lock = threading.Lock()

    def __call__(
        self, weights: Mapping[str, Value], values: Env, known: Env, ambient: Ambient | None
    ) -> Sequence[Value]:
        """The graph's results. Stages are compiled for the shapes of `values`, and for `known`."""
        waiting, frozen = self._all_nodes, _freeze(known) if known else ()
        while True:
            stage, arrays = self._stage(waiting, frozen, values)
            progress, results = stage(weights, arrays, ambient)
            if progress is _FINISHED:
                return results
            values = {key: x for key, x in values.items() if key in progress.needed}
            values.update(zip(progress.computed, results, strict=True))
            frozen, waiting = progress.known, progress.waiting
            try:
                frozen += _freeze({key: static.to_host(values.pop(key)) for key in progress.reads})
                if progress.host_nodes or not waiting:
                    env = ChainMap(values, _thaw(frozen), weights, self._constants)  # type: ignore[arg-type]
                    for node in progress.host_nodes:
                        self._run_on_host(node, cast(Env, env), ambient or Ambient())
            except jax.errors.TracerArrayConversionError:
                raise _unreadable(*progress.cause) from None
            if not waiting:
                return [_as_result(env[name]) for name in self.graph.results]

    def shortcut(self, weights: FixedWeights, values: Env) -> Shortcut | None:
        """A function of arrays like `values`, if one stage computes the results from them."""
        stage, arrays = self._stage(self._all_nodes, (), values)
        bound = stage.bound(weights, arrays, None) if isinstance(stage, Hoisted) else None
        if bound is None or bound.results[0] is not _FINISHED:
            return None
        return lambda arrays: bound.run(arrays)[1]

    def _stage(self, waiting: bytes, known: Known, values: Env) -> tuple[Callable[..., Any], list]:
        """The jitted function that goes on from here, and the arrays to call it with."""
        signature = tuple([_signature(x) for x in values.values()])
        arrays = list(values.values())
        if _ON_HOST in signature:
            arrays = [None if is_host_only(x) else x for x in arrays]
        key = (waiting, known, tuple(values), signature)
        with self._lock:
            stage = self._compiled.get(key)
            if stage is None:
                stage = self._compiled[key] = self._compile(partitioned_by_xla(self._tracer(*key)))
                if len(self._compiled) > MAX_STAGES_CACHED:
                    self._compiled.popitem(last=False)
            self._compiled.move_to_end(key)
        return stage, arrays

    def _tracer(
        self, waiting: bytes, known: Known, keys: Sequence[Hashable], signature: Sequence[Any]
    ) -> Callable[..., Any]:
        # JAX's caches refer to the function, so it must not refer to `self` and its other stages.
        graph, constants, wanted = self.graph, self._constants, self._wanted

        def stage(weights: Env, arrays: list[Value], ambient: Ambient | None) -> Any:
            given = {**weights, **dict(zip(keys, arrays, strict=True))}
            given.update((k, {}) for k, s in zip(keys, signature, strict=True) if s is _ON_HOST)
            env = {**cast(Env, constants), **given, **_thaw(known)}
            nodes = [node for node, flag in zip(graph.nodes, waiting, strict=True) if flag]
            later, pauses = _trace_ready(nodes, env, ambient or Ambient(), wanted)
            if not pauses and not any(is_host_only(env[name]) for name in graph.results):
                return _FINISHED, [_as_result(env[name]) for name in graph.results]
            return _hand_over(graph, env, ChainMap(given, constants), later, pauses)  # type: ignore[arg-type]

        return stage

    def _run_on_host(self, node: Node, env: Env, ambient: Ambient) -> None:
        try:
            evaluate(Context(node, env, ambient, self._wanted, self._run_subgraph))
        except OperatorError as error:
            if isinstance(error.__cause__, jax.errors.TracerArrayConversionError):
                raise error.__cause__ from None
            raise
        env.update((name, _as_result(env[name])) for name in node.writes)

    def _run_subgraph(
        self, graph: Graph, captures: Env, args: Sequence[Value], ambient: Ambient
    ) -> list[Value]:
        if graph not in self._subgraphs:
            self._subgraphs[graph] = Stages(graph, self._constants, self._wanted, self._compile)
        captures = {k: x for k, x in captures.items() if x is not self._constants.get(k, ...)}  # type: ignore[call-overload]
        known = {key: x for key, x in captures.items() if is_static(x) and not is_host_only(x)}
        values = {key: x for key, x in captures.items() if key not in known}
        values.update(zip(graph.inputs, map(_as_argument, args), strict=True))
        return list(self._subgraphs[graph]({}, values, known, ambient))


_FINISHED = Progress(waiting=b"finished")
_ON_HOST = "on the host"


def _trace_ready(
    nodes: Sequence[Node], env: Env, ambient: Ambient, wanted: Collection[str]
) -> tuple[list[Node], dict[Node, Pause]]:
    """Evaluates the nodes that can be. Returns the others, and why the first of those paused."""
    later, pauses = [], {}
    for node in nodes:
        if not all(name in env for name in node.reads):
            later.append(node)
            continue
        try:
            # A value that stayed outside the jitted function stands here as an empty map.
            if any(isinstance(env[name], dict) for name in node.reads):
                raise Pause(node, "works on strings or maps")
            evaluate(Context(node, env, ambient, wanted))
        except Pause as pause:
            later.append(node)
            pauses[node] = pause.with_traceback(None)
    return later, pauses


def _hand_over(
    graph: Graph, env: Env, given: Env, later: list[Node], pauses: dict[Node, Pause]
) -> tuple[Progress, list[Value]]:
    """What an unfinished stage returns. Values that it was given are not copied out again."""
    reads: Env = {name: env[name] for name in _sizes_needed_later(later, env)}
    for pause in pauses.values():
        reads |= pause.reads
        env |= pause.keeps
    needed = {*graph.results, *(name for node in later for name in node.reads)}
    fresh: Env = {
        key: x
        for key, x in env.items()
        if (key in needed or (isinstance(key, tuple) and key[0] in pauses))
        and x is not given.get(key, ...)
    }
    known = {key: x for key, x in fresh.items() if is_static(x)}
    computed = {key: x for key, x in fresh.items() if key not in known} | reads
    host_nodes = tuple(node for node, pause in pauses.items() if not pause.reads)
    waiting = set(later) - set(host_nodes)
    progress = Progress(
        waiting=bytes(node in waiting for node in graph.nodes) if waiting else b"",
        known=_freeze(known),
        computed=tuple(computed),
        reads=tuple(reads),
        needed=frozenset(needed),
        host_nodes=host_nodes,
        cause=next(((pause.node, pause.reason) for pause in pauses.values()), None),
    )
    return progress, [static.to_device(x) for x in computed.values()]


def _sizes_needed_later(later: Sequence[Node], env: Env) -> Iterator[str]:
    """Integers at hand that waiting shape arithmetic needs. Reading them now saves a stage."""
    sources: dict[str, set[str]] = {}

    def sources_of(name: str) -> set[str] | None:
        x = env.get(name)
        if is_static(x):
            return set()
        if isinstance(x, jax.Array) and not is_float(x) and static.namespace_for(x.shape) is np:
            return {name}
        return sources.get(name)

    for node in later:
        assert node.rule is not None
        found = [sources_of(name) if name else set() for name in node.inputs]
        for index, names in enumerate(found):
            if names and node.rule.slot(index) in node.rule.static:
                yield from sorted(names)
        if node.rule.shape_only:
            found = []
        if node.rule.shape_only or (node.rule.folds and None not in found):
            sources.update(dict.fromkeys(node.writes, set().union(*filter(None, found))))


def _unreadable(node: Node, reason: str) -> DynamicShapeError:
    rule = node.rule
    assert rule is not None
    if node.subgraphs and "rows" in reason:
        option = "max_loop_iterations=n to pad the rows"
    elif rule.sized and not node.subgraphs and "size" in reason:
        option = f"max_sizes={{'{node.writes[0]}': n}} to pad it"
    else:
        option = "constants={name: value} to fix the input that decides it"
    return DynamicShapeError(
        f"{node} {reason}, and values cannot be read inside jax.jit, jax.vmap or jax.export. "
        f"Call the model outside them (it is compiled already, and jax.grad works), or convert "
        f"it with {option}, or with outputs=[...] to cut the graph before this node"
    )


def _signature(x: Value) -> Hashable:
    if isinstance(x, list):
        return _ON_HOST if is_host_only(x) else tuple(map(_signature, x))
    if isinstance(x, dict) or (type(x) is np.ndarray and x.dtype.kind == "T"):
        return _ON_HOST
    return None if x is None else x.shape


def _as_argument(x: Value) -> Value:
    return narrow(np.asarray(x)) if is_static(x) and not is_host_only(x) else x


def _as_result(x: Value) -> Value:
    try:
        return x if is_host_only(x) else static.to_device(x)
    except InputError as error:
        raise OperatorError(f"in a result of the graph, {error}") from None


def _freeze(values: Env) -> Known:
    return tuple(
        (key, x.dtype, x.shape, tuple(x.flat) if x.dtype in (object, STRING) else x.tobytes())
        for key, x in values.items()
    )


def _thaw(known: Known) -> Env:
    def array(data: Any, dtype: np.dtype) -> np.ndarray:
        return np.array(data, dtype) if isinstance(data, tuple) else np.frombuffer(data, dtype)

    return {key: array(data, dtype).reshape(shape) for key, dtype, shape, data in known}
