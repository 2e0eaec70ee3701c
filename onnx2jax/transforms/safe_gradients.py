"""Derivatives in which zero times anything is zero.

The chain rule multiplies a tangent by a slope. Where a value is not selected, the tangent is zero
but the slope may be infinite or NaN. So the function is linearised, and in its linear part every
product is replaced by one that zero absorbs. Nothing changes where both factors are finite.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.extend.core import JaxprEqn, Literal, Var, primitives

from onnx2jax.jax_support.absorbing import absorbing_divide, absorbing_multiply
from onnx2jax.jax_support.expansion import jvp_of_some
from onnx2jax.jax_support.kernel import dimension_numbers, kernel_p
from onnx2jax.jax_support.linear_choice import linear_choice
from onnx2jax.jax_support.settings import Settings
from onnx2jax.transforms.jaxprs import (
    WRAPPERS,
    Closure,
    Code,
    Rules,
    bind,
    bind_inner,
    inner_code,
    inner_eqns,
    result_type,
    rewrap,
    trace,
)


def guarded(function: Closure, rules: Rules, *args: Any, whole: Code | None = None) -> Any:
    """`function(*args, rules=rules)`, with such derivatives in every mode and to every order.

    The function may be a piece of the `whole`.
    """
    # jit drops an argument that nothing reads, unless a custom_jvp takes it.
    function, given = function.without_unread(*args)
    code, count, settings = function.code, len(function.captured), Settings.current()
    floats = [i for i, atom in enumerate(code.outputs) if _is_inexact(atom.aval)]

    def run(rules: Rules, leaves: Sequence[Any]) -> list[Array]:
        results = Closure(leaves[:count], code)(*leaves[count:], rules=rules)
        return list(map(jnp.asarray, jax.tree.leaves(results)))

    def linearize(moving: Sequence[int], captured: list[Any], args: list[Any]) -> Any:
        leaves, careful = [*captured, *args], {**rules, **_careful_rules(whole or code)}

        def of_moving(*moved: Array) -> tuple[list[Array], list[Array]]:
            given = dict(enumerate(leaves)) | dict(zip(moving, moved, strict=True))
            results = run(careful, list(given.values()))
            return [results[i] for i in floats], results

        moved = [leaves[i] for i in moving]
        _, linear, results = jax.linearize(of_moving, *moved, has_aux=True)
        return results, trace(linear, *moved)

    @settings.restored()
    def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Array], list[Any]]:
        moving = {i: t for i, t in enumerate(tangents) if _moves(t)}
        inputs = list(primals[count:])
        first_order = trace(partial(linearize, list(moving), list(primals[:count])), inputs)
        results, linear = guarded(first_order, {}, inputs)
        slopes = dict(zip(floats, linear(*moving.values(), rules=_ABSORBING), strict=True))
        zeros = partial(zero_from_primal, symbolic_zeros=True)
        return results, [slopes[i] if i in slopes else zeros(y) for i, y in enumerate(results)]

    call = jax.custom_jvp(settings.restored()(lambda *leaves: run(rules, leaves)))
    call.defjvp(jvp, symbolic_zeros=True)
    return jax.tree.unflatten(code.structure, call(*function.captured, *given))


def _is_inexact(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def _moves(tangent: Any) -> bool:
    return not isinstance(tangent, SymbolicZero) and _is_inexact(tangent)


def _absorbing(operation: Callable[[Array, Array], Array], eqn: JaxprEqn, a: Any, b: Any) -> Array:
    is_harmless = any(isinstance(x, Literal) and 0 < abs(x.val) < float("inf") for x in eqn.invars)
    is_uniform = jnp.result_type(a) == jnp.result_type(b) == result_type(eqn).dtype
    if is_harmless or not is_uniform or not _is_inexact(result_type(eqn)):
        return bind(eqn, a, b)
    return operation(a, b)


def _linear_cond(eqn: JaxprEqn, index: Array, *args: Array) -> list[Array]:
    if "branches_platforms" in eqn.params:  # No index of a platform is ever batched.
        return bind_inner(eqn, (index, *args), _ABSORBING)
    branches = [partial(Closure.of(code), rules=_ABSORBING) for code in eqn.params["branches"]]
    return linear_choice(index, branches, *args)


_ABSORBING: Rules = {
    primitives.cond_p: _linear_cond,
    primitives.mul_p: partial(_absorbing, absorbing_multiply),
    primitives.div_p: partial(_absorbing, absorbing_divide),
}

# Whether a value may not be finite: it is a weight, or it comes from an input.
_WEIGHT, _DATA = range(2)


def _careful_rules(code: Code) -> Rules:
    """For the primitives whose slope is a sum, or itself a product with zero."""
    risks = dict.fromkeys(code.inputs, _DATA)
    _spread_risks(code, risks)

    def product(eqn: JaxprEqn, *args: Array) -> Any:
        is_guarded = eqn.primitive is kernel_p and eqn.params["call"].kernel.guards_first
        factors = list(enumerate(eqn.invars[:2]))[is_guarded:]
        risky = {i for i, x in factors if isinstance(x, Var) and risks.get(x, 0) >= _DATA}
        is_bilinear = eqn.primitive is not kernel_p or eqn.params["call"].kernel.is_bilinear
        if risky and is_bilinear and _is_inexact(result_type(eqn)):
            return _guarded_product(eqn, risky, args)
        return bind(eqn, *args)

    products = primitives.dot_general_p, primitives.conv_general_dilated_p, kernel_p
    rules: Rules = dict.fromkeys(products, product)
    eqns = (inner for eqn in code.eqns for inner in (eqn, *inner_eqns(eqn)))
    wrappers = {eqn.primitive for eqn in eqns if eqn.primitive.name in WRAPPERS}
    return {
        **rules,
        **dict.fromkeys(wrappers, partial(rewrap, lambda body, *args: guarded(body, {}, *args))),
        primitives.custom_vjp_call_p: _custom_vjp,  # type: ignore[dict-item]
        primitives.pow_p: _power,
    }


def _custom_vjp(eqn: JaxprEqn, *args: Array) -> Any:
    """The user's backward function runs only later, so it gets its absorbing products here."""
    function = jax.custom_vjp(lambda *args: bind(eqn, *args))
    function.defvjp(
        lambda *args: jax.vjp(partial(bind, eqn), *args),
        lambda pull_back, cotangents: trace(pull_back, cotangents)(cotangents, rules=_ABSORBING),
    )
    return function(*args)


def _spread_risks(code: Code, risks: dict[Var, int]) -> None:
    def risk_of(atom: Any) -> int:
        return risks.get(atom, _WEIGHT) if isinstance(atom, Var) else _WEIGHT

    for eqn in code.eqns:
        risk = max(map(risk_of, eqn.invars), default=_WEIGHT)
        for inner in inner_code(eqn):
            # What a loop carries may come from any of its operands.
            is_loop = eqn.primitive in (primitives.scan_p, primitives.while_p)
            carried = {atom.aval for atom in inner.outputs if is_loop}
            for var, atom in zip(inner.inputs[::-1], eqn.invars[::-1], strict=False):
                risks[var] = max(risk_of(var), risk if var.aval in carried else risk_of(atom))
            _spread_risks(inner, risks)
            risk = max([risk, *map(risk_of, inner.outputs)])
        risks.update(dict.fromkeys(eqn.outvars, risk))


def _guarded_product(eqn: JaxprEqn, risky: set[int], args: Sequence[Array]) -> Any:
    """An entry that is not finite spoils the other factor's slope only if its result is used."""
    product = partial(bind, eqn)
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
            slope = jvp_of_some(product, finite, {1 - side: moving.pop(1 - side)})[1]
            slopes.append(jax.tree.map(partial(_spoilt, eqn, side, primals[side]), y, slope))
        slopes += [jvp_of_some(product, primals, moving)[1]] if moving else []
        return y, jax.tree.map(lambda *terms: reduce(lax.add, terms), *slopes)

    return guarded_product(*args)


def _finite(x: Array) -> Array:
    return jnp.where(jnp.isfinite(x), x, 0)


def _spoilt(eqn: JaxprEqn, side: int, x: Array, y: Array, slope: Array) -> Array:
    """NaN wherever an entry of the factor `x` that is not finite reaches the result `y`."""
    if numbers := dimension_numbers(eqn):  # This spares the backward pass all of `y`.
        summed, batch = (axes[side] for axes in numbers)
        free = [axis for axis in range(x.ndim) if axis not in (*summed, *batch)]
        rows = (x * 0).transpose(*batch, *free, *summed).sum(range(x.ndim - len(summed), x.ndim))
        start = len(batch) if side else rows.ndim
        y = lax.expand_dims(rows, range(start, start + y.ndim - rows.ndim))
    return absorbing_multiply(slope, jnp.where(jnp.isfinite(y), 1, jnp.nan).astype(slope.dtype))


def _power(eqn: JaxprEqn, x: Array, exponent: Array) -> Array:
    """The slope of `x ** 0` is `0 * x ** -1`, which is no number at 0."""
    return bind(eqn, jnp.where((x == 0) & (exponent == 0), 1, x), exponent)
