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

Method = Callable[[Array, Window, Callable[[Array], Array]], Array]
"""`method(x, window, cut)` gets what a part reads. `cut` gives the part of another operand."""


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


def by_taps(x: Array, window: Window, axis: int, method: Method) -> Part:
    """The method for a range of taps along `axis`. Its `cut` takes the weights."""
    count, x = window.positions(x)[axis], pad(x, window.padding)

    def part(start: Any, taps: int) -> Array:
        shape = (*window.shape[:axis], taps, *window.shape[axis + 1 :])
        own = window.unpadded()._replace(shape=shape)
        length = (count - 1) * window.strides[axis] + own.spans[axis]
        seen = lax.dynamic_slice_in_dim(x, start * window.dilations[axis], length, 1 + axis)
        return method(seen, own, lambda w: lax.dynamic_slice_in_dim(w, start, taps, axis))

    return part


def by_rows(x: Array, window: Window, method: Method) -> Part:
    """The method for a range of the result's rows. Its `cut` takes the result's gradient."""
    first, *others = window.padding
    x = pad(x, [first, *[(0, 0)] * len(others)])
    own = window._replace(padding=((0, 0), *others))

    def part(start: Any, rows: int) -> Array:
        length = (rows - 1) * window.strides[0] + window.spans[0]
        seen = lax.dynamic_slice_in_dim(x, start * window.strides[0], length, 1)
        return method(seen, own, lambda dy: lax.dynamic_slice_in_dim(dy, start, rows, 1))

    return part


def _zeros_like(part: Part, length: int, sizes: dict[int, int] | None = None) -> Array:
    like = jax.make_jaxpr(lambda: part(0, length))()
    (result,) = like.out_avals
    shape = [(sizes or {}).get(axis, n) for axis, n in enumerate(result.shape)]
    return vary_together(jnp.zeros(shape, result.dtype), like.consts)
