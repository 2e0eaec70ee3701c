"""Rules for the package's own `Kernel`s, by their names."""

from typing import Any

import jax
from jax import Array
from jax.extend.core import JaxprEqn

from onnx2jax.jax_support.equations import bind, shapes_of
from onnx2jax.jax_support.kernel import dimension_numbers, plainly
from onnx2jax.sizes.padder import Padder, Unbounded, neutral, rule
from onnx2jax.sizes.primitives.reductions import masked_dot
from onnx2jax.sizes.primitives.windows import refuse_bounded, under_windows
from onnx2jax.sizes.symbols import is_bounded
from onnx2jax.transforms.jaxprs import trace


@rule("kernel")
def _kernel(padder: Padder, eqn: JaxprEqn, *args: Array) -> list[Array]:
    """A kernel stays one, so that its fast lowering is chosen for the capacity."""
    name = eqn.params["call"].kernel.name
    function = masked_dot if dimension_numbers(eqn) else _KERNELS.get(name)
    if function is None:
        raise Unbounded(f"the kernel {name} is not defined on padded arrays")
    return function(padder, eqn, *args)


def _along_fixed_axis(_: Padder, eqn: JaxprEqn, *args: Array) -> list[Array]:
    """The rule for a kernel that combines entries only along one axis of its first operand."""
    call, (shape, *others) = eqn.params["call"], shapes_of(eqn.invars)
    axis = dict(call.static).get("axis", -1)
    if any(map(is_bounded, jax.tree.leaves((shape[axis], others)))):
        raise Unbounded(f"the kernel {call.kernel.name} works along a bounded axis")
    return bind(eqn, *args)


def _in_windows(padder: Padder, eqn: JaxprEqn, *args: Array) -> list[Array]:
    """The rule for a kernel that slides its setting `window` over a channels-last operand."""
    call, (shape, *others) = eqn.params["call"], shapes_of(eqn.invars)
    static = dict(call.static)
    window = static["window"]
    refuse_bounded(others, window.shape, shape[-1] if others else ())
    if call.kernel.name == "conv_transpose" and any(map(is_bounded, jax.tree.leaves(window))):
        plain = trace(lambda *xs: plainly(eqn, *xs), *(x.aval for x in eqn.invars))
        return padder.run(plain, *args)
    fill = neutral(call.kernel.name, args[0].dtype)
    x, padding = under_windows(
        padder, args[0], shape, range(1, len(shape) - 1), window.padding, fill
    )
    static["window"] = window._replace(padding=padding)
    # The weights' gradient sums over the batch.
    x = padder.masked(x, shape, [0] if others else [], fill)
    return bind(eqn, x, *args[1:], call=call._replace(static=tuple(static.items())))


_KERNELS: dict[str, Any] = {
    "materialized": lambda _, eqn, *args: bind(eqn, *args),
    **dict.fromkeys(["argmax", "packed_product", "running", "top_k"], _along_fixed_axis),
    **dict.fromkeys(["conv", "conv_transpose", "max_pool", "sum_pool"], _in_windows),
}
