"""Applies `weights=`: puts arrays into a source, and infers the shapes that follow from them.

The source itself is changed, so that pickles, adapters and `save` need to know nothing of this.
"""

import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from itertools import accumulate
from operator import mul
from typing import Any

import jax
import numpy as np

from onnx2jax.errors import InputError, listed
from onnx2jax.frontends.formats import frontend_of
from onnx2jax.frontends.source import Source, refuse_floats_for_codes
from onnx2jax.graph import analysis
from onnx2jax.graph.dtypes import is_float
from onnx2jax.graph.graph import Graph, Node, Shape, TensorSpec
from onnx2jax.graph.rewriter import rule_of
from onnx2jax.graph.static import is_traced
from onnx2jax.graph.ties import Ties, copies_of, find_copies
from onnx2jax.model import graph_options
from onnx2jax.model.arguments import as_declared
from onnx2jax.model.edited_graph import edited_graph
from onnx2jax.model.migrations import implied_copies
from onnx2jax.model.model import Model, parts_of
from onnx2jax.model.options import Options, as_mapping
from onnx2jax.model.storage import stored_narrower
from onnx2jax.model.tensor_types import Trace, sampled, traced

Arrays = Mapping[str, np.ndarray]


def with_new_weights(source: Source, options: Options, weights: Any) -> tuple[Source, Options]:
    """The source with the weights, and the options with what its format cannot hold of that."""
    frontend, weights = frontend_of(source), as_mapping("weights", weights)
    if not (weights or (options.training and frontend.in_mode)):
        return source, options
    old = _built(source, options)
    stored = _stored(old, frontend.with_weights is not None)
    names = graph_options.resolve(old, "weights", weights, stored)
    arrays = {n: _as_array(n, x, stored[n]) for n, x in zip(names, weights.values(), strict=True)}
    if arrays.keys() & old.merged.keys():
        graph, roles, _ = edited_graph(source, _as_converted(options))
        arrays |= {n: arrays[first] for n, first in implied_copies(graph, roles, arrays).items()}
    if options.tie:
        arrays = _tied_to(arrays, old) | arrays
        options = dataclasses.replace(options, tie=_lasting_ties(source, options, arrays))
    arrays = ({n: stored[n] for n in _shared_by_norms(old)} if options.training else {}) | arrays
    if not arrays:
        return source, options
    for name in arrays.keys() - old.origins.keys():  # The frontend knows no alias's old type.
        refuse_floats_for_codes(name, arrays[name], stored[name])
    if frontend.with_weights:
        source = frontend.with_weights(source, options.signature, options.rules, arrays)
    else:
        for name, x in arrays.items():
            refuse_floats_for_codes(name, x, stored[name])
        tensors = {**source.tensors, **{old.origins[name]: x for name, x in arrays.items()}}
        source = Source(source.format, source.data, tensors)
    sizes = analysis.shape_arithmetic(old)
    changed = [name for name, x in arrays.items() if x.shape != stored[name].shape or name in sizes]
    return _with_new_shapes(source, options, old, changed) if changed else (source, options)


def with_all_digits(model: Model, weights: Mapping[str, Any]) -> Model:
    """The model with the `weights` as given, where it holds more digits than its source can."""
    blueprint, leaves = parts_of(model)
    exact = {}
    for name in stored_narrower(blueprint).keys() & weights.keys():
        x = np.array(as_declared(weights[name], TensorSpec(name, leaves[name].dtype)))
        exact[name] = jax.device_put(x, leaves[name].sharding if leaves[name].committed else None)
    return Model(blueprint, leaves | exact) if exact else model


def _as_converted(options: Options) -> Options:
    """The options that give the weights as the source has them."""
    return dataclasses.replace(options, trainable=None, training=None)


def _built(source: Source, options: Options) -> Graph:
    graph = frontend_of(source).build(source, options.signature, options.rules, options.is_cut)
    return graph_options.with_rules(graph, options.rules)


def _stored(graph: Graph, with_aliases: bool) -> dict[str, np.ndarray]:
    """The stored weights. PyTorch writes an Identity for one that equals another."""
    stored = {name: x for name, x in graph.weights.items() if name in graph.origins}
    read = {*graph.outputs, *(name for node in graph.nodes for name in node.reads)}
    for node in (x for x in graph.nodes if with_aliases and not read.isdisjoint(x.writes)):
        if node.version and analysis.kind_of(node) == "identity" and node.inputs[0] in stored:
            stored[node.outputs[0]] = stored[node.inputs[0]]
    return stored


def _shared_by_norms(graph: Graph) -> list[str]:
    """The aliases of weights that are a batch norm's statistics, which `step` moves apart."""
    stored = _stored(graph, True)
    norms = (node for node in graph.walk() if analysis.kind_of(node) == "batch_norm")
    used = {id(stored[name]) for node in norms for name in node.inputs[3:5] if name in stored}
    return [name for name, x in stored.items() if id(x) in used and name not in graph.weights]


def _as_array(name: str, x: Any, like: np.ndarray) -> np.ndarray:
    """A copy in the stored type. Floats for codes stay floats, for the frontend to decide on."""
    if is_traced(x):
        raise InputError(f"weights['{name}'] is traced; use model.apply inside a transformation")
    label = f"weights['{name}']"
    x = np.asarray(as_declared(x, TensorSpec(label)))
    dtype = np.dtype(np.float32) if is_float(x) and not is_float(like) else like.dtype
    return np.array(as_declared(x, TensorSpec(label, dtype)), order="C")


def _tied_to(arrays: Arrays, graph: Graph) -> dict[str, np.ndarray]:
    """The new values of the matrices that are copies of the replaced ones."""
    ties = find_copies({name: x for name, x in graph.weights.items() if name in graph.origins})
    backwards = {first: (name, flips) for name, (first, flips) in ties.items() if name in arrays}
    firsts = copies_of(backwards, arrays)
    found = firsts | copies_of(ties, {**firsts, **arrays})
    return {name: np.ascontiguousarray(x) for name, x in found.items()}


def _lasting_ties(source: Source, options: Options, arrays: Arrays) -> Ties:
    """The file's ties, whatever the new values look like, less those that were given apart."""
    ties = edited_graph(source, _as_converted(options)).ties
    apart = {
        n
        for n, x in copies_of(ties, arrays).items()
        if not np.array_equal(x, arrays.get(n, x), True)
    }
    return {name: tie for name, tie in ties.items() if name not in apart}


def _with_new_shapes(
    source: Source, options: Options, old: Graph, changed: list[str]
) -> tuple[Source, Options]:
    """Checks that the `changed` weights fit, and declares the shapes that they lead to."""
    frontend, new = frontend_of(source), _built(source, options)
    constants = {n: x for n, x in options.constants.items() if n in (*old.inputs, *old.overridable)}
    try:
        before, after = (graph_options.cut(x, None, None, constants) for x in (old, new))
        traces = _fitted(before, after, changed, options.input_shapes)
    except InputError as error:
        if not options.is_cut:
            raise
        ends = options.inputs, options.outputs, options.constants
        before, after = (graph_options.cut(x, *ends) for x in (old, new))
        traces = _fitted(before, after, changed, options.input_shapes)
        options = dataclasses.replace(options, misfit=str(error))
    resized = [name for name in after.inputs if _shape(traces[0], name) != _shape(traces[1], name)]
    reached = {*changed, *resized}
    for node in after.nodes:
        reached.update(() if reached.isdisjoint(node.reads) else node.writes)
    redeclare = partial(_redeclared, *traces, reached - {*changed})
    if frontend.with_shapes:
        return frontend.with_shapes(source, options.signature, redeclare), options
    specs = (after.spec(name) for name in (*after.inputs, *after.outputs))
    shapes = {x.name: redeclare(x.name, x.shape) for x in specs if x.shape is not None}
    return source, dataclasses.replace(options, shapes=shapes)


def _shape(trace: Trace, name: str | None) -> Any:
    return trace.types[name].shape if name and name in trace.types else None


def _redeclared(
    before: Trace, after: Trace, reached: Collection[str], name: str | None, declared: Shape
) -> Shape:
    """A declared shape as it is with the new weights. Sizes that are not known become free."""
    if name is not None and name not in reached:
        return declared
    old, new = _shape(before, name), _shape(after, name)
    if old is None or new is None:
        return tuple(dim if isinstance(dim, str) else None for dim in declared)
    if not len(declared) == len(old) == len(new):
        return (None,) * len(new)
    sizes = zip(declared, old, new, strict=True)
    return tuple(now if isinstance(dim, int) and now != was else dim for dim, was, now in sizes)


def _fitted(
    old: Graph, new: Graph, changed: list[str], input_shapes: Mapping[str, Any]
) -> tuple[Trace, Trace]:
    """The traces with the old and with the new weights. The inputs change only if they must."""
    before, misfit = sampled(old), None
    for group in _input_shapes(old, new, changed, before, input_shapes):
        fitting = []
        for shapes in group:
            resized = {n: jax.ShapeDtypeStruct(x, new.spec(n).dtype) for n, x in shapes.items()}
            after = traced(new, {**before.feeds, **resized})
            found = _misfit(new, before, after)
            misfit = misfit or found
            fitting += [] if found else [after]
        if len(fitting) == 1:
            return before, fitting[0]
        if fitting:
            raise InputError("the new weights fit inputs of several shapes; give input_shapes=")
    # The new weights may only need other sizes for the free axes, as a shorter table does.
    if not (after := sampled(new)).errors and not _misfit(new, traced(old, after.feeds), after):
        return before, after
    assert misfit is not None
    node, cause = misfit
    fixed = analysis.fixed_tensors(new, new.weights).intersection(node.inputs)
    others = sorted(analysis.upstream(new, fixed).intersection(new.origins) - {*changed})
    advice = f". Replace {listed([repr(x) for x in others], 5)} too, if that holds an old size"
    advice = advice * bool(others) + ". For other inputs, give input_shapes=" * (
        node.inputs[0] in new.inputs
    )
    raise InputError(f"the new weights do not fit: {cause}{advice}")


def _input_shapes(
    old: Graph, new: Graph, changed: list[str], before: Trace, given: Mapping[str, Any]
) -> Iterator[list[dict[str, tuple[int, ...]]]]:
    """Groups of other shapes to try: none, the user's, and those with a weight's new size."""
    yield [{}]
    shapes = {name: shape for name in new.inputs if (shape := _shape(before, name)) is not None}
    asked = {new.aliases.get(name, name): shape for name, shape in given.items()}
    asked = {name: shape for name, shape in asked.items() if name in shapes and shape is not None}
    for name in asked:
        dims = graph_options.with_input_shapes(new, {name: asked[name]}).spec(name).shape or ()
        pairs = zip(dims, (*shapes[name], *[1] * len(dims)), strict=False)
        shapes[name] = tuple(dim if isinstance(dim, int) else size for dim, size in pairs)
    if asked:
        yield [{name: shapes[name] for name in asked}]
    sizes = {
        was: now
        for name in changed
        if name in new.weights and (olds := _shape(before, name)) is not None
        for was, now in zip(olds, new.weights[name].shape, strict=False)
        if was != now
    }
    axes = [
        (name, axis)
        for name in shapes.keys() - asked.keys()
        for axis, dim in enumerate(old.spec(name).shape or ())
        if dim in sizes
    ]

    def resized(chosen: Collection[tuple[str, int]]) -> dict[str, tuple[int, ...]]:
        return {
            name: tuple(sizes[n] if (name, i) in chosen else n for i, n in enumerate(shapes[name]))
            for name in {*asked, *(name for name, _ in chosen)}
        }

    yield [resized([axis]) for axis in axes]
    yield [resized(axes)] if len(axes) > 1 else []


def _misfit(graph: Graph, before: Trace, after: Trace) -> tuple[Node, str] | None:
    """The first node that worked with the old weights and does not with the new, and the cause."""
    fixed = analysis.fixed_tensors(graph, graph.weights)
    for node in graph.walk():
        if node in after.errors and node.writes[0] in before.types:
            return node, after.errors[node]
        for index, name in enumerate(node.inputs):
            shapes = [_shape(trace, x) for trace in (before, after) for x in (name, node.writes[0])]
            if None in shapes or shapes[0] == shapes[2] or name in fixed:
                continue
            reshapes = index == 0 and analysis.only_rearranges(node)
            if (reshapes and rule_of(node).kind != "transpose" and _moves_an_axis(*shapes)) or (
                rule_of(node).elementwise and _spreads_an_axis(*shapes)
            ):
                return node, f"{node} would turn the shape {shapes[2]} into {shapes[3]}"
    return None


def _moves_an_axis(x: Any, y: Any, new_x: Any, new_y: Any) -> bool:
    """Whether a reshape from `x` to `y` kept an axis whole, which it now splits or joins."""
    if any(math.prod(a) != math.prod(b) for a, b in [(x, y), (new_x, new_y)]):
        return False
    kept = [
        dict(zip(zip(accumulate(old, mul), old, strict=True), new, strict=False))
        for old, new in [(x, new_x), (y, new_y)]
    ]
    return any(key[1] > 1 and kept[1].get(key, size) != size for key, size in kept[0].items())


def _spreads_an_axis(*shapes: Any) -> bool:
    """Whether an operand of an elementwise node is broadcast along an axis where it was not."""
    axes = zip(*map(reversed, shapes), strict=False)
    return any(x > 1 and new_x == 1 < new_y == y for x, y, new_x, new_y in axes)
