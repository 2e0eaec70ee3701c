"""Slices in NumPy's notation: reading them, writing them, and their gradient."""

import math
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import checkify

from onnx2jax.core.context import Context
from onnx2jax.core.dtypes import is_float
from onnx2jax.core.static import Tensor, ints, is_static, scalar, to_device
from onnx2jax.errors import printable
from onnx2jax.frontends.tf.ops.shapes import items_of
from onnx2jax.frontends.tf.ops.slicing import is_traced, read_items
from onnx2jax.frontends.tf.registry import op

Widths = Sequence[tuple[int, Sequence[tuple[int, ...]]]]
"""For some positions, the terms of `end - begin`: a coefficient, then the indices of `factors`."""

strided = partial(op, static=["strides"], maybe_static=["begin", "end", "factors"])


class Index(NamedTuple):
    """A NumPy index, to apply after taking the `places` along some axes."""

    entries: tuple[Any, ...]
    places: Sequence[tuple[int, Array]]

    def read(self, x: Tensor) -> Tensor:
        for axis, places in self.places:
            x = _along(to_device(x), axis, places).get(mode="fill")
        if any(map(is_traced, self.entries)):
            return to_device(x).at[self.entries].get(mode="fill")
        return x[self.entries]

    def write(self, x: Array, value: Array) -> Array:
        if not self.places:
            return x.at[self.entries].set(value, mode="drop")
        at = _along(x, *self.places[0])
        part = Index(self.entries, self.places[1:]).write(at.get(mode="clip"), value)
        return at.set(part, mode="drop")


def _along(x: Array, axis: int, places: Array) -> Any:
    return x.at[(slice(None),) * axis + (places,)]


@strided("StridedSlice", folds=True)
def strided_slice(
    ctx: Context,
    x: Tensor,
    begin: Tensor,
    end: Tensor,
    strides: Tensor,
    *factors: Tensor,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
    widths: Widths = (),
) -> Tensor:
    masks = begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask
    index = _index(ctx, x.shape, strides, masks, _known(widths, factors))
    if index.places and not is_float(x):
        _warn_about_edge(ctx)
    return index.read(x)


@strided("TensorStridedSliceUpdate")
def strided_slice_update(
    ctx: Context,
    x: Array,
    begin: Tensor,
    end: Tensor,
    strides: Tensor,
    value: Array,
    *factors: Tensor,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
    widths: Widths = (),
) -> Array:
    masks = begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask
    index = _index(ctx, x.shape, strides, masks, _known(widths, factors))
    if index.places and value.size == 1:  # A larger value would not fit a shorter window.
        _warn_about_edge(ctx)
    return index.write(x, value)


@strided("StridedSliceGrad", static=["shape", "strides"])
def strided_slice_grad(
    ctx: Context,
    shape: Tensor,
    begin: Tensor,
    end: Tensor,
    strides: Tensor,
    dy: Array,
    *factors: Tensor,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
    widths: Widths = (),
) -> Array:
    masks = begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask
    index = _index(ctx, ints(shape), strides, masks, _known(widths, factors))
    return jax.vjp(index.read, jnp.zeros(ints(shape), dy.dtype))[1](dy)[0]


def _warn_about_edge(ctx: Context) -> None:
    message = (
        f"inside jax.jit, the slice of {ctx.node} keeps its width. If it crosses the edge of its "
        f"tensor the result is wrong, and only checkify tells"
    )
    warnings.warn(printable(message), stacklevel=2)


def _known(widths: Widths, factors: Sequence[Tensor]) -> dict[int, Any]:
    return {
        position: sum(n * math.prod(scalar(factors[i]) for i in term) for n, *term in terms)
        for position, terms in widths
        if all(is_static(factors[i]) for _, *term in terms for i in term)
    }


def _index(
    ctx: Context, shape: Sequence[Any], strides: Tensor, masks: Sequence[int], widths: dict
) -> Index:
    """What the node's bounds and masks spell. Single indices stay traced, and so may windows."""
    if 0 in ints(strides):
        raise ValueError("a stride is 0")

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
            raise ValueError(
                f"the index {item} is out of range for axis {axis}"
            )  # JAX would clamp.
        # Where values can be read, a window gets shorter at the edge, as it does in TensorFlow.
        if isinstance(item, slice) and position in widths and not ctx.setup.can_read:
            count = -(-widths[position] // item.step)
            if is_traced(item.start) and is_traced(item.stop) and count > 0:
                places.append((axis, _window(item, widths[position], count, size)))
                index[position] = slice(None)

    ends = [end for s in index if isinstance(s, slice) for end in (s.start, s.stop)]
    if any(map(is_traced, ends)):
        known = iter(read_items(ctx, ends))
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
    """The places in a window. Those that TensorFlow would leave out lie beyond the axis."""
    start, stop = window.start, window.stop
    places = jnp.where(start < 0, start + size, start) + window.step * jnp.arange(count)
    is_plain = ((start < 0) == (stop < 0)) & (stop - start == width)
    inside = is_plain & (places >= 0) & (places < size)
    checkify.debug_check(inside.all(), "a slice of fixed width crosses the edge of its tensor")
    return jnp.where(inside, places, size)
