"""A primitive that applies one jaxpr several times in turn, each time to further operands.

It is a scan over lists of arrays, which need not be stacked.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn, Var
from jax.interpreters import batching

from onnx2jax.jax_support.equations import all_eqns, repeat_p, variables
from onnx2jax.jax_support.expansion import define_by_expansion, jvp_of_some
from onnx2jax.jax_support.settings import Settings
from onnx2jax.transforms.jaxprs import Closure, Code, Replay, body_of, is_inexact, trace

SMALL_OPERANDS, SMALL_WORK = 2**18, 2**22
"""A trip with at most so many bytes of its own operands, and of values, is derived as a scan.

A scan copies both, so larger ones are better unrolled.
"""

SCOPE = "{} equal blocks"
"""What a profile shows in front of the first block's names, which stand for all the blocks."""


class Trips(NamedTuple):
    """How a repetition's operands and results are laid out.

    The body takes the shared operands, the carried ones, and those of one trip. It gives the
    carried ones and that trip's results. The primitive has those of all trips, one after another.
    """

    length: int
    shared: int
    carried: int

    def split(self, operands: Sequence[Any]) -> tuple[list[Any], list[Any], list[list[Any]]]:
        """The shared operands, the carried ones, and a list for each trip."""
        shared, carry, own = self.of_body(operands)
        return shared, carry, self.by_trip(own)

    def of_body(self, inputs: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        end = self.shared + self.carried
        return list(inputs[: self.shared]), list(inputs[self.shared : end]), list(inputs[end:])

    def by_trip(self, values: Sequence[Any]) -> list[list[Any]]:
        size = len(values) // self.length
        return [list(values[trip * size : (trip + 1) * size]) for trip in range(self.length)]

    def unrolled(self, body: Callable[..., Sequence[Any]], *operands: Any) -> list[Any]:
        """The results, from a call of `body` for each trip."""
        (shared, carry, rows), results = self.split(operands), []
        for own in rows:
            with jax.named_scope(SCOPE.format(self.length)):
                outputs = list(body(*shared, *carry, *own))
            carry = outputs[: self.carried]
            results += outputs[self.carried :]
        return [*carry, *results]

    def scanned(self, step: Callable[..., Sequence[Array]], carry: Any, xs: Any) -> list[Array]:
        """The results, from a loop of `step(carry, x)`, which gives what the body gives."""

        def trip(carry: list[Array], x: Any) -> tuple[list[Array], list[Array]]:
            outputs = list(step(carry, x))
            return outputs[: self.carried], outputs[self.carried :]

        with jax.named_scope(SCOPE.format(self.length)):
            carry, stacks = lax.scan(trip, carry, xs, self.length)
        return [*carry, *itertools.chain(*zip(*map(jnp.unstack, stacks), strict=True))]


def repeated(
    body: Closure, carry: Sequence[Any], rows: Sequence[Sequence[Any]]
) -> tuple[list[Array], list[list[Array]]]:
    """The last carry and each trip's results, of `body(*carry, *row)` for each of the rows.

    A result that is the same in all trips is computed once, and is the same object in each.
    """
    function, shared = body.opened()
    code, trips = function.code, Trips(len(rows), len(shared), len(carry))
    varying = dependants(code, code.inputs[trips.shared :])
    results = code.outputs[trips.carried :]
    varies = [isinstance(atom, Var) and atom in varying for atom in results]
    fixed = [atom for atom, flag in zip(results, varies, strict=True) if not flag]
    constant = list(map(jnp.asarray, piece(code, code.inputs[: trips.shared], fixed)(*shared)))
    outputs = [*code.outputs[: trips.carried], *itertools.compress(results, varies)]
    types = [var.aval for var in code.inputs]
    jaxpr = jax.make_jaxpr(piece(code, code.inputs, outputs))(*types)
    flat = repeat_p.bind(*shared, *carry, *itertools.chain(*rows), jaxpr=jaxpr, trips=trips)

    def complete(row: list[Array]) -> list[Array]:
        sources = iter(constant), iter(row)
        return [next(sources[flag]) for flag in varies]

    return flat[: trips.carried], list(map(complete, trips.by_trip(flat[trips.carried :])))


def dependants(code: Code, sources: Iterable[Var]) -> set[Var]:
    """The `sources`, and the variables that are computed from any of them."""
    found = set(sources)
    for eqn in code.eqns:
        if not found.isdisjoint(variables(eqn.invars)):
            found.update(eqn.outvars)
    return found


def piece(code: Code, inputs: Sequence[Var], outputs: Sequence[Any]) -> Closure:
    """The part of the code that leads from some of its variables to others."""
    given, structure = set(inputs), jax.tree.structure([0] * len(outputs))
    eqns = [eqn for eqn in code.eqns if given.isdisjoint(eqn.outvars)]
    return Closure([], Code(code.known, [], inputs, eqns, outputs, structure).pruned())


def byte_count(atoms: Iterable[Any]) -> float:
    """The bytes of all the values, or infinity if a size is symbolic."""
    total = sum(atom.aval.size * atom.aval.dtype.itemsize for atom in atoms)
    return total if isinstance(total, int) else math.inf


def has_repetitions(code: Code) -> bool:
    return any(eqn.primitive is repeat_p for eqn in code.eqns)


def inlined(eqn: JaxprEqn, *operands: Any) -> list[Any]:
    """The rule that puts the equations of all trips in a repetition's place."""
    return eqn.params["trips"].unrolled(body_of(eqn), *operands)


def scanned_if_small(eqn: JaxprEqn, *operands: Any) -> list[Any]:
    """The rule that puts a scan in a repetition's place where that costs little."""
    trips, body = eqn.params["trips"], body_of(eqn)
    made = (var for inner in all_eqns(body.code.eqns) for var in inner.outvars)
    own = trips.of_body(body.code.inputs)[2]
    if byte_count(own) > SMALL_OPERANDS or byte_count(made) > SMALL_WORK:
        return inlined(eqn, *operands)
    shared, carry, rows = trips.split(operands)
    stacks = list(map(jnp.stack, zip(*rows, strict=True)))
    return trips.scanned(lambda carry, own: body(*shared, *carry, *own), carry, stacks)


def derived_expanded(
    plain: Replay, derived: Replay, rule: Callable[..., Any], function: Closure, *args: Any
) -> Any:
    """`plain(function, *args)`, with the derivatives of `derived`, which meets no repetition.

    The `rule` replaces each, so that derivatives need know only JAX's own primitives.
    """
    function, given = function.without_unread(*args)
    code, count, settings = function.code, len(function.captured), Settings.current()

    @settings.restored()
    def run(replay: Replay, code: Code, *leaves: Any) -> list[Array]:
        results = replay(Closure(leaves[:count], code), *leaves[count:])
        return list(map(jnp.asarray, jax.tree.leaves(results)))

    @settings.restored()
    def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        opened = Closure([], code).opened()[0]
        flat = trace(partial(opened, rules={repeat_p: rule}), *primals).code
        flat = replace(flat, captured=flat.inputs[:count], inputs=flat.inputs[count:])
        moving = {
            i: t
            for i, t in enumerate(tangents)
            if not isinstance(t, SymbolicZero) and is_inexact(t)
        }
        return jvp_of_some(partial(run, derived, flat), primals, moving)

    call = jax.custom_jvp(lambda *leaves: run(plain, code, *leaves))
    call.defjvp(jvp, symbolic_zeros=True)
    return jax.tree.unflatten(code.structure, call(*function.captured, *given))


def as_calls(*operands: Array, jaxpr: Any, trips: Trips) -> list[Array]:
    """A repetition's results, from calls of one function, which JAX lowers once."""
    return trips.unrolled(jax.jit(lambda *args: Closure.of(jaxpr)(*args)), *operands)


def _result_types(*_: Any, jaxpr: Any, trips: Trips) -> list[Any]:
    types = list(jaxpr.out_avals)
    return types[: trips.carried] + types[trips.carried :] * trips.length


def _batch(
    _: Any, args: Sequence[Array], axes: Sequence[int | None], *, jaxpr: Any, trips: Trips
) -> tuple[list[Array], list[int | None]]:
    """Batches the body once. Only the values that depend on a batched operand get an axis."""
    sizes = [x.shape[axis] for x, axis in zip(args, axes, strict=True) if axis is not None]
    if not sizes:
        results = repeat_p.bind(*args, jaxpr=jaxpr, trips=trips)
        return results, [None] * len(results)
    body, (shared, carry, rows) = Closure.of(jaxpr), trips.split([a is not None for a in axes])
    own = list(map(any, zip(*rows, strict=True)))
    while True:
        batched = dependants(body.code, itertools.compress(body.code.inputs, shared + carry + own))
        outputs = [isinstance(atom, Var) and atom in batched for atom in body.code.outputs]
        before, carry = carry, [a or b for a, b in zip(carry, outputs, strict=False)]
        if carry == before:
            break

    def in_front(x: Array, axis: int | None, is_batched: bool) -> Array:
        if axis is None:
            return lax.broadcast(x, sizes[:1]) if is_batched else x
        return jnp.moveaxis(x, axis, 0)

    def axes_of(flags: list[bool]) -> list[int | None]:
        return [0 if flag else None for flag in flags]

    args = list(map(in_front, args, axes, shared + carry + own * trips.length))
    results_axes = axes_of(outputs[trips.carried :])
    mapped = jax.vmap(body, axes_of(shared + carry + own), axes_of(carry) + results_axes)
    jaxpr = jax.make_jaxpr(mapped)(*args[: len(body.code.inputs)])
    results = repeat_p.bind(*args, jaxpr=jaxpr, trips=trips)
    return results, axes_of(carry) + results_axes * trips.length


define_by_expansion(repeat_p, as_calls, as_calls)
repeat_p.def_abstract_eval(_result_types)
batching.fancy_primitive_batchers[repeat_p] = _batch
