"""Convolutions as XLA's own operation, which GPUs and TPUs run well."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from onnx2jax.numerics.windows import Window


def plain_conv(
    x: Array, w: Array, window: Window, groups: int, spacing: Sequence[int] | None = None
) -> Array:
    """`spacing` sets the entries of `x` that far apart first."""
    padding, spacing = window.padding, spacing or [1] * len(window.shape)
    if any(jax.export.is_symbolic_dim(width) for pair in padding for width in pair):
        widths = [(*pair, step - 1) for pair, step in zip(padding, spacing, strict=True)]
        x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *widths, (0, 0, 0)])
        padding, spacing = ((0, 0),) * len(widths), [1] * len(widths)
    last = x.ndim - 1
    layout = (0, last, *range(1, last))
    numbers = lax.ConvDimensionNumbers(layout, (last, last - 1, *range(last - 1)), layout)
    narrow_integers = jnp.issubdtype(x.dtype, jnp.integer) and x.dtype.itemsize < 4
    return lax.conv_general_dilated(
        x,
        w,
        window.strides,
        padding,
        tuple(spacing),
        window.dilations,
        numbers,
        feature_group_count=groups,
        preferred_element_type=jnp.int32 if narrow_integers else None,
    )


def plain_conv_transpose(x: Array, w: Array, window: Window, groups: int) -> Array:
    return plain_conv(x, reversed_kernel(w, groups), window.reversed(), groups, window.strides)


def reversed_kernel(w: Array, groups: int) -> Array:
    """The kernel that sends each tap back: mirrored, with inputs and outputs exchanged."""
    *shape, outputs, inputs = w.shape
    w = jnp.flip(w, range(len(shape))).reshape(*shape, outputs, groups, inputs // groups)
    return jnp.swapaxes(w, -1, -3).reshape(*shape, inputs // groups, groups * outputs)
