"""Static values: a NumPy value is known while tracing, and a JAX value is not.

Under `jax.export`, a static integer array may hold symbolic dimensions. Its dtype is then `object`,
and `type_of` gives the type that it stands for.
"""

import math
from collections.abc import Hashable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import get_opaque_trace_state
from jax.typing import DTypeLike

from onnx2jax.errors import DynamicShapeError
from onnx2jax.graph.dtypes import STRING, canonical, is_integer
from onnx2jax.graph.limits import MAX_HOST_ELEMENTS
from onnx2jax.jax_support.compat import is_staged_value
from onnx2jax.numerics.preparation import Prepared

Value = Any
"""A JAX or NumPy array, a list of values (a sequence), a dict (a map), or `None` (no value)."""

Env = dict[Hashable, Value]
"""Values by tensor name. A key `(name or node, label)` holds something that goes with either."""

Tensor = Any
"""A JAX array or a static value, for code that works on both through `namespace`."""

SMALL = 256
"""Larger results are left to XLA, so that they do not swell the program as constants."""


with jax.core.eval_context():
    _UNTRACED = get_opaque_trace_state()


class Unreadable(DynamicShapeError):
    """A value is needed that is not known, as inside `jax.jit` or `jax.vmap`."""


def is_static(x: Value) -> bool:
    return isinstance(x, np.ndarray | np.generic)


def is_symbolic(x: Value) -> bool:
    return is_static(x) and x.dtype == object


def is_abstract(x: Value) -> bool:
    """Whether the value cannot be read, as inside `jit` or `vmap` but not under `grad` alone."""
    if not isinstance(x, jax.core.Tracer):
        return False
    return is_staged_value(x) or isinstance(lax.stop_gradient(x), jax.core.Tracer)


def is_host_only(x: Value) -> bool:
    """Whether XLA cannot hold the value: strings, maps, and sequences of them."""
    if isinstance(x, list):
        return any(map(is_host_only, x))
    return isinstance(x, dict) or (is_static(x) and x.dtype == STRING)


def namespace(*values: Value) -> Any:
    """`numpy` if all the values are static or omitted, else `jax.numpy`."""
    return np if all(x is None or is_static(x) for x in values) else jnp


def namespace_for(shape: Iterable[Any], *values: Value) -> Any:
    """Like `namespace`, but `jax.numpy` for a numeric result whose `shape` is large or symbolic."""
    size = math.prod(shape)
    if any(map(is_host_only, values)):
        if size > MAX_HOST_ELEMENTS:
            raise ValueError(f"a tensor of strings may have at most {MAX_HOST_ELEMENTS:,} elements")
        return np
    return jnp if jax.export.is_symbolic_dim(size) or size > SMALL else namespace(*values)


def from_dims(dims: Any, dtype: DTypeLike = np.int64) -> np.ndarray:
    """Sizes as a static array of integers, or an object array if any is symbolic."""
    array = np.array(dims, object)
    if not any(map(jax.export.is_symbolic_dim, array.flat)):
        return array.astype(np.int64).astype(dtype)
    return array.astype(symbolic_type(dtype))


def symbolic_type(dtype: DTypeLike) -> np.dtype:
    """The dtype of an array of symbolic sizes that stands for integers of `dtype`."""
    return np.dtype(object, metadata={"type": np.dtype(dtype)})


def type_of(x: Tensor, default: DTypeLike | None = None) -> np.dtype:
    """The tensor's element type in the model. For symbolic sizes that is an integer type."""
    if not is_symbolic(x):
        return x.dtype
    return np.dtype((x.dtype.metadata or {}).get("type", default or np.int64))


def ints(x: Any) -> tuple[Any, ...]:
    """A static value or an attribute as a flat tuple of Python ints and symbolic dimensions."""
    items = np.array(x, object).flat
    return tuple(d if jax.export.is_symbolic_dim(d) else int(d) for d in items)


def symbolic_range(start: Tensor, limit: Tensor, step: Tensor) -> jax.Array:
    """`arange` for bounds of which some are symbolic sizes, in the type of `step`."""
    if any(not is_symbolic(x) and scalar(x) % 1 for x in (start, limit, step)):
        raise ValueError("beside a symbolic size, its other inputs must be whole numbers")
    counted = jnp.arange(ints(start)[0], ints(limit)[0], ints(step)[0], dtype=np.int32)
    return counted.astype(type_of(step))


def unit_axes(x: Tensor) -> tuple[int, ...]:
    """The axes of size 1. For a symbol that may be 1, `<=` raises where `==` would say False."""
    return tuple(axis for axis, size in enumerate(x.shape) if 1 <= size <= 1)


def scalar(x: Any) -> Any:
    """The one element of a static value, as a Python number or symbolic dimension."""
    return np.asarray(x).item()


def cast(x: Tensor, dtype: DTypeLike) -> Tensor:
    """`x` in another type. A static value stays static where it can, and keeps 64 bits."""
    if is_symbolic(x):
        return from_dims(x, dtype) if np.dtype(dtype).kind in "iu" else to_device(x).astype(dtype)
    return x.astype(dtype if is_static(x) else canonical(dtype))


def survives(x: Tensor, converted: Tensor) -> Tensor:
    """For each element, whether its cast has neither wrapped nor overflowed to infinity."""
    if is_integer(converted):
        return (converted.astype(x.dtype) == x) & ((converted < 0) == (x < 0))
    xp = namespace(x)
    return xp.isfinite(converted) == xp.isfinite(x)


def to_device(x: Value) -> Value:
    """A static value, or a list of them, as JAX arrays. Any other value stays as it is."""
    if isinstance(x, list):
        return [to_device(item) for item in x]
    if is_symbolic(x):
        return jnp.array(list(x.flat), np.int64).reshape(x.shape).astype(type_of(x))
    return jnp.asarray(np.asarray(x, canonical(x.dtype))) if is_static(x) else x


def to_host(x: Value) -> Value:
    """The value as NumPy. This works under `jax.grad`, but not under `jit` or `vmap`."""
    if isinstance(x, list):
        return [to_host(item) for item in x]
    if isinstance(x, jax.core.Tracer):
        x = lax.stop_gradient(x)
    if isinstance(x, jax.core.Tracer):
        raise Unreadable("a value cannot be read inside jax.jit, jax.vmap or jax.export")
    return np.asarray(x) if isinstance(x, jax.Array | np.generic) else x


def is_traced(tree: Any) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(tree))


def is_unreadable(tree: Any) -> bool:
    """Whether what is computed from these values cannot be read. Inside `jit`, nothing can."""
    if get_opaque_trace_state() == _UNTRACED:
        return False
    return any(map(is_abstract, jax.tree.leaves(tree))) or is_abstract(lax.iota(np.int32, 1))


def describe(x: Value) -> str:
    """A value's type and shape for a message, such as `float32[2, 3]`."""
    x = x.source if isinstance(x, Prepared) else x
    if hasattr(x, "shape"):
        dtype = "string" if is_host_only(x) else type_of(x)
        return f"{dtype}[{', '.join(map(str, x.shape))}]"
    return "sequence" if isinstance(x, list) else "map" if isinstance(x, dict) else "none"
