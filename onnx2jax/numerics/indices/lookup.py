"""Finds values in tables that are known while tracing."""

import jax.numpy as jnp
import numpy as np
from jax import Array

FEW = 16
"""Up to this many keys, comparing with all of them beats a binary search."""


def positions(keys: np.ndarray, x: Array) -> Array:
    """Each element's position among `keys`, or -1. NaN finds NaN, and the last equal key wins."""
    return row_positions(keys[:, None], x[..., None])


def row_positions(keys: np.ndarray, x: Array) -> Array:
    """Like `positions`, for the rows of `keys` and the vectors along the last axis of `x`."""
    with np.errstate(all="ignore"):
        narrowed = keys.astype(x.dtype)
    # An integer key that the type of `x` cannot hold must not match what it wraps around to.
    usable = np.flatnonzero((narrowed == keys).all(1) | jnp.issubdtype(x.dtype, jnp.floating))
    order = usable[np.lexsort(narrowed[usable].T[::-1])].astype(np.int32)
    if len(order) <= FEW:
        matches = _equal(narrowed[order], x[..., None, :]).all(-1)
        return jnp.where(matches, order, -1).max(-1, initial=-1)

    table, last = jnp.asarray(narrowed[order]), len(order) - 1
    found = jnp.zeros(x.shape[:-1], np.int32)
    for bit in reversed(range(last.bit_length())):
        further = jnp.minimum(found + (1 << bit), last)
        found = jnp.where(_follows(table[further], x), found, further)
    return jnp.where(_equal(table[found], x).all(-1), jnp.asarray(order)[found], -1)


def _equal(a: Array | np.ndarray, b: Array) -> Array:
    return (b == a) | (jnp.isnan(a) & jnp.isnan(b))


def _follows(a: Array, b: Array) -> Array:
    """Whether the vector `a` sorts after `b`, where NaN is the largest number."""
    greater, equal = (a > b) | (jnp.isnan(a) & ~jnp.isnan(b)), _equal(a, b)
    result = greater[..., -1]
    for i in reversed(range(a.shape[-1] - 1)):
        result = greater[..., i] | (equal[..., i] & result)
    return result
