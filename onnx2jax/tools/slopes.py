"""Compares a model's gradients with finite differences, and finds the nodes that block them."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np

from onnx2jax.errors import InputError, listed
from onnx2jax.graph.analysis import upstream
from onnx2jax.graph.graph import Graph, Node
from onnx2jax.graph.rewriter import rule_of
from onnx2jax.model.convert import convert
from onnx2jax.model.model import Model, parts_of
from onnx2jax.tools.distance import relative_error

STEPS = (1e-6, 1e-8, 1e-4)
"""Steps to try, of which one must agree. A large one may cross a kink, and a small one drown."""

Arrays = dict[str, Any]


@dataclass(frozen=True)
class Slopes:
    ok: bool
    errors: dict[str, float]  # For each float input, and for all the "params" together.
    first_difference: str | None
    # For each input, param or output with a gradient of zero, the nodes that are the cause.
    blocked: dict[str, list[str]]
    # Nodes whose gradient is by design not their slope. Later tensors cannot be compared.
    uncompared: list[str]

    def lines(self) -> Iterable[str]:
        for name, error in self.errors.items():
            yield f"gradient for {name}: relative error {error:.1e}"
        causes: dict[str, list[str]] = {}
        for name, nodes in self.blocked.items():
            causes.setdefault(listed(nodes), []).append(name)
        for cause, names in causes.items():
            yield f"zero gradient for {listed(names)}" + f": blocked by {cause}" * bool(cause)
        if self.first_difference:
            yield f"first difference in gradients: {self.first_difference}"
        if self.uncompared:
            yield f"not compared past {listed(self.uncompared)}: its gradient is not its slope"
        else:
            yield f"gradients {'agree with' if self.ok else 'DIFFER from'} finite differences"


@jax.enable_x64(True)
def compare(source: Any, options: Mapping[str, Any], feeds: Arrays, tolerance: float) -> Slopes:
    """Compares in float64, along one random direction for each input and one for the params."""
    model = convert(source, **{**options, "dtype": "float64"})
    blueprint, rng = parts_of(model)[0], np.random.default_rng(0)
    graph, feeds = blueprint.graph, {spec.name: feeds.get(spec.name) for spec in model.inputs}
    floats = (name for name, x in feeds.items() if _is_float(x) and x.size)
    inputs = [name for name in floats if name not in blueprint.by_value]
    point = {name: np.asarray(feeds[name], np.float64) for name in inputs} | model.params
    groups = {name: [name] for name in inputs}
    groups |= {"params": list(model.params)} if model.params else {}
    if not groups:
        raise InputError("the model has no float input and no params, so it has no gradient")
    run = partial(_floats, model, feeds, ())
    everything = partial(_floats, model, feeds, list(graph.producers))
    direction = {name: rng.normal(size=x.shape) * _size(x) for name, x in point.items()}

    outputs, pull = jax.vjp(run, point)
    weights = {n: rng.normal(size=y.shape) * np.isfinite(y) / _size(y) for n, y in outputs.items()}
    (gradient,) = pull(weights)
    direction |= _balanced({name: direction[name] for name in model.params}, gradient)

    def error(names: Sequence[str], step: float) -> float:
        change = _difference(run, point, {n: direction[n] for n in names}, step)
        terms = np.concatenate([[], *(np.ravel(weights[n] * change[n]) for n in change)])
        slope = sum(np.vdot(gradient[name], direction[name]) for name in names)
        found = abs(slope - terms.sum()) / max(float(np.linalg.norm(terms)), abs(slope), 1e-9)
        return float(found) if math.isfinite(found) else math.inf

    errors, steps = {}, {}
    for label, names in groups.items():
        errors[label], steps[label] = min((error(names, step), step) for step in STEPS)

    designed: dict[str, None] = {}
    for label in (label for label in groups if errors[label] > tolerance):
        moved = {name: direction[name] for name in groups[label]}
        got = _tangents(everything, point, moved)
        want = _difference(everything, point, moved, steps[label])
        wrong = {name for name in want if relative_error(got[name], want[name]) > tolerance}
        sources = [node for node in graph.nodes if wrong.intersection(node.writes)]
        sources = [node for node in sources if wrong.isdisjoint(node.reads)]
        culprits = [str(node) for node in sources if not _is_by_design(graph, node)]
        if culprits or not sources:
            return Slopes(False, errors, next(iter(culprits), None), {}, [])
        designed |= dict.fromkeys(map(str, sources))

    zero = [name for name, g in gradient.items() if not np.any(g)]
    flat = _difference(run, point, direction, STEPS[0])
    still = [name for name in graph.outputs if not np.any(flat.get(name, 0)) and not designed]
    tangents = _tangents(everything, point, direction) if zero or still else {}
    blocked = _causes(graph, zero, still, tangents)
    return Slopes(True, errors, None, blocked, list(designed))


def _balanced(way: Arrays, gradient: Arrays) -> Arrays:
    """Shortens the steps of the weights that matter most, which would hide the others' errors."""
    effects = {name: float(np.linalg.norm(np.ravel(gradient[name] * way[name]))) for name in way}
    least = min(filter(None, effects.values()), default=0)
    return {n: way[n] * max(least / x, 1e-4) for n, x in effects.items() if 0 < x < math.inf}


def _floats(model: Model, feeds: Arrays, taps: Sequence[str], point: Arrays) -> Arrays:
    model = model.with_params({name: point[name] for name in model.params})
    inputs = {name: point.get(name, x) for name, x in feeds.items()}
    results = model.run(inputs, rng=jax.random.key(0), taps=taps)
    return {name: x for name, x in results.items() if _is_float(x)}


def _is_float(x: Any) -> bool:
    return hasattr(x, "dtype") and x.dtype.kind == "f"


def _size(x: Any) -> float:
    finite = np.asarray(x)[np.isfinite(x)]
    return float(np.sqrt(np.mean(finite**2))) if np.any(finite) else 1.0


def _difference(run: Callable[[Arrays], Arrays], point: Arrays, way: Arrays, step: float) -> Arrays:
    ahead, behind = (run(point | {n: point[n] + s * way[n] for n in way}) for s in (step, -step))

    def slope(a: Any, b: Any) -> np.ndarray:
        if a.shape != b.shape:
            raise InputError("a size changes with a tiny step from these inputs; give others")
        return np.where(np.isfinite(a - b), (a - b) / (2 * step), 0)

    return {name: slope(ahead[name], behind[name]) for name in ahead}


def _tangents(run: Callable[[Arrays], Arrays], point: Arrays, way: Arrays) -> Arrays:
    values, tangents = jax.jvp(lambda x: run(point | x), ({n: point[n] for n in way},), (way,))
    return {name: np.where(np.isfinite(values[name]), t, 0) for name, t in tangents.items()} | way


def _causes(
    graph: Graph, sources: Sequence[str], outputs: Sequence[str], tangents: Arrays
) -> dict[str, list[str]]:
    """For each source and output with no gradient, the nodes at which a change stops."""
    moving = {name for name, tangent in tangents.items() if np.any(tangent)}
    stops = [
        node
        for node in graph.nodes
        if moving.intersection(node.reads) and moving.isdisjoint(node.writes)
        if not (rule_of(node).shape_only or rule_of(node).twin_at)
    ]
    before = {node: upstream(graph, node.reads) for node in stops}
    causes = {name: [str(node) for node in stops if name in before[node]] for name in sources}
    for name in outputs:
        earlier = upstream(graph, [name])
        if nodes := [str(node) for node in stops if earlier.intersection(node.writes)]:
            causes[name] = nodes
    return causes


def _is_by_design(graph: Graph, node: Node) -> bool:
    """Whether the node has a gradient of its own, or passes one straight through a quantisation."""
    inside = [rule_of(inner) for inner in Graph((node,), (), ()).walk()]
    earlier = (graph.producers.get(name) for name in upstream(graph, node.reads))
    is_quantised = any(rule_of(other).twin_at for other in earlier if other)
    return is_quantised or any(rule.own_gradient or rule.codes for rule in inside)
