"""Resizing of images [N, H, W, C], and the operators that trade space for batch entries."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from onnx2jax.frontends.shared.registry import both
from onnx2jax.frontends.shared.shapes import pairs
from onnx2jax.graph.static import Tensor, ints, namespace
from onnx2jax.numerics.spatial import blocks
from onnx2jax.numerics.spatial.resize import interpolate, nearest

LONG_AXIS = 2**16
"""Positions along a longer axis are left to XLA."""


def _resized_axes(
    x: Array, size: Tensor, align_corners: bool, dtype: type
) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each spatial axis, with the result's positions and their spacing in `x`."""
    for axis, old, new in zip((1, 2), x.shape[1:3], ints(size), strict=True):
        if isinstance(new, int) and new <= 0:
            raise ValueError(f"the size {list(ints(size))} is not positive")
        known = isinstance(old, int) and isinstance(new, int) and new <= LONG_AXIS
        xp, exact = (np, dtype) if known else (jnp, np.float32)
        ends: Any = (old - 1, jax.core.max_dim(new - 1, 1)) if align_corners else (old, new)
        span, steps = (xp.asarray(n).astype(exact) for n in ends)
        yield axis, xp.arange(new, dtype=exact), span / steps


def sample_points(
    x: Array, size: Tensor, align_corners: bool, half_pixel_centers: bool, dtype: type
) -> Iterator[tuple[int, Tensor]]:
    """Each spatial axis, with the coordinates in `x` of the result's pixels."""
    if align_corners and half_pixel_centers:
        raise ValueError("align_corners and half_pixel_centers exclude each other")
    centre = 0.5 * half_pixel_centers
    for axis, positions, scale in _resized_axes(x, size, align_corners, dtype):
        yield axis, (positions + centre) * scale - centre


@both("ResizeBilinear", "RESIZE_BILINEAR", static=["size"])
def resize_bilinear(
    x: Array, size: Tensor, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Array:
    y = x.astype(np.float32)
    for axis, coordinates in sample_points(x, size, align_corners, half_pixel_centers, np.float64):
        y = interpolate(y, axis, coordinates, reads_unweighted=False)
    return y


@both("ResizeNearestNeighbor", "RESIZE_NEAREST_NEIGHBOR", static=["size"])
def resize_nearest(
    x: Array, size: Tensor, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Array:
    """The nearest pixels, found in float32 so that close calls go as they do in TensorFlow."""
    y = x
    for axis, positions, scale in _resized_axes(x, size, align_corners, np.float32):
        coordinates = (positions + 0.5 * half_pixel_centers) * scale
        below = namespace(coordinates).floor(coordinates)
        y = nearest(y, axis, below + (align_corners & (coordinates - below >= 0.5)))
    return y


@both("SpaceToBatchND", "SPACE_TO_BATCH_ND", static=["block_shape", "paddings"])
def space_to_batch(x: Array, block_shape: Tensor, paddings: Tensor) -> Array:
    return blocks.space_to_batch(x, ints(block_shape), pairs(paddings))


@both("BatchToSpaceND", "BATCH_TO_SPACE_ND", static=["block_shape", "crops"])
def batch_to_space(x: Array, block_shape: Tensor, crops: Tensor) -> Array:
    return blocks.batch_to_space(x, ints(block_shape), pairs(crops))
