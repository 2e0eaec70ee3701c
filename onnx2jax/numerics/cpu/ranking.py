"""Finds the largest entries along a long axis by way of the maxima of its blocks.

XLA's CPU code takes maxima of integers at the speed of memory, but tracks positions entry by entry,
and sorts the whole axis for the `k` largest of any type but float32.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnx2jax.numerics.indices.ranking import ARGMAX, TOP_K

BLOCK = 32
"""XLA reduces up to this many entries in the loop that computes them."""

Key = Callable[[Array], Array]


def _largest(x: Array, k: int, axis: int, key: Key = jnp.asarray) -> Array:
    """The positions of the `k` entries with the largest keys, in order. Floats rank by their bits.

    The keys are made where they are needed, since XLA would otherwise store them all.
    """
    n, keys = x.shape[axis], key(x)
    block = min(math.isqrt(n // k), BLOCK)
    if n <= BLOCK or block < (BLOCK if k > 1 and keys.dtype == jnp.float32 else 4):
        return _directly(keys, k, axis)

    # The best entries lie in the best blocks. Sorting the blocks lets the first of equals win.
    blocks = jnp.sort(_largest(_block_maxima(x, block, axis, key), k, axis), axis)
    within = jnp.expand_dims(jnp.arange(block, dtype=blocks.dtype), range(1, x.ndim - axis))
    places = lax.collapse(jnp.expand_dims(blocks, axis + 1) * block + within, axis, axis + 2)
    found = _ordered(key(jnp.take_along_axis(x, places, axis, mode="clip")))
    found = _ordered(jnp.where(places < n, found, jnp.iinfo(found.dtype).min), keys.dtype)
    return jnp.take_along_axis(places, _directly(found, k, axis), axis, mode="clip")


def _directly(keys: Array, k: int, axis: int) -> Array:
    kernel, key = (ARGMAX, _ordered) if k == 1 else (TOP_K, jnp.asarray)
    return kernel.plain(keys, k, axis, key)


def _block_maxima(x: Array, block: int, axis: int, key: Key) -> Array:
    count, rest = divmod(x.shape[axis], block)
    whole, last = map(key, lax.split(x, (count * block, rest), axis))
    whole = whole.reshape(*x.shape[:axis], count, block, *x.shape[axis + 1 :])
    maxima = _ordered(whole).max(axis + 1)
    if rest:
        ends = _ordered(last).max(axis, keepdims=True)
        maxima = jnp.concatenate([lax.optimization_barrier(maxima), ends], axis)
    return _ordered(maxima, whole.dtype)


def _ordered(x: Array, back_to: np.dtype | None = None) -> Array:
    """Floats as integers in the same order, or such integers `back_to` a float type."""
    floats = x.dtype if back_to is None else back_to
    if not jnp.issubdtype(floats, jnp.floating):
        return x
    bits = lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")
    bits = jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)
    return bits if back_to is None else lax.bitcast_convert_type(bits, back_to)


TOP_K.register("cpu", _largest)
ARGMAX.register("cpu", _largest)
