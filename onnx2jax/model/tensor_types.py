"""Finds the shapes and types of a graph's tensors, by tracing as many of its nodes as it can."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from onnx2jax.errors import Onnx2JaxError
from onnx2jax.graph import analysis, static
from onnx2jax.graph.dtypes import STRING, is_float
from onnx2jax.graph.graph import Graph, Node, TensorSpec
from onnx2jax.jax_support.faults import collected
from onnx2jax.model import samples
from onnx2jax.runtime.context import Ambient, Context, Pause, Setup
from onnx2jax.runtime.interpreter import evaluate, interpret
from onnx2jax.transforms.jaxprs import trace

MAX_SAMPLES = 24
"""How many sizes of made-up inputs are tried."""


class Trace(NamedTuple):
    """What tracing found. The nodes after one that failed, or needs data, are left out."""

    feeds: Mapping[str, Any]
    types: Mapping[str, TensorSpec]
    errors: Mapping[Node, str]
    descriptions: Mapping[str, str]  # Of the nodes' results, also in the subgraphs that ran.
    eqns: Sequence[JaxprEqn]


def _static_part(graph: Graph, feeds: Mapping[str, Any]) -> tuple[Any, dict[str, Any], Setup]:
    """The weights and feeds that may decide sizes, the others, and the setup for tracing those."""
    sizes, values = analysis.shape_arithmetic(graph), {**graph.weights, **feeds}

    def is_known(name: str, x: Any) -> bool:
        if not isinstance(x, np.ndarray):
            return x is None or static.is_host_only(x)
        is_setting = x.size <= (static.SMALL if name in graph.weights else 1) and not is_float(x)
        return name in sizes or x.dtype == STRING or is_setting

    known = {name: x for name, x in values.items() if is_known(name, x)}
    setup = Setup(analysis.wanted_tensors(graph, analysis.fixed_tensors(graph, known)))
    return known, {name: x for name, x in values.items() if name not in known}, setup


def traced(graph: Graph, feeds: Mapping[str, Any], as_called: bool = False) -> Trace:
    """The trace for some inputs, each of which is an array or a `jax.ShapeDtypeStruct`.

    `as_called` raises a node's error, and traces no more of the branches than a call would.
    """
    known, unknown, setup = _static_part(graph, feeds)
    types, errors, descriptions = {}, {}, dict[str, str]()

    def describe(graph: Graph, env: static.Env) -> None:
        descriptions.update((n, static.describe(env[n])) for n in graph.producers if n in env)

    def run_subgraph(ctx: Context, graph: Graph, env: static.Env) -> list[static.Value]:
        results = interpret(ctx, graph, env)
        describe(graph, env)
        return results

    def compute(nodes: Sequence[Node], env: static.Env) -> None:
        for node in nodes:
            if not (node.rule and all(name in env for name in node.reads)):
                continue
            # A choice hides the errors of a branch that may not run.
            for branch in node.subgraphs if node.rule.chooses and not as_called else ():
                compute(branch.nodes, env)
            try:
                evaluate(Context(node, env, setup, run_subgraph, Ambient(jax.random.key(0))))
            except (Pause, static.Unreadable):
                if node.subgraphs:
                    errors[node] = f"{node} gets shapes that its subgraphs do not take or keep"
            except Onnx2JaxError as error:
                if as_called:
                    raise
                errors[node] = str(error)

    def run(arrays: dict[str, Any]) -> None:
        compute(graph.nodes, env := {**known, **arrays})
        describe(graph, env)
        for name, x in env.items():
            if isinstance(name, str) and isinstance(x, np.ndarray | jax.Array):
                types[name] = TensorSpec(name, static.type_of(x), x.shape)

    with jax.enable_x64(True), collected():
        code = trace(run, unknown).code
    return Trace(feeds, types, errors, descriptions, code.eqns)


def sampled(graph: Graph) -> Trace:
    """The trace for made-up inputs, of the first sizes that most nodes accept."""
    specs = [s for s in map(graph.spec, graph.inputs) if s.dtype is not None and s.kind != "map"]
    traces: list[Trace] = []

    def candidates() -> Iterator[Mapping[str, Any]]:
        absent = {spec.name: None for spec in specs if spec.optional}
        for feeds in samples.candidates(specs, absent, static.SMALL):
            yield feeds | {s.name: np.array(feeds[s.name], STRING) for s in specs if _is_text(s)}
            if len(traces) == 1:
                yield from itertools.islice(_with_channels(graph, traces[0]), MAX_SAMPLES // 2)

    for feeds in itertools.islice(candidates(), MAX_SAMPLES):
        traces.append(traced(graph, feeds))
        if all(node.subgraphs or node not in traces[-1].errors for node in graph.nodes):
            break
    return max(traces, key=lambda found: len(found.types))


def _with_channels(graph: Graph, failed: Trace) -> Iterator[Mapping[str, Any]]:
    """The inputs with a free second or last axis as long as one of the weight that refused them."""
    weights = (graph.weights[n] for n in next(iter(failed.errors)).inputs if n in graph.weights)
    for size in dict.fromkeys(size for x in weights for size in x.shape):
        for name, x in failed.feeds.items():
            declared, shape = graph.spec(name).shape, getattr(x, "shape", ())
            for axis in {1, len(shape) - 1} if len(shape) > 1 and is_float(x) else ():
                if declared is None or not isinstance(declared[axis], int):
                    resized = *shape[:axis], size, *shape[axis + 1 :]
                    yield {**failed.feeds, name: jax.ShapeDtypeStruct(resized, x.dtype)}


def _is_text(spec: TensorSpec) -> bool:
    return spec.dtype == STRING and spec.kind == "tensor" and not spec.optional


def inferred_specs(graph: Graph) -> dict[str, TensorSpec]:
    """What holds of the tensors for inputs of any size. A size that varies is a name or `None`."""
    scope, feeds = jax.export.SymbolicScope(), {}
    symbols: dict[Any, Any] = {}

    def size(dim: Any, place: Any) -> Any:
        if isinstance(dim, int):
            return dim
        (new,) = jax.export.symbolic_shape(f"d{len(symbols)}", scope=scope)
        return symbols.setdefault(dim or place, new)

    for spec in map(graph.spec, graph.inputs):
        if spec.kind == "tensor" and spec.dtype not in (None, STRING) and spec.shape is not None:
            shape = [size(dim, (spec.name, axis)) for axis, dim in enumerate(spec.shape)]
            feeds[spec.name] = jax.ShapeDtypeStruct(shape, spec.dtype)
    names = {symbol: dim for dim, symbol in symbols.items() if isinstance(dim, str)}
    specs = {
        name: TensorSpec(name, x.dtype, tuple(_dimension(n, names) for n in x.shape or ()))
        for name, x in traced(graph, feeds).types.items()
    }
    if specs.keys() >= {*graph.outputs}:
        return specs
    ranks = sampled(graph).types.values()
    return {
        x.name: TensorSpec(x.name, x.dtype, (None,) * len(x.shape or ())) for x in ranks
    } | specs


def _dimension(size: Any, names: Mapping[Any, str]) -> int | str | None:
    return names.get(size) if jax.export.is_symbolic_dim(size) else int(size)
