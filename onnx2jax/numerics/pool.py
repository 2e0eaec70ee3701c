"""Pooling of any rank, with channels last."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnx2jax.jax_support.kernel import Kernel
from onnx2jax.numerics.cpu import sliding
from onnx2jax.numerics.elementwise import maximum, widened
from onnx2jax.numerics.windows import Padding, Window, pad


def max_pool(
    x: Array,
    window: Sequence[int],
    *,
    strides: Sequence[int],
    padding: Padding,
    dilations: Sequence[int],
) -> Array:
    """The maximum of each window of `x[N, *S, C]`. The first of equals gets the gradient."""
    return _MAX_POOL(x, window=Window.of(window, strides, padding, dilations))[0]


def _plain_maxima(x: Array, window: Window) -> list[Array]:
    if max(window.dilations, default=1) > 1:  # JAX has no reverse mode for these windows.
        return [_shifted_maxima(x, window)]
    return [_reduce(x, lowest(x.dtype), lax.max, *window)]


def _cpu_maxima(larger: Callable[[Array, Array], Array], x: Array, window: Window) -> list[Array]:
    if not sliding.suits(x, window):
        return _plain_maxima(x, window)
    return [sliding.slide(larger, x, lowest(x.dtype), window)]


_MAX_POOL = Kernel(
    "max_pool",
    _plain_maxima,
    cpu=partial(_cpu_maxima, jnp.maximum),
    cpu_transformable=partial(_cpu_maxima, maximum),
)


def argmax_pool(
    x: Array,
    labels: Array,
    window: Sequence[int],
    *,
    strides: Sequence[int],
    padding: Padding,
    dilations: Sequence[int],
) -> Array:
    """The integer label of each window's maximum, and the least label among equals."""

    def better(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        keep = (a[0] > b[0]) | (a[0] != a[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
        return lax.select(keep, a[0], b[0]), lax.select(keep, a[1], b[1])

    start = lowest(x.dtype), np.array(jnp.iinfo(labels.dtype).max, labels.dtype)
    operands, at = (lax.stop_gradient(x), labels), Window.of(window, strides, padding, dilations)
    if at.is_concrete_on(x):
        return sliding.slide(better, operands, start, at)[1]
    return _reduce(operands, start, better, *at)[1]


def sum_pool(
    x: Array,
    window: Sequence[int],
    *,
    strides: Sequence[int],
    padding: Padding,
    dilations: Sequence[int],
) -> Array:
    at = Window.of(window, strides, padding, dilations)
    return _SUM_POOL(widened(x), window=at)[0].astype(x.dtype)


def _plain_sums(x: Array, window: Window) -> list[Array]:
    return [_reduce(x, np.zeros((), x.dtype), lax.add, *window)]


def _cpu_sums(x: Array, window: Window) -> list[Array]:
    is_whole = window.is_concrete_on(x) and window.shape == x.shape[1:-1] == tuple(window.spans)
    if is_whole and not np.any(window.padding):
        return [x.sum(tuple(range(1, x.ndim - 1)), x.dtype, keepdims=True)]
    if not sliding.suits(x, window):
        return _plain_sums(x, window)
    return [sliding.slide(lax.add, x, 0, window)]


_SUM_POOL = Kernel("sum_pool", _plain_sums, cpu=_cpu_sums)


def average_pool(
    x: Array,
    window: Sequence[int],
    *,
    strides: Sequence[int],
    padding: Padding,
    dilations: Sequence[int],
    count_padding: bool | Padding = False,
) -> Array:
    """The mean of each window. `count_padding` may also give just the part that counts."""
    sums = sum_pool(widened(x), window, strides=strides, padding=padding, dilations=dilations)
    if isinstance(count_padding, int):
        count_padding = padding if count_padding else [(0, 0)] * len(window)
    counts: Any = 1
    for axis, (low, high) in enumerate(count_padding):
        size, results = x.shape[axis + 1], sums.shape[axis + 1]
        xp: Any = jnp if any(map(jax.export.is_symbolic_dim, (size, results))) else np
        starts = xp.arange(results) * strides[axis] - padding[axis][0]
        first = xp.maximum(-((starts + low) // dilations[axis]), 0)
        last = xp.minimum((size + high - 1 - starts) // dilations[axis], window[axis] - 1)
        inside = xp.maximum(last - first + 1, 1).astype(sums.dtype)
        counts = counts * inside.reshape(results, *[1] * (len(window) - axis))
    return (sums / counts).astype(x.dtype)


def lowest(dtype: Any) -> np.ndarray:
    """The value that no maximum prefers."""
    return np.array(jnp.iinfo(dtype).min if jnp.issubdtype(dtype, jnp.integer) else -np.inf, dtype)


def _shifted_maxima(x: Array, window: Window) -> Array:
    x = pad(x, window.padding, lowest(x.dtype))
    # The last axis goes first, so that the first of equals in row-major order wins.
    for axis in reversed(range(len(window.shape))):
        stride, dilation, span = window.strides[axis], window.dilations[axis], window.spans[axis]
        length = jax.core.max_dim(x.shape[1 + axis] - span + 1, 0)
        starts = range(0, span, dilation)
        x = reduce(maximum, (lax.slice_in_dim(x, i, i + length, stride, 1 + axis) for i in starts))
    return x


def _reduce(
    x: Any,
    start: Any,
    combine: Callable[..., Any],
    window: Sequence[int],
    strides: Sequence[int],
    padding: Padding,
    dilations: Sequence[int],
) -> Any:
    return lax.reduce_window(
        x,
        start,
        combine,
        (1, *window, 1),
        (1, *strides, 1),
        ((0, 0), *padding, (0, 0)),
        window_dilation=(1, *dilations, 1),
    )
