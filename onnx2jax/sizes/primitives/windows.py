"""Rules for the primitives that slide a window: pools and convolutions."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import JaxprEqn

from onnx2jax.jax_support.equations import bind, shapes_of
from onnx2jax.numerics.spatial.windows import Padding
from onnx2jax.sizes.padder import Padder, Shape, Unbounded, neutral, rule
from onnx2jax.sizes.symbols import is_bounded


def under_windows(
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


def refuse_bounded(*settings: Any) -> None:
    if any(map(is_bounded, jax.tree.leaves(settings))):
        raise Unbounded("the size or the step of a window is bounded")


@rule("reduce_window reduce_window_max reduce_window_min reduce_window_sum")
def _reduce_window(padder: Padder, eqn: JaxprEqn, *args: Array) -> Any:
    params, count = eqn.params, len(eqn.outvars)
    refuse_bounded(params["window_dimensions"], params["window_strides"])
    if max(params["base_dilation"]) > 1:
        refuse_bounded(params["padding"])
    fills = args[count:] or [neutral(eqn.primitive.name, args[0].dtype)]
    where = shapes_of(eqn.invars)[0], range(args[0].ndim), params["padding"]
    pairs = [under_windows(padder, x, *where, fill) for x, fill in zip(args, fills, strict=False)]
    return bind(eqn, *(x for x, _ in pairs), *args[count:], padding=pairs[0][1])


@rule("conv_general_dilated")
def _conv(padder: Padder, eqn: JaxprEqn, x: Array, w: Array) -> Array:
    (shape, kernel), params = shapes_of(eqn.invars), eqn.params
    refuse_bounded(kernel, params["padding"] if max(params["lhs_dilation"]) > 1 else ())
    batch, _, *spatial = params["dimension_numbers"].lhs_spec
    x, padding = under_windows(padder, x, shape, spatial, params["padding"], 0)
    return bind(eqn, padder.masked(x, shape, [batch], 0), w, padding=padding)
