"""Products with a matrix of weights, which may be stored transposed."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnx2jax.jax_support.kernel import Kernel
from onnx2jax.numerics.preparation import preparation

LARGE_MATRIX = 2**16
"""From this many entries on, the layout of a matrix matters to the speed of a product."""

THIN_ROWS, THIN_ENTRIES = 8, 2**12
"""The most rows in a thin product, and the least entries in all its matrices."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Matrix:
    """Stands for a large `[inputs, outputs]` array on the right of `@`."""

    stored: Array
    is_transposed: bool = field(metadata={"static": True})

    ndim = 2

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape[::-1] if self.is_transposed else self.stored.shape

    @property
    def dtype(self) -> np.dtype:
        return self.stored.dtype

    def __rmatmul__(self, x: Array) -> Array:
        if not self.is_transposed:
            return x @ self.stored
        if x.dtype != self.dtype or x.shape[-1:] != self.shape[:1]:
            return x @ self.stored.T  # JAX promotes the types, or words the error.
        numbers = ((x.ndim - 1,), (1,)), ((), ())
        return TRANSPOSED_PRODUCT(x, self.stored, dimension_numbers=numbers)[0]


def is_large(w: Array) -> bool:
    return w.dtype == jnp.float32 and isinstance(w.size, int) and w.size >= LARGE_MATRIX


def has_at_most(rows: int, x: Array) -> bool:
    count = math.prod(x.shape[:-1])
    return isinstance(count, int) and count <= rows


def is_thin(a: Any, b: Any, dimension_numbers: Any) -> bool:
    """Whether a product is a batch of a few float32 rows each, by matrices that are not tiny."""
    (summed, _), (batch, _) = dimension_numbers
    sizes = (*a.shape, *b.shape)
    if not (batch and a.dtype == b.dtype == jnp.float32 and all(isinstance(n, int) for n in sizes)):
        return False
    rows = math.prod(n for axis, n in enumerate(a.shape) if axis not in (*summed, *batch))
    is_matrix = len(summed) == 1 and b.ndim == len(batch) + 2 and a.ndim > len(batch) + 1
    return is_matrix and 0 < rows <= THIN_ROWS and b.size >= THIN_ENTRIES


def as_factor(w: Array, transposed: Any = False) -> Array | Matrix:
    """`w` or `w.mT`, for the right of `@`."""
    if isinstance(w, jax.Array) and w.ndim == 2 and is_large(w):
        return Matrix(w, bool(transposed))
    return jnp.matrix_transpose(w) if transposed else w


@preparation
def matrix(w: Array) -> Array | Matrix:
    return as_factor(w)


def widening_product(x: Array, w: Array) -> Array:
    """`x @ w`, for a matrix with far fewer inputs than outputs."""
    numbers = ((x.ndim - 1,), (0,)), ((), ())
    return WIDENING_PRODUCT(x, w.astype(x.dtype), dimension_numbers=numbers)[0]


TRANSPOSED_PRODUCT = Kernel("transposed_product", lax.dot_general, is_bilinear=True)
WIDENING_PRODUCT = Kernel("widening_product", lax.dot_general, is_bilinear=True)
THIN_PRODUCT = Kernel(
    "thin_product", lambda a, b, is_turned, **how: lax.dot_general(a, b, **how), is_bilinear=True
)
EXACT_PRODUCT = Kernel(
    "exact_product", partial(lax.dot_general, precision=lax.Precision.HIGHEST), is_bilinear=True
)
