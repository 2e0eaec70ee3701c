"""What detectors do with their boxes, beyond the plain suppression in `boxes.py`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from onnx2jax.jax_support.shard_map import vary_together
from onnx2jax.numerics.elementwise import widened
from onnx2jax.numerics.spatial.boxes import suppress_by_class


def soft_suppression(
    boxes: Array, scores: Array, max_kept: Any, iou_threshold: Any, score_threshold: Any, sigma: Any
) -> tuple[Array, Array, Array]:
    """Greedily keeps the best box, and scales the others' scores by `exp(-iou² / 2 sigma)`.

    A box that overlaps the best by more than `iou_threshold` is dropped. Gives the indices and
    their last scores, padded as by `non_max_suppression`, and their count.
    """
    operands = widened(boxes), widened(scores), iou_threshold, score_threshold, sigma
    boxes, first, iou_threshold, score_threshold, sigma = lax.stop_gradient(operands)
    size = first.shape[0]
    if not isinstance(max_kept, Array):
        size = max_kept = jax.core.min_dim(size, jax.core.max_dim(max_kept, 0))
    low, high = jnp.minimum(boxes[:, :2], boxes[:, 2:]), jnp.maximum(boxes[:, :2], boxes[:, 2:])
    areas = (high - low).prod(1)

    def keep_best(state: tuple[Array, ...]) -> tuple[Array, ...]:
        kept, final, count, scores, waiting = state
        # Scaling raises a negative score, but does not move its box forward in the queue.
        best = jnp.argmax(jnp.where(waiting, jnp.minimum(scores, first), -jnp.inf))
        kept, final = kept.at[count].set(best.astype(jnp.int32)), final.at[count].set(scores[best])
        shared = (jnp.minimum(high, high[best]) - jnp.maximum(low, low[best])).clip(0).prod(1)
        overlap = jnp.where(shared > 0, shared / (areas + areas[best] - shared), 0)
        scores *= jnp.exp(-0.5 / sigma * overlap**2)
        waiting &= (jnp.arange(first.shape[0]) != best) & (scores > score_threshold)
        waiting &= overlap <= iou_threshold
        return kept, final, count + 1, scores, waiting

    results = jnp.zeros(size, jnp.int32), jnp.zeros(size, first.dtype), jnp.zeros((), jnp.int32)
    if size != 0:
        start = vary_together((*results, first, first > score_threshold), boxes)
        results = lax.while_loop(lambda s: (s[2] < max_kept) & s[4].any(), keep_best, start)[:3]
    return results[0], results[1].astype(scores.dtype), results[2]


def best_detections(
    boxes: Array, scores: Array, per_class: Any, total: Any, *thresholds: Any
) -> tuple[Array, Array, Array, Array]:
    """Suppresses within each class, and keeps the `total` best of all classes.

    From `boxes[N, n, classes or 1, 4]` and `scores[N, n, classes]`, gives the best boxes, scores
    and classes, padded with zeros, and their count for each image.
    """
    (batch, length, classes), kinds = scores.shape, boxes.shape[2]
    boxes, scores = boxes.swapaxes(1, 2), scores.swapaxes(1, 2)
    kept, counts = suppress_by_class(
        boxes.reshape(batch * kinds, length, 4),
        scores.reshape(batch * kinds, classes // kinds, length),
        per_class,
        *thresholds,
    )
    size = kept.shape[-1]
    kept, counts = kept.reshape(batch, classes, size), counts.reshape(batch, classes, 1)
    is_real = jnp.arange(size) < counts
    columns = (
        jnp.take_along_axis(boxes, kept[..., None], 2),
        jnp.take_along_axis(scores, kept, 2),
        lax.broadcasted_iota(jnp.int32, kept.shape, 1),
    )
    ranks = jnp.where(is_real, lax.stop_gradient(columns[1]), -jnp.inf)
    taken = jax.core.min_dim(total, classes * size)
    order = lax.top_k(ranks.reshape(batch, classes * size), taken)[1]
    count = jnp.minimum(counts.sum((1, 2)), taken).astype(jnp.int32)

    def best(x: Array) -> Array:
        tail = (..., *[None] * (x.ndim - 3))
        x = jnp.take_along_axis(x.reshape(batch, classes * size, *x.shape[3:]), order[tail], 1)
        x = jnp.where((jnp.arange(taken) < count[:, None])[tail], x, 0)
        return jnp.pad(x, [(0, 0), (0, total - taken)] + [(0, 0)] * (x.ndim - 2))

    return best(columns[0]), best(columns[1]), best(columns[2]), count
