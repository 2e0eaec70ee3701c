"""The magnitudes of floats as integers, which a CPU ranks quickly and with NaN above infinity."""

from functools import reduce
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

RUN = 32
"""XLA is slow to reduce a longer axis of integers."""


def magnitude(x: Any) -> Array:
    """The bits of `x` without its sign. Doubling a float adds a constant to them."""
    bits = lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")
    return bits & jnp.iinfo(bits.dtype).max


def largest_magnitude(x: Array) -> Array:
    """The largest `magnitude` along the last axis."""
    size, bits = x.shape[-1], magnitude(x)
    run = min(size, RUN)
    starts = (min(start, size - run) for start in range(0, size, run))
    return reduce(lax.max, (bits[..., start : start + run] for start in starts)).max(-1)
