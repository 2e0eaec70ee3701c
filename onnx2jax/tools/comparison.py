"""`check`: compares a converted model with the runtime that it came from."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from onnx2jax.errors import InputError, printable
from onnx2jax.frontends import formats
from onnx2jax.graph.graph import Node, TensorSpec
from onnx2jax.graph.rewriter import rule_of
from onnx2jax.graph.static import describe
from onnx2jax.model import graph_options, samples
from onnx2jax.model.arguments import as_declared
from onnx2jax.model.convert import convert
from onnx2jax.model.model import parts_of
from onnx2jax.tools import oracles, slopes
from onnx2jax.tools.distance import relative_error
from onnx2jax.tools.isolated_nodes import MARGIN, Errors, IsolatedNodes

_RANDOM = {
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
    *("Bernoulli", "Multinomial"),
}


@dataclass(frozen=True)
class Report:
    """What `check` found. It is true if every output agrees, as closely as rounding allows."""

    ok: bool
    runtime: str
    inputs: dict[str, str]  # The type and shape of each input that was used.
    errors: dict[str, float]  # Each output's relative L2 error; infinite if they cannot match.
    first_difference: str | None  # The first node that is wrong on its own inputs.
    # If outputs differ but no node is wrong: how far rounding alone moves each output.
    rounding: dict[str, float] = field(default_factory=dict)
    gradients: slopes.Slopes | None = None  # If asked for. Then `ok` covers the gradients too.
    values_ok: bool = True  # Like `ok`, for the outputs alone.

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        lines = [f"input  {name}: {kind}" for name, kind in self.inputs.items()]
        for name, error in self.errors.items():
            noise = f"; rounding alone gives {self.rounding[name]:.1e}" if self.rounding else ""
            lines.append(f"output {name}: relative error {error:.1e}{noise}")
        lines += [f"first difference: {self.first_difference}"] * bool(self.first_difference)
        lines += [f"{'agrees with' if self.values_ok else 'DIFFERS from'} {self.runtime}"]
        lines += self.gradients.lines() if self.gradients else ()
        return "\n".join(map(printable, lines))


# The other runtimes run on a CPU, and by default a GPU or TPU would round each product's factors.
@jax.default_matmul_precision("highest")
def check(
    source: Any,
    feeds: Mapping[str, Any] | None = None,
    *,
    tolerance: float = 1e-3,
    gradients: bool = False,
    **options: Any,
) -> Report:
    """Compares each output with onnxruntime, TensorFlow or LiteRT, and finds the first wrong node.

    Inputs that `feeds` lacks are made up. `tolerance` bounds an output's relative L2 error,
    beyond what rounding explains. `gradients` also compares the gradients with finite differences.
    `options` go to `convert`.
    """
    if options.keys() & {"inputs", "max_sizes", "max_loop_iterations"}:
        raise InputError("the other runtime cannot take inputs= or pad; check without those")
    if not isinstance(feeds, Mapping | None):
        raise InputError(f"feeds maps input names to arrays; it is no {type(feeds).__name__}")
    with formats.naming(source):
        pair = _Pair(source, options)
        oracle = pair.theirs(pair.graph.outputs)
    feeds, want = samples.first_accepted(pair.specs, pair.checked(feeds or {}), oracle)
    got = pair.ours(pair.graph.outputs, feeds | want)
    errors = {name: relative_error(x, want[name]) for name, x in got.items()}

    ok, culprit = all(error <= tolerance for error in errors.values()), None
    runtime = formats.frontend_of(pair.source).runtime
    spread: Errors = {}
    if not ok:
        again = oracle(feeds)
        if not pair.draws and any(relative_error(again[n], want[n]) > tolerance for n in got):
            raise InputError(
                f"{runtime} gives other results on each run, so the model cannot be compared. "
                f"Cut it before its random operators with outputs=[...]"
            )
        culprit, spread = _judged(pair, feeds, tolerance)
        limits = {name: tolerance + MARGIN * spread.get(name, 0) for name in errors}
        ok = not culprit and all(e <= limits[name] and e < math.inf for name, e in errors.items())
    inputs = {name: describe(x) for name, x in feeds.items()}
    found = slopes.compare(pair.source, options, feeds, tolerance) if gradients else None
    first = str(culprit) if culprit else None
    return Report(ok and (not found or found.ok), runtime, inputs, errors, first, spread, found, ok)


class _Pair:
    """One model in both runtimes. The converted model takes the other runtime's random draws."""

    def __init__(self, origin: Any, options: dict[str, Any]) -> None:
        self._origin, self.options, self.source = origin, options, formats.read(origin)
        self.model, self.runtime = convert(self.source, **options), oracles.runtime_of(self.source)
        self.graph = parts_of(self.model)[0].graph
        build = formats.frontend_of(self.source).build
        self.whole = build(self.source, options.get("signature"), {}, False)
        # The other runtime wants every input, even one that the options cut off or fix.
        self.specs = [
            (self.graph if name in self.graph.inputs else self.whole).spec(name)
            for name in self.whole.inputs
        ]
        self.visible = self.runtime.visible_tensors(self.source, options.get("signature"))
        random = (node for node in self.graph.nodes if node.operator in _RANDOM)
        self.draws = [node.writes[0] for node in random if node.writes[0] in self.visible]

    def checked(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """The given inputs and the fixed ones, under the graph's names and in its types."""
        given = {**feeds, **(self.options.get("constants") or {})}
        among = [*self.whole.inputs, *self.whole.overridable]
        names = graph_options.resolve(self.whole, "feeds", given, among)
        specs = {**self.whole.specs, **self.graph.specs}
        pairs = zip(names, given.values(), strict=True)
        return {name: as_declared(x, specs.get(name) or TensorSpec(name)) for name, x in pairs}

    def theirs(self, outputs: Sequence[str]) -> oracles.Oracle:
        names = list(dict.fromkeys([*outputs, *self.draws]))
        signature = self.options.get("signature")
        return oracles.load(self._origin, self.source, self.whole, names, signature, tuned=False)

    def ours(self, outputs: Sequence[str], values: Mapping[str, Any]) -> dict[str, Any]:
        inputs = [*self.graph.inputs, *self.draws]
        cut: dict[str, Any] = {"inputs": inputs, "outputs": outputs, "trainable": None}
        cut["input_shapes"] = dict.fromkeys(inputs)
        model = convert(self.source, **self.options | cut)
        names = [*inputs, *parts_of(model)[0].graph.overridable]
        return model.run({n: values[n] for n in names if n in values}, rng=jax.random.key(0))


def _judged(pair: _Pair, feeds: dict[str, Any], tolerance: float) -> tuple[Node | None, Errors]:
    """The first wrong node, or if there is none, how far rounding alone moves each output."""
    names = [name for name in pair.graph.producers if name in pair.visible]
    theirs = pair.theirs(names)(feeds) if names else {}
    isolated = IsolatedNodes(pair.model, feeds, {name: theirs[name] for name in pair.draws})
    culprit, errors = isolated.first_wrong_node(theirs, pair.runtime, tolerance, pair.whole)
    if culprit is None:
        return None, isolated.spread(errors)
    if rule_of(culprit).chooses and pair.runtime.opened and culprit.writes[0] in pair.visible:
        condition = bool((isolated.weights | feeds | theirs).get(culprit.inputs[0]))
        inside = _Pair(pair.runtime.opened(pair.source, culprit, condition), pair.options)
        return _judged(inside, feeds, tolerance)
    return culprit, {}
