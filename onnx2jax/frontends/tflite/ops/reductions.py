"""Reductions, rankings, and selections whose size depends on data."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnx2jax.frontends.shared import reductions as shared
from onnx2jax.frontends.shared import selection
from onnx2jax.frontends.tflite.registry import op
from onnx2jax.graph.static import Tensor
from onnx2jax.runtime.context import Context

reduction = partial(op, static=["axes"], folds=True)

reduction("SUM")(shared.sum_)
reduction("REDUCE_PROD")(shared.product)
reduction("REDUCE_MAX")(shared.max_)
reduction("REDUCE_MIN")(shared.min_)
reduction("REDUCE_ALL")(shared.all_)
reduction("REDUCE_ANY")(shared.any_)
op("MEAN", static=["axes"])(shared.mean)
op("CUMSUM", static=["axis"])(shared.running(lax.cumsum))
op("BUCKETIZE", elementwise=True)(shared.bucketize)
op("WHERE", sized=[0], folds=True)(selection.where)


@op("ARG_MAX", static=["axis"])
def arg_max(x: Array, axis: Tensor, *, dtype: np.dtype) -> Array:
    return shared.arg_max(x, axis, output_type=dtype)


@op("ARG_MIN", static=["axis"])
def arg_min(x: Array, axis: Tensor, *, dtype: np.dtype) -> Array:
    return shared.arg_min(x, axis, output_type=dtype)


@op("TOPK_V2", static=["k"])
def top_k(x: Array, k: Tensor, *, dtype: np.dtype) -> tuple[Array, Array]:
    return shared.top_k(x, k, index_type=dtype)


@op("UNIQUE", sized=[0])
def unique(ctx: Context, x: Array, *, dtype: np.dtype) -> tuple[Array, ...]:
    return selection.unique(ctx, x, out_idx=dtype)


@op("NON_MAX_SUPPRESSION_V5", static=["limit", "sigma"])
def suppress_and_score(
    ctx: Context,
    boxes: Array,
    scores: Array,
    limit: Tensor,
    overlap: Array,
    least: Array,
    sigma: Tensor = 0.0,
) -> tuple[Array, ...]:
    """TensorFlow's suppression, but a box that reaches `overlap` is dropped, whatever `sigma`."""
    below = jnp.nextafter(lax.stop_gradient(overlap), -np.inf)
    allowed = jnp.where(overlap > 0, below, -1)
    return selection.suppress_and_score(
        ctx, boxes, scores, limit, allowed, least, sigma, pad_to_max_output_size=True, strict=True
    )


@op("NON_MAX_SUPPRESSION_V4", static=["limit"])
def suppress(
    ctx: Context, boxes: Array, scores: Array, limit: Tensor, overlap: Array, least: Array
) -> tuple[Array, ...]:
    return suppress_and_score(ctx, boxes, scores, limit, overlap, least)[::2]
