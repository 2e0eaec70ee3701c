"""Classification losses."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from onnx2jax.frontends.onnx.choices import check_choice
from onnx2jax.frontends.onnx.domains import op
from onnx2jax.graph.static import namespace
from onnx2jax.numerics.elementwise import widened
from onnx2jax.numerics.indices.indexing import checked
from onnx2jax.numerics.reductions import log_softmax


@op("NegativeLogLikelihoodLoss", since=12, buffers=["weight"], checks=["target"])
def negative_log_likelihood_loss(
    x: Array,
    target: Array,
    weight: Array | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Array:
    check_choice("reduction", reduction, ("none", "sum", "mean"))
    if target.shape != (x.shape[0], *x.shape[2:]):
        raise ValueError("the targets must have the shape of the scores, less the class axis")
    limits = jnp.iinfo(target.dtype)
    ignores = ignore_index is not None and limits.min <= ignore_index <= limits.max
    counted = target != ignore_index if ignores else namespace(target).ones(target.shape, bool)
    target = checked(namespace(target).where(counted, target, 0), x.shape[1])
    picked = jnp.take_along_axis(widened(x), target[:, None], 1, mode="clip")[:, 0]
    weights = jnp.ones((), x.dtype) if weight is None else jnp.take(weight, target, mode="clip")
    weights = jnp.where(counted, weights, 0).astype(picked.dtype)
    loss = jnp.where(counted, -picked, 0) * weights
    if reduction != "none":
        loss = loss.sum() / weights.sum() if reduction == "mean" else loss.sum()
    return loss.astype(x.dtype)


@op("SoftmaxCrossEntropyLoss", since=12, buffers=["weight"], checks=["labels"])
def softmax_cross_entropy_loss(
    x: Array, labels: Array, weight: Array | None = None, **attributes: Any
) -> tuple[Array, Array]:
    log_probabilities = log_softmax(widened(x), 1)
    loss = negative_log_likelihood_loss(log_probabilities, labels, weight, **attributes)
    return loss.astype(x.dtype), log_probabilities.astype(x.dtype)
