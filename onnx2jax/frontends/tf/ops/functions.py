"""Elementary and special functions, and complex numbers."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy import special

from onnx2jax.frontends.tf.registry import op
from onnx2jax.numerics.elementwise import widened

UNARY: dict[str, Callable[..., Array]] = {
    "Acos": lax.acos,
    "Acosh": lax.acosh,
    "Angle": jnp.angle,
    "Asin": lax.asin,
    "Asinh": lax.asinh,
    "Atan": lax.atan,
    "Atanh": lax.atanh,
    "BesselI0": special.i0,
    "BesselI0e": special.i0e,
    "BesselI1": special.i1,
    "BesselI1e": special.i1e,
    "ComplexAbs": jnp.abs,
    "Conj": jnp.conj,
    "Cos": lax.cos,
    "Cosh": lax.cosh,
    "Digamma": lax.digamma,
    "Erf": lax.erf,
    "Erfc": lax.erfc,
    "Erfinv": lax.erf_inv,
    "Exp": lax.exp,
    "Expm1": lax.expm1,
    "FresnelCos": lambda x: special.fresnel(x)[1],
    "FresnelSin": lambda x: special.fresnel(x)[0],
    "Imag": jnp.imag,
    "Inv": lax.reciprocal,
    "IsFinite": jnp.isfinite,
    "IsInf": jnp.isinf,
    "IsNan": jnp.isnan,
    "Lgamma": lax.lgamma,
    "Log": lax.log,
    "Log1p": lax.log1p,
    "Real": jnp.real,
    "Reciprocal": lax.reciprocal,
    "Rsqrt": lax.rsqrt,
    "Sigmoid": lax.logistic,
    "Sin": lax.sin,
    "Sinh": lax.sinh,
    "Tan": lax.tan,
    "Tanh": lax.tanh,
}
BINARY: dict[str, Callable[..., Array]] = {
    "Atan2": jnp.arctan2,
    "Igamma": special.gammainc,
    "Igammac": special.gammaincc,
    "Zeta": special.zeta,
}


# A rule's parameters are the operator's inputs and attributes, so JAX's options must not show.
def _unary(function: Callable[..., Array]) -> Callable[[Array], Array]:
    return lambda x: function(x)


def _binary(function: Callable[..., Array]) -> Callable[[Array, Array], Array]:
    return lambda x, y: function(x, y)


for _operator, _function in UNARY.items():
    op(_operator, elementwise=True)(_unary(_function))
for _operator, _function in BINARY.items():
    op(_operator, elementwise=True)(_binary(_function))


@op("Betainc", elementwise=True)
def betainc(a: Array, b: Array, x: Array) -> Array:
    return special.betainc(a, b, x)


@op("Ndtri", elementwise=True)
def ndtri(x: Array) -> Array:
    return special.ndtri(widened(x)).astype(x.dtype)


@op("Complex", elementwise=True)
def complex_(real: Array, imag: Array) -> Array:
    return lax.complex(*jnp.broadcast_arrays(real, imag))


@op("DivNoNan", elementwise=True)
def divide_no_nan(x: Array, y: Array) -> Array:
    return jnp.where(y == 0, 0, x / jnp.where(y == 0, 1, y))


@op("MulNoNan", elementwise=True)
def multiply_no_nan(x: Array, y: Array) -> Array:
    return jnp.where((y == 0) & ~jnp.isfinite(x), 0, x) * y


@op("Xlogy", elementwise=True)
def x_log_y(x: Array, y: Array) -> Array:
    return _zero_where_x_is(lambda x, y: x * jnp.log(y), x, y)


@op("Xlog1py", elementwise=True)
def x_log1p_y(x: Array, y: Array) -> Array:
    return _zero_where_x_is(lambda x, y: x * jnp.log1p(y), x, y)


@op("Xdivy", elementwise=True)
def x_divide_y(x: Array, y: Array) -> Array:
    return _zero_where_x_is(jnp.divide, x, y)


def _zero_where_x_is(function: Callable[[Array, Array], Any], x: Array, y: Array) -> Array:
    return jnp.where(x == 0, 0, function(x, jnp.where(x == 0, 1, y)))
