"""Computes each size, index and mask once, however many equations ask for it.

XLA would do so too, but only after each copy had been replayed several times and lowered.
"""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, Var

from onnx2jax.transforms.jaxprs import Closure, is_inexact


def with_shared_indices(function: Closure) -> Closure:
    """The function without the equations that repeat an earlier one, and give no floats."""
    first_of: dict[Hashable, Any] = {}
    same_as: dict[Var, Var] = {}

    def renamed(atoms: Any) -> list[Any]:
        return [x if isinstance(x, Literal) else same_as.get(x, x) for x in atoms]

    eqns = []
    for eqn in function.code.eqns:
        operands, first = renamed(eqn.invars), eqn
        if not (eqn.effects or any(map(_may_be_inexact, eqn.outvars))):
            key = eqn.primitive, *eqn.params.items(), *map(_identity, operands)
            first = first_of.setdefault(key, eqn)
        if first is eqn:
            eqns.append(eqn if operands == eqn.invars else eqn.replace(invars=operands))
        else:
            same_as.update(zip(eqn.outvars, first.outvars, strict=True))
    code = replace(function.code, eqns=eqns, outputs=renamed(function.code.outputs))
    return Closure(function.captured, code)


def _may_be_inexact(var: Var) -> bool:
    return not isinstance(var.aval, jax.core.ShapedArray) or is_inexact(var.aval)


def _identity(atom: Any) -> Hashable:
    return (atom.aval, np.asarray(atom.val).tobytes()) if isinstance(atom, Literal) else atom
