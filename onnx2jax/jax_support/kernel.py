"""Operations that stay one named call in a jaxpr, and get their lowering with their platform."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
from jax import Array, lax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import mlir

from onnx2jax.jax_support import compat
from onnx2jax.jax_support.expansion import define_by_expansion
from onnx2jax.jax_support.settings import Settings, is_wide


@dataclass(frozen=True, eq=False)
class Kernel:
    """`plain` defines the operation, and the other functions compute the same faster.

    Each takes pytrees of arrays by position and hashable settings by keyword, and gives a list.
    """

    name: str
    plain: Callable[..., Sequence[Array]]
    cpu: Callable[..., Sequence[Array]] | None = None
    # What `jax.grad` and `jax.vmap` transform on a CPU, if that is not `cpu`.
    cpu_transformable: Callable[..., Sequence[Array]] | None = None
    # What they transform elsewhere, if that is not `plain`.
    transformable: Callable[..., Sequence[Array]] | None = None
    # Its own derivatives keep what is unused of its first operand out of the second's gradient.
    guards_first: bool = False
    # It is linear in each of its first two operands.
    is_bilinear: bool = False
    # It multiplies its first operand by packed weights, in that operand's type.
    is_packed: bool = False

    def __call__(self, *operands: Any, **static: Hashable) -> list[Array]:
        leaves, structure = jax.tree.flatten(operands)
        # It may be lowered with x64 off, so it has 64-bit values only if it is given any.
        settings = Settings.current()._replace(x64=any(map(is_wide, leaves)))
        call = Call(self, structure, tuple(static.items()), settings)
        return kernel_p.bind(*leaves, call=call)


class Call(NamedTuple):
    """A kernel with all but the arrays of one use."""

    kernel: Kernel
    structure: Any
    static: tuple[tuple[str, Hashable], ...]
    settings: Settings

    def by(self, function: Callable[..., Sequence[Array]], *leaves: Array) -> list[Array]:
        with self.settings.restored():
            return list(function(*jax.tree.unflatten(self.structure, leaves), **dict(self.static)))

    def __repr__(self) -> str:
        return self.kernel.name


def plainly(eqn: JaxprEqn, *leaves: Array) -> list[Array]:
    """The rule that replaces a kernel by its definition."""
    return _plain(*leaves, **eqn.params)


def dimension_numbers(eqn: JaxprEqn) -> Any:
    """Those of a matrix product, whether it is JAX's own or a kernel. Otherwise `None`."""
    if eqn.primitive is kernel_p:
        return dict(eqn.params["call"].static).get("dimension_numbers")
    return eqn.params["dimension_numbers"] if eqn.primitive is lax.dot_general_p else None


def _plain(*leaves: Array, call: Call) -> list[Array]:
    return call.by(call.kernel.plain, *leaves)


def _on_cpu(*leaves: Array, call: Call) -> list[Array]:
    return call.by(call.kernel.cpu or call.kernel.plain, *leaves)


def _transformable(*leaves: Array, call: Call) -> list[Array]:
    kernel = call.kernel
    default = partial(call.by, kernel.transformable or kernel.plain)
    if (cpu := kernel.cpu_transformable or kernel.cpu) in (None, kernel.plain):
        return default(*leaves)
    return lax.platform_dependent(*leaves, cpu=partial(call.by, cpu), default=default)


kernel_p = Primitive("kernel")
define_by_expansion(kernel_p, _plain, _transformable)
mlir.register_lowering(kernel_p, mlir.lower_fun(_on_cpu, multiple_results=True), platform="cpu")

_BARRIER = Kernel("materialized", lambda xs: xs, cpu=lax.optimization_barrier)
_FIRM_BARRIER = Kernel("materialized", lambda xs: xs, cpu=compat.firm_barrier)


def materialized(x: Any, firmly: bool = False) -> Any:
    """Has a CPU compute `x` once. XLA would copy elementwise work into each loop that uses it.

    Old releases of JAX obey only if asked `firmly`, which there costs a copy.
    """
    leaves, structure = jax.tree.flatten(x)
    return jax.tree.unflatten(structure, (_FIRM_BARRIER if firmly else _BARRIER)(leaves))
