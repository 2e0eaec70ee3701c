"""Follows NaN and infinity through a jaxpr: where they may be, and where a gradient would miss one.

Both analyses enter inner jaxprs, and read one that is called many times only once for each case.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var, primitives

from onnx2jax.jax_support.compat import primitive_of
from onnx2jax.jax_support.equations import (
    CALLS,
    inner_jaxprs,
    operands_of,
    result_type,
    shapes_of,
    variables,
)
from onnx2jax.jax_support.kernel import kernel_p
from onnx2jax.transforms.jaxprs import Closure, Code, is_inexact

_KEEPING = {"abs", "add", "convert_element_type", "mul", "neg", "sqrt", "square", "sub"}
"""Elementwise primitives whose result is not finite wherever an operand is not."""

_PASSING_NAMES = """
    broadcast_in_dim concatenate conv_general_dilated div dot_general dynamic_slice
    dynamic_update_slice gather materialized max min pad reduce_max reduce_sum reshape rev select_n
    slice split squeeze stack transpose unstack
"""
_PASSING = _KEEPING | set(_PASSING_NAMES.split())
"""An entry that is not finite has a slope only towards results that are not finite either."""

_CURVED_NAMES = "cos erf exp expm1 log log1p logistic rsqrt sin sqrt square stop_gradient tanh"
_CURVED = set(_CURVED_NAMES.split())
"""At an entry that is not finite, the slope is 0 or not finite."""

_FACTOR_STEPS = 12
"""How many equations may lie between a value and the factor that normalises it."""

_LIKE_THEIR_BODIES = (*CALLS, primitives.remat_p, primitives.cond_p, primitives.scan_p)
"""The primitives whose derivative is that of the jaxprs which they hold."""

Axes = tuple[int | None, ...]
Source = tuple[Any, Axes, bool]
"""A value that a factor comes from, the factor's axis for each of its own unless that is summed,
and whether a 0 in the value makes the factor 0 or NaN."""


def data_in(code: Code) -> set[Var]:
    """The variables that depend on the code's inputs. Unlike weights, they may not be finite."""
    data = set(code.inputs)

    def spread(code: Code) -> None:
        for eqn in code.eqns:
            if data.isdisjoint(variables(eqn.invars)):
                continue
            data.update(eqn.outvars)
            for jaxpr in inner_jaxprs(eqn):
                inner, count = Closure.of(jaxpr).code, len(data)
                # What a loop carries may come from any of its operands.
                is_loop = eqn.primitive in (primitives.scan_p, primitives.while_p)
                carried = {atom.aval for atom in inner.outputs if is_loop}
                for var, atom in operands_of(eqn, jaxpr).items():
                    if var.aval in carried or (isinstance(atom, Var) and atom in data):
                        data.add(var)
                if len(data) > count:
                    spread(inner)

    spread(code)
    return data


def telling_in(code: Code) -> set[Var]:
    """The variables whose cotangent is 0 or not finite wherever their own value is not finite.

    Such are those that reach the results only through a softmax or a normalisation.
    """
    search = _Search()
    search.silent_inputs(code, [True] * len(code.outputs))
    return search.seen - search.silent


@dataclass
class _Search:
    """Goes back from the results, and collects the variables that may be silent: not telling."""

    seen: set[Var] = field(default_factory=set)
    silent: set[Var] = field(default_factory=set)
    _known: dict[Any, list[bool]] = field(default_factory=dict)

    def silent_inputs(self, code: Code, outputs: Sequence[bool]) -> list[bool]:
        """Which inputs may be silent, if those outputs may."""
        producers = {var: eqn for eqn in code.eqns for var in eqn.outvars}
        silent = set(_chosen(code.outputs, outputs))
        for eqn in reversed(code.eqns):
            results = [var in silent for var in eqn.outvars]
            if jaxprs := inner_jaxprs(eqn):
                silent.update(*(self._silent_operands(eqn, jaxpr, results) for jaxpr in jaxprs))
            else:
                silent.update(_chosen(eqn.invars, _are_silent(eqn, any(results), producers)))
        self.seen.update(producers)
        self.silent |= silent
        return [var in silent for var in code.inputs]

    def _silent_operands(self, eqn: JaxprEqn, jaxpr: Any, results: list[bool]) -> Iterable[Var]:
        code, operands = Closure.of(jaxpr).code, operands_of(eqn, jaxpr)

        def inputs(outputs: Sequence[bool]) -> list[bool]:
            if (key := (id(jaxpr), *outputs)) not in self._known:
                self._known[key] = self.silent_inputs(code, outputs)
            return self._known[key]

        is_idle = eqn.params.get("length") == 0  # Such a scan gives its operands back.
        if primitive_of(eqn) not in _LIKE_THEIR_BODIES or not operands or is_idle:
            inputs([True] * len(code.outputs))
            return variables(eqn.invars)
        while eqn.primitive is primitives.scan_p:  # An input may be an output of the trip before.
            carried = {_kind(var) for var in _chosen(code.inputs, inputs(results))}
            pairs = zip(code.outputs, results, strict=True)
            if results == (results := [is_so or _kind(x) in carried for x, is_so in pairs]):
                break
        return _chosen(list(operands.values()), inputs(results))


def _kind(atom: Any) -> Any:
    return atom.aval.shape, atom.aval.dtype


def _chosen(atoms: Sequence[Any], flags: Sequence[bool]) -> Iterator[Var]:
    """The variables that have a flag and can have a cotangent."""
    pairs = zip(atoms, flags, strict=True)
    return (x for x, flag in pairs if flag and isinstance(x, Var) and is_inexact(x.aval))


def _are_silent(eqn: JaxprEqn, is_silent: bool, producers: Mapping[Var, JaxprEqn]) -> list[bool]:
    """For each operand, whether this use may make it silent, given whether a result may be."""
    name, count = eqn.primitive.name, len(eqn.invars)
    has_slope = any(is_inexact(var.aval) for var in eqn.outvars)
    if not has_slope or name in _CURVED or _exponent(eqn) not in (None, 1):
        return [False] * count
    if eqn.primitive is kernel_p:
        kernel = eqn.params["call"].kernel
        name = "dot_general" if kernel.is_bilinear else kernel.name
    if name not in _PASSING or _saturates(eqn):
        return [True] * count
    if is_silent and name == "mul":
        a, b = eqn.invars
        return [not _follows(b, a, True, producers), not _follows(a, b, True, producers)]
    if is_silent and name == "div":
        return [not _follows(eqn.invars[1], eqn.invars[0], False, producers), False]
    return [is_silent] * count


def _exponent(eqn: JaxprEqn) -> Any:
    """The exponent of a power, if it is a finite constant."""
    if eqn.primitive is lax.pow_p and isinstance(exponent := eqn.invars[1], Literal):
        return exponent.val if abs(exponent.val) < float("inf") else None
    return eqn.params["y"] if eqn.primitive is lax.integer_pow_p else None


def _saturates(eqn: JaxprEqn) -> bool:
    """Whether the result's type may have no NaN, as integers and the narrowest floats do not."""
    return not is_inexact(result_type(eqn)) or result_type(eqn).dtype.itemsize < 2


def _follows(factor: Any, x: Any, may_vanish: bool, producers: Mapping[Var, JaxprEqn]) -> bool:
    """Whether `factor` is not finite wherever `x` is not. If it `may_vanish`, 0 counts too."""
    level: list[Source] = [(factor, tuple(range(factor.aval.ndim)), may_vanish)]
    for _ in range(_FACTOR_STEPS):
        found = {source for source in level if isinstance(source[0], Var)}
        for var, axes, _ in found:
            is_aligned = all(axis in (own, None) for own, axis in enumerate(axes))
            if is_aligned and isinstance(x, Var) and _is_same(var, x, producers):
                return True
        level = [s for v, a, z in found if v in producers for s in _sources(producers[v], a, z)]
    return False


def _sources(eqn: JaxprEqn, axes: Axes, may_vanish: bool) -> list[Source]:
    """The operands that make the result not finite, or 0 if it `may_vanish`, unless they are."""
    name, exponent = eqn.primitive.name, _exponent(eqn) or 0
    if _saturates(eqn) or 0 in shapes_of(eqn.outvars)[0]:
        return []
    if name == "broadcast_in_dim":
        kept = tuple(axes[axis] for axis in eqn.params["broadcast_dimensions"])
        return [(eqn.invars[0], kept, may_vanish)]
    if name == "reshape" and eqn.params["dimensions"] is None:
        return _reshaped(eqn, axes, may_vanish)
    if name == "reduce_sum":
        others, rank = iter(axes), len(axes) + len(eqn.params["axes"])
        every = tuple(None if a in eqn.params["axes"] else next(others) for a in range(rank))
        return [(eqn.invars[0], every, False)]
    is_inverse = name in ("rsqrt", "div") or exponent < 0
    if name in _KEEPING or exponent > 0 or (is_inverse and may_vanish):
        operands = eqn.invars
    else:
        operands = eqn.invars[: name == "div"]
    keeps_zero = may_vanish and name in ("mul", "convert_element_type")
    pairs = zip(operands, shapes_of(operands), strict=True)
    return [(x, axes if shape else (), keeps_zero) for x, shape in pairs]


def _reshaped(eqn: JaxprEqn, axes: Axes, may_vanish: bool) -> list[Source]:
    """`_sources` for a reshape that only adds or drops axes of size 1, as `keepdims` does."""
    old, new = shapes_of([eqn.invars[0], *eqn.outvars])
    if [n for n in old if n != 1] != [n for n in new if n != 1]:
        return []
    kept = (axis for axis, n in zip(axes, new, strict=True) if n != 1)
    return [(eqn.invars[0], tuple(None if n == 1 else next(kept) for n in old), may_vanish)]


def _is_same(a: Var, b: Var, producers: Mapping[Var, JaxprEqn]) -> bool:
    """Whether two variables are one, or the same difference, as `x - mean` is written twice."""
    eqns = [producers.get(a), producers.get(b)]
    terms = [variables(eqn.invars) for eqn in eqns if eqn and eqn.primitive is lax.sub_p]
    return a is b or (list(map(len, terms)) == [2, 2] and terms[0] == terms[1])
