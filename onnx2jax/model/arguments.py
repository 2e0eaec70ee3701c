"""Matches the arguments of a call to a model's inputs, and gives each its declared type."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.errors import InputError, summary, warn
from onnx2jax.graph.dtypes import STRING, canonical, fits, is_float, is_integer, narrow
from onnx2jax.graph.graph import Graph, TensorSpec
from onnx2jax.graph.static import Env, Value, is_host_only, is_traced, survives
from onnx2jax.jax_support.faults import report, require, watched
from onnx2jax.runtime.fault_policy import undecided
from onnx2jax.sizes.padded import Padded


def by_name(graph: Graph, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments under the names of the inputs, in the graph's order."""
    if len(args) == 1 and not kwargs:  # A small network's call would notice the steps below.
        (x,) = args
        if type(x) is dict and tuple(x) == graph.inputs and not _is_map_input(graph, x):
            return x
        if len(graph.inputs) == 1 and hasattr(x, "shape"):
            return {graph.inputs[0]: x}
    if graph.authors_order and len(args) > 1:
        _warn_about_order(graph, len(args))
    if args and isinstance(args[0], Mapping) and not _is_map_input(graph, args[0]):
        if len(args) > 1:
            raise InputError("a mapping of inputs must be the only positional argument")
        named, args = [*args[0].items(), *kwargs.items()], ()
    elif not kwargs and len(args) == len(graph.inputs):
        return dict(zip(graph.inputs, args, strict=True))
    else:
        named = list(kwargs.items())

    def wrong(problem: str) -> InputError:
        inputs = "; ".join(str(graph.spec(name)) for name in graph.inputs) or "none"
        return InputError(f"{problem}. The model's inputs are: {inputs}")

    accepted = graph.accepted or graph.inputs
    count = len(args) + sum(graph.aliases.get(key, key) in accepted for key, _ in named)
    order = accepted if count > len(graph.inputs) else graph.inputs
    if len(args) > len(order):
        raise wrong(f"got {len(args)} inputs, which is too many")
    given = dict(zip(order, args, strict=False))
    for key, x in named:
        name = graph.aliases.get(key, key)
        if name not in accepted and name not in graph.overridable:
            raise wrong(f"there is no input '{key}'")
        if name in given:
            raise wrong(f"input '{key}' is given twice")
        given[name] = x
    if missing := [n for n in graph.inputs if n not in given and not graph.spec(n).optional]:
        raise wrong(f"missing input {', '.join(map(repr, missing))}")
    overrides = {name: x for name, x in given.items() if name not in accepted}
    return {name: given.get(name) for name in graph.inputs} | overrides


def check_key(rng: Any) -> None:
    dtype, shape = getattr(rng, "dtype", None), getattr(rng, "shape", None)
    is_typed = dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key) and shape == ()
    if not is_typed and not (dtype == np.uint32 and shape is not None and len(shape) == 1):
        raise InputError("rng must be one JAX random key, such as jax.random.key(0)")


def _warn_about_order(graph: Graph, count: int) -> None:
    ours = list(graph.inputs[:count])
    theirs = [name for name in graph.authors_order if name in graph.inputs][:count]
    if ours != theirs:
        message = (
            f"inputs by position are taken in the order {ours}, but the model was written for "
            f"{theirs}. Pass them by name, or choose their order with convert(..., inputs=[...])"
        )
        warn(message)


def _is_map_input(graph: Graph, first: Mapping[Any, Any]) -> bool:
    takes_map = bool(graph.inputs) and graph.spec(graph.inputs[0]).kind == "map"
    return takes_map and not isinstance(first.get(graph.inputs[0]), Mapping)


def as_values(graph: Graph, by_value: Collection[str], feeds: Mapping[str, Any]) -> tuple[Env, Env]:
    """The inputs to trace, and those to pass by value."""
    values: Env = {}
    known: Env = {}
    for name, x in feeds.items():
        spec = graph.spec(name)
        is_ready = type(x) is np.ndarray and x.dtype is spec.dtype and x.itemsize < 8
        if is_ready and spec.kind == "tensor" and name not in by_value and _fits(x.shape, spec):
            values[name] = x.copy()
            continue
        if spec.shape and spec.shape[0] == 1 and getattr(x, "shape", ())[:1] != (1,):
            _refuse_batch(graph, feeds)
        if isinstance(x, Padded):
            values[name] = _as_padded(x, spec)
            continue
        x = as_declared(x, spec)
        if name in by_value and hasattr(x, "shape") and not is_traced(x):
            known[name] = np.asarray(x, spec.dtype)
        else:
            values[name] = _own_copy(x, spec)
    return values, known


def _refuse_batch(graph: Graph, feeds: Mapping[str, Any]) -> None:
    """Raises if a model for one example gets a batch. The error gives the `jax.vmap` call."""
    shapes: dict[str, Any] = {name: getattr(x, "shape", ()) for name, x in feeds.items()}
    specs = {name: graph.spec(name) for name, shape in shapes.items() if shape}
    single = [n for n, spec in specs.items() if spec.shape and _fits((1, *shapes[n][1:]), spec)]
    larger = [name for name in single if not _fits(shapes[name], specs[name])]
    if not larger:
        return
    mapped = {name for name in single if shapes[name][0] == shapes[larger[0]][0]}
    names = {n: n if n.isidentifier() else f"x{i}" for i, n in enumerate(feeds)}
    args = (("x" if len(feeds) == 1 else names[n]) + "[:, None]" * (n in mapped) for n in feeds)
    axes = tuple(0 if name in mapped else None for name in feeds)
    function = "jax.vmap(model)" if None not in axes else f"jax.vmap(model, in_axes={axes})"
    raise InputError(
        f"expected {specs[larger[0]]}, but got shape {shapes[larger[0]]}. The model was exported "
        f"with a batch of 1. If its nodes allow more, convert it with input_shapes=. Or get one "
        f"result for each example with: {function}({', '.join(args)})"
    )


def _as_padded(x: Padded, spec: TensorSpec) -> Padded:
    array = _own_copy(as_declared(x.array, spec), spec)
    if is_host_only(array) or any(spec.shape and isinstance(spec.shape[a], int) for a in x.sizes):
        raise InputError(f"only the free axes of numbers can be padded, but the input is {spec}")
    return Padded(array, x.sizes)


def _own_copy(x: Value, spec: TensorSpec) -> Value:
    """A copy of a NumPy input, since JAX may still be reading it when the call has returned."""
    if isinstance(x, list):
        return [_own_copy(item, spec) for item in x]
    if not isinstance(x, np.ndarray) or is_host_only(x):
        return x
    if spec.dtype is None:  # NumPy's default for floats says nothing about the model.
        return np.array(narrow(x) if is_float(x) else x)
    # Integers that lose nothing travel as JAX's own do, and share their compiled programs.
    return np.array(x, canonical(x.dtype) if is_integer(x) and fits(x) else None)


def as_declared(x: Any, spec: TensorSpec) -> Value:
    """One input as the value that its spec describes. NumPy values keep all 64 bits."""
    if x is None and spec.optional:
        return None
    if spec.kind == "tensor":
        x = _as_tensor(x, spec)
        _check_shape(x.shape, spec)
        return x
    if spec.kind == "map" and isinstance(x, Mapping):
        return dict(x)
    if spec.kind == "sequence" and isinstance(x, list | tuple):
        return [dict(item) if isinstance(item, Mapping) else _as_tensor(item, spec) for item in x]
    raise InputError(f"input '{spec.name}' is a {spec.kind}, but got {type(x).__name__}")


def _as_tensor(x: Any, spec: TensorSpec) -> Value:
    if type(x) is not np.ndarray and not isinstance(x, jax.Array):
        if hasattr(x, "detach"):  # PyTorch hides tracked tensors and bfloat16 ones from NumPy.
            x = x.detach().float() if str(x.dtype) == "torch.bfloat16" else x.detach()
        try:
            x = jnp.asarray(x) if isinstance(x, list | tuple) and is_traced(x) else np.asarray(x)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"input '{spec.name}' is no array: {summary(error)}") from None
    if isinstance(x, jax.core.Tracer) and x.dtype == STRING:
        raise InputError(
            f"input '{spec.name}' is text, which jax.jit and jax.vmap cannot pass on. Call the "
            f"model outside them, or let the function close over the text"
        )
    if x.dtype is spec.dtype:
        return x
    if isinstance(x, np.ndarray) and (x.dtype.kind in "OSU" or spec.dtype == STRING):
        if not all(isinstance(item, str | bytes) for item in x.flat):
            raise InputError(f"expected {spec}, but got values of type {type(x.flat[0]).__name__}")
        try:
            items = [(s if isinstance(s, bytes) else s.encode()).decode() for s in x.flat]
        except UnicodeError as error:
            raise InputError(f"input '{spec.name}' must be UTF-8 text: {error}") from None
        x = np.array(items, STRING).reshape(x.shape)
    if spec.dtype is None or x.dtype == spec.dtype:
        return x
    if x.size and not _converts_exactly(x, spec):
        advice = "; round it and cast it first" if is_float(x) and is_integer(spec) else ""
        raise InputError(f"expected {spec}, but got {x.dtype} values that it cannot hold{advice}")
    if is_integer(x) and is_integer(spec) and not is_traced(x):
        # Without x64, JAX would wrap a uint32 that suits an int64 input.
        x = x if np.can_cast(x.dtype, canonical(spec.dtype)) else np.asarray(x)
    return checked_cast(x, spec.dtype, f"input '{spec.name}'", (spec.name,))


def checked_cast(x: Value, dtype: np.dtype, place: str, tensors: tuple[str, ...] = ()) -> Value:
    """`x.astype(dtype)`. A value that would wrap, or overflow to infinity, is a fault."""
    dtype = dtype if isinstance(x, np.ndarray) else canonical(dtype)
    with np.errstate(all="ignore"):
        y = x.astype(dtype)
    if x.size != 0 and x.dtype != bool and dtype != np.bool_ and not _has_room(x.dtype, dtype):
        message = f"a value does not fit in {dtype}"
        _, found = watched(require)(
            survives(x, y), message, place=place, tensors=tensors, error=InputError
        )
        report(undecided(found))
    return y


def _has_room(old: np.dtype, new: np.dtype) -> bool:
    """Whether the range of the new type holds that of the old, but for a float's last digits."""
    a, b = (jnp.iinfo(t) if jnp.issubdtype(t, jnp.integer) else jnp.finfo(t) for t in (old, new))
    slack = 1 if jnp.issubdtype(new, jnp.integer) else 1.01
    return float(b.min) * slack <= float(a.min) and float(a.max) <= float(b.max) * slack


def _converts_exactly(x: Value, spec: TensorSpec) -> bool:
    """Whether a cast loses nothing but a float's last digits."""
    assert spec.dtype is not None
    if STRING in (x.dtype, spec.dtype) or x.dtype.kind in "mM" or x.dtype.names:
        return False
    if x.dtype == bool:
        return True
    if not is_integer(x):
        return jnp.issubdtype(spec.dtype, jnp.inexact if is_float(x) else jnp.complexfloating)
    if spec.dtype == bool:
        return not is_traced(x) and bool(np.isin(x, (0, 1)).all())
    if not is_integer(spec) or is_traced(x) or np.can_cast(x.dtype, spec.dtype):
        return True
    return fits(np.asarray(x), spec.dtype)


def _fits(shape: tuple[int, ...], spec: TensorSpec) -> bool:
    if spec.shape is None or shape == spec.shape:
        return True
    return len(shape) == len(spec.shape) and all(
        type(wanted) is not int or size == wanted
        for size, wanted in zip(shape, spec.shape, strict=True)
    )


def _check_shape(shape: tuple[int, ...], spec: TensorSpec) -> None:
    if not _fits(shape, spec):
        advice = f"use jax.vmap for a batch, or convert with input_shapes={{'{spec.name}': shape}}"
        raise InputError(f"expected {spec}, but got shape {shape}; {advice}")
