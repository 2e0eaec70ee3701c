"""Activations and losses."""

import jax.numpy as jnp
from jax import Array

from onnx2jax.frontends.tf.registry import op
from onnx2jax.numerics import elementwise, reductions
from onnx2jax.numerics.elementwise import widened
from onnx2jax.numerics.indices.indexing import checked
from onnx2jax.numerics.indices.ranges import counting

SELU_SCALE = 1.0507009873554805
SELU_ALPHA = 1.6732632423543772


@op("Relu", elementwise=True)
def relu(x: Array) -> Array:
    return elementwise.relu(x)


@op("Relu6", elementwise=True)
def relu6(x: Array) -> Array:
    return elementwise.ramp(x, 6)


@op("LeakyRelu", elementwise=True)
def leaky_relu(x: Array, *, alpha: float = 0.2) -> Array:
    return elementwise.leaky_relu(x, alpha)


@op("Elu", elementwise=True)
def elu(x: Array) -> Array:
    return elementwise.elu(x, 1.0)


@op("Selu", elementwise=True)
def selu(x: Array) -> Array:
    """SELU, with the slope of its linear side at zero, as in TensorFlow."""
    return SELU_SCALE * jnp.where(x == 0, x, elementwise.elu(x, SELU_ALPHA))


@op("Softplus", elementwise=True)
def softplus(x: Array) -> Array:
    return elementwise.softplus(x)


@op("Softsign", elementwise=True)
def softsign(x: Array) -> Array:
    return x / (1 + jnp.abs(x))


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
