"""Regions of interest and the selection of boxes."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnx2jax.frontends.onnx.choices import check_choice
from onnx2jax.frontends.onnx.domains import op
from onnx2jax.graph.static import Tensor, is_static, scalar
from onnx2jax.numerics.elementwise import clamp, widened
from onnx2jax.numerics.indices.indexing import checked
from onnx2jax.numerics.spatial import boxes as selection
from onnx2jax.numerics.spatial import regions
from onnx2jax.numerics.spatial.channels import channels_first, channels_last
from onnx2jax.runtime.context import Context


@op("RoiAlign", since=16, checks=["batch_indices"])
def roi_align(
    x: Array,
    rois: Array,
    batch_indices: Array,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Array:
    transform, bins = coordinate_transformation_mode, (output_height, output_width)
    check_choice("coordinate_transformation_mode", transform, ("half_pixel", "output_half_pixel"))
    check_choice("mode", mode.lower(), ("avg", "max"))
    _check_regions(x, rois, 4, bins)
    corners = widened(rois)[:, ::-1] * spatial_scale - (0.5 if transform == "half_pixel" else 0)
    starts, sizes = corners[:, 2:], corners[:, :2] - corners[:, 2:]
    sizes = sizes if transform == "half_pixel" else clamp(sizes, 1, None)
    image, samples = widened(channels_last(x)), max(sampling_ratio, 0)
    images = checked(batch_indices, x.shape[0], from_end=False)
    y = regions.roi_align(image, images, starts, sizes, bins, samples, mode.lower() == "avg")
    return channels_first(y.astype(x.dtype))


_unshifted = partial(roi_align, coordinate_transformation_mode="output_half_pixel")
op("RoiAlign", since=10, checks=["batch_indices"])(_unshifted)


@op("MaxRoiPool")
def max_roi_pool(
    x: Array, rois: Array, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Array:
    _check_regions(x, rois, 5, pooled_shape)
    corners = lax.round(widened(rois)[:, :0:-1] * spatial_scale).astype(np.int32)
    starts, sizes = corners[:, 2:], jnp.maximum(corners[:, :2] - corners[:, 2:] + 1, 1)
    images = checked(rois[:, 0].astype(np.int32), x.shape[0], from_end=False)
    y = regions.roi_max_pool(channels_last(x), images, starts, sizes, pooled_shape)
    return channels_first(y)


def _check_regions(x: Array, rois: Array, columns: int, bins: Sequence[int]) -> None:
    if x.ndim != 4 or rois.shape[1:] != (columns,):
        raise ValueError(f"it takes images of rank 4, and regions of shape [R, {columns}]")
    if len(bins) != 2 or min(bins) < 1:
        raise ValueError(f"the output needs a positive height and width, not {list(bins)}")


@op("NonMaxSuppression", since=10, maybe_static=["limit"], sized=[0])
def non_max_suppression(
    ctx: Context,
    boxes: Array,
    scores: Array,
    limit: Tensor = None,
    iou_threshold: Array | None = None,
    score_threshold: Array | None = None,
    *,
    center_point_box: int = 0,
) -> Array:
    check_choice("center_point_box", center_point_box, (0, 1))
    if scores.ndim != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise ValueError("it takes boxes of shape [N, B, 4], and scores of shape [N, classes, B]")
    if center_point_box:
        centres, halves = boxes[..., :2], boxes[..., 2:] / 2
        boxes = jnp.concatenate([centres - halves, centres + halves], -1)
    settings = _setting(limit, 0), _setting(iou_threshold, 0.0), _setting(score_threshold, -np.inf)
    kept, counts = selection.suppress_by_class(boxes, scores, *settings)

    dtype = np.int64
    image, label, rank = (lax.broadcasted_iota(dtype, kept.shape, axis) for axis in range(3))
    rows = jnp.stack([image, label, kept.astype(dtype)], -1)
    firsts = (jnp.cumsum(counts).reshape(counts.shape) - counts)[..., None]
    targets = jnp.where(rank < counts[..., None], firsts + rank, kept.size)
    packed = jnp.zeros((kept.size, 3), dtype).at[targets].set(rows, mode="drop")
    return ctx.trim(counts.sum(dtype=dtype), [packed], [0])[0]


def _setting(x: Tensor, default: float) -> Any:
    if x is None or x.size == 0:
        return default
    return scalar(x) if is_static(x) else x.reshape(())
