"""Splits traced code into parts that share no value, and tells which parts are alike."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

from onnx2jax.jax_support.equations import variables
from onnx2jax.transforms.jaxprs import Closure, Code

_MAX_COMPARED = 1024  # Larger constants are alike only if they are one object.


def part_of(code: Code, eqns: Sequence[Any], outputs: Sequence[Any]) -> Code:
    """Some equations of `code`, from the inputs that they read to a list of `outputs`."""
    read = dict.fromkeys(variables([*(x for eqn in eqns for x in eqn.invars), *outputs]))
    made = {var for eqn in eqns for var in eqn.outvars}
    known = {var: code.known[var] for var in read if var in code.known}
    inputs = [var for var in read if var not in made and var not in known]
    structure = jax.tree.structure([0] * len(outputs))
    return replace(
        code, known=known, inputs=inputs, eqns=eqns, outputs=outputs, structure=structure
    )


def separate_parts(code: Code) -> list[Code]:
    """The smallest parts that have nothing in common but constants, and give all the outputs."""
    leaders: dict[int, int] = {}

    def leader(atom: Any) -> int:
        key = id(atom)
        while (above := leaders.get(key, key)) != key:
            leaders[key], key = leaders.get(above, above), above
        return key

    for eqn in code.eqns:
        for var in variables([*eqn.invars, *eqn.outvars]):
            if var not in code.known:
                leaders[leader(var)] = leader(eqn.outvars[0])
    eqns, outputs = defaultdict(list), defaultdict(list)
    for eqn in code.eqns:
        eqns[leader(eqn.outvars[0])].append(eqn)
    for atom in code.outputs:
        outputs[leader(atom)].append(atom)
    return [part_of(code, eqns[key], atoms) for key, atoms in outputs.items()]


def signature(code: Code) -> Hashable:
    """Equal for two parts only if they compute the same function of their inputs."""
    made = (var for eqn in code.eqns for var in eqn.outvars)
    numbers = {var: number for number, var in enumerate([*code.inputs, *made])}

    def name(atom: Any) -> Hashable:
        if isinstance(atom, Var) and atom in numbers:
            return numbers[atom], atom.aval
        x = code.known[atom] if isinstance(atom, Var) else atom.val
        return np.asarray(x).tobytes() if np.size(x) <= _MAX_COMPARED else id(x), atom.aval

    def step(eqn: JaxprEqn) -> Hashable:
        return eqn.primitive, *map(_by_value, eqn.params.items()), *map(name, eqn.invars)

    return tuple(map(step, code.eqns)), tuple(map(name, code.outputs))


def _by_value(param: Any) -> Hashable:
    """An equation's parameter, with the signature in place of each jaxpr."""
    if type(param) is tuple:
        return tuple(map(_by_value, param))
    return signature(Closure.of(param).code) if isinstance(param, Jaxpr | ClosedJaxpr) else param
