"""Non-maximum suppression."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnx2jax.frontends.shared import selection
from onnx2jax.frontends.tflite.registry import op
from onnx2jax.graph.static import Tensor
from onnx2jax.runtime.context import Context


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
