"""Rounding to the levels of a range, as training for quantisation imitates it."""

import jax.numpy as jnp
from jax import Array, lax


def level_step(low: Array, high: Array, count: float) -> Array:
    """The distance between levels, to the last bit as TensorFlow finds it.

    A symmetric range puts zero halfway between two levels, so that bit decides where all of them
    lie. The barriers keep XLA from rearranging the divisions.
    """
    divisor = lax.optimization_barrier(jnp.full(low.shape, count, low.dtype))
    return lax.optimization_barrier((high - low) / divisor)


def _with_gradient_of(value: Array, other: Array) -> Array:
    return lax.stop_gradient(value) + (other - lax.stop_gradient(other))


def fake_quantize(
    x: Array, low: Array, high: Array, *, num_bits: int = 8, narrow_range: bool = False
) -> Array:
    """Rounds `x` to levels that are moved to include zero. Gradients ignore the rounding."""
    steps = 2**num_bits - 1 - narrow_range
    unset = (low == 0) & (high == 0)
    scale = lax.stop_gradient(jnp.where(unset, 1, level_step(low, high, steps)))
    zero = lax.round(jnp.clip(-low / scale, 0, steps))
    start = _with_gradient_of(-zero * scale, low)
    end = _with_gradient_of((steps - zero) * scale, high)
    clamped = jnp.where(x < start, start, jnp.where(x > end, end, x))
    rounded = (jnp.floor((clamped - start) / scale + 0.5) - zero) * scale
    zeros = _with_gradient_of(jnp.zeros_like(x), x)
    return jnp.where(unset, zeros, _with_gradient_of(rounded, clamped))
