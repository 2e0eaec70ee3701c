"""`convert`: from a source to a `Model`."""

import dataclasses
import hashlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

import jax
import numpy as np
from jax.typing import DTypeLike

from onnx2jax.errors import InputError
from onnx2jax.frontends import formats
from onnx2jax.frontends.buffers import return_freed_memory
from onnx2jax.frontends.source import Source
from onnx2jax.graph import analysis, positions
from onnx2jax.graph.dtypes import Types, is_integer, narrow
from onnx2jax.graph.graph import Graph
from onnx2jax.graph.ties import Ties
from onnx2jax.graph.validation import validate
from onnx2jax.jax_support.alarms import own_alarms
from onnx2jax.model import migrations
from onnx2jax.model.blueprint import Blueprint
from onnx2jax.model.edited_graph import edited_graph
from onnx2jax.model.model import Model, parts_of
from onnx2jax.model.new_weights import with_all_digits, with_new_weights
from onnx2jax.model.options import Options, Trainable
from onnx2jax.model.placement import Shardings, placed
from onnx2jax.model.preparer import is_large
from onnx2jax.passes.float_types import in_float32, in_float64
from onnx2jax.runtime import precision
from onnx2jax.runtime.status_line import StatusLine
from onnx2jax.sizes.max_sizes import set_bounds

_blueprints: WeakValueDictionary[Hashable, Blueprint] = WeakValueDictionary()
"""The live blueprints. Two conversions of a network share one, and so share compiled code."""


@own_alarms
def convert(
    source: Any,
    *,
    outputs: Sequence[str] | None = None,
    inputs: Sequence[str] | None = None,
    constants: Mapping[str, Any] | None = None,
    input_shapes: Mapping[str, Sequence[int | str | None] | None] | None = None,
    trainable: Trainable | None = None,
    max_loop_iterations: int | None = None,
    max_sizes: Mapping[str, int] | None = None,
    rules: Mapping[tuple[str, str], Callable[..., Any]] | None = None,
    dtype: DTypeLike | None = None,
    signature: str | None = None,
    optimise: bool = True,
    max_dims: Mapping[str | tuple[str, int], int] | None = None,
    remat: bool = False,
    shardings: Shardings | None = None,
    training: bool | None = None,
    tie: bool = False,
    weights: Mapping[str, Any] | None = None,
    **unknown: Any,
) -> Model:
    """Turns an ONNX, TensorFlow or TFLite model into a JAX function.

    Args:
        source: A path, bytes, an open binary file, an `onnx.ModelProto`, or a TensorFlow GraphDef,
            function or Keras model. It is left unchanged. A path names a file, or a folder with one
            model, on disk or as `hf://owner/name[@revision]/path` on the Hugging Face Hub.
        outputs: Tensors to return in place of the model's. What they do not need is dropped.
        inputs: Tensors to take in place of the model's inputs.
        constants: Fixed values for some inputs.
        input_shapes: Shapes that replace the declared ones. `None` frees a dimension.
        trainable: The weights that become `params`: their names, or a predicate on a name.
        max_loop_iterations: Pads the rows of loops that end at run time, to fit inside `jax.jit`.
        max_sizes: Pads the named tensors, whose size depends on data, to fit inside `jax.jit`.
        rules: Your own lowerings, as `{(domain, op): function(*inputs, **attributes)}`.
        dtype: The float type for matrix products and convolutions, such as bfloat16. With
            float64, the whole model has that type. With float32, so have 16-bit `params`.
        signature: Which signature of a SavedModel to convert.
        optimise: False gives the plain lowering, with no rewrite and no special kernel.
        max_dims: The largest size of a dimension, by its name or as `(input, axis)`. A few compiled
            programs then serve all its sizes.
        remat: Gradients keep only what passes between blocks, and compute the rest again.
        shardings: Where each weight goes: a function of its name and shape, or a dict from
            patterns of names. Each gives a `jax.sharding.Sharding`.
        training: Calls an ONNX or Keras model as in training. Dropout then draws from `rng=`, batch
            norms use the batch's statistics, and `step` advances their running ones. False is for
            inference, and by default an ONNX file has its own mode.
        tie: Equal or transposed copies of a matrix are one param: the first.
        weights: Arrays that replace stored weights, in any shape that the graph accepts.
    """
    if unknown:
        raise InputError(f"convert has no option {', '.join(unknown)}; see help(onnx2jax.convert)")
    if not isinstance(tie, bool | np.bool):
        raise InputError(f"tie must be True or False, not {tie!r}")
    given = locals()
    options = Options(**{name: given[name] for name in vars(Options()) if name in given})
    with formats.naming(source), StatusLine("converting").start():
        edited = with_new_weights(formats.read(source, bool(training)), options, weights)
        model = with_all_digits(assemble(*edited, shardings=shardings), weights or {})
    if is_large(parts_of(model)[1]):
        return_freed_memory()
    return model


def assemble(
    source: Source,
    options: Options,
    loose: Mapping[str, np.ndarray] | None = None,
    shardings: Shardings | None = None,
) -> Model:
    """The model for a source that was read. `loose` are values for weights that it lacks."""
    graph, roles, ties = edited_graph(source, options, loose)
    validate(graph)
    graph = in_float64(graph) if options.dtype == "float64" else graph
    graph = in_float32(graph) if options.dtype == "float32" else graph
    stored = graph.weights
    leaves = placed(graph, [name for name in graph.weights if roles[name] != "constant"], shardings)

    types = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in leaves.items()}
    params = {name: x for name, x in types.items() if roles[name] == "param"}
    source = _without_leaves(source, graph, types, ties)
    constants = {name: np.array(x) for name, x in options.constants.items()}
    options = dataclasses.replace(
        options, trainable=list(params), lists_params=True, constants=constants, tie=ties
    )
    history = migrations.history_of(graph, roles, types, source.format)
    stacks = {key: narrow(x) for key, x in history.stacked(graph.weights, np).items()}
    learnt = frozenset(name for name in types if roles[name] in ("param", "fixed"))

    # The user's rules may have changed since they were last traced, so they share nothing.
    key = object() if options.rules else (_fingerprint(source, options), learnt, repr(types))
    if (blueprint := _blueprints.get(key)) is None:
        by_value = frozenset(analysis.shape_arithmetic(graph).intersection(graph.inputs))
        graph = positions.kept_exact(graph, options.dtype in ("bfloat16", "float16"))
        graph = graph.replace(
            weights={n: x for n, x in graph.weights.items() if n not in leaves},
            narrowed=_narrowed(graph, types, options),
        )
        buffers = {name: x for name, x in types.items() if name not in params}
        blueprint = _blueprints[key] = Blueprint(
            _with_bounds(graph, options),
            by_value,
            params,
            buffers,
            history,
            learnt,
            source,
            options,
        )
    if options.dtype == "float16":
        precision.check_factors(blueprint.graph, stored, np.dtype(np.float16))
    blueprint.advice.forget()
    blueprint.history.moved.update(history.moved)
    blueprint.history.added.update(history.added)
    return Model(blueprint, leaves, stacks)


def _narrowed(graph: Graph, types: Types, options: Options) -> dict[str, np.ndarray]:
    """The weights that have more bits inside the model than its leaves have."""
    wider = {name: w for name, x in types.items() if (w := graph.weights[name]).dtype != x.dtype}
    return {name: w for name, w in wider.items() if options.dtype != "float32" or is_integer(w)}


def _with_bounds(graph: Graph, options: Options) -> Graph:
    if options.max_loop_iterations is None and not options.max_sizes:
        return graph
    sizes = {graph.aliases.get(name, name): size for name, size in options.max_sizes.items()}
    fixed = analysis.fixed_tensors(graph, graph.weights)
    return set_bounds(graph, fixed, sizes, options.max_loop_iterations)


def _without_leaves(source: Source, graph: Graph, types: Types, ties: Ties) -> Source:
    """The source less the tensors that the model's weights hold in full."""
    leaves = {**types, **{name: types[first] for name, (first, _) in ties.items()}}
    held = {
        key
        for name, key in graph.origins.items()
        if name in leaves and key in source.tensors
        if leaves[name].dtype == source.tensors[key].dtype
    }
    tensors = {key: x for key, x in source.tensors.items() if key not in held}
    return Source(source.format, source.data, tensors)


def _fingerprint(source: Source, options: Options) -> Hashable:
    """Equal for two conversions that differ only in the values of their params and buffers."""
    digest = hashlib.sha256(source.data)
    for key, x in (*source.tensors.items(), *options.constants.items()):
        digest.update(repr((key, x.dtype, x.shape)).encode())
        digest.update(repr(x.tolist()).encode() if x.dtype.hasobject else x.tobytes())
    return digest.digest(), repr(dataclasses.replace(options, constants={}))
