"""The distinct elements or slices of an array."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.lib.array_utils import normalize_axis_index


def distinct(
    x: Array, axis: int | None, sorted: bool, equal_nan: bool = True
) -> tuple[Array, Array, Array, Array, Array]:
    """The distinct slices along `axis`, or elements if it is `None`, ascending or as first seen.

    Returns the values, where each first occurs, each slice's place among them, how often each
    occurs, and their number. The first, second and fourth are padded to the length of the axis.
    """
    x, axis = (x.ravel(), 0) if axis is None else (x, normalize_axis_index(axis, x.ndim))
    size = x.shape[axis]
    rows = jnp.moveaxis(lax.stop_gradient(x), axis, 0)
    rows = rows.reshape(size, math.prod(rows.shape[1:]))
    if 0 in rows.shape:  # All slices are equal, if there are any.
        zeros = jnp.zeros(size, int)
        return x, zeros, zeros, zeros + size, jnp.asarray(np.int32(size != 0), int)
    # `jnp.unique` takes no symbolic size.
    order, zeros = jnp.lexsort(rows.T[::-1]), jnp.zeros(size, int)
    rows, before = rows[order], rows[order[jnp.maximum(jnp.arange(size) - 1, 0)]]
    is_same = (rows == before) | (equal_nan & (rows != rows) & (before != before))
    places = jnp.cumsum(~is_same.all(1) & (jnp.arange(size) > 0), dtype=int)
    inverse, counts = zeros.at[order].set(places), zeros.at[places].add(1)
    first = jnp.where(counts > 0, (zeros + size).at[places].min(order), 0)
    if not sorted:
        order = jnp.argsort(jnp.where(counts > 0, first, size))
        first, inverse, counts = first[order], jnp.argsort(order)[inverse], counts[order]
    return jnp.take(x, first, axis), first, inverse, counts, (counts > 0).sum(dtype=int)
