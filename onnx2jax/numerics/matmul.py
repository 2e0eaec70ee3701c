"""The matrix product of dense layers."""

import jax.numpy as jnp
from jax import Array

from onnx2jax.numerics.platforms import by_platform, is_plain_call

LARGE = 2**16


def matmul(a: Array, b: Array) -> Array:
    """`jnp.matmul`. For a single row, a CPU reads large weights fastest one output at a time."""
    is_one_row = a.ndim > 0 and b.ndim == 2 and a.size == a.shape[-1] == len(b)
    if not (is_plain_call() and is_one_row and b.size >= LARGE and a.dtype == jnp.float32):
        return jnp.matmul(a, b)
    y = by_platform(a.ravel(), b, cpu=lambda a, b: b.T @ a, default=jnp.matmul)
    return y.reshape(*a.shape[:-1], -1)
