"""Reading and writing by index."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.export import is_symbolic_dim
from numpy.lib.array_utils import normalize_axis_index

from onnx2jax.frontends.onnx.choices import check_choice
from onnx2jax.frontends.onnx.domains import op
from onnx2jax.frontends.onnx.ops.operands import cut
from onnx2jax.graph.dtypes import STRING
from onnx2jax.graph.static import Tensor, is_host_only, is_static, is_symbolic, scalar, to_device
from onnx2jax.jax_support.faults import require
from onnx2jax.numerics.indices import indexing, ranking
from onnx2jax.numerics.indices.ranges import counting, index_type, narrowest, require_between
from onnx2jax.numerics.indices.scatter import scatter


def _also_for_strings(rule: Callable[..., Array]) -> Callable[..., Tensor]:
    """Extends a rule that only moves elements to strings, by moving numbers in their place."""

    @wraps(rule)
    def moved(*inputs: Tensor, **attributes: Any) -> Tensor:
        if not is_host_only(inputs[0]):
            return rule(*inputs, **attributes)
        if attributes.get("reduction", "none") != "none":
            raise ValueError("strings can only be replaced, not reduced")
        table, numbered = np.array([], STRING), []
        for x in inputs:
            if is_host_only(x):
                table, x = np.append(table, x), table.size + np.arange(x.size).reshape(x.shape)
            numbered.append(to_device(x))
        return np.asarray(table[np.asarray(rule(*numbered, **attributes))], STRING)

    return moved


@op("Gather", folds=True, maybe_static=["indices"])
@_also_for_strings
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = normalize_axis_index(axis, x.ndim)
    known = _known_positions(indices, x.shape[axis])
    if known is not None and is_static(x):
        return np.take(x, known, axis)
    if known is not None and (run := _as_run(known.ravel())):
        return cut(x, axis, *run).reshape((*x.shape[:axis], *known.shape, *x.shape[axis + 1 :]))
    x, indices = to_device(x), to_device(indices) if is_symbolic(indices) else indices
    return indexing.take(x, indices, axis)


def _known_positions(indices: Tensor, size: Any) -> np.ndarray | None:
    """The indices counted from the start, if all are static and in range."""
    if not is_static(indices) or is_symbolic(indices) or is_symbolic_dim(size):
        return None
    index = indices.astype(np.int64)
    index = np.where(index < 0, index + size, index)
    return index if ((index >= 0) & (index < size)).all() else None


def _as_run(index: np.ndarray) -> tuple[int, int, int] | None:
    """The start, stop and step of evenly spaced positions."""
    steps = np.unique(np.diff(index)).tolist() or [1]
    if index.size == 0 or len(steps) > 1 or steps[0] == 0:
        return None
    return int(index.min()), int(index.max()) + 1, steps[0]


def _check_covers(x: Array, indices: Array, axis: int) -> None:
    sizes = enumerate(zip(indices.shape, x.shape, strict=False))
    if indices.ndim != x.ndim or any(a != axis and _exceeds(n, size) for a, (n, size) in sizes):
        raise ValueError(f"the indices must have the data's rank, and fit in it off axis {axis}")


def _exceeds(a: Any, b: Any) -> bool:
    return not is_symbolic_dim(a - b) and a > b


@op("GatherElements", checks=["indices"])
@_also_for_strings
def gather_elements(x: Array, indices: Array, *, axis: int = 0) -> Array:
    axis = normalize_axis_index(axis, x.ndim)
    _check_covers(x, indices, axis)
    covered = [x.shape[a] if a == axis else n for a, n in enumerate(indices.shape)]
    return indexing.take_along(lax.slice(x, [0] * x.ndim, covered), indices, axis)


@op("GatherND", checks=["indices"])
@_also_for_strings
def gather_nd(x: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    return indexing.gather_nd(x, indices, batch_dims)


@op("Scatter", "ScatterElements", checks=["indices"])
@_also_for_strings
def scatter_elements(
    x: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: str = "none"
) -> Array:
    axis = normalize_axis_index(axis, x.ndim)
    _check_covers(x, indices, axis)
    if indices.shape != updates.shape:
        raise ValueError("the indices and updates must have the same shape")
    index = [lax.broadcasted_iota(index_type(n), indices.shape, a) for a, n in enumerate(x.shape)]
    index[axis] = indexing.checked(indices, x.shape[axis])
    return scatter(x, index, updates, reduction)


@op("ScatterND", checks=["indices"])
@_also_for_strings
def scatter_nd(x: Array, indices: Array, updates: Array, *, reduction: str = "none") -> Array:
    shape = (*indices.shape[:-1], *x.shape[indices.shape[-1] :])
    if updates.shape != shape:
        raise ValueError(f"the updates must have the shape {shape}")
    return scatter(x, indexing.checked_tuples(indices, x.shape), updates, reduction)


@op("TensorScatter", checks=["starts"])
@_also_for_strings
def tensor_scatter(
    cache: Array, update: Array, starts: Tensor = None, *, axis: int = -2, mode: str = "linear"
) -> Array:
    check_choice("mode", mode, ("linear", "circular"))
    axis = normalize_axis_index(axis, cache.ndim)
    if axis == 0:
        raise ValueError("the sequence axis cannot be the batch axis")
    batch, capacity, length = cache.shape[0], cache.shape[axis], update.shape[axis]
    if _exceeds(length, capacity):
        raise ValueError("the update is longer than the cache")
    starts = np.zeros(1, np.int32) if starts is None else starts
    if mode == "circular":
        require(starts >= 0, "it cannot write from the position {}", starts.min(initial=0))
        slots = ((to_device(narrowest(starts)) % capacity)[:, None] + counting(length)) % capacity
    else:
        message = "from position {} on, {} entries do not fit in a cache of {}"
        require_between(starts, 0, capacity - length, message, length, capacity)
        slots = narrowest(starts)[:, None] + counting(length)
    # The two index arrays put the batch and sequence axes first.
    index = (counting(batch)[:, None], *[slice(None)] * (axis - 1), slots)
    return cache.at[index].set(jnp.moveaxis(update, axis, 1), mode="clip")


@op("ReverseSequence", checks=["lengths"])
@_also_for_strings
def reverse_sequence(x: Array, lengths: Array, *, batch_axis: int = 1, time_axis: int = 0) -> Array:
    if {batch_axis, time_axis} != {0, 1}:
        raise ValueError("one of batch_axis and time_axis must be 0, and the other 1")
    return indexing.reverse_sequence(x, lengths, time_axis, batch_axis)


@op("TopK", static=["k"])
def top_k(
    x: Array, k: np.ndarray | int, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Array, Array]:
    values, indices = ranking.top_k(x, scalar(k), axis, bool(largest))
    return values, indices.astype(np.int64)
