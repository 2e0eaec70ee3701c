"""Resampling along one axis. Positions given as NumPy arrays allow cheaper lowerings."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnx2jax.jax_support.linear_map import linear_map
from onnx2jax.jax_support.shard_map import vary_together

Positions = Any
"""A vector of positions along an axis, as a NumPy or a JAX array."""

UNROLLED_TAPS = 4
"""Up to this many neighbours are read one by one, which XLA fuses into a single loop."""

NO_WEIGHT = 1e-9
"""A smaller weight comes only from the rounding of a position."""


class Interpolant(NamedTuple):
    """The weight of a sample at a distance of 0 to `radius`, where it has fallen to zero."""

    radius: int
    weight: Callable[[Any], Any]


LINEAR = Interpolant(1, lambda distance: 1 - distance)


def cubic(a: float = -0.75) -> Interpolant:
    """The cubic convolution kernel, whose slope at distance 1 is `a`."""

    def weight(d: Any) -> Any:
        near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (d - 1) * (d - 2) ** 2
        return _namespace(d).where(d <= 1, near, far)

    return Interpolant(2, weight)


def nearest(x: Array, axis: int, indices: Positions) -> Array:
    """The entries at whole-numbered `indices`, which are clamped to the axis."""
    axis, size = axis % x.ndim, x.shape[axis]
    xp = _namespace(indices, size)
    indices = xp.clip(indices, 0, size - 1).astype(np.int32)
    if xp is np and (count := len(indices)):
        factor, step = count // size, int(indices[1] - indices[0]) if count > 1 else 1
        if count == factor * size and np.array_equal(indices, np.arange(count) // factor):
            copies = jnp.repeat(jnp.expand_dims(x, axis + 1), factor, axis + 1)
            return lax.collapse(copies, axis, axis + 2)
        if step > 0 and np.all(np.diff(indices) == step):
            return lax.slice_in_dim(x, int(indices[0]), int(indices[-1]) + 1, step, axis)
    return jnp.take(x, indices, axis, mode="clip")


def interpolate(
    x: Array,
    axis: int,
    coordinates: Positions,
    kernel: Interpolant = LINEAR,
    *,
    stretch: float = 1.0,
    exclude_outside: bool = False,
    reads_unweighted: bool = True,
) -> Array:
    """The values of a float array at `coordinates`, where entry `i` lies at `i`.

    A `stretch` above 1 widens the kernel, against aliasing. Beyond an edge the last entry is
    repeated, or with `exclude_outside` the other entries share its weight. A NaN with no
    weight reaches a result only with `reads_unweighted`, as it does in some runtimes.
    """
    axis, size = axis % x.ndim, x.shape[axis]
    xp = _namespace(coordinates, size)
    if xp is np and kernel is LINEAR and stretch == 1:
        offsets = _repeating_offsets(coordinates, size)
        if offsets is not None:
            return _upsample_linearly(x, axis, offsets, reads_unweighted)

    taps, weights = neighbours(coordinates, kernel, stretch)
    if exclude_outside:
        weights = xp.where((taps >= 0) & (taps <= size - 1), weights, 0)
    if exclude_outside or stretch != 1:
        totals = weights.sum(1, keepdims=True)
        weights = weights / xp.where(totals == 0, 1, totals)
    if not reads_unweighted:
        closest = xp.round(coordinates)[:, None]
        taps = xp.where(abs(weights) < NO_WEIGHT, closest, taps)
    taps = xp.clip(taps, 0, size - 1).astype(np.int32)
    weights = weights.astype(x.dtype).reshape(*weights.shape, *[1] * (x.ndim - axis - 1))
    if taps.shape[1] > UNROLLED_TAPS:
        return _weighted_sum(x, axis, taps, weights)
    first, *others = (nearest(x, axis, taps[:, i]) * weights[:, i] for i in range(taps.shape[1]))
    return sum(others, first)


def _weighted_sum(x: Array, axis: int, taps: Positions, weights: Positions) -> Array:
    """Sums the weighted taps a few at a time. All at once, they would take too much memory."""

    def add(total: Array, column: tuple[Array, Array]) -> tuple[Array, None]:
        return total + jnp.take(x, column[0], axis, mode="clip") * column[1], None

    zeros = jnp.zeros((*x.shape[:axis], taps.shape[0], *x.shape[axis + 1 :]), x.dtype)
    columns = taps.swapaxes(0, 1), weights.swapaxes(0, 1)
    return lax.scan(add, vary_together(zeros, x, columns), columns, unroll=2 * UNROLLED_TAPS)[0]


def neighbours(coordinates: Any, kernel: Interpolant, stretch: float = 1.0) -> tuple[Any, Any]:
    """The whole positions around each coordinate, and their weights, along a new last axis."""
    xp, reach = _namespace(coordinates), math.ceil(kernel.radius * stretch)
    steps = np.arange(1 - reach, reach + 1, dtype=np.int32)
    taps = xp.floor(coordinates)[..., None] + steps
    # Unlike `abs`, this gives a whole coordinate the slope on its right, as PyTorch does.
    signs = np.where(steps > 0, 1, -1).astype(np.int8)
    distances = signs * (taps - coordinates[..., None]) / stretch
    return taps, xp.where(distances <= kernel.radius, kernel.weight(distances), 0)


def _repeating_offsets(coordinates: np.ndarray, size: int) -> np.ndarray | None:
    """The offsets from each entry at which it is sampled, if all entries share them."""
    if len(coordinates) == 0 or len(coordinates) % size:
        return None
    offsets = coordinates.reshape(size, -1) - np.arange(size)[:, None]
    shared = np.abs(offsets - offsets[0]).max() < 1e-9 and np.abs(offsets[0]).max() < 1
    return offsets[0] if shared else None


def _upsample_linearly(x: Array, axis: int, offsets: np.ndarray, reads_unweighted: bool) -> Array:
    size = x.shape[axis]
    offsets = offsets.reshape(-1, *[1] * (x.ndim - axis - 1))
    x = jnp.expand_dims(x, axis + 1)

    def part(start: int, stop: int) -> Array:
        return lax.slice_in_dim(x, start, stop, axis=axis)

    before = jnp.concatenate([part(0, 1), part(0, size - 1)], axis)
    after = jnp.concatenate([part(1, size), part(size - 1, size)], axis)
    shares = np.abs(offsets).astype(x.dtype)
    other = jnp.where(offsets < 0, before, after)
    other = other if reads_unweighted else jnp.where(shares < NO_WEIGHT, x, other)
    return lax.collapse(x * (1 - shares) + other * shares, axis, axis + 2)


def by_matrix(x: Array, axis: int, shares: Array) -> Array:
    """Resamples by `shares[new, old]`. A NaN or an infinity reaches only where it has a share."""
    return jnp.moveaxis(_mixed(lax.stop_gradient(shares), jnp.moveaxis(x, axis, 0)), 0, axis)


@jax.custom_jvp
def _mixed(shares: Array, x: Array) -> Array:
    product = partial(jnp.tensordot, axes=1, precision="highest")

    def with_odd_entries() -> Array:
        """The product, found by counting the terms of each infinity. NaN counts as both."""
        is_odd, signs = ~jnp.isfinite(x), jnp.sign(shares)
        count = product(abs(signs), is_odd.astype(x.dtype))
        balance = product(signs, jnp.where(jnp.isinf(x), jnp.sign(x), 0))
        y = product(shares, jnp.where(is_odd, 0, x))
        y = jnp.where(count + balance > 0, y + np.inf, y)
        return jnp.where(count - balance > 0, y - np.inf, y)

    return lax.cond(jnp.isfinite(x).all(), lambda: product(shares, x), with_odd_entries)


@_mixed.defjvp
def _mixed_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    (slope,) = linear_map(
        lambda fixed, linear: [_mixed(fixed[0], linear[0])],
        lambda fixed, linear: [_mixed(fixed[0].T, linear[0])],
        primals[:1],
        tangents[1:],
    )
    return _mixed(*primals), slope


def _namespace(positions: Positions, size: Any = 0) -> Any:
    known = isinstance(positions, np.ndarray) and not jax.export.is_symbolic_dim(size)
    return np if known else jnp
