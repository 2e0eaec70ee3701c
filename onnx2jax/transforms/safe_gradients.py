"""Derivatives in which zero times anything is zero.

The chain rule multiplies a tangent by a slope. Where a value is not selected, the tangent is zero
but the slope may be infinite or NaN. So the function is linearised, and in its linear part every
product is replaced by one that zero absorbs. Nothing changes where both factors are finite.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.extend.core import JaxprEqn, Literal, Var, primitives

from onnx2jax.jax_support.absorbing import absorbing_divide, absorbing_multiply
from onnx2jax.jax_support.compat import SCAN_KEEPS_DERIVATIVES
from onnx2jax.jax_support.equations import bind, result_type
from onnx2jax.jax_support.expansion import jvp_of_some
from onnx2jax.jax_support.kernel import dimension_numbers, kernel_p
from onnx2jax.jax_support.lasting import lasting
from onnx2jax.jax_support.linear_choice import linear_choice
from onnx2jax.jax_support.settings import Settings
from onnx2jax.transforms.division import true_divide_p
from onnx2jax.transforms.jaxprs import (
    Closure,
    Code,
    Rules,
    bind_inner,
    bind_through,
    is_inexact,
    linearized,
    through_custom_vjp,
    trace,
    with_rules,
)
from onnx2jax.transforms.non_finite import data_in, telling_in
from onnx2jax.transforms.softmax import with_softmax_slopes


def guarded(function: Closure, rules: Rules, *args: Any, whole: Code | None = None) -> Any:
    """`function(*args, rules=rules)`, with safe derivatives in every mode and to every order.

    If the function is a piece of a `whole`, the inputs of the whole tell data from weights.
    """
    # jit drops an argument that nothing reads, unless a custom_jvp takes it.
    function, given = function.without_unread(*args)
    code, count, settings = function.code, len(function.captured), Settings.current()

    def run(code: Code, rules: Rules, *leaves: Any) -> list[Array]:
        results = Closure(leaves[:count], code)(*leaves[count:], rules=rules)
        return list(map(jnp.asarray, jax.tree.leaves(results)))

    @settings.restored()
    def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Array], list[Any]]:
        moving = {i: t for i, t in enumerate(tangents) if _moves(t)}
        derived, finite = with_softmax_slopes(code)
        careful = partial(run, derived, _careful_rules(whole or code, finite, rules))
        captured, inputs = primals[:count], primals[count:]
        first_order = trace(partial(linearized, careful, list(moving), *captured), *inputs)
        results, linear = guarded(first_order, {}, *inputs)
        slopes = linear(moving, rules=_ABSORBING)
        zeros = partial(zero_from_primal, symbolic_zeros=True)
        return results, [slopes[i] if i in slopes else zeros(y) for i, y in enumerate(results)]

    call = jax.custom_jvp(settings.restored()(lambda *leaves: run(code, rules, *leaves)))
    call.defjvp(jvp, symbolic_zeros=True)
    return jax.tree.unflatten(code.structure, call(*function.captured, *given))


def _moves(tangent: Any) -> bool:
    return not isinstance(tangent, SymbolicZero) and is_inexact(tangent)


def _absorbing(operation: Callable[[Array, Array], Array], eqn: JaxprEqn, a: Any, b: Any) -> Array:
    """`operation(a, b)` in place of the equation, unless a literal factor makes that needless."""
    is_harmless = any(isinstance(x, Literal) and 0 < abs(x.val) < float("inf") for x in eqn.invars)
    is_uniform = jnp.result_type(a) == jnp.result_type(b) == result_type(eqn).dtype
    if is_harmless or not is_uniform or not is_inexact(result_type(eqn)):
        return bind(eqn, a, b)
    return operation(a, b)


def _linear_cond(eqn: JaxprEqn, index: Array, *args: Array) -> list[Array]:
    if "branches_platforms" in eqn.params:  # No index of a platform is ever batched.
        return bind_inner(_ABSORBING, eqn, index, *args)
    branches = [partial(Closure.of(code), rules=_ABSORBING) for code in eqn.params["branches"]]
    return linear_choice(index, branches, *args)


_ABSORBING: Rules = {
    primitives.cond_p: _linear_cond,
    primitives.mul_p: partial(_absorbing, absorbing_multiply),
    primitives.div_p: partial(_absorbing, absorbing_divide),
    true_divide_p: partial(_absorbing, absorbing_divide),
    primitives.remat_p: bind,  # Its body is guarded, and also computes values again.
}
"""The rules for the linear part."""

_ANALYSED: WeakKeyDictionary[Code, tuple[set[Var], set[Var]]] = WeakKeyDictionary()
"""Every piece of a function asks about the whole."""


def _careful_rules(code: Code, finite: set[Var], rules: Rules) -> Rules:
    """`rules`, and more for the slopes that `_ABSORBING` alone would not keep from being NaN."""
    if code not in _ANALYSED:
        _ANALYSED[code] = data_in(code), telling_in(code)
    data, telling = _ANALYSED[code]
    doubtful = data - finite if finite else data

    def product(eqn: JaxprEqn, *args: Array) -> Any:
        is_guarded = eqn.primitive is kernel_p and eqn.params["call"].kernel.guards_first
        factors = list(enumerate(eqn.invars[:2]))[is_guarded:]
        risky = tuple(i for i, x in factors if isinstance(x, Var) and x in doubtful)
        is_bilinear = eqn.primitive is not kernel_p or eqn.params["call"].kernel.is_bilinear
        if risky and is_bilinear and is_inexact(result_type(eqn)):
            kind = _Product(eqn, (eqn.primitive, *eqn.params.items()))
            with eqn.ctx.manager:
                return _guarded_product(kind, risky, eqn.outvars[0] in telling, *args)
        return bind(eqn, *args)

    products = primitives.dot_general_p, primitives.conv_general_dilated_p, kernel_p
    careful: Rules = {
        **rules,
        **dict.fromkeys(products, product),
        primitives.pow_p: _power,
        primitives.remat_p: partial(bind_through, lambda body, *xs: guarded(body, rules, *xs)),
        # JAX does not differentiate these two bodies, and runs a backward pass only later.
        primitives.custom_jvp_call_p: partial(bind_inner, rules),
        primitives.custom_vjp_call_p: partial(
            through_custom_vjp, with_rules(rules), backward=with_rules(_ABSORBING)
        ),
    }
    if SCAN_KEEPS_DERIVATIVES:
        return careful

    def custom(eqn: JaxprEqn, *args: Array) -> list[Array]:
        return lasting(partial(bind_inner, rules, eqn), *args)

    in_scan = {**careful, primitives.custom_jvp_call_p: custom}
    return {**careful, primitives.scan_p: partial(bind_inner, in_scan)}


@dataclass(frozen=True)
class _Product:
    """An equation that equals those which do the same, so that `jax.jit` traces one for all."""

    eqn: JaxprEqn = field(compare=False)
    key: Hashable


@partial(jax.jit, static_argnums=(0, 1, 2))
def _guarded_product(kind: _Product, risky: Sequence[int], is_telling: bool, *args: Array) -> Any:
    """A product where NaN or infinity in a `risky` factor spoils only slopes of used results.

    The slopes leave such entries out. Unless the result `is_telling`, they are then spoilt again.
    """
    eqn, product = kind.eqn, partial(bind, kind.eqn)
    guarded_product = jax.custom_jvp(product)

    @partial(guarded_product.defjvp, symbolic_zeros=True)
    def _(primals: Sequence[Array], tangents: Sequence[Any]) -> Any:
        moving = {i: t for i, t in enumerate(tangents) if _moves(t)}
        cleaned = [i for i in risky if 1 - i in moving]
        if not cleaned:
            return jvp_of_some(product, primals, moving)
        y, slopes = guarded_product(*primals), []
        for side in cleaned:
            finite = [_finite(x) if i == side else x for i, x in enumerate(primals)]
            slope = _slope(eqn, finite, {1 - side: moving.pop(1 - side)})
            spoilt = partial(_spoilt, eqn, side, primals[side])
            slopes.append(slope if is_telling else jax.tree.map(spoilt, y, slope))
        slopes += [_slope(eqn, primals, moving)] if moving else []
        return y, jax.tree.map(lambda *terms: reduce(lax.add, terms), *slopes)

    return guarded_product(*args)


def _slope(eqn: JaxprEqn, factors: Sequence[Array], tangents: dict[int, Array]) -> Any:
    """A product's tangent, for that of one factor."""
    if eqn.primitive is kernel_p:  # It may have another form for derivatives.
        return jvp_of_some(partial(bind, eqn), factors, tangents)[1]
    return bind(eqn, *(tangents.get(i, x) for i, x in enumerate(factors)))


def _finite(x: Array) -> Array:
    return jnp.where(jnp.isfinite(x), x, 0)


def _spoilt(eqn: JaxprEqn, side: int, x: Array, y: Array, slope: Array) -> Array:
    """`slope`, times NaN wherever an entry of `x` that is not finite reaches the result `y`."""
    if numbers := dimension_numbers(eqn):  # This spares the backward pass all of `y`.
        summed, batch = (axes[side] for axes in numbers)
        free = [axis for axis in range(x.ndim) if axis not in (*summed, *batch)]
        rows = (x * 0).transpose(*batch, *free, *summed).sum(range(x.ndim - len(summed), x.ndim))
        start = len(batch) if side else rows.ndim
        y = lax.expand_dims(rows, range(start, start + y.ndim - rows.ndim))
    return absorbing_multiply(slope, jnp.where(jnp.isfinite(y), jnp.ones((), slope.dtype), jnp.nan))


def _power(eqn: JaxprEqn, x: Array, exponent: Array) -> Array:
    """A power with a slope at `0 ** 0`, where JAX's own `0 * x ** -1` would be NaN."""
    return bind(eqn, jnp.where((x == 0) & (exponent == 0), 1, x), exponent)
