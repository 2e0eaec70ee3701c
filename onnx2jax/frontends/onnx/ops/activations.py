"""Activation functions, gated ones and the Softmax family."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from numpy.lib.array_utils import normalize_axis_index

from onnx2jax.frontends.onnx.choices import check_choice
from onnx2jax.frontends.onnx.domains import op
from onnx2jax.numerics import elementwise
from onnx2jax.numerics.elementwise import ramp, widened
from onnx2jax.numerics.indices.indexing import one_hot
from onnx2jax.numerics.indices.ranking import arg_best
from onnx2jax.numerics.reductions import log_softmax, softmax

activation = partial(op, elementwise=True)

activation("Relu")(elementwise.relu)
activation("Softplus")(elementwise.softplus)


@activation("LeakyRelu")
def leaky_relu(x: Array, *, alpha: float = 0.01) -> Array:
    return elementwise.leaky_relu(x, alpha)


@activation("PRelu", since=7, learnt=["slope"])
def prelu(x: Array, slope: Array) -> Array:
    return elementwise.leaky_relu(x, slope)


@op("PRelu", learnt=["slope"])
def prelu_by_channel(x: Array, slope: Array) -> Array:
    if slope.shape == x.shape[1:2]:
        slope = jnp.expand_dims(slope, range(1, x.ndim - 1))
    return prelu(x, slope)


@activation("ThresholdedRelu")
def thresholded_relu(x: Array, *, alpha: float = 1.0) -> Array:
    return jnp.where(x > alpha, x, 0)


@activation("Elu")
def elu(x: Array, *, alpha: float = 1.0) -> Array:
    return elementwise.elu(x, alpha)


@activation("Celu")
def celu(x: Array, *, alpha: float = 1.0) -> Array:
    negative = jnp.where(x > 0, 0, widened(x))
    return jnp.where(x > 0, x, (alpha * jnp.expm1(negative / alpha)).astype(x.dtype))


@activation("Selu", since=6)
def selu(
    x: Array, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Array:
    return (gamma * elementwise.elu(widened(x), alpha)).astype(x.dtype)


activation("Selu")(partial(selu, alpha=1.6732, gamma=1.0507))


@activation("Sigmoid")
def sigmoid(x: Array) -> Array:
    return jax.nn.sigmoid(widened(x)).astype(x.dtype)


@activation("HardSigmoid")
def hard_sigmoid(x: Array, *, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return ramp(alpha * widened(x) + beta, 1).astype(x.dtype)


@activation("HardSwish")
def hard_swish(x: Array) -> Array:
    # Shifting before scaling puts the kinks exactly at -3 and 3.
    return (x * (ramp(widened(x) + 3, 6) / 6)).astype(x.dtype)


@activation("Swish")
def swish(x: Array, *, alpha: float = 1.0) -> Array:
    return (x * jax.nn.sigmoid(alpha * widened(x))).astype(x.dtype)


@activation("Gelu")
def gelu(x: Array, *, approximate: str = "none") -> Array:
    check_choice("approximate", approximate, ("none", "tanh"))
    return elementwise.gelu(x, approximate == "tanh")


@activation("Softsign")
def softsign(x: Array) -> Array:
    return x / (1 + elementwise.absolute(x))


@activation("Mish")
def mish(x: Array) -> Array:
    return (x * jnp.tanh(elementwise.softplus(widened(x)))).astype(x.dtype)


@activation("Shrink")
def shrink(x: Array, *, bias: float = 0.0, lambd: float = 0.5) -> Array:
    shrunk = jnp.where(x < -float(lambd), x + float(bias), jnp.where(x > lambd, x - float(bias), 0))
    return shrunk.astype(x.dtype)


@op("SwiGLU")
def swiglu(gate: Array, value: Array, *, alpha: float = 1.0) -> Array:
    return _gated(swish(widened(gate), alpha=alpha), value)


@op("GeGLU")
def geglu(gate: Array, value: Array, *, approximate: str = "none") -> Array:
    return _gated(gelu(widened(gate), approximate=approximate), value)


def _gated(gate: Array, value: Array) -> Array:
    if gate.shape != value.shape:
        raise ValueError("the gate and the value must have the same shape")
    return (gate * value).astype(value.dtype)


def _hardmax(x: Array, axis: int) -> Array:
    if x.size == 0:
        return x
    # onnxruntime marks what equals the maximum, and a NaN in first place stays the maximum.
    is_marked = ~jnp.isnan(lax.index_in_dim(x, 0, axis))
    return one_hot(arg_best(x, axis, largest=True), x.shape[axis], is_marked, False, axis)


def _register_normalizer(name: str, function: Callable[[Array, int], Array]) -> None:
    @op(name, since=13)
    def along_axis(x: Array, *, axis: int = -1) -> Array:
        return function(widened(x), normalize_axis_index(axis, x.ndim)).astype(x.dtype)

    @op(name)
    def over_trailing_axes(x: Array, *, axis: int = 1) -> Array:
        if axis != x.ndim:
            axis = normalize_axis_index(axis, x.ndim)
        return along_axis(x.reshape(*x.shape[:axis], math.prod(x.shape[axis:]))).reshape(x.shape)


_register_normalizer("Softmax", softmax)
_register_normalizer("LogSoftmax", log_softmax)
_register_normalizer("Hardmax", _hardmax)
