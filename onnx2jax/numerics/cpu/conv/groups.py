"""The matrix products that the groups of a convolution become."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

MIN_GROUP = 32
"""A product with fewer channels than this is no quicker."""


def accumulator(dtype: np.dtype) -> np.dtype:
    return jnp.promote_types(dtype, jnp.int32 if dtype.kind == "i" else jnp.float32)


def bundled(w: Array, groups: int) -> tuple[Array, int]:
    """Equivalent block-diagonal weights with fewer and larger groups, and the number of groups."""
    *shape, inputs, outputs = w.shape
    fitting = [n for n in range(1, MIN_GROUP // inputs + 1) if groups % n == 0]
    if (size := max(fitting, default=1)) == 1:
        return w, groups
    block = np.arange(outputs) // (outputs // groups) % size
    w = jnp.where(block == np.arange(size)[:, None, None], jnp.expand_dims(w, -3), 0)
    return w.reshape(*shape, size * inputs, outputs), groups // size


def grouped_product(x: Array, w: Array) -> Array:
    """`x[..., rows, groups, C]` times `w[..., C, M]`, where each group has its own columns."""
    groups, dtype = x.shape[-2], accumulator(x.dtype)
    if groups == 1:
        return jnp.matmul(x.squeeze(-2), w, preferred_element_type=dtype)
    w = w.reshape(*w.shape[:-1], groups, -1).swapaxes(-2, -3)
    y = jnp.matmul(x.swapaxes(-2, -3), w, preferred_element_type=dtype)
    return lax.collapse(y.swapaxes(-2, -3), y.ndim - 2)
