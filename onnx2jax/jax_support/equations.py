"""Reads the equations of jaxprs: what each applies, and which jaxprs it holds."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive, Var, primitives

from onnx2jax.jax_support.compat import opened, params_of

CALLS = (primitives.jit_p, primitives.closed_call_p)
"""The primitives that mean no more than their body, which may take their place."""

repeat_p = Primitive("repeat")
"""Applies its body once for each of some equal blocks. `transforms/repetition.py` has its rules."""

CONTROL = (primitives.cond_p, primitives.scan_p, primitives.while_p, repeat_p)

_ELEMENTWISE = """
    abs absorbing_divide absorbing_multiply acos acosh acospi add add_any and asin asinh asinpi atan
    atan2 atan2pi atanh atanpi bessel_i0e bessel_i1e cbrt ceil clamp clz complex conj
    convert_element_type copy cos cosh cospi device_put digamma div eq erf erf_inv erfc exp exp2
    exp2m1 expm1 floor fma fmuladd ge gt igamma igamma_grad_a igammac imag integer_pow is_finite le
    le_to lgamma log log1p log2 log2p1 logistic lt lt_to max min mul name ne neg nextafter not
    one_minus_square optimization_barrier or polygamma population_count pow pvary real
    reduce_precision regularized_incomplete_beta rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt square stop_gradient sub tan
    tanh tanpi true_divide xor zeta
"""
ELEMENTWISE = frozenset(_ELEMENTWISE.split())
"""The names of the primitives that treat each entry alone."""


def bind(eqn: JaxprEqn, *args: Any, **changes: Any) -> Any:
    """Applies an equation's primitive to `args`, with `changes` to its parameters."""
    with eqn.ctx.manager:
        return eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params | changes))


def variables(atoms: Iterable[Any]) -> list[Var]:
    """The operands or results that are not literals."""
    return [atom for atom in atoms if isinstance(atom, Var)]


def result_type(eqn: JaxprEqn) -> Any:
    return eqn.outvars[0].aval


def shapes_of(atoms: Iterable[Any]) -> list[Sequence[Any]]:
    return [getattr(atom.aval, "shape", ()) for atom in atoms]


def inner_jaxprs(eqn: JaxprEqn) -> list[Any]:
    """Every jaxpr among an equation's parameters, whatever its primitive."""
    return _jaxprs_among(params_of(eqn).values())


def _jaxprs_among(values: Iterable[Any]) -> list[Any]:
    found = []
    for value in values:
        if isinstance(value, tuple):
            found += _jaxprs_among(value)
        elif isinstance(value, (Jaxpr, ClosedJaxpr)):
            found.append(value)
        elif isinstance(value, jax.stages.Traced):
            found.append(value.jaxpr)
    return found


def all_eqns(eqns: Iterable[JaxprEqn]) -> Iterator[JaxprEqn]:
    """The equations, each followed by those inside it at any depth."""
    for eqn in eqns:
        yield eqn
        for jaxpr in inner_jaxprs(eqn):
            yield from all_eqns(jaxpr.eqns)


def is_call(eqn: JaxprEqn) -> bool:
    """Whether an equation runs one jaxpr once on its operands, as `jit` and `custom_jvp` do."""
    jaxprs = inner_jaxprs(eqn)
    if len(jaxprs) != 1 or eqn.primitive in CONTROL:
        return False
    body = opened(jaxprs[0])[0]
    takes_operands = shapes_of(body.invars) == shapes_of(eqn.invars)
    return takes_operands and shapes_of(body.outvars) == shapes_of(eqn.outvars)


def operands_of(eqn: JaxprEqn, jaxpr: Any) -> dict[Var, Any]:
    """For each input of an inner jaxpr, the operand that it comes from, if that is known."""
    operands, inputs = list(eqn.invars), opened(jaxpr)[0].invars
    if eqn.primitive is primitives.cond_p:
        del operands[0]
    elif eqn.primitive is primitives.while_p:
        split, count = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
        is_cond = jaxpr is eqn.params["cond_jaxpr"]
        del operands[slice(split, split + count) if is_cond else slice(split)]
    return dict(zip(inputs, operands, strict=True)) if len(inputs) == len(operands) else {}
