"""Lays taps side by side as channels, which leaves a smaller window or just a matrix product."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnx2jax.jax_support.settings import is_highest
from onnx2jax.numerics.cpu.conv.groups import accumulator, grouped_product
from onnx2jax.numerics.cpu.products import MANY_ROWS, transposed_product
from onnx2jax.numerics.dense import has_at_most
from onnx2jax.numerics.spatial.windows import Window, pad

CACHE_PERIOD = 1024
"""Rows of a multiple of this many floats evict each other from the cache, so they get longer."""


def unstrided_weights(w: Array, window: Window) -> tuple[Array, Window]:
    """The weights and window of a 1-D convolution, with its stride's phases as more channels."""
    (size,), (stride,), _, _ = window
    taps = math.ceil(size / stride)
    w = jnp.pad(w, [(0, taps * stride - size), (0, 0), (0, 0)]).reshape(taps, -1, w.shape[-1])
    return w, Window.of([taps], [1], [(0, 0)], [1])


def unstrided_input(x: Array, window: Window) -> Array:
    (size,), (stride,), ((low, _),), _ = window
    length = (window.positions(x)[0] + math.ceil(size / stride) - 1) * stride
    return pad(x, [(low, length - low - x.shape[1])]).reshape(x.shape[0], length // stride, -1)


def planar_weights(w: Array, window: Window) -> tuple[Array, Window]:
    """The weights and window of a convolution, with its first axis's taps as more channels."""
    w = lax.collapse(jnp.moveaxis(w, 0, -3), w.ndim - 3, w.ndim - 1)
    return w, Window(window.shape[1:], window.strides[1:], window.padding[1:], window.dilations[1:])


def planes(x: Array, window: Window, groups: int) -> Array:
    """The input for `planar_weights`. The places along the first axis join the batch."""
    taps = window.along(0).taps(x)
    x = jnp.concatenate([tap.reshape(*tap.shape[:-1], groups, -1) for tap in taps], -1)
    return lax.collapse(lax.collapse(x, x.ndim - 2), 0, 2)


def unfolded(x: Array, w: Array, groups: int, window: Window, transposed: Array | None) -> Array:
    """The convolution as one matrix product in each group, with the taps laid side by side."""
    taps = [tap.reshape(*tap.shape[:-1], groups, -1) for tap in window.taps(x)]
    patches = jnp.concatenate(taps, -1)
    y = _product(lax.collapse(patches, 0, x.ndim - 1), w, transposed)
    return y.reshape(*patches.shape[:-2], w.shape[-1])


def tiled(x: Array, w: Array, window: Window, transposed: Array | None) -> Array:
    """The convolution for windows that do not overlap, whose patches are only a reshaped `x`."""
    counts, rank = window.positions(x), len(window.shape)
    x = pad(x, window.padding)[:, *map(slice, np.multiply(counts, window.shape))]
    x = x.reshape(x.shape[0], *itertools.chain(*zip(counts, window.shape, strict=True)), -1)
    x = x.transpose(0, *range(1, 2 * rank, 2), *range(2, 2 * rank + 1, 2), -1)
    y = _product(x.reshape(-1, 1, w.size // w.shape[-1]), w, transposed)
    return y.reshape(x.shape[0], *counts, w.shape[-1])


def _product(rows: Array, w: Array, transposed: Array | None) -> Array:
    """Multiplies patches by `w`, or by its ready-made `transposed[M, taps * C]` if quicker."""
    precision = jax.default_matmul_precision.value
    # A CPU keeps all digits anyway, and is slow if asked to for one row.
    with jax.default_matmul_precision(None if is_highest(precision) else precision):
        if transposed is not None and has_at_most(MANY_ROWS, rows):
            return transposed_product(rows.squeeze(1), transposed)
        return grouped_product(rows, lax.collapse(w, 0, w.ndim - 1))


def by_images(x: Array, w: Array, window: Window) -> Array:
    """The convolution by copying whole images, which suits few channels in one group."""
    *counts, width = window.positions(x)
    places = x.shape[0] * math.prod(counts) * width
    if isinstance(places, int) and places % CACHE_PERIOD == 0:
        *others, (low, high) = window.padding
        window = window._replace(padding=(*others, (low, high + window.strides[-1])))
    y = lax.optimization_barrier(lax.collapse(w, 0, w.ndim - 1).T @ _images(x, window))
    return y.T.reshape(x.shape[0], *window.positions(x), w.shape[-1])[..., :width, :]


def weight_gradient(x: Array, dy: Array, window: Window) -> Array:
    """The weights' gradient by copying whole images, which suits few channels in one group."""
    columns = lax.collapse(dy, 0, dy.ndim - 1)
    sums = jnp.matmul(_images(x, window), columns, preferred_element_type=accumulator(x.dtype))
    return sums.reshape(*window.shape, x.shape[-1], dy.shape[-1])


def _images(x: Array, window: Window) -> Array:
    """A row for each tap and channel, with what it covers at all places of the batch."""
    images = jnp.moveaxis(x, -1, 0)[..., None]
    for axis in reversed(range(len(window.shape))):
        images = jnp.concatenate(jax.vmap(window.along(axis).taps)(images))
    return lax.collapse(images, 1)
