"""Matrix products and determinants."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.export import is_symbolic_dim

from onnx2jax.frontends.onnx.domains import op
from onnx2jax.numerics.dense import as_factor, matrix
from onnx2jax.numerics.elementwise import widened
from onnx2jax.numerics.indices.indexing import checked
from onnx2jax.numerics.preparation import preparation
from onnx2jax.numerics.quantized.packed_matrix import product
from onnx2jax.numerics.sequences.attention import is_like_mixing, mixing_product


@op("MatMul", product=True, prepare={"b": matrix})
def matmul(a: Array, b: Array) -> Array:
    return mixing_product(a, b) if is_like_mixing(a, b) else product(a, matrix(b))


@preparation
def right_factor(b: Array, *, transB: int = 0) -> Any:
    return as_factor(b, transB and b.ndim == 2)


@op("Gemm", product=True, prepare={"b": right_factor})
def gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 1,
) -> Array:
    b = right_factor(b, transB=transB)
    if a.ndim < 1 or b.ndim != 2:
        raise ValueError("the first input must have a dimension, and the second must be a matrix")
    ab = (a.mT if transA and a.ndim > 1 else a) @ b
    y = _scaled(ab, alpha)
    if c is not None and beta != 0:
        y = y + jnp.broadcast_to(_scaled(c, beta), y.shape)
    return y.astype(ab.dtype)


def _scaled(x: Array, factor: float) -> Array:
    """`x * factor`, which is exact for integers if the factor is a small whole number."""
    if factor == 1:
        return x
    return x * (int(factor) if x.dtype.kind in "iu" and factor in range(128) else factor)


@op("GroupedMatMul", product=True, checks=["groups"])
def grouped_matmul(
    x: Array, weights: Array, groups: Array, bias: Array | None = None, *, transB: int = 0
) -> Array:
    count, layout = weights.shape[0], "nk" if transB else "kn"
    groups = checked(groups, count, from_end=False)
    if not is_symbolic_dim(groups.size) and groups.size <= count:
        y = jnp.einsum(f"mk,ms{layout}->msn", x, jnp.take(weights, groups, 0, mode="clip"))
    else:  # One product with every group is cheaper than a copy of the weights for each token.
        products = jnp.einsum(f"mk,g{layout}->mgn", x, weights)
        y = jnp.take_along_axis(products, groups[..., None], 1, mode="clip")
    return y if bias is None else y + jnp.take(bias, groups, 0, mode="clip")


@op("Einsum", product=True)
def einsum(*inputs: Array, equation: str) -> Array:
    return jnp.einsum(equation.replace(" ", ""), *inputs).astype(jnp.result_type(*inputs))


@op("Det")
def determinant(x: Array) -> Array:
    return jnp.linalg.det(widened(x)).astype(x.dtype)
