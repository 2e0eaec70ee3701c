"""Convolutions of any rank, with channels last."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

Padding = Sequence[tuple[Any, Any]]
"""A (low, high) pair for each spatial axis. The sizes may be symbolic."""


def spans(window: Sequence[int], dilations: Sequence[int]) -> list[int]:
    """The lengths that a dilated window covers."""
    return [(size - 1) * dilation + 1 for size, dilation in zip(window, dilations, strict=True)]


def same_padding(
    sizes: Sequence[Any],
    window: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    upper: bool = True,
) -> Padding:
    """The padding that gives `ceil(size / stride)` results. An odd one goes high if `upper`."""
    totals = [
        jax.core.max_dim(span - 1 - (size - 1) % stride, 0)
        for size, span, stride in zip(sizes, spans(window, dilations), strides, strict=True)
    ]
    return [split_padding(total, upper) for total in totals]


def split_padding(total: Any, upper: bool) -> tuple[Any, Any]:
    half = total // 2
    return (half, total - half) if upper else (total - half, half)


def conv(
    x: Array,
    w: Array,
    *,
    strides: Sequence[int],
    padding: Padding,
    dilations: Sequence[int],
    groups: int,
) -> Array:
    """Correlates `x[N, *S, C]` with `w[*K, C / groups, M]`. Narrow integers give int32."""
    return _general(x, w, strides, padding, (1,) * len(strides), dilations, groups)


def conv_transpose(
    x: Array,
    w: Array,
    *,
    strides: Sequence[int],
    padding: Padding,
    dilations: Sequence[int],
    groups: int,
) -> Array:
    """The transpose of `conv`, for `x[N, *S, C]` and `w[*K, M / groups, C]`.

    The padding is cropped from the full result, and a negative one adds zeros.
    """
    *window, outputs, inputs = w.shape
    w = jnp.flip(w, range(len(window))).reshape(*window, outputs, groups, inputs // groups)
    w = jnp.swapaxes(w, -1, -3).reshape(*window, inputs // groups, groups * outputs)
    padding = [
        (span - 1 - low, span - 1 - high)
        for span, (low, high) in zip(spans(window, dilations), padding, strict=True)
    ]
    return _general(x, w, (1,) * len(window), padding, strides, dilations, groups)


def _general(
    x: Array,
    w: Array,
    strides: Sequence[int],
    padding: Padding,
    input_dilations: Sequence[int],
    dilations: Sequence[int],
    groups: int,
) -> Array:
    if any(jax.export.is_symbolic_dim(width) for pair in padding for width in pair):
        widths = [(*pair, step - 1) for pair, step in zip(padding, input_dilations, strict=True)]
        x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *widths, (0, 0, 0)])
        padding, input_dilations = [(0, 0)] * len(widths), [1] * len(widths)
    last = x.ndim - 1
    layout = (0, last, *range(1, last))
    numbers = lax.ConvDimensionNumbers(layout, (last, last - 1, *range(last - 1)), layout)
    narrow_integers = jnp.issubdtype(x.dtype, jnp.integer) and x.dtype.itemsize < 4
    return lax.conv_general_dilated(
        x,
        w,
        tuple(strides),
        tuple(padding),
        tuple(input_dilations),
        tuple(dilations),
        numbers,
        feature_group_count=groups,
        preferred_element_type=jnp.int32 if narrow_integers else None,
    )
