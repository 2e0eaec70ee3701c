"""All that differs between the releases of JAX that are supported, or is about to."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, Primitive, Var
from jax.interpreters import batching

KEEPS_BARRIERS = jax.__version_info__ >= (0, 11)
"""Before that, XLA drops optimisation barriers early on a CPU, and gradients keep more."""


def is_jaxpr(x: Any) -> bool:
    return isinstance(x, ClosedJaxpr)


def opened(closed: Any) -> tuple[Any, dict[Var, Any]]:
    """A jaxpr and its constants. Since 0.12 a jaxpr holds them itself."""
    jaxpr = getattr(closed, "jaxpr", closed)
    return jaxpr, dict(zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True))


def with_constants_as_inputs(jaxpr: Any) -> Any:
    """For the jaxpr that `opened` gives, a closed one that takes the constants first."""
    debug_info = jaxpr.debug_info.with_unknown_names()
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    return ClosedJaxpr(jaxpr.replace(constvars=[], invars=inputs, debug_info=debug_info), [])


def define_batching(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """Registers `rule(args, axes, **params)`, which batches all results along their first axis."""

    def batch(_: Any, args: Sequence[Any], axes: Sequence[int | None], **params: Any) -> Any:
        if all(axis is None for axis in axes):
            results = primitive.bind(*args, **params)
            return results, [None] * len(results)
        results = rule(args, axes, **params)
        return results, [0] * len(results)

    batching.fancy_primitive_batchers[primitive] = batch


def firm_barrier(xs: Any) -> Any:
    """An optimisation barrier that no CPU loop is fused across, which in jax 0.10 costs a copy."""
    if KEEPS_BARRIERS:
        return lax.optimization_barrier(xs)
    # XLA drops barriers just before it fuses, which is too late for it to simplify this branch.
    zeros = partial(jax.tree.map, jnp.zeros_like)
    return lax.cond(lax.optimization_barrier(True), lax.optimization_barrier, zeros, xs)


def firm_checkpoint(function: Callable[..., Any], *args: Any) -> Any:
    """`jax.checkpoint`. On a CPU, jax 0.10 would merge the second computation into the first."""
    if KEEPS_BARRIERS or jax.sharding.get_abstract_mesh().manual_axes:
        return jax.checkpoint(function)(*args)
    kept = jax.jit(jax.checkpoint(function))
    zeros = partial(jax.tree.map, jnp.zeros_like, kept.eval_shape(*args))
    return lax.cond(lax.optimization_barrier(True), lambda: kept(*args), zeros)
