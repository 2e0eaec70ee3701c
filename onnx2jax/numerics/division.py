"""True division. XLA would multiply by a reciprocal, which makes floor(41 / 41) zero."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn, Literal, primitives

from onnx2jax.numerics.expansion import jvp_of_some
from onnx2jax.numerics.jaxprs import Rules, bind, result_type


@jax.custom_jvp
def _true_divide(x: Array, divisor: Array) -> Array:
    # XLA does so for a constant or broadcast divisor, and makes a / (b * c) of a / b / c. It leaves
    # alone operands that seem to depend on each other.
    is_nan = jnp.isnan(x)
    return jnp.where(is_nan, jnp.nan, x) / jnp.where(is_nan, jnp.nan, divisor)


def _jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}
    return _true_divide(*primals), jvp_of_some(lax.div, primals, moving)[1]


_true_divide.defjvp(_jvp, symbolic_zeros=True)


def _divide(eqn: JaxprEqn, x: Array, divisor: Array) -> Array:
    is_exact_anyway = isinstance(eqn.invars[0], Literal) and eqn.invars[0].val == 1
    if is_exact_anyway or not jnp.issubdtype(result_type(eqn).dtype, jnp.floating):
        return bind(eqn, x, divisor)
    return _true_divide(x, divisor)


EXACT_DIVISION: Rules = {primitives.div_p: _divide}
