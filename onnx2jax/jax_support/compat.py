"""All that differs between the releases of JAX that are supported, or is about to."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive, Var, primitives
from jax.interpreters import batching
from jax.interpreters.partial_eval import DynamicJaxprTracer

KEEPS_BARRIERS = jax.__version_info__ >= (0, 11)
"""Before jax 0.11, XLA drops optimisation barriers early on a CPU, and gradients keep more."""

SCAN_KEEPS_DERIVATIVES = jax.__version_info__ >= (0, 12, 2)
"""In earlier releases, a scan that has been linearised may have lost its custom derivatives."""

_HIJAX_CALL = "call_hi_primitive"
_REPLACED = {
    "CustomJVPTraced": primitives.custom_jvp_call_p,
    "CustomVJPTraced": primitives.custom_vjp_call_p,
    "RematTraced": primitives.remat_p,
}
"""Under flags such as `jax_custom_jvp3`, an object of one of these classes replaces a primitive."""


def primitive_of(eqn: JaxprEqn) -> Primitive:
    """An equation's primitive, or the older one whose place it takes."""
    if eqn.primitive.name != _HIJAX_CALL:
        return eqn.primitive
    return _REPLACED.get(type(eqn.params["_prim"]).__name__, eqn.primitive)


def params_of(eqn: JaxprEqn) -> Mapping[str, Any]:
    """An equation's parameters. A primitive of `jax.experimental.hijax` keeps them in an object."""
    return eqn.params["_prim"].params if eqn.primitive.name == _HIJAX_CALL else eqn.params


def is_staged_value(x: Any) -> bool:
    """Whether `x` stands for a value of a jaxpr that is being built, as directly inside `jit`."""
    return isinstance(x, DynamicJaxprTracer)


def shard_map_options(eqn: JaxprEqn) -> dict[str, Any]:
    """The keywords of the `jax.shard_map` that made an equation."""
    options = {name: eqn.params[name] for name in ("mesh", "in_specs", "out_specs", "check_vma")}
    axes = next(value for name, value in eqn.params.items() if name.endswith("manual_axes"))
    return {**options, "axis_names": axes}


_scan_lock = threading.Lock()
_scan_users = 0


@contextmanager
def complete_scans() -> Iterator[None]:
    """Turns `jax_scan3` off meanwhile: its scan ignores `reverse`, and has no `grad` or `vmap`.

    The flag has no public context, so it is off in all threads until the last of them leaves.
    """
    global _scan_users
    with _scan_lock:
        if is_user := _scan_users or getattr(jax.config, "jax_scan3", False):
            _scan_users += 1
            jax.config.update("jax_scan3", False)
    try:
        yield
    finally:
        if is_user:
            with _scan_lock:
                _scan_users -= 1
                jax.config.update("jax_scan3", not _scan_users)


@contextmanager
def without_value_checks() -> Iterator[None]:
    """Turns `jax.debug_nans` and `jax.debug_infs` off meanwhile.

    JAX has no public way to undo what leaving their contexts does to a global setting.
    """
    try:
        with jax.debug_nans(False), jax.debug_infs(False):
            yield
    finally:
        # Leaving either context ends the checks of cached calls in this thread, if a setting is
        # on only globally. Entering one brings them back, and `set_local` restores the setting.
        for option in (jax.debug_nans, jax.debug_infs):
            if option.value and (local := option.get_local()) is not True:
                option(True).__enter__()
                option.set_local(local)


def opened(closed: Any) -> tuple[Any, dict[Var, Any]]:
    """An open or closed jaxpr as an open one and its constants. Since 0.12 the two are one type."""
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
    """An optimisation barrier that no CPU loop is fused across, which costs a copy in jax 0.10."""
    if KEEPS_BARRIERS:
        return lax.optimization_barrier(xs)
    # XLA drops barriers just before it fuses, which is too late for it to simplify this branch.
    zeros = partial(jax.tree.map, jnp.zeros_like)
    return lax.cond(lax.optimization_barrier(True), lax.optimization_barrier, zeros, xs)


def firm_checkpoint(function: Callable[..., Any], *args: Any) -> Any:
    """`jax.checkpoint(function)(*args)`, which jax 0.10 on a CPU really computes a second time."""
    if KEEPS_BARRIERS or jax.sharding.get_abstract_mesh().manual_axes:
        return jax.checkpoint(function)(*args)
    kept = jax.jit(jax.checkpoint(function))
    zeros = partial(jax.tree.map, jnp.zeros_like, kept.eval_shape(*args))
    return lax.cond(lax.optimization_barrier(True), lambda: kept(*args), zeros)
