"""The last operator of an SSD detector, which decodes boxes and keeps the best."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnx2jax.frontends.tflite.custom_options import numbers
from onnx2jax.frontends.tflite.registry import custom
from onnx2jax.numerics.indices.ranking import top_k
from onnx2jax.numerics.spatial.boxes import suppress_by_class
from onnx2jax.numerics.spatial.detections import best_detections
from onnx2jax.sizes.padded import cut_or_padded


@custom("TFLite_Detection_PostProcess", buffers=["anchors"])
def detections(
    offsets: Array, scores: Array, anchors: Array, *, custom_options: bytes
) -> tuple[Array, ...]:
    """The boxes, classes and scores of the detections, padded with zeros, and their number."""
    most, per_box, per_class, classes, is_regular, least, overlap = numbers(
        custom_options,
        max_detections=0,
        max_classes_per_detection=0,
        detections_per_class=100,
        num_classes=0,
        use_regular_nms=0,
        nms_score_threshold=0.0,
        nms_iou_threshold=0.0,
    )
    if scores.shape[-1] - classes not in (0, 1) or min(classes, per_box, per_class) < 1:
        raise ValueError(f"its options do not suit scores for {scores.shape[-1]} classes")
    scales = numbers(custom_options, y_scale=0.0, x_scale=0.0, h_scale=0.0, w_scale=0.0)
    boxes = _corners(offsets[..., :4] / np.array(scales, np.float32), anchors)
    scores = scores[..., -classes:]  # The first may be that of the background.

    def eligible(scores: Array) -> Array:
        return jnp.where(scores >= np.float32(least), scores, -np.inf)

    if is_regular:
        limits = min(per_class, most), most, overlap, -np.inf
        boxes, scores, labels, count = best_detections(boxes[:, :, None], eligible(scores), *limits)
    else:  # Each box competes with its best score, and is then listed for its best classes.
        scores, labels = top_k(scores, min(per_box, classes))
        kept, count = suppress_by_class(
            boxes, eligible(scores[:, None, :, 0]), most, overlap, -np.inf
        )
        is_kept, count = jnp.arange(kept.shape[-1]) < count, count[:, 0]

        def listed(x: Array) -> Array:
            tail = (..., *[None] * (x.ndim - 2))
            x = jnp.where(is_kept[tail], jnp.take_along_axis(x, kept[:, 0][tail], 1), 0)
            return lax.collapse(cut_or_padded(x, (*x.shape[:2], per_box, *x.shape[3:])), 1, 3)

        repeated = jnp.broadcast_to(boxes[:, :, None], (*scores.shape, 4))
        boxes, scores, labels = map(listed, (repeated, scores, labels))
    columns = boxes, labels.astype(np.float32), scores
    padded = (cut_or_padded(x, (x.shape[0], most * per_box, *x.shape[2:])) for x in columns)
    return *padded, count.astype(np.float32)


def _corners(offsets: Array, anchors: Array) -> Array:
    """Two corners of each box, from its offsets to the centre and the sides of its anchor."""
    centres = anchors[:, :2] + offsets[..., :2] * anchors[:, 2:]
    halves = jnp.exp(offsets[..., 2:]) * anchors[:, 2:] / 2
    return jnp.concatenate([centres - halves, centres + halves], -1)
