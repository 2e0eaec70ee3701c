"""Lets the caller's `checkify` see a model's faults, at no cost to callers who do not use it."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.experimental import checkify
from jax.extend.core import Primitive
from jax.interpreters import batching
from jax.interpreters.partial_eval import DynamicJaxprTracer

from onnx2jax.numerics import compat
from onnx2jax.numerics.faults import Fault, first_of_batch
from onnx2jax.numerics.jaxprs import bind


def tell_checkify(found: Sequence[Fault]) -> None:
    """Stages a `checkify.debug_check` for each fault.

    A check is an effect, which would slow every call of the caller's jit and keep it from being
    exported. So the checks stand in a call that declares none: `checkify` enters it, and JAX
    otherwise drops it as dead code.
    """
    leaves, structure = jax.tree.flatten(lax.stop_gradient(list(found)))
    if not all(isinstance(x, DynamicJaxprTracer) for x in leaves if isinstance(x, jax.core.Tracer)):
        _unbatch_p.bind(*leaves, structure=structure)  # `vmap` would find the effect again.
        return
    (eqn,) = jax.make_jaxpr(_checks(structure))(*leaves).eqns
    bind(eqn, *leaves, jaxpr=compat.without_effects(eqn.params["jaxpr"]))


@functools.lru_cache(256)
def _checks(structure: Any) -> Any:
    def checks(*leaves: Array) -> None:
        for fault in jax.tree.unflatten(structure, leaves):
            checkify.debug_check(~fault.failed, fault.template, *fault.numbers)

    return jax.jit(checks)


def _unbatch(_: Any, args: Sequence[Array], axes: Sequence[int | None], *, structure: Any) -> Any:
    pairs = list(zip(args, axes, strict=True))
    if sizes := [x.shape[axis] for x, axis in pairs if axis is not None]:
        args = [batching.bdim_at_front(x, axis, sizes[0]) for x, axis in pairs]
    tell_checkify(list(map(first_of_batch, jax.tree.unflatten(structure, args))))
    return [], []


_unbatch_p = Primitive("faults_of_batch")
_unbatch_p.multiple_results = True
_unbatch_p.def_impl(lambda *_, structure: [])
_unbatch_p.def_abstract_eval(lambda *_, structure: [])
batching.fancy_primitive_batchers[_unbatch_p] = _unbatch
