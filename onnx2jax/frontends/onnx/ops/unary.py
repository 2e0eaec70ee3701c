"""Mathematical functions of one tensor."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnx2jax.frontends.onnx.domains import op
from onnx2jax.frontends.shared.arithmetic import abs_, unary
from onnx2jax.graph.dtypes import is_integer
from onnx2jax.graph.static import Tensor, is_symbolic
from onnx2jax.numerics.elementwise import widened


def _on_device(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    def rule(x: Array) -> Array:
        return function(x.astype(float) if is_integer(x) else widened(x)).astype(x.dtype)

    return rule


for _name, _function in {
    "Acos": jnp.arccos,
    "Acosh": jnp.arccosh,
    "Asin": jnp.arcsin,
    "Asinh": jnp.arcsinh,
    "Atan": jnp.arctan,
    "Atanh": jnp.arctanh,
    "Cos": jnp.cos,
    "Cosh": jnp.cosh,
    "Erf": lax.erf,
    "Exp": jnp.exp,
    "Expm1": jnp.expm1,
    "Log": jnp.log,
    "Log1p": jnp.log1p,
    "Sin": jnp.sin,
    "Sinh": jnp.sinh,
    "Tan": jnp.tan,
    "Tanh": jnp.tanh,
    # The standard lacks these names, but exporters write them in its domain.
    "ATan": jnp.arctan,
    "Erfc": lax.erfc,
    "Erfinv": lax.erf_inv,
}.items():
    op(_name, elementwise=True)(_on_device(_function))

for _name, _numpy_name in {
    "BitwiseNot": "invert",
    "Ceil": "ceil",
    "Floor": "floor",
    "Neg": "negative",
    "Not": "logical_not",
    "Reciprocal": "reciprocal",
    "Round": "round",
    "Sign": "sign",
    "Sqrt": "sqrt",
}.items():
    op(_name, folds=True, elementwise=True)(unary(_numpy_name))


@op("Abs", folds=True, elementwise=True)
def magnitude(x: Tensor) -> Tensor:
    return np.where(x < 0, -x, x) if is_symbolic(x) else abs_(x)


@op("IsNaN", elementwise=True)
def is_nan(x: Array) -> Array:
    return jnp.isnan(widened(x))


@op("IsInf", elementwise=True)
def is_inf(x: Array, *, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    x = widened(x)
    return jnp.isinf(x) & jnp.where(x < 0, bool(detect_negative), bool(detect_positive))
