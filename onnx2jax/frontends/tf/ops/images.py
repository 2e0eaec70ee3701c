"""Resizing and cropping of images [N, H, W, C], and the operators that trade space for depth."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnx2jax.frontends.shared.images import sample_points
from onnx2jax.frontends.tf.ops.windows import Layout
from onnx2jax.frontends.tf.registry import op
from onnx2jax.graph.static import Tensor, ints
from onnx2jax.jax_support.faults import require
from onnx2jax.numerics.indices.indexing import checked
from onnx2jax.numerics.spatial import blocks
from onnx2jax.numerics.spatial.resize import by_matrix, cubic, interpolate

CUBIC_STEPS = 1024
"""TensorFlow looks cubic weights up in a table with this many entries between two pixels."""

KERNELS = {
    "triangle": "linear",
    "keyscubic": "cubic",
    "lanczos3": "lanczos3",
    "lanczos5": "lanczos5",
}


@op("ResizeBicubic", static=["size"])
def resize_bicubic(
    x: Array, size: Tensor, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Array:
    y, kernel = x.astype(np.float32), cubic(-0.5 if half_pixel_centers else -0.75)
    for axis, coordinates in sample_points(x, size, align_corners, half_pixel_centers, np.float32):
        rounded = (coordinates * CUBIC_STEPS).round() / CUBIC_STEPS
        y = interpolate(y, axis, rounded, kernel, exclude_outside=half_pixel_centers)
    return y


@op("ResizeArea", static=["size"])
def resize_area(x: Array, size: Tensor, *, align_corners: bool = False) -> Array:
    y = x.astype(np.float32)
    for axis, old, new in zip((1, 2), x.shape[1:3], ints(size), strict=True):
        scale = (old - 1) / (new - 1) if align_corners and new != 1 else old / new
        edges, pixels = jnp.arange(new + 1, dtype=y.dtype)[:, None] * scale, jnp.arange(old)
        ends = jnp.where(pixels == old - 1, np.inf, pixels + 1)  # The last pixel repeats.
        shares = (jnp.minimum(edges[1:], ends) - jnp.maximum(edges[:-1], pixels)).clip(0) / scale
        y = by_matrix(y, axis, shares.astype(y.dtype))
    return y


@op("ScaleAndTranslate", static=["size"], buffers=["scale", "translation"])
def scale_and_translate(
    x: Array,
    size: Tensor,
    scale: Array,
    translation: Array,
    *,
    kernel_type: str = "lanczos3",
    antialias: bool = True,
) -> Array:
    if kernel_type not in KERNELS:
        raise ValueError(f"the kernel '{kernel_type}' is not supported; use one of {list(KERNELS)}")
    y, how = x.astype(np.float32), (KERNELS[kernel_type], antialias)
    for i, (old, new) in enumerate(zip(x.shape[1:3], ints(size), strict=True)):
        ones, moves = jnp.eye(old, dtype=y.dtype), (scale[i : i + 1], translation[i : i + 1])
        y = by_matrix(y, 1 + i, jax.image.scale_and_translate(ones, (new, old), [0], *moves, *how))
    return y


@op("CropAndResize", static=["size"], checks=["sources"])
def crop_and_resize(
    images: Array,
    boxes: Array,
    sources: Array,
    size: Tensor,
    *,
    method: str = "bilinear",
    extrapolation_value: float = 0.0,
) -> Array:
    if method not in ("bilinear", "nearest"):
        raise ValueError(f"the method '{method}' is neither bilinear nor nearest")
    sources = checked(sources, images.shape[0], from_end=False)
    require(jnp.isfinite(boxes), "a box holds NaN or infinity")

    def samples(axis: int) -> tuple[list[tuple[Array, Any]], Array]:
        """The pixels to read along an axis with their weights, and which samples lie inside."""
        first, last = boxes[:, axis, None], boxes[:, axis + 2, None]
        extent, count = images.shape[1 + axis] - 1, ints(size)[axis]
        if count == 1:
            at = 0.5 * (first + last) * extent
        else:
            step = (last - first) * extent / (count - 1)
            at = first * extent + jnp.arange(count, dtype=boxes.dtype) * step
        at = jnp.expand_dims(at, (2 - axis, 3))
        low, high = jnp.floor(at), jnp.ceil(at)
        taps = [(low, 1 - (at - low)), (high, at - low)]
        return taps if method == "bilinear" else [(lax.round(at), 1)], (at >= 0) & (at <= extent)

    def pixels(row: Array, column: Array) -> Array:
        row, column = row[..., 0].astype(np.int32), column[..., 0].astype(np.int32)
        return images.at[sources[:, None, None], row, column].get(mode="clip").astype(np.float32)

    (rows, inside_rows), (columns, inside_columns) = samples(0), samples(1)
    crops = sum(pixels(row, column) * (u * v) for row, u in rows for column, v in columns)
    return jnp.where(inside_rows & inside_columns, crops, extrapolation_value)


@op("SpaceToDepth")
def space_to_depth(x: Array, *, block_size: int, data_format: str = "NHWC") -> Array:
    layout = Layout(data_format)
    return layout.from_last(blocks.space_to_depth(layout.to_last(x), block_size))


@op("DepthToSpace")
def depth_to_space(x: Array, *, block_size: int, data_format: str = "NHWC") -> Array:
    layout = Layout(data_format)
    return layout.from_last(blocks.depth_to_space(layout.to_last(x), block_size))
