"""Finds where the NaN or the infinity in a call's results began, by running it node by node.

Each entry that is not finite is labelled with its origin. To tell which origin reaches an entry of
a node's result, the node is computed again with numbers in place of the later origins' entries.
"""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.errors import NonFiniteError, NonFiniteWeightError, Onnx2JaxError
from onnx2jax.graph import static
from onnx2jax.graph.graph import Graph
from onnx2jax.graph.rewriter import rule_of
from onnx2jax.graph.static import Env, Value
from onnx2jax.jax_support import faults
from onnx2jax.jax_support.alarms import Alarms, asking, for_each_example, is_staged
from onnx2jax.runtime import edges
from onnx2jax.runtime.context import Ambient, Context, Setup, unrounded, values_of
from onnx2jax.runtime.interpreter import evaluate, interpret
from onnx2jax.runtime.state import State, from_known

_FINITE = np.iinfo(np.int32).max
"""The label of a finite entry. Any other is the index of an origin."""

_STAND_INS = 0.5, 2.0
"""One of these is in the domain of each function, so a node that fails on both fails by itself."""


class Origin(NamedTuple):
    """Where some NaNs or infinities began."""

    text: str
    is_nan: bool
    is_deliberate: bool = False  # Such as a mask's.
    error: type[Exception] = NonFiniteError
    cause: "Origin | None" = None  # For NaN, the infinity that it was made from.


def check_results(alarms: Alarms, setup: Setup, state: State, results: list[Value]) -> None:
    """Raises an error that names the origin, if a call's results hold what the `alarms` forbid."""
    floats = [x for x in jax.tree.leaves(results) if _is_inexact(x)]
    if alarms.within == "compiled":
        for x in floats:
            is_bad = jnp.isnan(x) | (alarms.infs & (x == np.inf))
            faults.require(~is_bad, "a result holds NaN or infinity", error=NonFiniteError)
        return

    def check(floats: list[Value], *rest: Any) -> None:
        arrays = list(map(np.asarray, floats))
        has_nan = any(np.isnan(x).any() for x in arrays)
        if has_nan or (alarms.infs and any(np.isinf(x).any() for x in arrays)):
            _raise_first(alarms, _origins_of_results(setup, State(state.task, *rest)))
        if has_nan and alarms.nans:
            raise NonFiniteError("a result holds NaN, but not when the nodes run one by one")

    if not is_staged():  # JAX checks the results of the caller's jit, and then calls us plainly.
        for_each_example(check, floats, *state[1:])


def _raise_first(alarms: Alarms, origins: Iterable[Origin]) -> None:
    for origin in origins:
        cause = origin.cause
        if alarms.infs and cause and not cause.is_deliberate:
            raise cause.error(f"{cause.text}, from which {origin.text}")
        if alarms.nans if origin.is_nan else alarms.infs and not origin.is_deliberate:
            raise origin.error(f"{origin.text}, since {cause.text}" if cause else origin.text)


def _origins_of_results(setup: Setup, state: State) -> list[Origin]:
    """The origins that reach the results of a call, in the order in which they arose."""
    graph, search = state.task.graph, _Search()
    state = state.at_fixed_shapes(state.extents, False, None) if state.extents else state
    setup = dataclasses.replace(setup, x64=jax.enable_x64.value)
    given = {**state.weights, **state.values, **from_known(state.task.known, None)}
    with jax.enable_x64(True), asking(None), faults.collected():
        env: Env = {**graph.weights, **edges.widened(graph, given)}  # type: ignore[dict-item]
        for name in (*graph.inputs, *graph.captures):
            kind = "input" if name in graph.inputs else "weight" if name in given else "constant"
            search.label_given(kind, name, env.get(name))
        search.run(graph, env, setup, Ambient(*state.ambient))
    return [search.origins[i] for i in search.reaching([env[name] for name in graph.results])]


class _Search:
    """Runs nodes one by one, and labels the arrays that are not finite."""

    def __init__(self) -> None:
        self.origins: list[Origin] = []
        # By an array's identity, which lasts into and out of subgraphs: the array and its labels.
        self._labelled: dict[int, tuple[Any, np.ndarray]] = {}

    def reaching(self, values: Any) -> list[int]:
        """The labels that the values have, in order."""
        found = (self._labelled.get(id(x)) for x in jax.tree.leaves(values))
        return sorted({int(i) for pair in found if pair for i in np.unique(pair[1])} - {_FINITE})

    def label_given(self, kind: str, name: str, value: Value) -> None:
        """Labels an input, a weight or a constant."""
        error = NonFiniteWeightError if kind == "weight" else NonFiniteError
        for x, labels in self._unlabelled(value):
            for what, entries in _by_kind(x):
                is_mask = what == "-inf" or (what == "inf" and kind == "constant")
                origin = Origin(f"the {kind} '{name}' holds {what}", what == "NaN", is_mask, error)
                labels[entries] = self._label_of(origin)

    def run(self, graph: Graph, env: Env, setup: Setup, ambient: Ambient) -> None:
        for node in graph.nodes:
            self._evaluate(Context(node, env, setup, interpret, ambient, between_stages=True))

    def _evaluate(self, ctx: Context) -> None:
        node, env = ctx.node, ctx.env
        earlier = self.reaching([env[name] for name in node.reads])
        inner: list[int] = []

        def subgraph(ctx: Context, graph: Graph, env: Env) -> list[Value]:
            if not ctx.between_stages or static.is_traced([list(env.values()), ctx.ambient]):
                return interpret(ctx, graph, env)
            self._inherit(ctx, [env[name] for name in graph.inputs], earlier)
            self.run(graph, env, ctx.setup, ctx.ambient)
            inner.extend(self.reaching(results := [env[name] for name in graph.outputs]))
            return results

        evaluate(ctx.replace(run=subgraph))
        results = [env[name] for name in node.writes]
        if node.subgraphs:
            self._inherit(ctx, results, sorted(inner) + earlier)
        else:
            self._attribute(ctx, results, earlier)

    def _inherit(self, ctx: Context, values: list[Value], earlier: list[int]) -> None:
        """Labels what a loop has sliced or stacked, by the first of the origins that may fit."""
        for x, labels in self._unlabelled(values):
            for what, entries in _by_kind(x):
                alike = [i for i in earlier if self.origins[i].is_nan == (what == "NaN")]
                labels[entries] = alike[0] if alike else self._made(ctx, what, None)

    def _attribute(self, ctx: Context, results: list[Value], earlier: list[int]) -> None:
        """Labels each entry by the first origin that, with those before it, gives that entry."""
        if not (fresh := {id(x): labels for x, labels in self._unlabelled(results)}):
            return
        limits = [-1, *earlier]
        trials = [[self._again(ctx, i, number) for number in _STAND_INS] for i in limits[:-1]]
        for index, x in enumerate(jax.tree.leaves(results)):
            if id(x) not in fresh:
                continue
            needed = np.full(x.shape, limits[-1], np.int32)
            for limit, trial in reversed(list(zip(limits, trials, strict=False))):
                needed[np.all([_are_alike(x, ys.get(index)) for ys in trial], 0)] = limit
            for what, entries in _by_kind(x):
                # What an earlier infinity has caused comes before what the node makes by itself.
                for i in sorted(np.unique(needed[entries]), key=lambda i: i < 0):
                    cause = self.origins[i] if i >= 0 else None
                    passes = cause and cause.is_nan == (what == "NaN")
                    label = i if passes else self._made(ctx, what, cause)
                    fresh[id(x)][entries & (needed == i)] = label

    def _again(self, ctx: Context, limit: int, number: float) -> Mapping[int, Value]:
        """The leaves of a node's results, with a number for each entry labelled above `limit`."""

        def mended(stored: Value, x: Value) -> Value:
            if id(stored) not in self._labelled:
                return x
            labels = self._labelled[id(stored)][1]
            y = np.where((labels > limit) & (labels != _FINITE), np.array(number, x.dtype), x)
            return y if static.is_static(x) else jnp.asarray(y)

        env = values_of(ctx.node.reads, ctx.env)
        for name in (name for name in ctx.node.reads if self.reaching(ctx.env[name])):
            for key in env.keys() & {name, unrounded(name)}:
                env[key] = jax.tree.map(mended, ctx.env[name], env[key])
        with contextlib.suppress(Onnx2JaxError):
            evaluate(ctx.replace(env=env))
        return dict(enumerate(jax.tree.leaves([env.get(name) for name in ctx.node.writes])))

    def _made(self, ctx: Context, what: str, cause: Origin | None) -> int:
        node, trips = ctx.node, ", ".join(map(str, ctx.ambient.trips))
        text = f"{node} made {what}{f' in trip {trips} of its loop' * bool(trips)}"
        # A node that takes no floats has the value as an attribute.
        is_stated = not any(map(_is_inexact, jax.tree.leaves([ctx.env[n] for n in node.reads])))
        is_stated &= not (rule_of(node).casts_to or rule_of(node).foreign)
        return self._label_of(Origin(text, what == "NaN", is_stated, cause=cause))

    def _label_of(self, origin: Origin) -> int:
        self.origins.append(origin)
        return len(self.origins) - 1

    def _unlabelled(self, values: Any) -> Iterator[tuple[Any, np.ndarray]]:
        """Each new array that is not finite, with labels to fill in."""
        for x in filter(_is_inexact, jax.tree.leaves(values)):
            if id(x) not in self._labelled and not np.isfinite(np.asarray(x)).all():
                yield self._labelled.setdefault(id(x), (x, np.full(x.shape, _FINITE, np.int32)))


def _is_inexact(x: Any) -> bool:
    is_array = isinstance(x, jax.Array) or (static.is_static(x) and not static.is_host_only(x))
    return is_array and jnp.issubdtype(x.dtype, jnp.inexact)


def _by_kind(x: Any) -> list[tuple[str, np.ndarray]]:
    """The names of the values in an array that are not finite, each with its entries."""
    x = np.asarray(x)
    is_nan, is_least = np.isnan(x), np.isinf(x) & (x.real < 0)
    kinds = {"NaN": is_nan, "inf": np.isinf(x) & ~is_least & ~is_nan, "-inf": is_least & ~is_nan}
    return [(what, entries) for what, entries in kinds.items() if entries.any()]


def _are_alike(x: Any, y: Any) -> np.ndarray:
    if getattr(y, "shape", None) != x.shape:
        return np.zeros(x.shape, bool)
    x, y = np.asarray(x), np.asarray(y)
    return (x == y) | (np.isnan(x) & np.isnan(y))
