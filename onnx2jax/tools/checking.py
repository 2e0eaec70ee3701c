"""`check`: compares a converted model with the runtime that it came from."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from onnx2jax import conversion, editing
from onnx2jax.arguments import as_declared
from onnx2jax.core.graph import Node, TensorSpec
from onnx2jax.core.static import describe, to_host
from onnx2jax.errors import InputError, printable
from onnx2jax.frontends import loading
from onnx2jax.model import program_of
from onnx2jax.tools import oracles, samples

_RANDOM = {
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
    *("Bernoulli", "Multinomial"),
}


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
        raise InputError("the other runtime cannot take inputs= or pad; check without those")
    if not isinstance(feeds, Mapping | None):
        raise InputError(f"feeds maps input names to arrays; it is no {type(feeds).__name__}")
    with loading.naming(source):
        pair = _Pair(source, options)
        oracle = pair.theirs(pair.graph.outputs)
    feeds, want = samples.first_accepted(pair.specs, pair.checked(feeds or {}), oracle)
    got = pair.ours(pair.graph.outputs, feeds | want)
    errors = {name: relative_error(x, want[name]) for name, x in got.items()}

    ok, culprit = all(error <= tolerance for error in errors.values()), None
    runtime = oracles.runtime_of(pair.source)
    if not ok:
        again = oracle(feeds)
        if not pair.draws and any(relative_error(again[n], want[n]) > tolerance for n in got):
            raise InputError(
                f"{runtime} gives other results on each run, so the model cannot be compared. "
                f"Cut it before its random operators with outputs=[...]"
            )
        find = _first_wrong_tensor if pair.source.format == "onnx" else _first_wrong_node
        culprit = find(pair, feeds, tolerance)
    inputs = {name: describe(x) for name, x in feeds.items()}
    return Report(ok, runtime, inputs, errors, str(culprit) if culprit else None)


class _Pair:
    """One model in both runtimes. Ours takes the other's random draws in place of its own."""

    def __init__(self, origin: Any, options: dict[str, Any]) -> None:
        self._origin, self._options, self.source = origin, options, loading.read(origin)
        self.graph = program_of(conversion.convert(self.source, **options)).graph
        self._whole = loading.build(self.source, options.get("signature"), {}, infer_types=False)
        # The other runtime wants every input, also those that the options cut off or fix.
        self.specs = [
            (self.graph if name in self.graph.inputs else self._whole).spec(name)
            for name in self._whole.inputs
        ]
        self.visible = oracles.visible_tensors(self.source)
        random = (node for node in self.graph.nodes if node.operator in _RANDOM)
        self.draws = [node.writes[0] for node in random if node.writes[0] in self.visible]

    def checked(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """The given inputs and the fixed ones, under the graph's names and in its types."""
        given = {**feeds, **(self._options.get("constants") or {})}
        among = [*self._whole.inputs, *self._whole.overridable]
        names = editing.resolve(self._whole, "feeds", given, among)
        specs = {**self._whole.specs, **self.graph.specs}
        return {
            name: as_declared(x, specs.get(name) or TensorSpec(name))
            for name, x in zip(names, given.values(), strict=True)
        }

    def theirs(self, outputs: Sequence[str]) -> oracles.Oracle:
        names = list(dict.fromkeys([*outputs, *self.draws]))
        signature = self._options.get("signature")
        return oracles.load(self._origin, self.source, self._whole, names, signature, tuned=False)

    def ours(self, outputs: Sequence[str], values: Mapping[str, Any]) -> dict[str, Any]:
        inputs = [*self.graph.inputs, *self.draws]
        cut: dict[str, Any] = {"inputs": inputs, "outputs": outputs, "trainable": None}
        cut["input_shapes"] = dict.fromkeys(inputs)
        model = conversion.convert(self.source, **self._options | cut)
        names = [*inputs, *program_of(model).graph.overridable]
        return model.run({n: values[n] for n in names if n in values}, rng=jax.random.key(0))


def _first_wrong_tensor(pair: _Pair, feeds: dict[str, Any], tolerance: float) -> Node | None:
    """Both runtimes return all their tensors, and the first that differs shows the node."""
    names = [name for name in pair.graph.producers if name in pair.visible]
    want = pair.theirs(names)(feeds)
    got = pair.ours(names, feeds | want)
    wrong = (name for name in names if relative_error(got[name], want[name]) > tolerance)
    return next(map(pair.graph.producers.get, wrong), None)


def _first_wrong_node(pair: _Pair, feeds: dict[str, Any], tolerance: float) -> Node | None:
    """A SavedModel hides its inner tensors, so TensorFlow runs each node alone on our inputs."""
    graph = pair.graph
    values = pair.ours([*graph.inputs, *graph.captures, *graph.producers], feeds)
    for node in graph.nodes:
        results = oracles.tensorflow_node(node, [to_host(values.get(name)) for name in node.inputs])
        pairs = zip(node.outputs, results or (), strict=False)
        if any(name and relative_error(values[name], x) > tolerance for name, x in pairs):
            return node
    return None


def relative_error(got: Any, want: Any) -> float:
    """The L2 norm of the difference over that of `want`, for arrays, sequences and maps."""
    trees: list[Any] = [jax.tree.structure(x) for x in (got, want)]
    if trees[0] != trees[1]:
        return math.inf
    return max(map(_array_error, jax.tree.leaves(got), jax.tree.leaves(want)), default=0.0)


def _array_error(got: Any, want: Any) -> float:
    got, want = np.asarray(got), np.asarray(want)
    if got.shape != want.shape:
        return math.inf
    if want.dtype.kind in "OSUT":
        texts = [x.decode() if isinstance(x, bytes) else x for x in want.flat]
        return 0.0 if list(got.flat) == texts else math.inf
    got, want = got.astype(np.complex128), want.astype(np.complex128)
    same = (got == want) | (np.isnan(got) & np.isnan(want))
    # A result that should be zero is rounding noise, which has no relative error.
    scale = max(float(np.linalg.norm(want[np.isfinite(want)])), 1e-4 * math.sqrt(want.size + 1))
    error = float(np.linalg.norm(got[~same] - want[~same]) / scale)
    return error if math.isfinite(error) else math.inf
