"""Operators that select a number of entries which depends on the data."""

from collections.abc import Collection
from functools import partial

import numpy as np
from jax import Array, lax

from onnx2jax.frontends.shared import selection as shared
from onnx2jax.frontends.shared.dtypes import INT32
from onnx2jax.frontends.tf.registry import op
from onnx2jax.graph.graph import Node
from onnx2jax.graph.static import Tensor, cast, namespace, scalar
from onnx2jax.numerics.indices.distinct import distinct
from onnx2jax.numerics.spatial.detections import best_detections
from onnx2jax.runtime.context import Context


def _sized_unless_padded(node: Node, fixed: Collection[str]) -> range:
    return range(0 if node.attributes.get("pad_to_max_output_size") else len(node.outputs) - 1)


suppressing = partial(op, sized=_sized_unless_padded, maybe_static=["limit"])

suppressing("NonMaxSuppressionV5", static=["sigma"])(shared.suppress_and_score)


@op("ListDiff", sized=[0, 1], folds=True)
def list_difference(
    ctx: Context, x: Tensor, y: Tensor, *, out_idx: np.dtype = INT32
) -> tuple[Tensor, ...]:
    places, count = shared.true_places(~namespace(x, y).isin(x, y))
    return tuple(ctx.trim(count, [x[places[:, 0]], cast(places[:, 0], out_idx)], [0, 0]))


@op("UniqueWithCounts", sized=[0, 2])
def unique_with_counts(ctx: Context, x: Array, *, out_idx: np.dtype = INT32) -> tuple[Array, ...]:
    values, _, inverse, counts, count = distinct(x, 0, False, equal_nan=False)
    values, counts = ctx.trim(count, [values, counts.astype(out_idx)], [0, 0])
    return values, inverse.astype(out_idx), counts


@op("DynamicPartition", maybe_static=["partitions"])
def dynamic_partition(
    ctx: Context, x: Array, partitions: Tensor, *, num_partitions: int
) -> tuple[Array, ...]:
    xp, labels = namespace(partitions), partitions.ravel()
    sizes = (labels[:, None] == xp.arange(num_partitions)).sum(0)
    sizes = ctx.read(sizes, "needs the number of entries in each partition")
    if sizes.sum() != labels.size:
        raise ValueError(f"a partition is not between 0 and {num_partitions - 1}")
    rows = x.reshape(labels.size, *x.shape[partitions.ndim :])
    return tuple(lax.split(rows[xp.argsort(labels, stable=True)], sizes.tolist()))


@suppressing("NonMaxSuppressionV4")
def suppress_and_count(
    ctx: Context,
    boxes: Array,
    scores: Array,
    limit: Tensor,
    overlap: Array,
    least: Array,
    *,
    pad_to_max_output_size: bool = False,
) -> tuple[Array, ...]:
    kept, _, count = shared.suppress_and_score(
        ctx, boxes, scores, limit, overlap, least, pad_to_max_output_size=pad_to_max_output_size
    )
    return kept, count


@op("NonMaxSuppressionV2", "NonMaxSuppressionV3", sized=[0], maybe_static=["limit"])
def suppress(
    ctx: Context,
    boxes: Array,
    scores: Array,
    limit: Tensor,
    overlap: Array,
    least: Tensor = -np.inf,
) -> Array:
    return suppress_and_count(ctx, boxes, scores, limit, overlap, least)[0]


@op("CombinedNonMaxSuppression", static=["per_class", "total"])
def suppress_combined(
    boxes: Array,
    scores: Array,
    per_class: Tensor,
    total: Tensor,
    overlap: Array,
    least: Array,
    *,
    pad_per_class: bool = False,
    clip_boxes: bool = True,
) -> tuple[Array, ...]:
    classes, size = scores.shape[-1], scalar(total)
    if boxes.shape[2] not in (1, classes):
        raise ValueError(f"it needs one box, or one for each of {classes} classes")
    size = min(size, scalar(per_class) * classes) if pad_per_class else size
    boxes, scores, labels, count = best_detections(
        boxes, scores, scalar(per_class), size, overlap, least
    )
    return boxes.clip(0, 1) if clip_boxes else boxes, scores, labels.astype(scores.dtype), count
