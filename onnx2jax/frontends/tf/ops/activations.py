"""Activations and losses."""

from functools import partial

import jax.numpy as jnp
from jax import Array

from onnx2jax.frontends.tf.registry import op
from onnx2jax.numerics import elementwise, reductions
from onnx2jax.numerics.elementwise import widened
from onnx2jax.numerics.indices.indexing import checked
from onnx2jax.numerics.indices.ranges import counting

SELU_SCALE = 1.0507009873554805
SELU_ALPHA = 1.6732632423543772

activation = partial(op, elementwise=True)

activation("Relu")(lambda x: elementwise.relu(x))
activation("Relu6")(lambda x: elementwise.ramp(x, 6))
activation("LeakyRelu")(lambda x, *, alpha=0.2: elementwise.leaky_relu(x, alpha))
activation("Elu")(lambda x: elementwise.elu(x, 1.0))
# As in TensorFlow, SELU has the slope of its linear side at zero.
activation("Selu")(lambda x: SELU_SCALE * jnp.where(x == 0, x, elementwise.elu(x, SELU_ALPHA)))
activation("Softplus")(elementwise.softplus)
activation("Softsign")(lambda x: x / (1 + jnp.abs(x)))


@op("Softmax")
def softmax(logits: Array) -> Array:
    return reductions.softmax(widened(logits)).astype(logits.dtype)


@op("LogSoftmax")
def log_softmax(logits: Array) -> Array:
    return reductions.log_softmax(widened(logits)).astype(logits.dtype)


@op("SoftmaxCrossEntropyWithLogits")
def softmax_cross_entropy(logits: Array, labels: Array) -> tuple[Array, Array]:
    """The loss, and its gradient with respect to the logits."""
    loss = -jnp.sum(labels * reductions.log_softmax(widened(logits)), -1)
    return loss.astype(logits.dtype), softmax(logits) - labels


@op("SparseSoftmaxCrossEntropyWithLogits", checks=["labels"])
def sparse_softmax_cross_entropy(logits: Array, labels: Array) -> tuple[Array, Array]:
    classes = logits.shape[-1]
    chosen = checked(labels, classes, from_end=False)[:, None] == counting(classes)
    return -jnp.sum(jnp.where(chosen, log_softmax(logits), 0), -1), softmax(logits) - chosen


@op("L2Loss")
def l2_loss(x: Array) -> Array:
    return (jnp.sum(widened(x) ** 2) / 2).astype(x.dtype)
