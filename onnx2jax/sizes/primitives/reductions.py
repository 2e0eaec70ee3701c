"""Rules for the primitives that combine entries: reductions, products, windows and sorts."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

from onnx2jax.jax_support.equations import bind, shapes_of
from onnx2jax.jax_support.kernel import dimension_numbers, plainly
from onnx2jax.numerics.windows import Padding
from onnx2jax.sizes.padder import Padder, Shape, Unbounded, rule
from onnx2jax.sizes.symbols import is_bounded
from onnx2jax.transforms.jaxprs import trace


def neutral(operation: str, dtype: Any) -> Any:
    """The value that changes no result of the operation that a primitive's name ends in."""
    limits: Any = (False, True) if dtype == np.bool_ else (-np.inf, np.inf)
    if jnp.issubdtype(dtype, jnp.integer):
        limits = jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
    if operation.endswith(("max", "logsumexp", "top_k", "max_pool")):
        return np.array(limits[0], dtype)
    if operation.endswith("min"):
        return np.array(limits[1], dtype)
    if operation.endswith("and"):
        return ~np.zeros((), dtype)
    return np.array(operation.endswith(("prod", "mul")), dtype)


def _neutralised(padder: Padder, eqn: JaxprEqn, x: Array, axes: Sequence[int]) -> Array:
    return padder.masked(x, shapes_of(eqn.invars)[0], axes, neutral(eqn.primitive.name, x.dtype))


@rule("argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum reduce_xor")
def _reduce(padder: Padder, eqn: JaxprEqn, x: Array) -> Array:
    return bind(eqn, _neutralised(padder, eqn, x, eqn.params["axes"]))


@rule("cumlogsumexp cummax cummin cumprod cumsum")
def _accumulate(padder: Padder, eqn: JaxprEqn, x: Array) -> Array:
    """Also forwards, since the derivative of a running product goes back over the padding."""
    return bind(eqn, _neutralised(padder, eqn, x, [eqn.params["axis"]]))


@rule("top_k")
def _top_k(padder: Padder, eqn: JaxprEqn, x: Array) -> list[Array]:
    """Padding comes last, so it loses a tie. XLA ranks -NaN below all other floats."""
    axis, shape = eqn.params.get("axis", x.ndim - 1), shapes_of(eqn.invars)[0]
    lowest = -np.nan if jnp.issubdtype(x.dtype, jnp.floating) else neutral("max", x.dtype)
    count = jax.core.min_dim(padder.sizes.capacity(eqn.params["k"]), x.shape[axis])
    return bind(eqn, padder.masked(x, shape, [axis], lowest), k=count)


@rule("sort")
def _sort(padder: Padder, eqn: JaxprEqn, *operands: Array) -> list[Array]:
    axis, shape = eqn.params["dimension"], shapes_of(eqn.invars)[0]
    is_padding = ~padder.within(operands[0].shape, axis, shape[axis])
    first_key = jnp.broadcast_to(is_padding, operands[0].shape)
    return bind(eqn, first_key, *operands, num_keys=eqn.params["num_keys"] + 1)[1:]


@rule("dot_general")
def _dot(padder: Padder, eqn: JaxprEqn, *factors: Array) -> Any:
    sides = zip(factors, shapes_of(eqn.invars), dimension_numbers(eqn)[0], strict=True)
    return bind(eqn, *(padder.masked(x, shape, axes, 0) for x, shape, axes in sides))


@rule("cholesky fft lu lu_pivots_to_permutation qr triangular_solve")
def _on_last_axes(_: Padder, eqn: JaxprEqn, *args: Array) -> Any:
    count = len(eqn.params.get("fft_lengths", "mn")) - ("permutation_size" in eqn.params)
    if any(is_bounded(dim) for shape in shapes_of(eqn.invars) for dim in shape[-count:]):
        raise Unbounded(f"{eqn.primitive.name} works along a bounded axis")
    return bind(eqn, *args)


def _under_windows(
    padder: Padder, x: Array, shape: Shape, axes: Sequence[int], padding: Padding, fill: Any
) -> tuple[Array, Padding]:
    """`x` with `fill` wherever a window may reach, and the padding that is still to be added."""
    left = []
    for axis, widths in zip(axes, padding, strict=True):
        if any(map(is_bounded, widths)):
            x, widths = padder.extended(x, axis, shape[axis], widths, fill), (0, 0)
        else:
            x = padder.masked(x, shape, [axis], fill)
        left.append(tuple(widths))
    return x, tuple(left)  # type: ignore[arg-type]


def _refuse_bounded(*settings: Any) -> None:
    if any(map(is_bounded, jax.tree.leaves(settings))):
        raise Unbounded("the size or the step of a window is bounded")


@rule("reduce_window reduce_window_max reduce_window_min reduce_window_sum")
def _reduce_window(padder: Padder, eqn: JaxprEqn, *args: Array) -> Any:
    params, count = eqn.params, len(eqn.outvars)
    _refuse_bounded(params["window_dimensions"], params["window_strides"])
    if max(params["base_dilation"]) > 1:
        _refuse_bounded(params["padding"])
    fills = args[count:] or [neutral(eqn.primitive.name, args[0].dtype)]
    where = shapes_of(eqn.invars)[0], range(args[0].ndim), params["padding"]
    pairs = [_under_windows(padder, x, *where, fill) for x, fill in zip(args, fills, strict=False)]
    return bind(eqn, *(x for x, _ in pairs), *args[count:], padding=pairs[0][1])


@rule("conv_general_dilated")
def _conv(padder: Padder, eqn: JaxprEqn, x: Array, w: Array) -> Array:
    (shape, kernel), params = shapes_of(eqn.invars), eqn.params
    _refuse_bounded(kernel, params["padding"] if max(params["lhs_dilation"]) > 1 else ())
    batch, _, *spatial = params["dimension_numbers"].lhs_spec
    x, padding = _under_windows(padder, x, shape, spatial, params["padding"], 0)
    return bind(eqn, padder.masked(x, shape, [batch], 0), w, padding=padding)


@rule("kernel")
def _kernel(padder: Padder, eqn: JaxprEqn, *args: Array) -> list[Array]:
    """It stays a kernel, so that its fast lowering is chosen for the capacity."""
    name = eqn.params["call"].kernel.name
    function = _dot if dimension_numbers(eqn) else _KERNELS.get(name)
    if function is None:
        raise Unbounded(f"the kernel {name} is not defined on padded arrays")
    return function(padder, eqn, *args)


def _along_fixed_axis(_: Padder, eqn: JaxprEqn, *args: Array) -> list[Array]:
    """For a kernel that combines entries only along one axis of its first operand."""
    call, (shape, *others) = eqn.params["call"], shapes_of(eqn.invars)
    axis = dict(call.static).get("axis", -1)
    if any(map(is_bounded, jax.tree.leaves((shape[axis], others)))):
        raise Unbounded(f"the kernel {call.kernel.name} works along a bounded axis")
    return bind(eqn, *args)


def _in_windows(padder: Padder, eqn: JaxprEqn, *args: Array) -> list[Array]:
    call, (shape, *others) = eqn.params["call"], shapes_of(eqn.invars)
    static = dict(call.static)
    window = static["window"]
    _refuse_bounded(others, window.shape, shape[-1] if others else ())
    if call.kernel.name == "conv_transpose" and any(map(is_bounded, jax.tree.leaves(window))):
        return padder.run(
            trace(lambda *xs: plainly(eqn, *xs), *(x.aval for x in eqn.invars)), *args
        )
    fill = neutral(call.kernel.name, args[0].dtype)
    x, padding = _under_windows(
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
