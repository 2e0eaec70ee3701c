"""Follows 64-bit integers through the equations that only move them, to where they came from."""

from collections.abc import Hashable, Sequence
from enum import Enum
from functools import partial
from typing import Any

import numpy as np
from jax.extend.core import Literal

from onnx2jax.jax_support.equations import inner_jaxprs, is_call, operands_of, repeat_p
from onnx2jax.transforms.jaxprs import Closure, Code, body_of

Source = Enum("Source", ["SMALL", "LARGE", "UNKNOWN"])
"""Where a value came from: one that fits 32 bits, a constant that does not, or anything else."""

Sources = frozenset[Hashable]
"""All that a value may have come from: `Source`s and the labels of inputs."""

_SMALL, _LARGE, _UNKNOWN = (frozenset([source]) for source in Source)
_POSITIONS = {"argmax", "argmin", "iota"}
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge", "sub"}
_MOVE_FIRST = {"dynamic_slice", "gather"}
_MOVE_ALL = """broadcast_in_dim concatenate convert_element_type copy max min pad reduce_max
    reduce_min reshape rev select_n slice split squeeze stack stop_gradient tile transpose unstack
""".split()  # noqa: SIM905

SENTINEL = 2**62
"""A constant of this size or more means "no limit", and is no value that an input could have."""


def follow(code: Code, labels: Sequence[Hashable]) -> tuple[list[bool], set[Hashable]]:
    """Which results fit 32 bits, and the labels of the inputs that meet a larger constant.

    `labels` name the first inputs. An input of no interest has `None`.
    """
    compared: set[Hashable] = set()
    pairs = zip(code.inputs, labels, strict=False)
    given = {var: frozenset([label]) for var, label in pairs if label is not None}
    results = _follow(code, given, compared)
    unfit = {Source.LARGE, Source.UNKNOWN}
    return [unfit.isdisjoint(x) for x in results], compared.difference(Source)


def _follow(code: Code, found: dict[Any, Sources], compared: set[Hashable]) -> list[Sources]:
    def sources(atom: Any) -> Sources:
        if not isinstance(atom, Literal) and atom in found:
            return found[atom]
        dtype = getattr(atom.aval, "dtype", None)
        if not isinstance(dtype, np.dtype) or dtype.kind not in "biu":
            return _UNKNOWN
        if np.can_cast(dtype, np.int32):
            return _SMALL
        value = atom.val if isinstance(atom, Literal) else code.known.get(atom)
        return _UNKNOWN if value is None else _of_constant(np.asarray(value))

    for eqn in code.eqns:
        name = eqn.primitive.name
        if name in _POSITIONS:
            found[eqn.outvars[0]] = _SMALL
        elif name in _COMPARISONS:
            for one, other in (eqn.invars, eqn.invars[::-1]):
                compared.update(sources(one) if Source.LARGE in sources(other) else ())
        elif name in _MOVE_FIRST or name in _MOVE_ALL:
            moved = eqn.invars[:1] if name in _MOVE_FIRST else eqn.invars
            found.update(dict.fromkeys(eqn.outvars, frozenset().union(*map(sources, moved))))
        if eqn.primitive is repeat_p:
            trip = partial(_of_call, body_of(eqn).code, compared)
            results = eqn.params["trips"].unrolled(trip, *map(sources, eqn.invars))
            found.update(zip(eqn.outvars, results, strict=True))
            continue
        for jaxpr in inner_jaxprs(eqn):
            given = {var: sources(atom) for var, atom in operands_of(eqn, jaxpr).items()}
            results = _follow(Closure.of(jaxpr).code, given, compared)
            found.update(zip(eqn.outvars, results, strict=True) if is_call(eqn) else ())
    return list(map(sources, code.outputs))


def _of_call(code: Code, compared: set[Hashable], *args: Sources) -> list[Sources]:
    return _follow(code, dict(zip(code.inputs, args, strict=True)), compared)


def _of_constant(x: np.ndarray) -> Sources:
    is_large = x.astype(np.int32) != x
    if not is_large.any():
        return _SMALL
    return _LARGE if (np.abs(x[is_large].astype(float)) < SENTINEL).any() else _UNKNOWN
