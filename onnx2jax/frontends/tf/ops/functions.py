"""Elementary and special functions, and complex numbers."""

from collections.abc import Callable
from functools import partial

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
    "Ndtri": lambda x: special.ndtri(widened(x)).astype(x.dtype),
    "Real": jnp.real,
    "Reciprocal": lax.reciprocal,
    "Rsqrt": lax.rsqrt,
    "Sigmoid": lax.logistic,
    "Sin": lax.sin,
    "Sinh": lax.sinh,
    "Tan": lax.tan,
    "Tanh": lax.tanh,
}


# A rule's parameters are the operator's inputs and attributes, so JAX's options must not show.
def _unary(function: Callable[..., Array]) -> Callable[[Array], Array]:
    return lambda x: function(x)


def multiply_no_nan(x: Array, y: Array) -> Array:
    return jnp.where((y == 0) & ~jnp.isfinite(x), 0, x) * y


def _zero_where_x_is(function: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    return lambda x, y: jnp.where(x == 0, 0, function(x, jnp.where(x == 0, 1, y)))


elementwise = partial(op, elementwise=True)

for _operator, _function in UNARY.items():
    elementwise(_operator)(_unary(_function))
elementwise("Atan2")(lambda x, y: jnp.arctan2(x, y))
elementwise("Betainc")(lambda a, b, x: special.betainc(a, b, x))
elementwise("Complex")(lambda real, imag: lax.complex(*jnp.broadcast_arrays(real, imag)))
elementwise("DivNoNan")(lambda x, y: jnp.where(y == 0, 0, x / jnp.where(y == 0, 1, y)))
elementwise("Igamma")(lambda x, y: special.gammainc(x, y))
elementwise("Igammac")(lambda x, y: special.gammaincc(x, y))
elementwise("MulNoNan")(multiply_no_nan)
elementwise("Xdivy")(_zero_where_x_is(jnp.divide))
elementwise("Xlog1py")(_zero_where_x_is(lambda x, y: x * jnp.log1p(y)))
elementwise("Xlogy")(_zero_where_x_is(lambda x, y: x * jnp.log(y)))
elementwise("Zeta")(lambda x, y: special.zeta(x, y))
