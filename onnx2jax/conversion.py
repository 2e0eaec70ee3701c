"""`convert`: from a source to a `Model`."""

import hashlib
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from onnx2jax import options as edit
from onnx2jax import passes
from onnx2jax.core import analysis, padding, weights
from onnx2jax.core.dtypes import STRING, X64_ADVICE, canonical, narrow
from onnx2jax.core.graph import Graph
from onnx2jax.core.program import Program
from onnx2jax.core.validation import validate
from onnx2jax.errors import InputError
from onnx2jax.frontends import loading
from onnx2jax.frontends.source import Source
from onnx2jax.model import Blueprint, Model

_blueprints: WeakValueDictionary[Hashable, Blueprint] = WeakValueDictionary()


def convert(
    source: Any,
    *,
    outputs: Sequence[str] | None = None,
    inputs: Sequence[str] | None = None,
    constants: Mapping[str, Any] | None = None,
    input_shapes: Mapping[str, Sequence[int | str | None] | None] | None = None,
    trainable: edit.Trainable | None = None,
    max_loop_iterations: int | None = None,
    max_sizes: Mapping[str, int] | None = None,
    rules: Mapping[tuple[str, str], Callable[..., Any]] | None = None,
    dtype: DTypeLike | None = None,
    signature: str | None = None,
    **unknown: Any,
) -> Model:
    """Turns an ONNX or TensorFlow model into a JAX function.

    Args:
        source: A path, bytes, an open binary file, an `onnx.ModelProto`, or a TensorFlow GraphDef,
            function or Keras model. It is left unchanged.
        outputs: Tensors to return in place of the model's outputs. What they do not need is dropped.
        inputs: Tensors to take in place of the model's inputs.
        constants: Fixed values for some inputs.
        input_shapes: Shapes that replace the declared ones. `None` frees a dimension.
        trainable: The weights that become `params`: their names, or a predicate on a name.
        max_loop_iterations: Pads the rows of loops that end at run time, to fit inside `jax.jit`.
        max_sizes: Pads the named tensors, whose size depends on data, to fit inside `jax.jit`.
        rules: Your own lowerings, as `{(domain, op): function(*inputs, **attributes)}`.
        dtype: A narrower float type for matrix products and convolutions, such as bfloat16.
        signature: Which signature of a SavedModel to convert.
    """
    if unknown:
        raise InputError(f"convert has no option {', '.join(unknown)}; see help(onnx2jax.convert)")
    options = {
        "outputs": _names(outputs),
        "inputs": _names(inputs),
        "constants": _mapping("constants", constants),
        "input_shapes": _mapping("input_shapes", input_shapes),
        "trainable": trainable,
        "max_loop_iterations": max_loop_iterations,
        "max_sizes": _mapping("max_sizes", max_sizes),
        "rules": edit.checked_rules(_mapping("rules", rules)),
        "dtype": None if dtype is None else _narrow_float(dtype),
        "signature": signature,
    }
    with loading.naming(source):
        return _assemble(loading.read(source), options)


def restore(
    format: str,
    data: bytes,
    tensors: Mapping[str, np.ndarray],
    options: Mapping[str, Any],
    loose: Mapping[str, np.ndarray],
) -> Model:
    """Unpickles a model. Pickles name this function, so it keeps its place and its parameters."""
    return _assemble(Source(format, data, tensors), options, loose)


def _assemble(
    source: Source, options: Mapping[str, Any], loose: Mapping[str, np.ndarray] | None = None
) -> Model:
    is_cut = options["outputs"] is not None or options["inputs"] is not None
    graph = loading.build(source, options["signature"], options["rules"], infer_types=is_cut)
    graph = graph.replace(weights={**graph.weights, **(loose or {})})
    graph = edit.cut(graph, options["inputs"], options["outputs"], options["constants"])
    graph = edit.with_rules(
        edit.with_input_shapes(graph, options["input_shapes"]), options["rules"]
    )
    validate(graph)
    _warn_about_float64(graph)

    arithmetic = analysis.shape_arithmetic(graph)
    fixed = [graph.aliases.get(name, name) for name in options["constants"]]
    roles = weights.roles(graph, {*arithmetic, *fixed})
    if options["trainable"] is not None:
        roles = edit.with_trainable(graph, roles, options["trainable"])
    # Under the caller's jit, the weights must still be concrete.
    with jax.core.eval_context():
        leaves = {
            name: jax.device_put(narrow(x), may_alias=True)
            for name, x in graph.weights.items()
            if roles[name] != "constant"
        }

    def types(role: weights.Role) -> dict[str, jax.ShapeDtypeStruct]:
        chosen = {name: x for name, x in leaves.items() if roles[name] == role}
        return {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in chosen.items()}

    params, buffers = types("param"), types("buffer")
    source = _without_leaves(source, graph, leaves)
    graph = graph.replace(weights={n: x for n, x in graph.weights.items() if n not in leaves})
    options = {**options, "trainable": list(params)}
    options["constants"] = {name: graph.weights[name] for name in fixed if name in graph.weights}

    key = _fingerprint(source, graph, options, (*params.items(), *buffers.items()))
    blueprint = _blueprints.get(key)
    if blueprint is None:
        by_value = arithmetic.intersection(graph.inputs)
        graph = _with_bounds(graph, options)
        tuned = passes.optimise(graph, params | buffers, options["dtype"])
        program = Program(graph, tuned, by_value)
        blueprint = _blueprints[key] = Blueprint(program, params, buffers, source, options)
    return Model(blueprint, leaves)


def _with_bounds(graph: Graph, options: Mapping[str, Any]) -> Graph:
    sizes = {
        graph.aliases.get(name, name): edit.checked_bound("max_sizes", size)
        for name, size in options["max_sizes"].items()
    }
    rows = options["max_loop_iterations"]
    if rows is None and not sizes:
        return graph
    rows = None if rows is None else edit.checked_bound("max_loop_iterations", rows)
    return padding.set_bounds(graph, analysis.fixed_tensors(graph, graph.weights), sizes, rows)


def _without_leaves(source: Source, graph: Graph, leaves: Mapping[str, jax.Array]) -> Source:
    """The source less the tensors that the model's weights hold in full."""
    held = {graph.origins.get(n) for n, x in leaves.items() if x.dtype == graph.weights[n].dtype}
    tensors = {key: x for key, x in source.tensors.items() if key not in held}
    return Source(source.format, source.data, tensors)


def _fingerprint(source: Source, graph: Graph, options: Mapping[str, Any], types: Any) -> Hashable:
    """Equal for two conversions that differ only in the values of their params and buffers."""
    digest = hashlib.sha256(source.data)
    for key, x in (*source.tensors.items(), *options["constants"].items()):
        digest.update(repr((key, x.dtype, x.shape)).encode())
        digest.update(repr(x.tolist()).encode() if x.dtype == STRING else x.tobytes())
    rules = tuple((key, id(function)) for key, function in options["rules"].items())
    others = repr({key: x for key, x in options.items() if key not in ("constants", "rules")})
    return digest.digest(), rules, others, types


def _warn_about_float64(graph: Graph) -> None:
    dtypes = [graph.spec(name).dtype for name in (*graph.inputs, *graph.outputs)]
    dtypes += [x.dtype for x in graph.weights.values() if x.size > 1]
    wide = (np.dtype(np.float64), np.dtype(np.complex128))
    if canonical(np.float64) != np.float64 and any(d is not None and d in wide for d in dtypes):
        warnings.warn(f"this float64 model will compute in float32; {X64_ADVICE}", stacklevel=4)


def _names(names: Iterable[str] | None) -> list[str] | None:
    return None if names is None else [names] if isinstance(names, str) else list(names)


def _mapping(option: str, value: Mapping[Any, Any] | None) -> dict[Any, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise InputError(f"{option} takes a dict, not {type(value).__name__}")
    return dict(value or {})


def _narrow_float(dtype: DTypeLike) -> str:
    for choice in (jnp.bfloat16, jnp.float16, jnp.float32):
        if dtype in (choice, np.dtype(choice), np.dtype(choice).name):
            return np.dtype(choice).name
    raise InputError(f"dtype must be bfloat16, float16 or float32, not {dtype!r}")
