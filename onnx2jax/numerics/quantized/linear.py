"""Linear quantisation: rounding with straight-through gradients, and products in 8 bits.

No tangent flows through a JAX integer, so codes that are computed from floats come with a float
twin. Results are computed from the codes alone, and only a derivative looks at the twin.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike

from onnx2jax.jax_support.expansion import jvp_of_some
from onnx2jax.jax_support.kernel import materialized
from onnx2jax.numerics.quantized.casts import saturating_cast
from onnx2jax.numerics.spatial import conv
from onnx2jax.numerics.spatial.windows import Padding, PerAxis, pad


class Codes(NamedTuple):
    """Quantised values in their own type, and as float32 with a tangent."""

    exact: Array
    twin: Array


Quantized = Array | Codes
Operand = TypeVar("Operand", bound=Quantized)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def with_slope_of(smooth: Callable[..., Array], value: Array, *args: Array) -> Array:
    """`value`, with the derivative of `smooth(*args)`. Only differentiation calls `smooth`."""
    return value


@partial(with_slope_of.defjvp, symbolic_zeros=True)
def _jvp(smooth: Callable[..., Array], primals: Any, tangents: Any) -> tuple[Array, Array]:
    value, *args = primals
    moving = {i: t for i, t in enumerate(tangents[1:]) if not isinstance(t, SymbolicZero)}
    tangent = jvp_of_some(lambda *args: smooth(*args).astype(value.dtype), args, moving)[1]
    return with_slope_of(smooth, value, *args), tangent


def straight_through(value: Array, source: Array) -> Array:
    """`value`, with the tangent of `source`."""
    return with_slope_of(jnp.positive, value, source)


def exact(x: Quantized) -> Array:
    return x.exact if isinstance(x, Codes) else x


def rearranged(function: Callable[[Array], Array], x: Operand) -> Operand:
    """Moves the elements of quantised values and of their twin alike."""
    return jax.tree.map(function, x)


def centered(x: Quantized, zero_point: Quantized | None = None) -> Array:
    """The codes less their zero point, as float32."""
    values = exact(x).astype(jnp.float32)
    values = straight_through(values, x.twin) if isinstance(x, Codes) else values
    return values if zero_point is None else values - exact(zero_point).astype(jnp.float32)


def dequantize(x: Quantized, scale: Array, zero_point: Quantized | None = None) -> Array:
    return centered(x, zero_point) * scale.astype(jnp.float32)


def quantize(x: Array, scale: Array, zero_point: Array | None, dtype: DTypeLike) -> Codes:
    return to_codes(x / scale.astype(x.dtype), zero_point, dtype)


def to_codes(
    steps: Array, zero_point: Array | None, dtype: DTypeLike, saturate: bool = True
) -> Codes:
    """Rounds a number of quantisation steps. The slope is 1, or 0 where the result saturates."""
    steps = steps.astype(jnp.float32)
    is_integer = jnp.issubdtype(dtype, jnp.integer)
    rounded = jnp.round(lax.stop_gradient(steps)) if is_integer else lax.stop_gradient(steps)
    if zero_point is not None:
        rounded += lax.stop_gradient(zero_point).astype(jnp.float32)
    info = jnp.iinfo(dtype) if is_integer else jnp.finfo(dtype)
    clipped = jnp.clip(rounded, float(info.min), float(info.max))
    codes = clipped.astype(dtype) if is_integer else saturating_cast(rounded, dtype, saturate)
    unsaturated = jnp.where(clipped == rounded, steps, 0)
    return Codes(codes, straight_through(codes.astype(jnp.float32), unsaturated))


def quantize_dynamically(x: Array) -> tuple[Codes, Array, Array]:
    """uint8 codes that span the range of `x` and zero, with their scale and zero point."""
    # As in quantisation-aware training, the range is observed and not differentiated.
    x = materialized(x)
    observed = lax.stop_gradient(x)
    low, high = observed.min(initial=0), observed.max(initial=0)
    scale = jnp.where(low == high, 1, (high - low) / 255)
    zero_point = quantize(-low, scale, None, jnp.uint8).exact
    scale, zero_point = materialized((scale, zero_point))
    return quantize(x, scale, zero_point, jnp.uint8), scale, zero_point


def repeat_blocks(x: Array, block_size: int, axis: int, length: int) -> Array:
    """One value for each block along `axis`, repeated for the `length` elements that they cover."""
    if block_size <= 0 or x.shape[axis] != -(-length // block_size):
        raise ValueError(
            f"{length} elements in blocks of {block_size} do not match the {x.shape[axis]} "
            f"scales or zero points along axis {axis}"
        )
    if x.shape[axis] == 1:
        block_size = length
    return lax.slice_in_dim(jnp.repeat(x, block_size, axis), 0, length, axis=axis)


class Factor(NamedTuple):
    """The right factor of an integer product, with what the product needs of it."""

    signed: Array  # As int8, which XLA multiplies fastest.
    sums: Array  # Of the signed codes, for each column or output channel.
    offset: Array | None  # What making the codes signed has added to their zero point.
    twin: Array | None

    @classmethod
    def of(cls, x: Quantized, axes: Any) -> "Factor":
        signed, offset = _signed(exact(x), None)
        twin = x.twin if isinstance(x, Codes) else None
        return cls(signed, signed.sum(axes, jnp.int32, keepdims=True), offset, twin)

    def zero_point(self, stated: Array | None) -> Array | None:
        """The zero point of the signed codes, as int32."""
        terms = [x.astype(jnp.int32) for x in (stated, self.offset) if x is not None]
        return sum(terms[1:], terms[0]) if terms else None

    def centered(self, zero_point: Array | None) -> Array:
        codes = self.signed if self.twin is None else Codes(self.signed, self.twin)
        return centered(codes, self.zero_point(zero_point))


def matmul(a: Quantized, a_zero: Array | None, b: Factor, b_zero: Array | None) -> Codes:
    """`(a - a_zero) @ (b - b_zero)` in int32. Zero points are by row of `a` and column of `b`."""
    (x, x_zero), w_zero = _signed(exact(a), a_zero), b.zero_point(b_zero)
    x = materialized(x)
    result = jnp.matmul(x, b.signed, preferred_element_type=jnp.int32)
    # XLA can multiply int8 far faster than it sums it, but not by a single column.
    ones = jnp.ones((x.shape[-1], 2), jnp.int8)
    row_sums = jnp.matmul(x, ones, preferred_element_type=jnp.int32)[..., :1]
    if x_zero is not None:
        result -= x_zero * b.sums
        row_sums -= x_zero * x.shape[-1]
    if w_zero is not None:
        result -= w_zero * row_sums
    return _with_twin(result, jnp.matmul, centered(a, a_zero), b.centered(b_zero))


def convolve(
    a: Quantized,
    a_zero: Array | None,
    b: Factor,
    b_zero: Array | None,
    *,
    strides: PerAxis,
    padding: Padding,
    dilations: PerAxis,
    groups: int,
) -> Codes:
    """`conv(a - a_zero, b - b_zero)` in int32. Only `b_zero` may vary, by output channel."""
    (x, x_zero), w, w_zero = _signed(exact(a), a_zero), b.signed, b.zero_point(b_zero)

    def slide(x: Array, w: Array, padding: Padding = padding) -> Array:
        return conv.convolve(x, conv.Filter(w, tuple(strides), tuple(dilations), groups), padding)

    if x_zero is not None and any(map(any, padding)):
        # The padding stands for real zeros, whose code is the zero point.
        x, padding = pad(x, padding, x_zero.astype(jnp.int8)), [(0, 0)] * len(padding)
    result = slide(x, w, padding)
    if x_zero is not None:
        result -= x_zero * b.sums
    if w_zero is not None:
        sums = slide(x, jnp.ones((*w.shape[:-1], groups), jnp.int8), padding)
        sums -= 0 if x_zero is None else x_zero * w[..., 0].size
        result -= w_zero * jnp.repeat(sums, w.shape[-1] // groups, -1)
    return _with_twin(result, slide, centered(a, a_zero), b.centered(b_zero))


def _signed(codes: Array, zero_point: Array | None) -> tuple[Array, Array | None]:
    """The same values as int8 codes and an int32 zero point."""
    zero_point = None if zero_point is None else zero_point.astype(jnp.int32)
    if codes.dtype == jnp.int8:
        return codes, zero_point
    if codes.dtype != jnp.uint8:
        raise ValueError(f"an integer product takes int8 or uint8, not {codes.dtype}")
    shifted = lax.bitcast_convert_type(codes ^ jnp.uint8(128), jnp.int8)
    return shifted, jnp.int32(-128) if zero_point is None else zero_point - 128


def _with_twin(result: Array, product: Callable[..., Array], a: Array, b: Array) -> Codes:
    return Codes(result, with_slope_of(product, result.astype(jnp.float32), a, b))
