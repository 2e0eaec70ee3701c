"""Selection among overlapping boxes."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from onnx2jax.jax_support.kernel import Kernel, materialized
from onnx2jax.jax_support.shard_map import vary_together
from onnx2jax.numerics.elementwise import widened
from onnx2jax.numerics.indices.ranking import top_k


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
        wanted = max_kept if jax.export.is_symbolic_dim(max_kept) else int(max_kept)
        size = max_kept = jax.core.min_dim(size, jax.core.max_dim(wanted, 0))
    if size == 0:
        return jnp.zeros(0, jnp.int32), jnp.zeros((), jnp.int32)

    # Each round decides on the best candidates that are left, at a cost of n + width ** 2.
    n = scores.shape[0]
    width = 128 if jax.export.is_symbolic_dim(n) else min(max(math.isqrt(n), 64), n)
    ranks = jnp.arange(width, dtype=jnp.int32)

    def overlapping(some: Array, others: Array) -> Array:
        pair = (jnp.take(boxes, indices, 0, mode="clip") for indices in (some, others))
        return (_intersection_over_union(*pair) > iou_threshold).astype(jnp.float32)

    def decide(state: tuple[Array, ...]) -> tuple[Array, ...]:
        kept, count, scores, _ = state
        best, candidates = top_k(scores, width)

        def drop_beaten(tile: Array, alive: Array) -> Array:
            places = tile * width + ranks
            earlier = overlapping(jnp.take(kept, places, mode="clip"), candidates)
            return alive & ((places < count).astype(earlier.dtype) @ earlier == 0)

        alive = lax.fori_loop(0, -(-count // width), drop_beaten, best > -jnp.inf)
        alive = _greedy(alive, jnp.triu(overlapping(candidates, candidates), 1))
        places = count + jnp.cumsum(alive, dtype=count.dtype) - 1
        slots = jnp.where(alive & (places < limit), places, size)
        kept = kept.at[slots].set(candidates, mode="drop")
        count = jnp.minimum(places[-1] + 1, limit)
        return kept, count, scores.at[candidates].set(-jnp.inf), best[-1] > -jnp.inf

    limit = jnp.clip(jnp.asarray(max_kept), 0, jnp.asarray(size)).astype(jnp.int32)
    scores = jnp.where(scores > score_threshold, scores, -jnp.inf)
    if jax.export.is_symbolic_dim(n):
        scores = jnp.pad(scores, (0, width), constant_values=-jnp.inf)
    start = jnp.zeros(size, jnp.int32), jnp.zeros((), jnp.int32), scores, scores.max() > -jnp.inf
    return lax.while_loop(lambda s: (s[1] < limit) & s[3], decide, vary_together(start, boxes))[:2]


def _intersection_over_union(some: Array, others: Array) -> Array:
    """The overlap of each box of the first list with each box of the second."""

    def sides(boxes: Array) -> list[tuple[Array, Array]]:
        pairs = (boxes[..., 0], boxes[..., 2]), (boxes[..., 1], boxes[..., 3])
        return [(jnp.minimum(*pair), jnp.maximum(*pair)) for pair in pairs]

    a, b = materialized((sides(some[:, None]), sides(others[None])))
    shared = [(jnp.maximum(p[0], q[0]), jnp.minimum(p[1], q[1])) for p, q in zip(a, b, strict=True)]
    overlap, first, second = (
        jnp.maximum(bottom - top, 0) * jnp.maximum(right - left, 0)
        for (top, bottom), (left, right) in (shared, a, b)
    )
    return overlap / (first + second - overlap)


def _greedy(alive: Array, beats: Array) -> Array:
    """Which candidates no earlier survivor beats. A step settles at least one, usually most."""

    def improve(state: tuple[Array, Array]) -> tuple[Array, Array]:
        better = alive & (state[0].astype(beats.dtype) @ beats == 0)
        return better, (better != state[0]).any()

    return lax.while_loop(lambda state: state[1], improve, (alive, alive.any()))[0]


def suppress_by_class(boxes: Array, scores: Array, *settings: Any) -> tuple[Array, Array]:
    """`non_max_suppression` for each image and class: `boxes[N, n, 4]`, `scores[N, classes, n]`."""

    def one(boxes: Array, scores: Array) -> tuple[Array, Array]:
        return non_max_suppression(boxes, scores, *settings)

    return EACH_CLASS.inlined(boxes, scores, one=one)  # The settings may be traced.


EACH_CLASS = Kernel("each_class", lambda *xs, one: jax.vmap(jax.vmap(one, (None, 0)))(*xs))
