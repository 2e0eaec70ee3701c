"""Functions that were traced once, and can be replayed with some primitives replaced."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, Primitive, Var, primitives

from onnx2jax.jax_support import compat

Rules = Mapping[Primitive, Callable[..., Any]]
"""For a primitive, `rule(eqn, *args)` computes what `bind(eqn, *args)` would, in the same types."""

ELEMENTWISE = """
    abs absorbing_divide absorbing_multiply acos acosh add add_any and asin asinh atan atan2 atanh
    bessel_i0e bessel_i1e cbrt ceil clamp clz complex conj convert_element_type copy cos cosh
    device_put digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge gt igamma igamma_grad_a
    igammac imag integer_pow is_finite le le_to lgamma log log1p log2 logistic lt lt_to max min mul
    name ne neg nextafter not one_minus_square optimization_barrier or polygamma population_count
    pow pvary real reduce_precision regularized_incomplete_beta rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh
    true_divide xor zeta
"""
CALLS = (primitives.jit_p, primitives.closed_call_p)
CONTROL = (primitives.cond_p, primitives.scan_p, primitives.while_p)
WRAPPERS = (primitives.remat_p.name, "shard_map")


@dataclass(frozen=True, eq=False)
class Code:
    """A jaxpr, with the structure of its results."""

    known: Mapping[Var, Any]
    captured: Sequence[Var]
    inputs: Sequence[Var]
    eqns: Sequence[JaxprEqn]
    outputs: Sequence[Any]
    structure: Any

    def run(self, args: Sequence[Any], apply: Callable[..., Any]) -> list[Any]:
        """Computes each equation as `apply(eqn, *args)`. What is captured comes first in `args`."""
        env = {**self.known, **dict(zip([*self.captured, *self.inputs], args, strict=True))}

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, Literal) else env[atom]

        for eqn in self.eqns:
            origin = eqn.source_info
            names = source_info_util.current_name_stack() + origin.name_stack
            with source_info_util.user_context(origin.traceback, name_stack=names):
                results = apply(eqn, *map(read, eqn.invars))
            results = results if eqn.primitive.multiple_results else [results]
            env.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, self.outputs))

    def pruned(self) -> "Code":
        """Without the equations that no result needs."""
        needed, eqns = set(variables(self.outputs)), []
        for eqn in reversed(self.eqns):
            if eqn.effects or not needed.isdisjoint(eqn.outvars):
                needed.update(variables(eqn.invars))
                eqns.append(eqn)
        return replace(self, eqns=eqns[::-1])


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Closure:
    """A traced function. Its leaves are the traced values that it closed over."""

    captured: Sequence[Any]
    code: Code = field(metadata={"static": True})

    @classmethod
    def of(cls, closed: Any, structure: Any = None) -> "Closure":
        jaxpr, consts = compat.opened(closed)
        captured = {var: x for var, x in consts.items() if isinstance(x, jax.core.Tracer)}
        known = {var: x for var, x in consts.items() if var not in captured}
        structure = structure or jax.tree.structure([0] * len(jaxpr.outvars))
        code = Code(known, list(captured), jaxpr.invars, jaxpr.eqns, jaxpr.outvars, structure)
        return cls(list(captured.values()), code)

    @property
    def result_types(self) -> Any:
        return jax.tree.unflatten(self.code.structure, [atom.aval for atom in self.code.outputs])

    def opened(self) -> tuple["Closure", Sequence[Any]]:
        """A function that captures nothing, and what it takes first in place of that."""
        inputs = [*self.code.captured, *self.code.inputs]
        return Closure([], replace(self.code, captured=[], inputs=inputs)), self.captured

    def without_unread(self, *args: Any) -> tuple["Closure", list[Any]]:
        """A function that takes only what it reads, and those leaves of `args`."""
        code = self.code
        read = set(variables([*code.outputs, *(x for eqn in code.eqns for x in eqn.invars)]))
        captured = {v: x for v, x in zip(code.captured, self.captured, strict=True) if v in read}
        given = {v: x for v, x in zip(code.inputs, jax.tree.leaves(args), strict=True) if v in read}
        code = replace(code, captured=list(captured), inputs=list(given))
        return Closure(list(captured.values()), code), list(given.values())

    def __call__(self, *args: Any, rules: Rules | None = None) -> Any:
        def apply(eqn: JaxprEqn, *args: Any) -> Any:
            rule = (rules or {}).get(eqn.primitive)
            return rule(eqn, *args) if rule else bind_inner(eqn, args, rules or {})

        results = self.code.run([*self.captured, *jax.tree.leaves(args)], apply)
        return jax.tree.unflatten(self.code.structure, results)


def trace(function: Callable[..., Any], *args: Any) -> Closure:
    """The arguments may be arrays or their types."""
    closed, results = jax.make_jaxpr(function, return_shape=True)(*args)
    return Closure.of(closed, jax.tree.structure(results))


def bind(eqn: JaxprEqn, *args: Any, **changes: Any) -> Any:
    """Applies an equation's primitive, perhaps with other parameters."""
    with eqn.ctx.manager:
        return eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params | changes))


def variables(atoms: Iterable[Any]) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]


def result_type(eqn: JaxprEqn) -> Any:
    return eqn.outvars[0].aval


def inner_code(eqn: JaxprEqn) -> Iterator[Code]:
    """What a call, branch or loop runs."""
    for value in jax.tree.leaves(eqn.params) if eqn.primitive in (*CALLS, *CONTROL) else ():
        if compat.is_jaxpr(value):
            yield Closure.of(value).code


def bind_inner(eqn: JaxprEqn, args: Sequence[Any], rules: Rules) -> Any:
    """`bind`, with the rules for what the equation runs."""
    if not rules or not any(inner.primitive in rules for inner in inner_eqns(eqn)):
        return bind(eqn, *args)
    return bind_through(lambda body, *xs: body(*xs, rules=rules), eqn, *args)


def bind_through(run: Callable[..., Any], eqn: JaxprEqn, *args: Any) -> Any:
    """`bind`, with `run(closure, *args)` for each body of the equation. A call is inlined."""
    if eqn.primitive in CALLS:
        (body,) = filter(compat.is_jaxpr, eqn.params.values())
        return run(Closure.of(body), *args)

    def retraced(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(retraced, value))
        if not compat.is_jaxpr(value):
            return value
        return jax.make_jaxpr(lambda *xs: run(Closure.of(value), *xs))(*value.in_avals)

    return bind(eqn, *args, **{name: retraced(value) for name, value in eqn.params.items()})


def rewrap(run: Callable[..., Any], eqn: JaxprEqn, *args: Any) -> Any:
    """`bind_through` for the `WRAPPERS`, which are made anew by their public functions."""
    params, body = eqn.params, Closure.of(eqn.params["jaxpr"])
    if eqn.primitive is primitives.remat_p:
        options = {name: params[name] for name in ("policy", "prevent_cse")}
        return jax.checkpoint(lambda *xs: run(body, *xs), **options)(*args)
    options = {name: params[name] for name in ("mesh", "in_specs", "out_specs", "check_vma")}
    axes = next(value for name, value in params.items() if name.endswith("manual_axes"))
    return jax.shard_map(lambda *xs: tuple(run(body, *xs)), axis_names=axes, **options)(*args)


def inner_eqns(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """All that a call, branch or loop runs, at any depth."""
    for code in inner_code(eqn):
        for inner in code.eqns:
            yield inner
            yield from inner_eqns(inner)
