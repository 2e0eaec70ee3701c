"""Slices, of which some bounds are known and others traced."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnx2jax.frontends.shared.loops import counts_within
from onnx2jax.frontends.shared.registry import both
from onnx2jax.graph.static import Tensor, ints, is_static, namespace, scalar, to_device
from onnx2jax.jax_support.faults import require
from onnx2jax.numerics.indices.indexing import require_indices
from onnx2jax.numerics.indices.ranges import require_between
from onnx2jax.runtime.context import Context

Widths = Sequence[tuple[int, Sequence[tuple[int, ...]]]]
"""For some positions, the terms of `end - begin`: a coefficient, then the indices of `factors`."""


@both("Pack", "PACK", folds=True)
def pack(ctx: Context, *values: Tensor, axis: int = 0) -> Tensor:
    """The values stacked. Scalars are also kept one by one, for `items_of`."""
    if namespace(*values) is not np and values[0].ndim == 0:
        ctx.env[ctx.node.outputs[0], "items"] = [ctx.env[name] for name in ctx.node.inputs]
    return namespace(*values).stack(values, axis)


def items_of(ctx: Context, position: int) -> list[Any]:
    """The items of the node's integer vector input: Python numbers where known, else JAX scalars.

    TensorFlow packs the bounds of `x[1:3, i]` into vectors, which hides that 1 and 3 are known.
    """
    name = ctx.node.inputs[position]
    vector = ctx.env[name]
    if is_static(vector):
        return list(ints(vector))
    items: Any = ctx.env.get((name, "items"), vector)
    return [scalar(x) if is_static(x) else x for x in items]


@both("Slice", "SLICE", static=["size"], maybe_static=["begin"], folds=True)
def slice_(ctx: Context, x: Tensor, begin: Tensor, size: Tensor) -> Tensor:
    starts, sizes = items_of(ctx, 1), ints(size)
    if not len(starts) == len(sizes) == x.ndim:
        raise ValueError(f"it needs a beginning and a size for each of {x.ndim} axes")
    if any(n == -1 and _is_unknown(start) for start, n in zip(starts, sizes, strict=True)):
        starts = _read_items(ctx, starts)
    lengths = [
        whole - at if n == -1 else n for at, n, whole in zip(starts, sizes, x.shape, strict=True)
    ]
    for at, n, whole in zip(starts, lengths, x.shape, strict=True):
        if all(isinstance(v, int) for v in (at, n, whole)) and not 0 <= at <= at + n <= whole:
            raise ValueError(f"{n} entries from {at} on do not fit in an axis of {whole}")
    if any(map(_is_unknown, starts)):
        message = "from {} on, {} entries do not fit in an axis of {}"
        for axis, (at, n, whole) in enumerate(zip(starts, lengths, x.shape, strict=True)):
            if not counts_within(ctx, at, whole - n + 1):
                start = np.asarray(at) if isinstance(at, int) else begin[axis]
                require_between(start, 0, whole - n, message, n, whole)
        axes = tuple(range(x.ndim))
        return lax.gather(
            x, begin, lax.GatherDimensionNumbers(axes, (), axes), lengths, mode="clip"
        )
    stops = [at + n for at, n in zip(starts, lengths, strict=True)]
    return x[tuple(map(slice, starts, stops))] if is_static(x) else lax.slice(x, starts, stops)


def _is_unknown(item: Any) -> bool:
    return isinstance(item, jax.Array)


def _read_items(ctx: Context, items: Sequence[Any]) -> list[Any]:
    """The items, with the value of each traced one."""
    # All are read, since the next stage may not know the same ones.
    vector = jnp.stack([jnp.asarray(0 if item is None else item, np.int64) for item in items])
    values = ints(ctx.read(vector, "takes a slice whose size depends on data"))
    return [x if _is_unknown(item) else item for x, item in zip(values, items, strict=True)]


class Index(NamedTuple):
    """A NumPy index, to apply after taking the `places` along some axes."""

    entries: tuple[Any, ...]
    places: Sequence[tuple[int, Array]]

    def read(self, x: Tensor) -> Tensor:
        for axis, places in self.places:
            x = _along(to_device(x), axis, places).get(mode="clip")
        if any(map(_is_unknown, self.entries)):
            return to_device(x).at[self.entries].get(mode="clip")
        return x[self.entries]

    def write(self, x: Array, value: Array) -> Array:
        if not self.places:
            return x.at[self.entries].set(value, mode="drop")
        at = _along(x, *self.places[0])
        part = Index(self.entries, self.places[1:]).write(at.get(mode="clip"), value)
        return at.set(part, mode="drop")


def _along(x: Array, axis: int, places: Array) -> Any:
    return x.at[(slice(None),) * axis + (places,)]


def strided_index(
    ctx: Context,
    shape: Sequence[Any],
    strides: Tensor,
    factors: Sequence[Tensor] = (),
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
    widths: Widths = (),
) -> Index:
    """The index that the node's bounds and masks spell. Single indices stay traced.

    So may a slice whose width is known, from `widths` and static `factors`.
    """
    if 0 in ints(strides):
        raise ValueError("a stride is 0")
    masks = begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask
    fixed = {
        i: ints(x) * (strides.size if x.size == 1 else 1)
        for i, x in enumerate(factors)
        if is_static(x) and (x.size == 1 or x.shape == strides.shape)
    }
    spans = {
        position: sum(n * math.prod(fixed[i][position] for i in term) for n, *term in terms)
        for position, terms in widths
        if all(i in fixed for _, *term in terms for i in term)
    }

    def entry(position: int, start: Any, stop: Any, stride: int) -> Any:
        from_edge, to_edge, ellipsis, new_axis, shrink = (m >> position & 1 for m in masks)
        if ellipsis or new_axis:
            return ... if ellipsis else None
        if shrink:
            return start
        return slice(None if from_edge else start, None if to_edge else stop, stride)

    bounds = zip(items_of(ctx, 1), items_of(ctx, 2), ints(strides), strict=True)
    index, places = [entry(position, *bound) for position, bound in enumerate(bounds)], []
    for position, axis in _axes(index, len(shape)):
        item, size = index[position], shape[axis]
        if isinstance(item, int) and isinstance(size, int) and not -size <= item < size:
            raise ValueError(f"the index {item} is out of range for axis {axis}")
        if isinstance(item, int | Array) and not counts_within(ctx, item, size):
            require_indices(item if isinstance(item, Array) else np.asarray(item), size)
        # Where values can be read, a window gets shorter at the edge, as it does in TensorFlow.
        if isinstance(item, slice) and position in spans and not ctx.setup.can_read:
            count = -(-spans[position] // item.step)
            if item.start is not None and _is_unknown(item.stop) and count > 0:
                places.append((axis, _window(item, spans[position], count, size)))
                index[position] = slice(None)

    ends = [end for s in index if isinstance(s, slice) for end in (s.start, s.stop)]
    if any(map(_is_unknown, ends)):
        known = iter(_read_items(ctx, ends))
        index = [
            slice(next(known), next(known), s.step) if isinstance(s, slice) else s for s in index
        ]
    return Index(tuple(index), places)


def _axes(index: Sequence[Any], rank: int) -> Iterator[tuple[int, int]]:
    """The position of each entry that selects along an axis, and that axis."""
    axis, count = 0, sum(entry is not None for entry in index)
    for position, entry in enumerate(index):
        if entry is ...:
            axis += rank - count + 1
        elif entry is not None and axis < rank:
            yield position, axis
            axis += 1


def _window(window: slice, width: Any, count: Any, size: Any) -> Array:
    """The places in a traced slice. Its length is fixed, so crossing the edge is a fault."""
    start, stop = jnp.asarray(window.start, window.stop.dtype), window.stop
    steps = window.step * jnp.arange(count, dtype=start.dtype)
    places = jnp.where(start < 0, start + size, start) + steps
    is_plain = ((start < 0) == (stop < 0)) & (stop - start == width)
    message = "the slice {}:{} crosses the edge of its axis, and cannot shrink inside jax.jit"
    require(is_plain & (places >= 0) & (places < size), message, start, stop)
    return places
