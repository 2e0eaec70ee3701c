"""Unsigned integers as a stream of bits along the last axis, least significant first."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike


def regroup(x: Array, bits: int, new_bits: int, count: int, dtype: DTypeLike = jnp.uint8) -> Array:
    """Reads fields of `bits` bits as `count` fields of `new_bits`. Missing bits are zero."""
    step = math.gcd(bits, new_bits)
    pieces = x[..., None] >> np.arange(0, bits, step, dtype=x.dtype)
    pieces &= np.array(2**step - 1, x.dtype)
    pieces = pieces.reshape(*x.shape[:-1], x.shape[-1] * (bits // step))
    pieces = in_groups(pieces, count, new_bits // step).astype(dtype)
    return (pieces << np.arange(0, new_bits, step, dtype=dtype)).sum(-1, dtype)


def in_groups(x: Array, count: int, size: int) -> Array:
    """The last axis as `count` groups of `size`, cut short or filled up with zeros."""
    x = x[..., : count * size]
    x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, count * size - x.shape[-1])])
    return x.reshape(*x.shape[:-1], count, size)
