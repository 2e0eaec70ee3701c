"""Pooling, and the operators that trade space for depth."""

import struct
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnx2jax.frontends.shared.windows import named_padding
from onnx2jax.frontends.tflite.ops.activations import FUSED
from onnx2jax.frontends.tflite.registry import custom, op
from onnx2jax.numerics.indices.indexing import require_indices
from onnx2jax.numerics.normalization import root
from onnx2jax.numerics.spatial import blocks
from onnx2jax.numerics.spatial.pool import argmax_pool, average_pool, max_pool


def _pooling(pool: Callable[..., Array]) -> Callable[..., Array]:
    def rule(
        x: Array,
        *,
        padding: str,
        filter_height: int,
        filter_width: int,
        stride_h: int,
        stride_w: int,
    ) -> Array:
        window, strides = (filter_height, filter_width), (stride_h, stride_w)
        widths = named_padding(padding, x.shape[1:3], window, strides, (1, 1))
        return pool(x, window, strides=strides, padding=widths, dilations=(1, 1))

    return rule


def _l2_pool(x: Array, *window: Any, **how: Any) -> Array:
    return root(average_pool(x * x, *window, **how), 2)


def _mediapipe_window(options: bytes) -> tuple[str, tuple[int, int], tuple[int, int], int]:
    """The padding, the window, the strides and the activation, from MediaPipe's C struct."""
    padding, stride_w, stride_h, width, height, activation = struct.unpack_from("<6i", options)
    return "SAME" if padding == 1 else "VALID", (height, width), (stride_h, stride_w), activation


@custom("MaxPoolingWithArgmax2D")
def max_pool_with_argmax(x: Array, *, custom_options: bytes) -> tuple[Array, Array]:
    """Each window's maximum, and its place in the window plus 0.1, as MediaPipe gives it."""
    padding, window, strides, activation = _mediapipe_window(custom_options)
    widths = named_padding(padding, x.shape[1:3], window, strides, (1, 1))
    y = max_pool(x, window, strides, widths, (1, 1))

    def labels(shape: Sequence[Any], steps: Sequence[int]) -> Array:
        """Counts in rows of the window's width, so that a window's labels are consecutive."""
        rows, columns = (lax.broadcasted_iota(np.int32, shape, axis) for axis in (1, 2))
        return rows * steps[0] * window[1] + columns * steps[1]

    best = argmax_pool(x, labels(x.shape, (1, 1)), window, strides, widths, (1, 1))
    places = best - labels(y.shape, strides) + widths[0][0] * window[1] + widths[1][0]
    clipped = [jnp.positive, *map(FUSED.get, ("RELU", "RELU_N1_TO_1", "RELU6"))][activation]
    return clipped(y), places.astype(x.dtype) + 0.1  # type: ignore[misc]


@custom("MaxUnpooling2D")
def max_unpooling(x: Array, places: Array, *, custom_options: bytes) -> Array:
    """Puts each value at its place in a window of zeros."""
    _, (height, width), strides, _ = _mediapipe_window(custom_options)
    if strides != (height, width):
        raise ValueError("its strides must be the sides of its window")
    places = lax.stop_gradient(places).astype(np.int32)
    require_indices(places, height * width, from_end=False)
    own = np.arange(height * width, dtype=np.int32).reshape(height, 1, width, 1)
    y = jnp.where(places[:, :, None, :, None] == own, x[:, :, None, :, None], 0)
    return lax.collapse(lax.collapse(y, 3, 5), 1, 3)


op("MAX_POOL_2D")(_pooling(max_pool))
op("AVERAGE_POOL_2D")(_pooling(average_pool))
op("L2_POOL_2D")(_pooling(_l2_pool))
op("SPACE_TO_DEPTH")(lambda x, *, block_size: blocks.space_to_depth(x, block_size))
op("DEPTH_TO_SPACE")(lambda x, *, block_size: blocks.depth_to_space(x, block_size))
