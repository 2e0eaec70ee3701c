"""Rules for calls, branches, loops, and functions with derivatives of their own."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, primitives
from jax.tree_util import Partial

from onnx2jax.jax_support.equations import CALLS, bind, inner_jaxprs, repeat_p, shapes_of
from onnx2jax.jax_support.linear_map import linear_map
from onnx2jax.numerics.loops import is_open_loop, while_loop
from onnx2jax.sizes.padder import Padder, rule
from onnx2jax.sizes.symbols import is_bounded
from onnx2jax.transforms.jaxprs import Closure, bind_through, body_of, through_custom_vjp, trace
from onnx2jax.transforms.repetition import repeated


@rule(" ".join(primitive.name for primitive in CALLS))
def _call(padder: Padder, eqn: JaxprEqn, *args: Array) -> list[Array]:
    return padder.run(body_of(eqn), *args)


@rule(f"custom_jvp_call {primitives.remat_p.name}")
def _wrapper(padder: Padder, eqn: JaxprEqn, *args: Array) -> list[Array]:
    if is_open_loop(*inner_jaxprs(eqn)):  # The rule for `while` gives it its derivative again.
        return _call(padder, eqn, *args)
    return bind_through(Partial(Padder.replay, padder), eqn, *args)


@rule("custom_vjp_call")
def _custom_vjp(padder: Padder, eqn: JaxprEqn, *args: Array) -> list[Array]:
    forward, backward = Partial(Padder.replay, padder), Partial(_zero_padded, padder)
    return through_custom_vjp(forward, eqn, *args, backward=backward)


def _zero_padded(padder: Padder, function: Closure, *args: Array) -> Any:
    """The function's results with zeros as their padding, which cotangents must have."""
    results, types = padder.replay(function, *args), function.result_types
    return jax.tree.map(lambda y, x: padder.masked(y, x.shape, range(x.ndim), 0), results, types)


@rule("linear_map")
def _linear_map(padder: Padder, eqn: JaxprEqn, *args: Array) -> list[Array]:
    """Pads both maps, since JAX could not find a custom gradient again by transposing."""
    split, types = eqn.params["split"], [atom.aval for atom in eqn.invars]
    sizes, structure = jax.tree.flatten(padder)

    def padded(function: Any, linear: Sequence[Any]) -> Any:
        body = trace(function, types[:split], linear)
        return lambda fixed, args: _zero_padded(
            jax.tree.unflatten(structure, fixed[split:]), body, *fixed[:split], *args
        )

    forward = padded(eqn.params["forward"], types[split:])
    transpose = padded(eqn.params["transpose"], [var.aval for var in eqn.outvars])
    return linear_map(forward, transpose, [*args[:split], *sizes], args[split:])


@rule("cond")
def _cond(padder: Padder, eqn: JaxprEqn, index: Array, *args: Array) -> list[Array]:
    def retraced(branch: Any) -> Any:
        body = Closure.of(branch)
        return jax.make_jaxpr(lambda padder, *xs: padder.replay(body, *xs))(padder, *args)

    # Unlike `lax.switch`, this keeps the parameter by which JAX knows a choice among platforms.
    branches = tuple(map(retraced, eqn.params["branches"]))
    return bind(eqn, index, *jax.tree.leaves(padder), *args, branches=branches)


@rule(repeat_p.name)
def _repeat(padder: Padder, eqn: JaxprEqn, *args: Array) -> list[Array]:
    shared, carry, rows = eqn.params["trips"].split(args)
    body = trace(partial(padder.replay, body_of(eqn), *shared), *carry, *rows[0])
    carry, results = repeated(body, carry, rows)
    return [*carry, *itertools.chain(*results)]


@rule("while")
def _while(padder: Padder, eqn: JaxprEqn, *args: Array) -> list[Array]:
    cond, body, count = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"], len(eqn.outvars)
    split, init = len(cond.in_avals) - count, list(map(jnp.asarray, args[-count:]))
    shape = cond.out_avals[0].shape  # `jax.vmap` gives a condition axes, and the state with it.

    def running(state: list[Array]) -> Array:
        (flags,) = padder.replay(Closure.of(cond), *args[:split], *state)
        return padder.masked(flags, shape, range(len(shape)), False)

    def advance(state: list[Array]) -> list[Array]:
        new = padder.replay(Closure.of(body), *args[split:-count], *state)
        if not shape:
            return new
        spread = partial(
            lax.broadcast_in_dim, running(state), broadcast_dimensions=range(len(shape))
        )
        return [lax.select(spread(x.shape), y, x) for x, y in zip(state, new, strict=True)]

    step, proceeds = trace(advance, init), trace(lambda state: running(state).any(), init)
    return while_loop(
        lambda fixed, state: fixed[0](state),
        lambda fixed, state: padder.finish(*fixed[1].opened(), state),
        (proceeds, step),
        init,
    )


@rule("scan")
def _scan(padder: Padder, eqn: JaxprEqn, *args: Array) -> list[Array]:
    """A scan over the capacity, which skips the trips beyond the true length."""
    body, length = eqn.params["jaxpr"], eqn.params["length"]
    carried, stop = _unstacked(eqn.outvars, body.out_avals), _unstacked(eqn.invars, body.in_avals)
    fixed, init, xs = args[: stop - carried], args[stop - carried : stop], list(args[stop:])

    def run(state: list[Array], rows: list[Array]) -> tuple[list[Array], list[Array]]:
        results = padder.replay(body_of(eqn), *fixed, *state, *rows)
        return results[:carried], results[carried:]

    def skip(state: list[Array], _: list[Array]) -> tuple[list[Array], list[Array]]:
        return state, [
            jnp.zeros(padder.capacity(x.shape), x.dtype) for x in body.out_avals[carried:]
        ]

    def step(state: list[Array], item: Any) -> tuple[list[Array], list[Array]]:
        if not is_bounded(length):
            return run(state, item[1])
        return lax.cond(item[0] < padder.size(length), run, skip, state, item[1])

    trips = jnp.arange(padder.sizes.capacity(length))
    final, rows = lax.scan(step, list(init), (trips, xs), reverse=eqn.params["reverse"])
    return [*final, *rows]


def _unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
    """How many of a scan's operands or results have no axis for the trips. They come first."""
    return sum(len(shape) == x.ndim for shape, x in zip(shapes_of(outer), inner, strict=True))
