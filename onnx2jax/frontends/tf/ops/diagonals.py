"""Diagonals and bands of matrices."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from onnx2jax.frontends.tf.registry import op
from onnx2jax.graph.static import Tensor, ints, scalar, to_device
from onnx2jax.numerics.indices.ranges import counting, narrowest


@op("MatrixBandPart", "BatchMatrixBandPart", maybe_static=["lower", "upper"])
def band_part(x: Array, lower: Tensor, upper: Tensor) -> Array:
    lower, upper = to_device(narrowest(lower)), to_device(narrowest(upper))
    above = counting(x.shape[-1]) - counting(x.shape[-2])[:, None]
    inside = ((lower < 0) | (-above <= lower)) & ((upper < 0) | (above <= upper))
    return jnp.where(inside, x, jnp.zeros((), x.dtype))


def _band(k: Tensor) -> tuple[int, int]:
    low, high = ints(k)[0], ints(k)[-1]
    if low > high:
        raise ValueError(f"the lowest diagonal, {low}, lies above the highest, {high}")
    return low, high


def _indent(diagonal: Array, longest: Any, rows: Any, columns: Any, align: str) -> Array:
    """How much padding precedes each diagonal, where a band is stored as rows of equal length."""
    if align not in ("LEFT_LEFT", "LEFT_RIGHT", "RIGHT_LEFT", "RIGHT_RIGHT"):
        raise ValueError(f"the alignment '{align}' is unknown")
    length = jnp.minimum(columns - jnp.maximum(diagonal, 0), rows + jnp.minimum(diagonal, 0))
    on_right = jnp.where(diagonal >= 0, align.startswith("RIGHT"), align.endswith("RIGHT"))
    return jnp.where(on_right, longest - length, 0)


@op("MatrixSetDiagV3", static=["k"])
def set_diagonals(x: Array, diagonals: Array, k: Tensor, *, align: str = "RIGHT_LEFT") -> Array:
    (low, high), (rows, columns) = _band(k), x.shape[-2:]
    diagonals = diagonals[..., None, :] if low == high else diagonals
    row, column = jnp.arange(rows)[:, None], jnp.arange(columns)
    diagonal = column - row
    place = jnp.minimum(row, column) + _indent(diagonal, diagonals.shape[-1], rows, columns, align)
    values = diagonals.at[..., high - diagonal, place].get(mode="clip")
    return jnp.where((low <= diagonal) & (diagonal <= high), values, x)


@op("MatrixDiagV3", static=["k", "rows", "columns"])
def from_diagonals(
    diagonals: Array,
    k: Tensor,
    rows: Tensor,
    columns: Tensor,
    padding: Array,
    *,
    align: str = "RIGHT_LEFT",
) -> Array:
    (low, high), longest = _band(k), diagonals.shape[-1]
    above, right = -min(high, 0), max(low, 0)
    height, width = scalar(rows), scalar(columns)
    if height == width == -1:
        height = width = longest + max(above, right)
    height = longest + above if height == -1 else height
    width = longest + right if width == -1 else width
    batch = diagonals.shape[: -1 if low == high else -2]
    return set_diagonals(jnp.full((*batch, height, width), padding), diagonals, k, align=align)


@op("MatrixDiagPartV3", static=["k"])
def to_diagonals(x: Array, k: Tensor, padding: Array, *, align: str = "RIGHT_LEFT") -> Array:
    (low, high), (rows, columns) = _band(k), x.shape[-2:]
    if low == high:
        return jnp.diagonal(x, low, -2, -1)
    longest = min(rows + min(high, 0), columns - max(low, 0))
    diagonal = jnp.arange(high, low - 1, -1)[:, None]
    place = jnp.arange(longest) - _indent(diagonal, longest, rows, columns, align)
    row, column = place - jnp.minimum(diagonal, 0), place + jnp.maximum(diagonal, 0)
    inside = (place >= 0) & (row < rows) & (column < columns)
    return jnp.where(inside, x.at[..., row, column].get(mode="clip"), padding)


@op("MatrixDiag")
def from_main_diagonal(diagonal: Array) -> Array:
    return jnp.where(jnp.eye(diagonal.shape[-1], dtype=bool), diagonal[..., None], False)


@op("DiagPart")
def diag_part(x: Array) -> Array:
    shape = x.shape[: x.ndim // 2]
    return jnp.diagonal(x.reshape(math.prod(shape), math.prod(shape))).reshape(shape)


op("MatrixSetDiag")(lambda x, diagonal: set_diagonals(x, diagonal, np.array(0)))
op("MatrixDiagPart")(lambda x: jnp.diagonal(x, 0, -2, -1))
op("Diag")(lambda x: from_main_diagonal(x.ravel()).reshape(x.shape * 2))
