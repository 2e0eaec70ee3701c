"""Pooling on a CPU, by combining shifted slices."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnx2jax.numerics.elementwise import maximum
from onnx2jax.numerics.spatial.pool import MAX_POOL, RUN, SUM_POOL, lowest, slide
from onnx2jax.numerics.spatial.windows import Window


def _suits_sliding(x: Array, window: Window) -> bool:
    # XLA's own code is good for large windows that tile the image.
    return window.is_concrete_on(x) and not (window.is_tiling and sum(window.shape) > 4 * RUN)


def _maxima(larger: Callable[[Array, Array], Array], x: Array, window: Window) -> Array:
    if _suits_sliding(x, window):
        return slide(larger, x, lowest(x.dtype), window)
    return MAX_POOL.plain(x, window)


def _sums(x: Array, window: Window) -> Array:
    is_whole = window.is_concrete_on(x) and window.shape == x.shape[1:-1] == tuple(window.spans)
    if is_whole and not np.any(window.padding):
        return x.sum(tuple(range(1, x.ndim - 1)), x.dtype, keepdims=True)
    return slide(lax.add, x, 0, window) if _suits_sliding(x, window) else SUM_POOL.plain(x, window)


MAX_POOL.register("cpu", partial(_maxima, jnp.maximum), transformable=partial(_maxima, maximum))
SUM_POOL.register("cpu", _sums)
