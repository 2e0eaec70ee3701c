"""Batch and local response normalisation."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from onnx2jax.frontends.tf.ops.windows import Layout
from onnx2jax.frontends.tf.registry import op
from onnx2jax.numerics.normalization import batch_norm, local_response_norm, moments


@op(
    "FusedBatchNorm",
    "FusedBatchNormV2",
    "FusedBatchNormV3",
    buffers=["mean", "variance"],
    learnt=["scale", "offset"],
)
def fused_batch_norm(
    x: Array,
    scale: Array,
    offset: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-4,
    exponential_avg_factor: float = 1.0,
    data_format: str = "NHWC",
    is_training: bool = True,
) -> tuple[Array, ...]:
    """The result, the next running statistics, the statistics that were used, and a spare."""
    layout = Layout(data_format)
    x = layout.to_last(x)
    used = running = lax.stop_gradient([mean, variance])
    if is_training:
        used = [m.ravel() for m in moments(x, range(x.ndim - 1))]
        count = x.size // x.shape[-1]
        batch = [used[0], used[1] * count / jax.core.max_dim(count - 1, 1)]
        share = exponential_avg_factor
        running = [  # With a share of 1, the old statistics may be empty.
            new if share == 1 else (1 - share) * old + share * new
            for old, new in zip(running, batch, strict=True)
        ]
    y = layout.from_last(batch_norm(x, scale, offset, used[0], used[1], epsilon))
    return y, *lax.stop_gradient([*running, *used]), jnp.zeros((), scale.dtype)


@op("LRN")
def lrn(
    x: Array, *, depth_radius: int = 5, bias: float = 1.0, alpha: float = 1.0, beta: float = 0.5
) -> Array:
    return local_response_norm(x, 2 * depth_radius + 1, alpha, beta, bias)
