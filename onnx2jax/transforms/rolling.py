"""Lowers a repetition as a loop on a CPU, where XLA would compile each call of its body anew.

A loop can reach one of several arrays only through a branch, and what leaves a branch is a copy.
So a product with large weights is computed in the branch, and only small operands are copied.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, Var
from jax.interpreters import mlir

from onnx2jax.jax_support.compat import complete_scans
from onnx2jax.jax_support.equations import bind, is_call, repeat_p, result_type, variables
from onnx2jax.jax_support.kernel import dimension_numbers, is_barrier, kernel_p
from onnx2jax.transforms.jaxprs import Closure, Code, body_of, trace
from onnx2jax.transforms.repetition import Trips, as_calls, byte_count, dependants, piece

SMALL = 2**15
"""Copying so many bytes takes about as long as a branch does."""

FREE, SHARE = 2**17, 1 / 50
"""A trip may copy so many bytes, and this share of those that its products are worth."""

TERMS_PER_BYTE = 4
"""A product adds about so many terms in the time that a byte is copied in."""

CACHED, DECODED_SHARE = 2**18, 1 / 5
"""The code that decodes packed weights is too long to have in each branch. So they are copied, if
the copy stays in a core's cache or is at most this share of what its product is worth."""

Branch = tuple[Closure, list[Var]]
"""A product as a function of its data and of some of a trip's own operands, and those operands."""


@complete_scans()
def rolled(*operands: Array, jaxpr: Any, trips: Trips) -> list[Array]:
    """A repetition's results: from a loop, unless that would have too much to copy."""
    code = trace(partial(_flat, Closure.of(jaxpr), trips), *jaxpr.in_avals).code.pruned()
    shared, carried, own = trips.of_body(code.inputs)
    found = list(_large_products(code, own, dependants(code, [*shared, *carried])))
    stand_ins, branches = {old: new for old, new, _ in found}, {new: x for _, new, x in found}
    loop = replace(code, eqns=[stand_ins.get(eqn, eqn) for eqn in code.eqns]).pruned()
    copied, work = _read(own, loop), {stand_ins.get(eqn, eqn): _work(eqn) for eqn in code.eqns}
    cost = byte_count([*copied, *code.outputs, *code.outputs[trips.carried :]])
    if not cost <= FREE + SHARE * sum(work.values()) < math.inf:
        return as_calls(*operands, jaxpr=jaxpr, trips=trips)

    fixed, carry, rows = trips.split(operands)
    by_trip = [dict(zip(own, row, strict=True)) for row in rows]
    body = Closure([], replace(loop, inputs=[*shared, *carried, *copied]))

    def apply(trip: Array, eqn: JaxprEqn, *args: Any) -> Any:
        if eqn not in branches:
            return bind(eqn, *args)
        product, weights = branches[eqn]
        call = partial(jax.jit(product.__call__), *args)
        choices = [[row[var] for var in weights] for row in by_trip]
        if _is_packed(eqn) and byte_count(weights) <= max(CACHED, work[eqn] * DECODED_SHARE):
            return call(*lax.switch(trip, [partial(list, choice) for choice in choices]))
        results = lax.switch(trip, [partial(call, *choice) for choice in choices])
        return results if eqn.primitive.multiple_results else results[0]

    def step(carry: list[Array], xs: list[Array]) -> list[Array]:
        return body.run(partial(apply, xs[0]), *fixed, *carry, *xs[1:])

    stacks = [jnp.stack([row[var] for row in by_trip]) for var in copied]
    return trips.scanned(step, carry, [lax.iota(np.int32, trips.length), *stacks])


def _flat(body: Closure, trips: Trips, *args: Array) -> Any:
    """The body as a CPU runs it, with no calls and no barriers on a trip's own operands."""
    own = set(map(id, trips.of_body(args)[2]))

    def apply(eqn: JaxprEqn, *args: Any) -> Any:
        if is_barrier(eqn) and not own.isdisjoint(map(id, args)):
            return args
        if platforms := eqn.params.get("branches_platforms"):
            index = next(i for i, names in enumerate(platforms) if names is None or "cpu" in names)
            return Closure.of(eqn.params["branches"][index]).run(apply, *args[1:])
        return body_of(eqn).run(apply, *args) if is_call(eqn) else bind(eqn, *args)

    return body.run(apply, *args)


def _large_products(
    code: Code, own: Sequence[Var], data: set[Var]
) -> Iterator[tuple[JaxprEqn, JaxprEqn, Branch]]:
    """Each product with large `own` operands, a stand-in that reads only `data`, and its branch."""
    for eqn in filter(_work, code.eqns):
        given = list(dict.fromkeys(var for var in variables(eqn.invars) if var in data))
        product = piece(code, given, eqn.outvars).code
        if byte_count(weights := _read(own, product)) > SMALL:
            function = Closure([], replace(product, inputs=[*given, *weights]))
            yield eqn, eqn.replace(invars=[*given]), (function, weights)


def _read(inputs: Sequence[Var], code: Code) -> list[Var]:
    read = set(variables([*code.outputs, *(atom for eqn in code.eqns for atom in eqn.invars)]))
    return [var for var in inputs if var in read]


def _is_packed(eqn: JaxprEqn) -> bool:
    return eqn.primitive is kernel_p and eqn.params["call"].kernel.is_packed


def _work(eqn: JaxprEqn) -> float:
    """The bytes that could be copied in the time of a matrix product, and 0 for anything else."""
    if _is_packed(eqn):
        summed = [-1]
    elif numbers := dimension_numbers(eqn):
        summed = numbers[0][0]
    else:
        return 0
    terms = result_type(eqn).size * math.prod(eqn.invars[0].aval.shape[axis] for axis in summed)  # type: ignore[attr-defined]
    return byte_count(eqn.invars) + terms / TERMS_PER_BYTE if isinstance(terms, int) else math.inf


mlir.register_lowering(repeat_p, mlir.lower_fun(rolled, multiple_results=True), platform="cpu")
