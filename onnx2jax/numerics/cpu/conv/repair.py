"""Computes a convolution again, one tap at a time, if a quick method has spoilt its result.

The repair is a loop that usually makes no trip. Unlike a branch, such a loop does not copy the
result that it keeps, and it is still skipped under `jax.vmap`.
"""

import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnx2jax.jax_support.shard_map import vary_together
from onnx2jax.numerics.cpu.conv.groups import grouped_product
from onnx2jax.numerics.spatial.windows import Window, pad


def conv(
    is_spoilt: Array,
    y: Array,
    x: Array,
    w: Array,
    window: Window,
    counts: Sequence[int],
    arrange: Callable[[Array], Array] = jnp.asarray,
) -> Array:
    """`y`, or if it `is_spoilt` a convolution where each result reads only its window and group.

    There are `counts` results along the spatial axes, and `arrange` lays them out as in `y`.
    """
    groups = x.shape[-1] // w.shape[-2]

    def add(index: Array, total: Array) -> Array:
        matrix = lax.dynamic_index_in_dim(lax.collapse(w, 0, w.ndim - 2), index, keepdims=False)
        product = arrange(grouped_product(_tap(x, window, index, counts, groups), matrix))
        return jnp.where(index == 0, 0, total) + product.reshape(total.shape).astype(y.dtype)

    trips = jnp.where(is_spoilt, np.int32(math.prod(window.shape)), np.int32(0))
    return lax.fori_loop(np.int32(0), trips, add, vary_together(y, trips))


def _tap(x: Array, window: Window, index: Array, counts: Sequence[int], groups: int) -> Array:
    """What one tap of the window reads for `counts` results, as [places, groups, channels]."""
    x = pad(x, window.padding)
    for axis in reversed(range(len(counts))):
        index, offset = jnp.divmod(index, window.shape[axis])
        stride, start = window.strides[axis], offset * window.dilations[axis]
        x = lax.dynamic_slice_in_dim(x, start, (counts[axis] - 1) * stride + 1, 1 + axis)
        x = lax.slice_in_dim(x, 0, None, stride, 1 + axis)
    return x.reshape(math.prod(x.shape[:-1]), groups, x.shape[-1] // groups)
