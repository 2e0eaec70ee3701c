"""True division. XLA would multiply by a reciprocal, which makes floor(41 / 41) zero."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import repeat
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal, Var, primitives
from jax.interpreters import ad, mlir

from onnx2jax.jax_support.equations import bind, is_call, repeat_p, result_type
from onnx2jax.jax_support.expansion import binary_primitive, jvp_of_some
from onnx2jax.jax_support.kernel import dimension_numbers
from onnx2jax.jax_support.settings import promotion
from onnx2jax.jax_support.shard_map import vary_together
from onnx2jax.transforms.jaxprs import Code, Rules, body_of


def _opaque_divide(x: Array, divisor: Array) -> Array:
    # XLA takes the reciprocal of a constant or broadcast divisor, and makes a / (b * c) of
    # a / b / c. It leaves alone operands that seem to depend on each other.
    is_nan = jnp.isnan(x)
    return jnp.where(is_nan, jnp.nan, x) / jnp.where(is_nan, jnp.nan, divisor)


@promotion()
def _divide_on_cuda(x: Array, divisor: Array) -> Array:
    """A correctly rounded quotient. CUDA's own in float32 may be two units off in its last place.

    No float32 quotient lies as near to a tie as the error of this float64 product, so the product
    rounds rightly. LLVM would narrow a float64 quotient again.
    """
    if x.dtype == jnp.float64:
        return _opaque_divide(x, divisor)
    with jax.enable_x64(True):
        # Without the choice, XLA would skip the rounding between two such divisions.
        a, b = (jnp.where(jnp.isnan(v), jnp.nan, v).astype(jnp.float64) for v in (x, divisor))
        return (a * (jnp.ones((), jnp.float32).astype(jnp.float64) / b)).astype(x.dtype)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Array]:
    moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}
    return true_divide_p.bind(*primals), jvp_of_some(lax.div, primals, moving)[1]


true_divide_p = binary_primitive("true_divide", _opaque_divide)
mlir.register_lowering(true_divide_p, mlir.lower_fun(_divide_on_cuda, False), platform="cuda")
ad.primitive_jvps[true_divide_p] = _jvp
ad.primitive_transposes[true_divide_p] = ad.primitive_transposes[lax.div_p]


def exact_division(code: Code) -> Rules:
    """The rules for the code's divisions, except by a constant where no last digit can matter."""
    needs: dict[Var, int] = {}
    _spread_needs(code, [_EXACT] * len(code.outputs), needs)
    return _rules(needs)


def _rules(needs: dict[Var, int]) -> Rules:
    return {primitives.div_p: partial(_divide, needs), lax.integer_pow_p: _integer_power}


def _divide(needs: dict[Var, int], eqn: JaxprEqn, x: Array, divisor: Array) -> Array:
    constant = eqn.invars[1].val if isinstance(eqn.invars[1], Literal) else None
    is_spared = needs.get(eqn.outvars[0], _EXACT) <= _BLURRED and _is_moderate(constant)
    if is_spared or not jnp.issubdtype(result_type(eqn).dtype, jnp.floating):
        return bind(eqn, x, divisor)
    return true_divide_p.bind(*vary_together((x, divisor)))


def _integer_power(eqn: JaxprEqn, x: Array) -> Array:
    """The rule for integer powers, of which the reciprocal is a division too."""
    if eqn.params["y"] != -1 or not jnp.issubdtype(result_type(eqn).dtype, jnp.floating):
        return bind(eqn, x)
    return true_divide_p.bind(*vary_together((jnp.ones_like(x), x)))


ALWAYS_EXACT = _rules({})
"""The rules that make every division true."""


def _is_moderate(divisor: Any) -> bool:
    return divisor is not None and 1e-3 < abs(divisor) < 1e3


# What becomes of a value's last digit: lost in an approximate function that feeds a matrix product,
# blurred by any other approximate function, summed by a matrix product alone, or else kept exact.
_LOST, _BLURRED, _SUMMED, _EXACT = range(4)
_APPROXIMATE = {lax.erf_p, lax.exp_p, lax.logistic_p, lax.tanh_p}
_CONTINUOUS_NAMES = """
    add broadcast_in_dim div max mul reduce_max reduce_sum reshape squeeze stop_gradient sub
    transpose
"""
_CONTINUOUS = {getattr(lax, f"{name}_p") for name in _CONTINUOUS_NAMES.split()}


def _spread_needs(code: Code, of_outputs: Sequence[int], needs: dict[Var, int]) -> None:
    """Notes in `needs` how much each variable's last digit matters, back from the outputs."""

    def add(atoms: Iterable[Any], levels: Iterable[int]) -> None:
        for atom, level in zip(atoms, levels, strict=False):
            if isinstance(atom, Var):
                needs[atom] = max(needs.get(atom, _LOST), level)

    add(code.outputs, of_outputs)
    for eqn in reversed(code.eqns):
        results = [needs.setdefault(var, _LOST) for var in eqn.outvars]
        need = max(results, default=_EXACT)
        if is_call(eqn):
            body = body_of(eqn).code
            _spread_needs(body, results, needs)
            add(eqn.invars, (needs.get(var, _LOST) for var in body.inputs))
        elif eqn.primitive is repeat_p:
            body = body_of(eqn).code
            _spread_needs(body, [_EXACT] * len(body.outputs), needs)
            add(eqn.invars, repeat(_EXACT))
        elif eqn.primitive in _APPROXIMATE:
            add(eqn.invars, [_LOST if need in (_LOST, _SUMMED) else _BLURRED])
        elif dimension_numbers(eqn):
            add(eqn.invars, repeat(_SUMMED if need else _LOST))
        else:
            passes_on = eqn.primitive in _CONTINUOUS and need != _BLURRED
            add(eqn.invars, repeat(need if passes_on else _EXACT))
