"""Selection among overlapping boxes."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from onnx2jax.numerics.elementwise import widened
from onnx2jax.numerics.sharding import vary_together


def non_max_suppression(
    boxes: Array, scores: Array, max_kept: Any, iou_threshold: Any, score_threshold: Any
) -> tuple[Array, Array]:
    """Greedily keeps the best boxes that score above the threshold and overlap no better one.

    `boxes[n, 4]` holds two opposite corners. The result is the int32 indices, padded with zeros to
    `min(max_kept, n)` (to `n` if `max_kept` is a JAX array), and their count.
    """
    operands = widened(boxes), widened(scores), iou_threshold, score_threshold
    boxes, scores, iou_threshold, score_threshold = lax.stop_gradient(operands)
    size = scores.shape[0]
    if not isinstance(max_kept, Array):
        size = max_kept = jax.core.min_dim(size, jax.core.max_dim(_dimension(max_kept), 0))
    kept, count = jnp.zeros(size, jnp.int32), jnp.zeros((), jnp.int32)
    if size == 0:
        return kept, count

    low, high = jnp.minimum(boxes.T[:2], boxes.T[2:]), jnp.maximum(boxes.T[:2], boxes.T[2:])
    areas = (high[0] - low[0]) * (high[1] - low[1])
    positions = jnp.arange(scores.shape[0], dtype=jnp.int32)

    def shared_length(axis: int, best: Array) -> Array:
        start = jnp.maximum(low[axis], low[axis, best])
        return jnp.maximum(jnp.minimum(high[axis], high[axis, best]) - start, 0)

    def keep_best(state: tuple[Array, ...]) -> tuple[Array, ...]:
        kept, count, scores, top = state
        # Two plain reductions are several times faster than `argmax` on a CPU.
        best = jnp.min(jnp.where(scores == top, positions, positions[-1]))
        overlap = shared_length(0, best) * shared_length(1, best)
        beaten = overlap / (areas + areas[best] - overlap) > iou_threshold
        scores = jnp.where(beaten | (positions == best), -jnp.inf, scores)
        return kept.at[count].set(best), count + 1, scores, scores.max()

    scores = jnp.where(scores > score_threshold, scores, -jnp.inf)
    start = vary_together((kept, count, scores, scores.max()), boxes)
    return lax.while_loop(lambda s: (s[1] < max_kept) & (s[3] > -jnp.inf), keep_best, start)[:2]


def suppress_by_class(boxes: Array, scores: Array, *settings: Any) -> tuple[Array, Array]:
    """`non_max_suppression` for each image and class: `boxes[N, n, 4]`, `scores[N, classes, n]`."""

    def one(boxes: Array, scores: Array) -> tuple[Array, Array]:
        return non_max_suppression(boxes, scores, *settings)

    def in_turn(boxes: Array, scores: Array) -> tuple[Array, Array]:
        return lax.map(lambda image: lax.map(partial(one, image[0]), image[1]), (boxes, scores))

    # Side by side, every class takes as many steps as the busiest. Only an accelerator gains by it.
    together = jax.vmap(jax.vmap(one, (None, 0)))
    return lax.platform_dependent(boxes, scores, cpu=in_turn, default=together)


def _dimension(x: Any) -> Any:
    return x if jax.export.is_symbolic_dim(x) else int(x)
