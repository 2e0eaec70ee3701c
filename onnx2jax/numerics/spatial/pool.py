"""Pooling of any rank, with channels last."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnx2jax.jax_support.kernel import Kernel, materialized
from onnx2jax.numerics.elementwise import maximum, widened
from onnx2jax.numerics.spatial.windows import Padding, PerAxis, Window, pad

RUN = 4
"""A window over twice as long is made of runs of this many entries, which its neighbours share."""


def max_pool(
    x: Array, window: PerAxis, strides: PerAxis, padding: Padding, dilations: PerAxis
) -> Array:
    """The maximum of each window of `x[N, *S, C]`. The first of equals gets the gradient."""
    return MAX_POOL(x, window=Window.of(window, strides, padding, dilations))[0]


def _maxima(x: Array, window: Window) -> Array:
    if max(window.dilations, default=1) > 1:  # JAX has no reverse mode for these windows.
        return _shifted_maxima(x, window)
    return window.reduced(x, lowest(x.dtype), lax.max)


MAX_POOL = Kernel("max_pool", _maxima)
SUM_POOL = Kernel("sum_pool", lambda x, window: window.reduced(x, np.zeros((), x.dtype), lax.add))


def argmax_pool(
    x: Array, labels: Array, window: PerAxis, strides: PerAxis, padding: Padding, dilations: PerAxis
) -> Array:
    """The integer label of each window's maximum, and the least label among equals."""

    def better(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        keep = (a[0] > b[0]) | (a[0] != a[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
        return lax.select(keep, a[0], b[0]), lax.select(keep, a[1], b[1])

    start = lowest(x.dtype), np.array(jnp.iinfo(labels.dtype).max, labels.dtype)
    operands, at = (lax.stop_gradient(x), labels), Window.of(window, strides, padding, dilations)
    if at.is_concrete_on(x):
        return slide(better, operands, start, at)[1]
    return at.reduced(operands, start, better)[1]


def sum_pool(
    x: Array, window: PerAxis, strides: PerAxis, padding: Padding, dilations: PerAxis
) -> Array:
    at = Window.of(window, strides, padding, dilations)
    return SUM_POOL(widened(x), window=at)[0].astype(x.dtype)


def average_pool(
    x: Array,
    window: PerAxis,
    strides: PerAxis,
    padding: Padding,
    dilations: PerAxis,
    count_padding: bool | Padding = False,
) -> Array:
    """The mean of each window. `count_padding` may also be the part of the padding to count."""
    sums = sum_pool(widened(x), window, strides, padding, dilations)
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


def slide(combine: Callable[[Any, Any], Any], x: Any, fill: Any, window: Window) -> Any:
    """Reduces the windows of a pytree of `[N, *S, C]` by shifted slices, in row-major order."""
    x = jax.tree.map(lambda x, fill: pad(x, window.padding, fill), x, fill)
    is_long = math.prod(window.shape) > 4 * RUN
    for axis in reversed(range(len(window.shape))):
        x = materialized(x, firmly=True) if is_long else x
        size, stride, dilation = window.shape[axis], window.strides[axis], window.dilations[axis]
        x = _along(combine, x, 1 + axis, size, stride, dilation)
    # XLA stores what is padded, and would read that out of order for a transposition that follows.
    return materialized(x, firmly=is_long) if is_long or any(map(any, window.padding)) else x


def _along(
    combine: Callable[[Any, Any], Any], x: Any, axis: int, size: int, stride: int, dilation: int
) -> Any:
    starts = jax.tree.leaves(x)[0].shape[axis] - (size - 1) * dilation

    def cut(x: Any, start: int, length: int, step: int) -> Any:
        return jax.tree.map(lambda x: lax.slice_in_dim(x, start, start + length, step, axis), x)

    runs, terms = size // RUN if size > 2 * RUN else 0, []
    if runs:
        step = math.gcd(stride, RUN * dilation)
        shared = materialized(_along(combine, x, axis, RUN, step, dilation), firmly=True)
        whole = _along(combine, shared, axis, runs, stride // step, RUN * dilation // step)
        terms.append(cut(whole, 0, math.ceil(starts / stride), 1))
    terms += [cut(x, tap * dilation, starts, stride) for tap in range(runs * RUN, size)]
    return reduce(combine, terms)
