"""Keeps a NaN or an infinity whose results are unused out of a convolution's weight gradient."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from onnx2jax.jax_support.absorbing import absorbing_multiply
from onnx2jax.jax_support.expansion import jvp_of_some
from onnx2jax.numerics.plain_conv import spread
from onnx2jax.numerics.windows import Window


@partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2, 3))
def absorbing_conv(
    convolve: Callable[[Array, Array, Window, int], Array],
    is_transposed: bool,
    window: Window,
    groups: int,
    x: Array,
    w: Array,
) -> Array:
    """`convolve(x, w, window, groups)`, where a zero in the result's gradient absorbs any `x`."""
    return convolve(x, w, window, groups)


@partial(absorbing_conv.defjvp, symbolic_zeros=True)
def _jvp(
    convolve: Any, is_transposed: bool, window: Window, groups: int, primals: Any, tangents: Any
) -> tuple[Array, Array]:
    product = partial(absorbing_conv, convolve, is_transposed, window, groups)
    plain = partial(convolve, window=window, groups=groups)

    @partial(jax.checkpoint, prevent_cse=False)  # The backward pass keeps only `x`.
    def weigh(x: Array, dw: Array) -> Array:
        is_finite = jnp.isfinite(x)
        slope = plain(jnp.where(is_finite, x, 0), dw)
        is_odd = ~is_finite.reshape(*x.shape[:-1], groups, x.shape[-1] // groups).all(-1)
        reach = (window.reversed(), window.strides) if is_transposed else (window, None)
        is_spoilt = jnp.repeat(_any_in_window(is_odd, *reach), slope.shape[-1] // groups, -1)
        return absorbing_multiply(slope, jnp.where(is_spoilt, jnp.nan, 1).astype(slope.dtype))

    (x, _), (dx, dw) = primals, tangents
    terms = [] if isinstance(dx, SymbolicZero) else [jvp_of_some(plain, primals, {0: dx})[1]]
    terms += [] if isinstance(dw, SymbolicZero) else [weigh(x, dw)]
    return product(*primals), reduce(lax.add, terms)


def _any_in_window(flags: Array, window: Window, spacing: Sequence[int] | None) -> Array:
    """Whether each window holds one of `flags[N, *S, C]`, once those are set `spacing` apart."""
    flags = spread(flags, window.padding, spacing or [1] * len(window.shape))
    shape, strides, _, dilations = ((1, *values, 1) for values in window)
    return lax.reduce_window(
        flags, False, lax.bitwise_or, shape, strides, "VALID", window_dilation=dilations
    )
