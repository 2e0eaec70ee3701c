"""Products with a matrix of weights, in whichever of its two layouts it is kept."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnx2jax.jax_support.kernel import Kernel
from onnx2jax.numerics.cpu import products as cpu
from onnx2jax.numerics.preparation import preparation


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

    def for_cpu(self, may_copy: bool) -> "Matrix":
        return Matrix(self.stored.T, True) if may_copy and not self.is_transposed else self

    def __rmatmul__(self, x: Array) -> Array:
        if not self.is_transposed:
            return x @ self.stored
        if x.dtype != self.dtype or x.shape[-1:] != self.shape[:1]:
            return x @ self.stored.T  # It promotes the types, or words the error.
        numbers = ((x.ndim - 1,), (1,)), ((), ())
        return _TRANSPOSED_PRODUCT(x, self.stored, dimension_numbers=numbers)[0]


def as_factor(w: Array, transposed: Any = False) -> Array | Matrix:
    """`w` or `w.mT`, for the right of `@`."""
    if isinstance(w, jax.Array) and w.ndim == 2 and cpu.suits_transposing(w):
        return Matrix(w, bool(transposed))
    return jnp.matrix_transpose(w) if transposed else w


@preparation
def matrix(w: Array) -> Array | Matrix:
    return as_factor(w)


def widening_product(x: Array, w: Array) -> Array:
    """`x @ w`, for a matrix with far fewer inputs than outputs."""
    numbers = ((x.ndim - 1,), (0,)), ((), ())
    return _WIDENING_PRODUCT(x, w.astype(x.dtype), dimension_numbers=numbers)[0]


def _plain(x: Array, w: Array, dimension_numbers: Any) -> list[Array]:
    return [lax.dot_general(x, w, dimension_numbers)]


_TRANSPOSED_PRODUCT = Kernel(
    "transposed_product",
    _plain,
    cpu=lambda x, w, **_: [cpu.transposed_product(x, w)],
    cpu_transformable=_plain,
    is_bilinear=True,
)
_WIDENING_PRODUCT = Kernel(
    "widening_product",
    _plain,
    cpu_transformable=lambda x, w, **_: [cpu.widening_product(x, w)],
    is_bilinear=True,
)
