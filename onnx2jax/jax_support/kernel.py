"""Operations that stay one named call in a jaxpr, until a platform lowers them its own way."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import mlir

from onnx2jax.jax_support import compat
from onnx2jax.jax_support.expansion import define_by_expansion
from onnx2jax.jax_support.settings import Settings, is_wide

Form = Callable[..., Any]
"""One way to compute a kernel, from pytrees of arrays by position and settings by keyword."""


class Kernel:
    """An operation that `plain` defines. Platforms register faster forms with the same results.

    `transformable` is what `jax.grad` and `jax.vmap` see in place of `plain`. The flags are facts
    that transformations rely on.
    """

    def __init__(
        self,
        name: str,
        plain: Form,
        *,
        transformable: Form | None = None,
        guards_first: bool = False,  # An unused NaN in operand 0 stays out of operand 1's gradient.
        is_bilinear: bool = False,  # Linear in each of the first two operands.
        is_packed: bool = False,  # Multiplies operand 0 by packed weights, in operand 0's type.
    ) -> None:
        self.name, self.plain = name, plain
        self.guards_first, self.is_bilinear, self.is_packed = guards_first, is_bilinear, is_packed
        self._lowered: dict[str, Form] = {}
        self._transformable = {"default": transformable or plain}

    def register(self, platform: str, lowered: Form, transformable: Form | None = None) -> None:
        """Has a platform, such as "cuda", run `lowered`, and transform it or `transformable`."""
        self._lowered[platform] = lowered
        if (form := transformable or lowered) is not self._transformable["default"]:
            self._transformable[platform] = form
        rule = mlir.lower_fun(partial(_on_platform, platform), multiple_results=True)
        mlir.register_lowering(kernel_p, rule, platform=platform)

    def inlined(self, *operands: Any, **settings: Any) -> Any:
        """The result of the platform's transformable form, traced in place of a named call."""
        forms = {key: partial(form, **settings) for key, form in self._transformable.items()}
        if len(forms) == 1:
            return forms["default"](*operands)
        return lax.platform_dependent(*operands, **forms)

    def __call__(self, *operands: Any, **static: Hashable) -> list[Array]:
        leaves, structure = jax.tree.flatten(operands)
        # The call may be lowered with x64 off, so it uses 64 bits only if an operand does.
        settings = Settings.current()._replace(x64=any(map(is_wide, leaves)))
        call = Call(self, structure, tuple(static.items()), settings)
        return kernel_p.bind(*leaves, call=call)


class Call(NamedTuple):
    """One use of a kernel, with everything but its arrays."""

    kernel: Kernel
    structure: Any
    static: tuple[tuple[str, Hashable], ...]
    settings: Settings

    def by(self, form: Form, *leaves: Array) -> list[Array]:
        """The call's results, as that form computes them."""
        operands = jax.tree.unflatten(self.structure, leaves)
        with self.settings.restored():
            return jax.tree.leaves(form(*operands, **dict(self.static)))

    def __repr__(self) -> str:
        return self.kernel.name


def plainly(eqn: JaxprEqn, *leaves: Array) -> list[Array]:
    """The rule that replaces a kernel by its definition."""
    return _plain(*leaves, **eqn.params)


def dimension_numbers(eqn: JaxprEqn) -> Any:
    """The dimension numbers of a matrix product, JAX's own or a kernel, and else `None`."""
    if eqn.primitive is kernel_p:
        return dict(eqn.params["call"].static).get("dimension_numbers")
    return eqn.params["dimension_numbers"] if eqn.primitive is lax.dot_general_p else None


def _plain(*leaves: Array, call: Call) -> list[Array]:
    return call.by(call.kernel.plain, *leaves)


def _on_platform(platform: str, *leaves: Array, call: Call) -> list[Array]:
    return call.by(call.kernel._lowered.get(platform, call.kernel.plain), *leaves)


def _inlined(*leaves: Array, call: Call) -> list[Array]:
    return call.by(call.kernel.inlined, *leaves)


def _batch(leaves: Sequence[Array], axes: Sequence[Any], *, call: Call) -> list[Array]:
    """A product stays a kernel: with more rows if its weights are shared, or more batch axes."""
    static: dict[str, Any] = dict(call.static)
    (left, right), batch = static.get("dimension_numbers", (((), ()), None))
    if (call.kernel.is_packed or batch == ((), ())) and all(axis is None for axis in axes[1:]):
        numbers = (_shifted(left), right), batch
    elif batch and batch[0] and None not in axes:
        numbers = (_shifted(left), _shifted(right)), tuple((0, *_shifted(x)) for x in batch)
    else:
        return jax.vmap(partial(_inlined, call=call), tuple(axes))(*leaves)
    static |= {"dimension_numbers": numbers} if batch else {}
    moved = (x if a is None else jnp.moveaxis(x, a, 0) for x, a in zip(leaves, axes, strict=True))
    return kernel_p.bind(*moved, call=call._replace(static=tuple(static.items())))


def _shifted(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(axis + 1 for axis in axes)


kernel_p = Primitive("kernel")
define_by_expansion(kernel_p, _plain, _inlined)
compat.define_batching(kernel_p, _batch)

_BARRIER, _FIRM_BARRIER = Kernel("materialized", list), Kernel("materialized", list)
_BARRIER.register("cpu", lax.optimization_barrier)
_FIRM_BARRIER.register("cpu", compat.firm_barrier)


def is_barrier(eqn: JaxprEqn) -> bool:
    return eqn.primitive is kernel_p and eqn.params["call"].kernel in (_BARRIER, _FIRM_BARRIER)


def materialized(x: Any, firmly: bool = False) -> Any:
    """Has a CPU compute `x` once. XLA would copy elementwise work into each loop that reads `x`.

    jax 0.10 obeys only if asked `firmly`, at the cost of a copy.
    """
    leaves, structure = jax.tree.flatten(x)
    return jax.tree.unflatten(structure, (_FIRM_BARRIER if firmly else _BARRIER)(leaves))
