"""Operators that select a number of entries which depends on the data."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from onnx2jax.frontends.shared.dtypes import INT32
from onnx2jax.frontends.shared.registry import both
from onnx2jax.graph.static import Tensor, is_static, scalar
from onnx2jax.numerics.indices import indexing
from onnx2jax.numerics.indices.distinct import distinct
from onnx2jax.numerics.spatial.boxes import non_max_suppression
from onnx2jax.numerics.spatial.detections import soft_suppression
from onnx2jax.runtime.context import Context


def true_places(mask: Tensor) -> tuple[Tensor, Tensor]:
    """The coordinates of the true entries, padded if they are not known yet, and their number."""
    if is_static(mask):
        return np.argwhere(mask), mask.sum()
    flat, count = indexing.true_positions(mask)
    return jnp.stack(jnp.unravel_index(flat, mask.shape), 1), count


@both("Where", "WHERE", sized=[0], folds=True)
def where(ctx: Context, x: Tensor) -> Tensor:
    places, count = true_places(x != 0)
    return ctx.trim(count, [places], [0])[0]


@both("Unique", "UNIQUE", sized=[0])
def unique(ctx: Context, x: Array, *, out_idx: np.dtype = INT32) -> tuple[Array, ...]:
    values, _, inverse, _, count = distinct(x, 0, False, equal_nan=False)
    return *ctx.trim(count, [values], [0]), inverse.astype(out_idx)


def suppress_and_score(
    ctx: Context,
    boxes: Array,
    scores: Array,
    limit: Tensor,
    overlap: Array,
    least: Array,
    sigma: Tensor = 0.0,
    *,
    pad_to_max_output_size: bool = False,
    strict: bool = False,
) -> tuple[Array, ...]:
    """The kept boxes, their scores and count. With `sigma`, only `strict` heeds `overlap`."""
    if pad_to_max_output_size:
        limit = ctx.read(limit, "needs the number of boxes to pad to")
    most = scalar(limit) if is_static(limit) else limit
    if scalar(sigma) > 0:
        allowed = overlap if strict else np.inf
        *results, count = soft_suppression(boxes, scores, most, allowed, least, scalar(sigma))
    else:
        kept, count = non_max_suppression(boxes, scores, most, overlap, least)
        results = [kept, jnp.where(jnp.arange(kept.shape[0]) < count, jnp.take(scores, kept), 0)]
    if pad_to_max_output_size:
        return *(jnp.pad(x, (0, scalar(limit) - x.shape[0])) for x in results), count
    return *ctx.trim(count, results, [0, 0]), count
