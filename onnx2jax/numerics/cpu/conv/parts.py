"""Loops over parts of a convolution: some of its taps, or some rows of its result."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from onnx2jax.jax_support.shard_map import vary_together
from onnx2jax.numerics.spatial.windows import Window, pad

Part = Callable[[Any, int], Array]
"""`part(start, length)` computes one part. The start may be traced."""


def summed(part: Part, total: int, length: int) -> Array:
    """The sum of the parts that `total` divides into."""
    trips, rest = divmod(total, length)
    first = part(0, rest) if rest else _zeros_like(part, length)
    return lax.fori_loop(0, trips, lambda i, y: y + part(rest + i * length, length), first)


def joined(part: Part, total: int, length: int, axis: int) -> Array:
    """The parts side by side. The last one overlaps its neighbour, so all have one shape."""

    def fill(trip: Array, y: Array) -> Array:
        start = jnp.minimum(trip * length, total - length)
        return lax.dynamic_update_slice_in_dim(y, part(start, length), start, axis)

    return lax.fori_loop(0, -(-total // length), fill, _zeros_like(part, length, {axis: total}))


def by_taps(x: Array, window: Window, axis: int) -> Callable[[Any, int], tuple[Array, Window]]:
    """A function from a range of taps along `axis` to what they read of `x`, and their window."""
    count, x = window.positions(x)[axis], pad(x, window.padding)
    stride, dilation = window.strides[axis], window.dilations[axis]

    def crop(start: Any, taps: int) -> tuple[Array, Window]:
        shape = (*window.shape[:axis], taps, *window.shape[axis + 1 :])
        own = window._replace(shape=shape, padding=((0, 0),) * len(shape))
        length = (count - 1) * stride + own.spans[axis]
        return lax.dynamic_slice_in_dim(x, start * dilation, length, 1 + axis), own

    return crop


def by_rows(x: Array, window: Window) -> Callable[[Any, int], tuple[Array, Window]]:
    """A function from a range of the result's rows to what they read of `x`, and their window."""
    first, *others = window.padding
    x = pad(x, [first, *[(0, 0)] * len(others)])
    own = window._replace(padding=((0, 0), *others))

    def crop(start: Any, rows: int) -> tuple[Array, Window]:
        length = (rows - 1) * window.strides[0] + window.spans[0]
        return lax.dynamic_slice_in_dim(x, start * window.strides[0], length, 1), own

    return crop


def _zeros_like(part: Part, length: int, sizes: dict[int, int] | None = None) -> Array:
    like = jax.make_jaxpr(lambda: part(0, length))()
    (result,) = like.out_avals
    shape = [(sizes or {}).get(axis, n) for axis, n in enumerate(result.shape)]
    return vary_together(jnp.zeros(shape, result.dtype), like.consts)
