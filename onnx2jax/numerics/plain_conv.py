"""Convolutions as XLA's own operation, which GPUs and TPUs run well."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from onnx2jax.numerics.windows import Padding, Window


def plain_conv(
    x: Array, w: Array, window: Window, groups: int, spacing: Sequence[int] | None = None
) -> Array:
    """`spacing` sets the entries of `x` that far apart first."""
    if not jnp.issubdtype(x.dtype, jnp.integer):
        return _xla_conv(x, w, window, groups, spacing)
    how: dict[str, Any] = {"window": window, "groups": groups, "spacing": spacing}
    gpu = partial(patch_product, **how)
    return lax.platform_dependent(x, w, cuda=gpu, rocm=gpu, default=partial(_xla_conv, **how))


def _xla_conv(
    x: Array, w: Array, window: Window, groups: int, spacing: Sequence[int] | None
) -> Array:
    padding, spacing = window.padding, spacing or [1] * len(window.shape)
    if any(jax.export.is_symbolic_dim(width) for pair in padding for width in pair):
        x = spread(x, padding, spacing)
        padding, spacing = ((0, 0),) * len(padding), [1] * len(padding)
    last = x.ndim - 1
    layout = (0, last, *range(1, last))
    numbers = lax.ConvDimensionNumbers(layout, (last, last - 1, *range(last - 1)), layout)
    return lax.conv_general_dilated(
        x,
        w,
        window.strides,
        padding,
        tuple(spacing),
        window.dilations,
        numbers,
        feature_group_count=groups,
        preferred_element_type=_result_type(x),
    )


def patch_product(
    x: Array, w: Array, window: Window, groups: int, spacing: Sequence[int] | None = None
) -> Array:
    """A GPU has no convolution that gives integers, and one in floats need not be exact."""
    rank = len(window.shape)
    x = spread(x, window.padding, spacing or [1] * rank)
    counts = window._replace(padding=((0, 0),) * rank).positions(x)
    counts, outputs = [jax.core.max_dim(n, 0) for n in counts], w.shape[-1]
    if 0 in (*counts, *w.shape):
        return jnp.zeros((x.shape[0], *counts, outputs), _result_type(x))
    for axis in reversed(range(rank)):
        starts = jnp.arange(counts[axis]) * window.strides[axis]
        places = starts[:, None] + jnp.arange(window.shape[axis]) * window.dilations[axis]
        x = jnp.moveaxis(jnp.take(x, places, 1 + axis, mode="clip"), 2 + axis, 1 + rank)
    taps, inputs = math.prod(window.shape), w.shape[-2]
    x = x.reshape(x.shape[0], *counts, taps, groups, inputs)
    w = w.reshape(taps, inputs, groups, outputs // groups)
    y = jnp.einsum("...tgc,tcgm->...gm", x, w, preferred_element_type=_result_type(x))
    return y.reshape(x.shape[0], *counts, outputs)


def spread(x: Array, padding: Padding, spacing: Sequence[int]) -> Array:
    """`x` with zeros around its spatial axes, and between entries that are set `spacing` apart."""
    widths = [(*pair, step - 1) for pair, step in zip(padding, spacing, strict=True)]
    return lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *widths, (0, 0, 0)])


def _result_type(x: Array) -> DTypeLike | None:
    return jnp.int32 if jnp.issubdtype(x.dtype, jnp.integer) and x.dtype.itemsize < 4 else None


def plain_conv_transpose(x: Array, w: Array, window: Window, groups: int) -> Array:
    return plain_conv(x, reversed_kernel(w, groups), window.reversed(), groups, window.strides)


def reversed_kernel(w: Array, groups: int) -> Array:
    """The kernel that sends each tap back: mirrored, with inputs and outputs exchanged."""
    *shape, outputs, inputs = w.shape
    w = jnp.flip(w, range(len(shape))).reshape(*shape, outputs, groups, inputs // groups)
    return jnp.swapaxes(w, -1, -3).reshape(*shape, inputs // groups, groups * outputs)
