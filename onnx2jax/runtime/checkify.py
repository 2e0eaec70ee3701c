"""Lets the caller's `checkify` see a model's faults, at no cost to callers who do not use it.

JAX's own `debug_check` is an effect, which slows every call of the caller's jit and keeps it from
being exported. So a stand-in is staged: `checkify` takes it for that check, and to the rest of JAX
it is dead code.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import checkify
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import batching

from onnx2jax.jax_support.compat import is_staged_value
from onnx2jax.jax_support.faults import Fault, first_of_batch
from onnx2jax.transforms.jaxprs import trace

_check_p = trace(lambda ok: checkify.debug_check(ok, ""), True).code.eqns[-1].primitive


def tell_checkify(found: Sequence[Fault]) -> None:
    """Stages a stand-in for a check of each fault."""
    for fault in lax.stop_gradient(list(found)):
        check = partial(checkify.debug_check, ~fault.failed, fault.template, *fault.numbers)
        trace(check)(rules={_check_p: _stand_in})


def _stand_in(eqn: JaxprEqn, *args: Array) -> list[Array]:
    # The parameters differ from the check's, so that no cache of JAX confuses the two.
    return _StandIn().bind(*args, **eqn.params | {"debug": "fault"})


class _StandIn(Primitive):
    """A primitive without effects that equals that of `debug_check`, and so shares its rules."""

    multiple_results = True

    def __init__(self) -> None:
        super().__init__(_check_p.name)
        self.def_impl(lambda *_, **__: [])
        self.def_abstract_eval(lambda *_, **__: [])

    def __eq__(self, other: object) -> bool:
        return other is _check_p or isinstance(other, _StandIn)

    def __hash__(self) -> int:
        return hash(_check_p)

    def bind(self, *args: Any, **params: Any) -> list[Array]:
        if all(is_staged_value(x) for x in args if isinstance(x, jax.core.Tracer)):
            return super().bind(*args, **params)
        return _unbatch_p.bind(*args, **params)  # The check's own rule for `vmap` has its effect.


def _unbatch(_: Any, args: Sequence[Array], axes: Sequence[int | None], **params: Any) -> Any:
    """Checks the first example that has failed. `args` are a fault's flag and its numbers."""
    if axes[0] is not None:
        size = args[0].shape[axes[0]]
        failed, *rest = map(batching.bdim_at_front, args, axes, [size] * len(args))
        first = first_of_batch(Fault(failed, jnp.stack(rest, -1), ""))
        args = [first.failed, *first.numbers]
    return _StandIn().bind(*args, **params), []


_unbatch_p = Primitive("check_of_batch")
_unbatch_p.multiple_results = True
_unbatch_p.def_impl(lambda *_, **__: [])
_unbatch_p.def_abstract_eval(lambda *_, **__: [])
batching.fancy_primitive_batchers[_unbatch_p] = _unbatch
