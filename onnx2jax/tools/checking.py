"""`check`: compares a converted model with the runtime that it came from."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import onnx

from onnx2jax import conversion
from onnx2jax.core.graph import Graph, Node
from onnx2jax.core.static import describe, to_host
from onnx2jax.errors import InputError, printable
from onnx2jax.frontends import loading
from onnx2jax.model import program_of
from onnx2jax.tools import oracles, samples


@dataclass(frozen=True)
class Report:
    """What `check` found. It is true if every output agrees."""

    ok: bool
    runtime: str
    inputs: dict[str, str]  # The type and shape of each input that was used.
    errors: dict[str, float]  # Each output's relative L2 error; infinite if they cannot match.
    first_difference: str | None  # The first node whose result differs.

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        lines = [f"input  {name}: {kind}" for name, kind in self.inputs.items()]
        lines += [f"output {name}: relative error {e:.1e}" for name, e in self.errors.items()]
        lines += [f"first difference: {self.first_difference}"] * bool(self.first_difference)
        lines += [f"{'agrees with' if self.ok else 'DIFFERS from'} {self.runtime}"]
        return "\n".join(map(printable, lines))


def check(
    source: Any, feeds: Mapping[str, Any] | None = None, *, tolerance: float = 1e-3, **options: Any
) -> Report:
    """Compares each output with onnxruntime or TensorFlow, and finds the first node that differs.

    Inputs that `feeds` lacks are made up. `tolerance` bounds an output's relative L2 error, and
    `options` are those of `convert`.
    """
    if options.keys() & {"inputs", "max_sizes", "max_loop_iterations"}:
        raise InputError(
            "the other runtime cannot take inputs= or pad; check without those options"
        )
    with loading.naming(source):
        stored = loading.read(source)
        model = conversion.convert(stored, **options)
        graph, signature = program_of(model).graph, options.get("signature")
        whole = loading.build(stored, signature, (), infer_types=False)
        oracle = oracles.load(source, stored, graph, signature, tuned=False)

    def named(feeds: Mapping[str, Any] | None) -> dict[str, Any]:
        return {whole.aliases.get(name, name): x for name, x in (feeds or {}).items()}

    fixed = named(options.get("constants"))
    specs = [(graph if name in graph.inputs else whole).spec(name) for name in whole.inputs]
    feeds, wanted = samples.first_accepted(
        specs, named(feeds) | fixed, lambda x: oracle(oracles.typed(whole, x))
    )

    def run(**changes: Any) -> dict[str, Any]:
        ours = conversion.convert(stored, **options | changes) if changes else model
        inputs = {spec.name: feeds[spec.name] for spec in ours.inputs if spec.name in feeds}
        return ours.run(inputs, rng=jax.random.key(0))

    got = run()
    errors = {n: relative_error(got[n], x) for n, x in zip(graph.outputs, wanted, strict=True)}
    ok, culprit = all(error <= tolerance for error in errors.values()), None
    if not ok and stored.format == "onnx":
        visible = {
            name for n in onnx.ModelProto.FromString(stored.data).graph.node for name in n.output
        }
        names = [name for name in graph.producers if name in visible]
        inner = oracles.load(source, stored, graph.replace(outputs=tuple(names)), None, tuned=False)
        got, truth = (
            run(outputs=names),
            dict(zip(names, inner(oracles.typed(whole, feeds)), strict=True)),
        )
        wrong = (name for name in names if relative_error(got[name], truth[name]) > tolerance)
        culprit = next(map(graph.producers.get, wrong), None)
    elif not ok:
        values = run(outputs=[*graph.inputs, *graph.captures, *graph.producers])
        culprit = _first_wrong_node(graph, values | dict(graph.weights), tolerance)
    inputs = {name: describe(x) for name, x in feeds.items()}
    return Report(ok, oracles.runtime_of(stored), inputs, errors, culprit and str(culprit))


def _first_wrong_node(graph: Graph, values: Mapping[str, Any], tolerance: float) -> Node | None:
    """A SavedModel hides its inner tensors, so TensorFlow runs each node alone on our inputs."""
    for node in graph.nodes:
        results = oracles.tensorflow_node(node, [to_host(values.get(name)) for name in node.inputs])
        pairs = zip(node.outputs, results or (), strict=False)
        if any(name and relative_error(values[name], x) > tolerance for name, x in pairs):
            return node
    return None


def relative_error(got: Any, want: Any) -> float:
    """The L2 norm of the difference over that of `want`, for arrays, sequences and maps."""
    if jax.tree.structure(got) != jax.tree.structure(want):
        return math.inf
    return max(map(_array_error, jax.tree.leaves(got), jax.tree.leaves(want)), default=0.0)


def _array_error(got: Any, want: Any) -> float:
    got, want = np.asarray(got), np.asarray(want)
    if got.shape != want.shape:
        return math.inf
    if want.dtype.kind in "OSUT":
        return 0.0 if got.tolist() == want.tolist() else math.inf
    got, want = got.astype(np.complex128), want.astype(np.complex128)
    same = (got == want) | (np.isnan(got) & np.isnan(want))
    # A result that should be zero is rounding noise, which has no relative error.
    scale = max(np.linalg.norm(want[np.isfinite(want)]), 1e-4 * math.sqrt(want.size + 1))
    error = float(np.linalg.norm(got[~same] - want[~same]) / scale)
    return error if math.isfinite(error) else math.inf
