"""Matrix products, decompositions and solvers."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnx2jax.errors import warn
from onnx2jax.frontends.tf.registry import op
from onnx2jax.jax_support.faults import require
from onnx2jax.numerics.dense import as_factor
from onnx2jax.numerics.preparation import preparation

op("Cross")(lambda a, b: jnp.cross(a, b))
op("MatrixDeterminant")(lambda x: jnp.linalg.det(x))


def _adjoint(x: Array, wanted: bool = True) -> Array:
    return x.mT.conj() if wanted else x


@preparation
def _right_factor(b: Array, *, transpose_b: bool = False) -> Any:
    return as_factor(b, transpose_b)


@op("MatMul", product=True, prepare={"b": _right_factor})
def matmul(a: Array, b: Array, *, transpose_a: bool = False, transpose_b: bool = False) -> Array:
    b = _right_factor(b, transpose_b=transpose_b)
    if a.ndim != 2 or b.ndim != 2:
        raise ValueError("both inputs must be matrices")
    return (a.T if transpose_a else a) @ b


@op("BatchMatMul", "BatchMatMulV2", product=True)
def batch_matmul(x: Array, y: Array, *, adj_x: bool = False, adj_y: bool = False) -> Array:
    return _adjoint(x, adj_x) @ _adjoint(y, adj_y)


@op("BatchMatMulV3", product=True)
def batch_matmul_v3(
    x: Array, y: Array, *, Tout: np.dtype, adj_x: bool = False, adj_y: bool = False
) -> Array:
    if x.dtype != y.dtype:
        x, y = x.astype(Tout), y.astype(Tout)
    x, y = _adjoint(x, adj_x), _adjoint(y, adj_y)
    return jnp.matmul(x, y, preferred_element_type=Tout)


@op("Einsum", product=True)
def einsum(*operands: Array, equation: str) -> Array:
    inputs, output = equation.replace(" ", "").split("->")
    labels = output.replace("...", ".")
    distinct = "".join(dict.fromkeys(labels))
    y = jnp.einsum(f"{inputs}->{distinct.replace('.', '...')}", *operands)
    if distinct == labels:
        return y
    # TensorFlow lets an output label repeat, which puts the values on a diagonal.
    terms: list[int] = []  # For each axis of the result, the axis of `y` that it stands for.
    for label in labels:
        axis, extra = distinct.index(label), y.ndim - len(distinct)
        start = axis + extra * ("." in distinct[:axis])
        terms += range(start, start + 1 + extra * (label == "."))
    shape = [y.shape[axis] for axis in terms]
    y = lax.broadcast_in_dim(y, shape, [terms.index(axis) for axis in range(y.ndim)])
    places = [lax.broadcasted_iota(np.int32, shape, axis) for axis in range(len(shape))]
    for place, axis in zip(places, terms, strict=True):
        y = jnp.where(place == places[terms.index(axis)], y, 0)
    return y


def _from_lower_triangle(x: Array) -> Array:
    return jnp.tril(x) + _adjoint(jnp.tril(x, -1))


@op("Cholesky")
def cholesky(x: Array) -> Array:
    """The factor of the lower triangle. As in TensorFlow, both triangles share the gradient."""
    fixed = lax.stop_gradient(x)
    return lax.linalg.cholesky(_from_lower_triangle(fixed) + (x - fixed))


def _warn_about_freedom(op: str, what: str = "its vectors may differ in sign or phase") -> None:
    warn(f"{op} has many right results: {what} from TensorFlow's")


@op("SelfAdjointEigV2")
def self_adjoint_eig(x: Array, *, compute_v: bool = True) -> tuple[Array, Array]:
    if compute_v:
        _warn_about_freedom("SelfAdjointEigV2")
    values, vectors = jnp.linalg.eigh(_from_lower_triangle(x))
    return values.astype(x.dtype), vectors if compute_v else jnp.zeros(0, x.dtype)


@op("Eig")
def eig(x: Array, *, compute_v: bool = True) -> tuple[Array, Array]:
    """The eigenvalues by rising magnitude, and their vectors."""
    _warn_about_freedom("Eig", "its values may differ in order, and its vectors in phase,")
    values, *vectors = lax.linalg.eig(
        x,
        compute_left_eigenvectors=False,
        compute_right_eigenvectors=compute_v,
        enable_eigvec_derivs=True,
    )
    order = jnp.argsort(jnp.abs(values))
    values = jnp.take_along_axis(values, order, -1)
    if not compute_v:
        return values, jnp.zeros(0, values.dtype)
    return values, jnp.take_along_axis(vectors[0], order[..., None, :], -1)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _qr(x: Array, full_matrices: bool) -> tuple[Array, Array]:
    q, r = lax.linalg.qr(x, full_matrices=full_matrices)
    return q, r


@_qr.defjvp
def _qr_jvp(full_matrices: bool, primals: tuple[Array], tangents: tuple[Array]) -> Any:
    # JAX itself asks for this precision in the derivatives of the other decompositions.
    with jax.default_matmul_precision("highest"):
        return jax.jvp(
            lambda x: (*lax.linalg.qr(x, full_matrices=full_matrices),), primals, tangents
        )


@op("Qr")
def qr(x: Array, *, full_matrices: bool = False) -> tuple[Array, Array]:
    _warn_about_freedom("Qr")
    return _qr(x, full_matrices)


@op("Svd")
def svd(
    x: Array, *, compute_uv: bool = True, full_matrices: bool = False
) -> tuple[Array, Array, Array]:
    if not compute_uv:
        nothing = jnp.zeros(0, x.dtype)
        return jnp.linalg.svdvals(x).astype(x.dtype), nothing, nothing
    _warn_about_freedom("Svd")
    u, s, vh = jnp.linalg.svd(x, full_matrices=full_matrices)
    return s.astype(x.dtype), u, _adjoint(vh)


@op("MatrixTriangularSolve")
def triangular_solve(
    matrix: Array, rhs: Array, *, lower: bool = True, adjoint: bool = False
) -> Array:
    batch = jnp.broadcast_shapes(matrix.shape[:-2], rhs.shape[:-2])
    matrix, rhs = (jnp.broadcast_to(x, batch + x.shape[-2:]) for x in (matrix, rhs))
    return lax.linalg.triangular_solve(
        matrix, rhs, left_side=True, lower=lower, transpose_a=adjoint, conjugate_a=adjoint
    )


def _invertible(x: Array) -> Array:
    """`x`, with a fault if it is singular by TensorFlow's test: a pivot is zero."""
    pivots = jnp.diagonal(lax.linalg.lu(lax.stop_gradient(x))[0], 0, -2, -1)
    require(jnp.abs(pivots) > 0, "a matrix is not invertible")
    return x


@op("MatrixSolve")
def solve(matrix: Array, rhs: Array, *, adjoint: bool = False) -> Array:
    return jnp.linalg.solve(_invertible(_adjoint(matrix, adjoint)), rhs)


@op("MatrixInverse")
def inverse(x: Array, *, adjoint: bool = False) -> Array:
    return jnp.linalg.inv(_invertible(_adjoint(x, adjoint)))


@op("LogMatrixDeterminant")
def log_determinant(x: Array) -> tuple[Array, Array]:
    sign, logarithm = jnp.linalg.slogdet(x)
    return sign, logarithm.astype(x.dtype)
