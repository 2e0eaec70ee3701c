"""Rules for calls, branches, loops, and functions with derivatives of their own."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn, primitives

from onnx2jax.jax_support import compat
from onnx2jax.jax_support.expansion import jvp_of_some
from onnx2jax.jax_support.linear_map import linear_map
from onnx2jax.numerics.loops import is_open_loop, while_loop
from onnx2jax.sizes.padder import Padder, rule, shapes_of
from onnx2jax.sizes.symbols import is_bounded
from onnx2jax.transforms.jaxprs import bind, rewrap, trace


@rule("closed_call jit")
def _call(padder: Padder, eqn: JaxprEqn, *args: Array) -> list[Array]:
    (body,) = filter(compat.is_jaxpr, eqn.params.values())
    return padder.run(body, *args)


@rule(primitives.remat_p.name)
def _checkpoint(padder: Padder, eqn: JaxprEqn, *args: Array) -> list[Array]:
    return rewrap(lambda body, *xs: padder.inner().run(body, *xs), eqn, *args)


@rule("linear_map")
def _linear_map(padder: Padder, eqn: JaxprEqn, *args: Array) -> list[Array]:
    """Both maps are kept, since a custom gradient is no transpose that JAX could find again."""
    split = eqn.params["split"]
    types = [atom.aval for atom in eqn.invars]
    sizes, structure = jax.tree.flatten(padder)

    def padded(function: Any, linear: Sequence[Any], results: Sequence[Any]) -> Any:
        body = trace(function, types[:split], linear)

        def run(fixed: Sequence[Array], args: Sequence[Array]) -> list[Array]:
            inner = jax.tree.unflatten(structure, fixed[split:]).inner()
            pairs = zip(inner.run(body, *fixed[:split], *args), results, strict=True)
            return [inner.masked(y, x.shape, range(x.ndim), 0) for y, x in pairs]

        return run

    before, after = types[split:], [var.aval for var in eqn.outvars]
    forward = padded(eqn.params["forward"], before, after)
    transpose = padded(eqn.params["transpose"], after, before)
    return linear_map(forward, transpose, [*args[:split], *sizes], args[split:])


@rule("custom_jvp_call")
def _custom_jvp(padder: Padder, eqn: JaxprEqn, *args: Array) -> list[Array]:
    body = eqn.params["call_jaxpr"]
    if is_open_loop(body):
        return padder.run(body, *args)  # The rule for `while` gives it the same derivative again.
    function = jax.custom_jvp(lambda padder, args: padder.inner().run(body, *args))

    @partial(function.defjvp, symbolic_zeros=True)
    def _(primals: Any, tangents: Any) -> Any:
        (padder, args), types = primals, [atom.aval for atom in eqn.invars]
        moving = {i: t for i, t in enumerate(tangents[1]) if not isinstance(t, SymbolicZero)}
        jvp = trace(partial(jvp_of_some, partial(bind, eqn)), types, {i: types[i] for i in moving})
        results = padder.inner().run(jvp, *args, *moving.values())
        return jax.tree.unflatten(jvp.code.structure, results)

    return function(padder, list(args))


@rule("cond")
def _cond(padder: Padder, eqn: JaxprEqn, index: Array, *args: Array) -> list[Array]:
    def retraced(branch: Any) -> Any:
        return jax.make_jaxpr(lambda padder, *args: padder.inner().run(branch, *args))(
            padder, *args
        )

    # Binding it again keeps the parameter by which JAX knows a choice among platforms.
    branches = tuple(map(retraced, eqn.params["branches"]))
    return bind(eqn, index, *jax.tree.leaves(padder), *args, branches=branches)


@rule("while")
def _while(padder: Padder, eqn: JaxprEqn, *args: Array) -> list[Array]:
    cond, body, count = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"], len(eqn.outvars)
    split, init = len(cond.in_avals) - count, list(map(jnp.asarray, args[-count:]))
    shape = cond.out_avals[0].shape  # `jax.vmap` gives a condition axes, and the state with it.

    def running(state: list[Array]) -> Array:
        (flags,) = padder.inner().run(cond, *args[:split], *state)
        return padder.masked(flags, shape, range(len(shape)), False)

    def advance(state: list[Array]) -> list[Array]:
        new = padder.inner().run(body, *args[split:-count], *state)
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
    """The trips beyond a bounded length are skipped."""
    body, length = eqn.params["jaxpr"], eqn.params["length"]
    carried, stop = _unstacked(eqn.outvars, body.out_avals), _unstacked(eqn.invars, body.in_avals)
    fixed, init, xs = args[: stop - carried], args[stop - carried : stop], list(args[stop:])

    def run(state: list[Array], rows: list[Array]) -> tuple[list[Array], list[Array]]:
        results = padder.inner().run(body, *fixed, *state, *rows)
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
