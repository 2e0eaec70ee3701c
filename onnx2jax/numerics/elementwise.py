"""Elementwise functions with PyTorch's and TensorFlow's slopes at their kinks."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from onnx2jax.jax_support.kernel import materialized


def widened(x: Any) -> Any:
    """A float narrower than 32 bits as float32. Anything else is unchanged."""
    narrow = x.dtype.itemsize < 4 and jnp.issubdtype(x.dtype, jnp.floating)
    return x.astype(jnp.float32) if narrow else x


@jax.custom_jvp
def relu(x: Array) -> Array:
    """`max(x, 0)`, with slope 0 at 0."""
    return jnp.maximum(x, 0)


@relu.defjvp
def _relu_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # The next layer keeps the result anyway. Taking the slope from it lets `x` be freed.
    y = materialized(relu(*primals))
    return y, lax.select(y > 0, tangents[0], jnp.zeros_like(tangents[0]))


def leaky_relu(x: Array, alpha: ArrayLike) -> Array:
    """`x` if positive, and else `alpha * x`, with slope `alpha` at 0."""
    return jnp.where(x > 0, x, alpha * x)


def clamp(x: Array, low: ArrayLike | None, high: ArrayLike | None) -> Array:
    """Clips `x`, with slope 1 at each bound. `None` omits one, and `high` wins if they cross."""
    if low is not None:
        x = jnp.where(x < low, low, x)
    return x if high is None else jnp.where(x > high, high, x)


def ramp(x: Array, high: float) -> Array:
    """Clamps between 0 and `high` with slope 0 at both, as Relu6 and the hard sigmoid have."""
    return jnp.where(x <= 0, 0, jnp.where(x >= high, high, x))


@jax.custom_jvp
def _real_absolute(x: Array) -> Array:
    return jnp.abs(x)


_real_absolute.defjvps(lambda dx, _, x: dx * jnp.sign(x))


def absolute(x: Array) -> Array:
    """`abs(x)`, with slope 0 at 0."""
    return _real_absolute(x) if jnp.issubdtype(x.dtype, jnp.floating) else jnp.abs(x)


def maximum(a: Array, b: Array) -> Array:
    """TensorFlow's maximum: at a tie `a` gets the whole gradient, which `jnp.maximum` splits."""
    return jnp.where((a >= b) | jnp.isnan(a), a, b)


def minimum(a: Array, b: Array) -> Array:
    """TensorFlow's minimum: at a tie `a` gets the whole gradient, which `jnp.minimum` splits."""
    return jnp.where((a <= b) | jnp.isnan(a), a, b)


def elu(x: Array, alpha: float) -> Array:
    """The exponential linear unit, with slope `alpha` at 0."""
    # The side that is not taken must not overflow, or its gradient would be NaN.
    return jnp.where(x > 0, x, alpha * jnp.expm1(jnp.where(x > 0, 0, x)))


def gelu(x: Array, approximate: bool) -> Array:
    wide = widened(x)
    if approximate:  # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel in the tail.
        inner = math.sqrt(8 / math.pi) * (wide + 0.044715 * wide**3)
        return (wide * jax.nn.sigmoid(inner)).astype(x.dtype)
    return (0.5 * wide * (1 + lax.erf(wide * math.sqrt(0.5)))).astype(x.dtype)


def softplus(x: Array) -> Array:
    return jnp.logaddexp(widened(x), 0).astype(x.dtype)
