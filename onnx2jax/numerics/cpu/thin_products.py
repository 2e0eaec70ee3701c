"""Batches of products with few rows, such as one token's attention, as elementwise loops.

XLA hands a matrix product to a library, for which it first copies the keys or values out of their
cache. A loop reads them where they lie, and is two to five times quicker.
"""

import math
from functools import reduce
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from onnx2jax.numerics.dense import THIN_PRODUCT, is_thin
from onnx2jax.numerics.quantized.packed_matrix import LANES
from onnx2jax.numerics.sequences.attention import MIXING

MAX_DEPTH = 256
"""The longest contiguous axis of a right factor. With a longer one, the library is quicker."""


def _product(
    a: Array, b: Array, dimension_numbers: Any, is_turned: bool = False, **how: Any
) -> Array:
    """`lax.dot_general`. If `b` `is_turned`, its summed axis is the one that is contiguous."""
    if not is_thin(a, b, dimension_numbers):
        return lax.dot_general(a, b, dimension_numbers, **how)
    ((left,), (right,)), (left_batch, right_batch) = dimension_numbers
    count, terms = len(left_batch), a.shape[left]
    rows = jnp.moveaxis(a, (*left_batch, left), (*range(count), -1))
    matrices = jnp.moveaxis(b, (*right_batch, right), (*range(count), -2))
    shape, rows = (*rows.shape[:-1], matrices.shape[-1]), lax.collapse(rows, count, -1)
    if is_turned and terms % LANES == 0 and terms <= MAX_DEPTH:
        return _along_rows(rows, matrices.mT).reshape(shape)
    if not is_turned and terms % (LANES // 2) == 0 and shape[-1] <= MAX_DEPTH:
        return _down_columns(rows, matrices).reshape(shape)
    return lax.dot_general(a, b, dimension_numbers, **how)


def _along_rows(q: Array, k: Array) -> Array:
    """`q @ k.mT`, from a sum for each lane of a vector register."""
    q, k = (x.reshape(*x.shape[:-1], -1, LANES) for x in (lax.optimization_barrier(q), k))
    sums = lax.optimization_barrier(fused_sum(q[..., None, :, :, :] * k[..., None, :, :]))
    return reduce(lax.add, jnp.unstack(sums, axis=-1)).mT


def _down_columns(p: Array, v: Array) -> Array:
    """`p @ v`, from a sum for each few rows of `v`."""
    step = math.gcd(p.shape[-1], LANES)
    p = lax.optimization_barrier(p).reshape(*p.shape[:-1], -1, step, 1).swapaxes(-3, -4)
    v = v.reshape(*v.shape[:-2], -1, 1, step, v.shape[-1])
    return lax.optimization_barrier(fused_sum(p * v)).sum(-3)


def fused_sum(terms: Array) -> Array:
    """The sum over a short axis, the last but one, in the loop that computes its terms."""
    # XLA would store all the terms of a plain sum, to hand them to a library.
    return lax.reduce(terms, terms.dtype.type(0), lambda a, b: a - (-b), [terms.ndim - 2])


THIN_PRODUCT.register("cpu", _product, transformable=THIN_PRODUCT.plain)
MIXING.register("cpu", _product, transformable=lax.dot_general)
