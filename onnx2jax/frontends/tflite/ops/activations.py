"""Activations and normalisations."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from onnx2jax.frontends.tflite.registry import op
from onnx2jax.numerics import elementwise, normalization, reductions

activation = partial(op, elementwise=True)

FUSED: dict[str, Callable[[Array], Array]] = {
    "RELU": lambda x: elementwise.relu(x),
    "RELU6": lambda x: elementwise.ramp(x, 6),
    "RELU_N1_TO_1": lambda x: elementwise.clamp(x, -1, 1),
    "TANH": lambda x: lax.tanh(x),
}
"""The activations that another operator may apply to its result."""

for _name, _function in FUSED.items():
    activation(_name)(_function)
activation("RELU_0_TO_1")(lambda x: elementwise.ramp(x, 1))
activation("LOGISTIC")(lambda x: lax.logistic(x))
activation("ELU")(lambda x: elementwise.elu(x, 1.0))
activation("HARD_SWISH")(lambda x: x * elementwise.ramp(x + 3, 6) * (1 / 6))
activation("LEAKY_RELU")(lambda x, *, alpha: elementwise.leaky_relu(x, alpha))
activation("PRELU", learnt=["alpha"])(elementwise.leaky_relu)
activation("GELU")(lambda x, *, approximate=False: elementwise.gelu(x, approximate))
op("SOFTMAX")(lambda x, *, beta: reductions.softmax(x if beta == 1 else beta * x))
op("LOG_SOFTMAX")(lambda x: reductions.log_softmax(x))


@op("L2_NORMALIZATION")
def l2_normalization(x: Array) -> Array:
    return x / jnp.maximum(normalization.root(jnp.sum(x * x, -1, keepdims=True), 2), 1e-6)


@op("LOCAL_RESPONSE_NORMALIZATION")
def local_response_norm(x: Array, *, radius: int, bias: float, alpha: float, beta: float) -> Array:
    return normalization.local_response_norm(x, 2 * radius + 1, alpha, beta, bias)
