"""Pools regions of `x[N, H, W, C]` into bins, which gives [regions, rows, columns, C].

All regions advance together, one sample for each bin at a time. `starts` and `sizes` have the shape
[regions, 2], with the vertical part first. A region of an image that does not exist is NaN.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from onnx2jax.numerics import loops
from onnx2jax.numerics.elementwise import clamp, maximum
from onnx2jax.numerics.resize import LINEAR, neighbours
from onnx2jax.numerics.sharding import vary_together


def roi_align(
    x: Array,
    images: Array,
    starts: Array,
    sizes: Array,
    bins: Sequence[int],
    samples: int,
    average: bool,
) -> Array:
    """Pools `samples` by `samples` bilinear samples in each bin, or with 0 about one per pixel.

    The maximum is over the samples' weighted corners, as ONNX and Caffe2 define it.
    """
    if samples > 0:
        counts = jnp.full(sizes.shape, samples, jnp.int32)
    else:
        whole = jnp.where(jnp.isfinite(sizes), jnp.ceil(sizes), 0).astype(jnp.int32)
        counts = jnp.maximum(-(-whole // jnp.array(bins, jnp.int32)), 0)

    def read(fixed: Any, place: Array) -> Array:
        x, images, starts, sizes, counts = fixed
        shares = (place.astype(x.dtype) + 0.5) / jnp.maximum(counts, 1)
        rows, columns = (
            _bilinear_taps(starts[:, a], sizes[:, a], shares[:, a], bins[a], x.shape[1 + a])
            for a in range(2)
        )
        corners = [
            _pixels(x, images, i, j) * (u[:, :, None, None] * v[:, None, :, None])
            for i, u in rows
            for j, v in columns
        ]
        return reduce(jnp.add if average else maximum, corners)

    fold = partial(_fold, read, (x, images, starts, sizes, counts), counts, bins, samples**2)
    total = counts.prod(1, dtype=counts.dtype)[:, None, None, None]
    if average:
        return fold(jnp.add, 0) / jnp.maximum(total, 1)
    return jnp.where(total > 0, fold(maximum, -jnp.inf), 0)


def roi_max_pool(
    x: Array, images: Array, starts: Array, sizes: Array, bins: Sequence[int]
) -> Array:
    """The maximum over the whole pixels that each bin touches, or 0 if there are none."""

    def limits(axis: int) -> tuple[Array, Array]:
        edges = jnp.arange(bins[axis] + 1, dtype=sizes.dtype) * sizes[:, axis, None]
        ends = edges[:, :-1] // bins[axis], -(-edges[:, 1:] // bins[axis])
        low, high = (jnp.clip(starts[:, axis, None] + end, 0, x.shape[1 + axis]) for end in ends)
        return low, high - low

    def read(fixed: Any, place: Array) -> Array:
        x, images, *axes = fixed
        # A smaller bin reads its last pixel again, which changes no maximum.
        at = [low + jnp.minimum(place[:, a, None], n - 1) for a, (low, n) in enumerate(axes)]
        return _pixels(x, images, *at)

    (_, heights), (_, widths) = rows, columns = limits(0), limits(1)
    counts = jnp.stack([heights.max(1), widths.max(1)], 1)
    y = _fold(read, (x, images, rows, columns), counts, bins, 0, maximum, -jnp.inf)
    return jnp.where(heights[:, :, None, None] * widths[:, None, :, None] > 0, y, 0)


def _fold(
    read: Callable[[Any, Array], Array],
    fixed: Any,
    counts: Array,
    bins: Sequence[int],
    trips: int,
    combine: Callable[[Array, Array], Array],
    start: float,
) -> Array:
    """Combines `read(fixed, place)` over each region's grid of `counts` places.

    `fixed` begins with `x`. With 0 `trips`, the largest grid decides their number at run time.
    """

    def step(outer: Any, trip: Array, y: Array) -> Array:
        fixed, counts = outer
        place = jnp.stack(jnp.divmod(trip.astype(counts.dtype), jnp.maximum(counts[:, 1], 1)), 1)
        live = (place < counts).all(1)[:, None, None, None]
        return jnp.where(live, combine(y, read(fixed, place)), y)

    x = fixed[0]
    y = jnp.full((counts.shape[0], *bins, x.shape[-1]), start, x.dtype)
    if trips:
        return lax.fori_loop(0, trips, partial(step, (fixed, counts)), vary_together(y, fixed))
    return loops.repeat(counts.prod(1).max(initial=0), step, (fixed, counts), y)


def _bilinear_taps(
    starts: Array, sizes: Array, shares: Array, bins: int, limit: Any
) -> list[tuple[Array, Array]]:
    """Indices and weights of shape [regions, bins]. A sample over a pixel outside counts as 0."""
    offsets = jnp.arange(bins, dtype=starts.dtype) + shares[:, None]
    points = starts[:, None] + offsets * (sizes[:, None] / bins)
    taps, weights = neighbours(clamp(points, 0, jnp.asarray(limit - 1, points.dtype)), LINEAR)
    weights = jnp.where(((points < -1) | (points > limit))[..., None], 0, weights)
    taps = jnp.minimum(taps.astype(jnp.int32), limit - 1)
    return [(taps[..., i], weights[..., i]) for i in range(2)]


def _pixels(x: Array, images: Array, rows: Array, columns: Array) -> Array:
    places = x.at[images[:, None, None], rows[:, :, None], columns[:, None, :]]
    return places.get(mode="fill", wrap_negative_indices=False)
