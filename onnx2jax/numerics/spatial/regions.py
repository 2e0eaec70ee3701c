"""Pools regions of `x[N, H, W, C]` into bins, which gives [regions, rows, columns, C].

Each step reads one sample for each bin of many regions. `starts` and `sizes` have the shape
[regions, 2], with the vertical part first.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnx2jax.jax_support.shard_map import vary_together
from onnx2jax.numerics import loops
from onnx2jax.numerics.elementwise import clamp, maximum
from onnx2jax.numerics.spatial.resize import LINEAR, neighbours

Read = Callable[[Array, Any, Array], Array]
Merge = Callable[[Array, Array, Array], Array]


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
    combine = jnp.add if average else maximum
    if samples > 0:
        counts = jnp.full(sizes.shape, samples, jnp.int32)
    else:
        whole = jnp.where(jnp.isfinite(sizes), jnp.ceil(sizes), 0).astype(jnp.int32)
        counts = jnp.maximum(-(-whole // jnp.array(bins, jnp.int32)), 0)

    def read(x: Array, regions: Any, place: Array) -> Array:
        images, starts, sizes, counts = regions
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
        return reduce(combine, corners)

    regions = images, starts, sizes, counts
    y = jnp.full((counts.shape[0], *bins, x.shape[-1]), 0 if average else -jnp.inf, x.dtype)

    def step(trip: Array, y: Array) -> Array:
        place = jnp.broadcast_to(jnp.stack(jnp.divmod(trip, samples)), counts.shape)
        return combine(y, read(x, regions, place))

    if samples > 0:
        y = lax.fori_loop(np.int32(0), np.int32(samples**2), step, vary_together(y, x, regions))
    else:
        y = _fold(read, x, regions, counts, _add_at if average else _maximum_at, y)
    total = counts.prod(1, dtype=counts.dtype)[:, None, None, None]
    return y / jnp.maximum(total, 1) if average else jnp.where(total > 0, y, 0)


def roi_max_pool(
    x: Array, images: Array, starts: Array, sizes: Array, bins: Sequence[int]
) -> Array:
    """The maximum over the whole pixels that each bin touches, or 0 if there are none."""

    def limits(axis: int) -> tuple[Array, Array]:
        edges = jnp.arange(bins[axis] + 1, dtype=sizes.dtype) * sizes[:, axis, None]
        ends = edges[:, :-1] // bins[axis], -(-edges[:, 1:] // bins[axis])
        low, high = (jnp.clip(starts[:, axis, None] + end, 0, x.shape[1 + axis]) for end in ends)
        return low, high - low

    def read(x: Array, regions: Any, place: Array) -> Array:
        images, *axes = regions
        # A smaller bin reads its last pixel again, which changes no maximum.
        at = [low + jnp.minimum(place[:, a, None], n - 1) for a, (low, n) in enumerate(axes)]
        return _pixels(x, images, *at)

    (_, heights), (_, widths) = rows, columns = limits(0), limits(1)
    counts = jnp.stack([heights.max(1), widths.max(1)], 1)
    y = jnp.full((counts.shape[0], *bins, x.shape[-1]), -jnp.inf, x.dtype)
    y = _fold(read, x, (images, rows, columns), counts, _maximum_at, y)
    return jnp.where(heights[:, :, None, None] * widths[:, None, :, None] > 0, y, 0)


def _fold(read: Read, x: Array, regions: Any, counts: Array, merge: Merge, y: Array) -> Array:
    """Merges into `y` what `read` gives at each place of each region's grid of `counts`.

    The places of all regions form one queue, so that a large region keeps no other waiting.
    """
    if (lanes := counts.shape[0]) == 0:
        return y

    def step(fixed: Any, trip: Array, y: Array) -> Array:
        x, regions, widths, starts, ends = fixed
        first = trip * jnp.asarray(lanes, trip.dtype)
        endings = jnp.zeros_like(ends).at[jnp.maximum(ends - first, 0)].add(1, mode="drop")
        owners = jnp.cumsum(endings, dtype=ends.dtype)  # Past the queue's end, no region.
        regions, widths, starts = jax.tree.map(
            lambda column: jnp.take(column, owners, 0, mode="clip"), (regions, widths, starts)
        )
        place = jnp.divmod(first + jnp.arange(lanes, dtype=ends.dtype) - starts, widths)
        return merge(y, owners, read(x, regions, jnp.stack(place, 1)))

    totals = jnp.maximum(counts.prod(1, dtype=counts.dtype), 0)
    ends = jnp.cumsum(totals, dtype=counts.dtype)
    fixed = x, regions, jnp.maximum(counts[:, 1], 1), ends - totals, ends
    return loops.repeat(-(-ends.max() // jnp.asarray(lanes, ends.dtype)), step, fixed, y)


def _add_at(y: Array, owners: Array, values: Array) -> Array:
    return y.at[owners].add(values, mode="drop")


@jax.custom_jvp
def _maximum_at(y: Array, owners: Array, values: Array) -> Array:
    return y.at[owners].max(values, mode="drop")


@_maximum_at.defjvp
def _maximum_at_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Gives the first of equals the whole gradient, which JAX would share out."""
    (y, owners, values), (dy, _, d_values) = primals, tangents
    top, lanes = _maximum_at(*primals), lax.broadcasted_iota(jnp.int32, values.shape, 0)
    ties = (values == jnp.take(top, owners, 0, mode="clip")) | jnp.isnan(values)
    none = jnp.iinfo(lanes.dtype).max
    first = jnp.full_like(lanes, none).at[owners].min(jnp.where(ties, lanes, none), mode="drop")
    slopes = jnp.take_along_axis(d_values, first, 0, mode="clip")
    return top, jnp.where((y == top) | jnp.isnan(y), dy, slopes)


def _bilinear_taps(
    starts: Array, sizes: Array, shares: Array, bins: int, limit: Any
) -> list[tuple[Array, Array]]:
    """Indices and weights as [regions, bins]. A sample more than a pixel outside counts as 0."""
    offsets = jnp.arange(bins, dtype=starts.dtype) + shares[:, None]
    points = starts[:, None] + offsets * (sizes[:, None] / bins)
    taps, weights = neighbours(clamp(points, 0, jnp.asarray(limit - 1, points.dtype)), LINEAR)
    weights = jnp.where(((points < -1) | (points > limit))[..., None], 0, weights)
    taps = jnp.minimum(taps.astype(jnp.int32), limit - 1)
    return [(taps[..., i], weights[..., i]) for i in range(2)]


def _pixels(x: Array, images: Array, rows: Array, columns: Array) -> Array:
    places = x.at[images[:, None, None], rows[:, :, None], columns[:, None, :]]
    return places.get(mode="clip", wrap_negative_indices=False)
