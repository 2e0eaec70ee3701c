"""Convolutions as matrix products and shifted slices, with gradients of their own.

XLA's CPU kernel is good only for wide images with one group, and its gradients are slower still.
"""

import itertools
import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from onnx2jax.numerics.cpu import depthwise, winograd
from onnx2jax.numerics.cpu.products import MIN_GROUP, bundled, grouped_product
from onnx2jax.numerics.linear import linear_map
from onnx2jax.numerics.plain_conv import plain_conv, plain_conv_transpose, reversed_kernel
from onnx2jax.numerics.sharding import vary_together
from onnx2jax.numerics.windows import Padding, Window, pad

MAX_TAPS = 64
"""Larger windows would make too long a program if each tap were a slice of its own."""

NARROW_IMAGE = 24
"""XLA's kernel multiplies one row of results at a time, which is slow for fewer than these."""


Forms = dict[tuple[Any, ...], Any]
"""What has been made of a convolution's weights in advance, under the key of each method."""

_BUNDLED = ()


def forms(w: Array, window: Window, groups: int) -> Forms:
    """All that `conv` may need of the weights, whatever the size of its input."""
    if not _takes(w) or _is_depthwise(w, groups):
        return {}
    if _has_long_phases(w, window, groups):
        return forms(*_unstrided_kernel(w, window), groups)
    whole, count = bundled(w, groups)
    made = winograd.forms(whole, winograd.choices(w, window, groups))
    return made if count == groups else {_BUNDLED: whole, **made}


def transposed_forms(w: Array, window: Window, groups: int) -> Forms:
    """For each phase of the strides, its kernel and the forms of that."""
    if not _takes(w) or not _goes_by_phases(window):
        return {}
    w, made = reversed_kernel(w, groups), {}
    for firsts in itertools.product(*map(range, map(min, window.strides, window.shape))):
        kernel, own = _phase(w, window, firsts, window.padding)
        made[firsts] = kernel, forms(kernel, own, groups)
    return made


def conv(x: Array, w: Array, window: Window, groups: int, forms: Forms | None = None) -> Array:
    """With `forms`, even empty ones, the result is quick to compute and not to differentiate."""
    if not _takes(w, x) or not window.is_concrete_on(x):
        return plain_conv(x, w, window, groups)
    w, used = _without_idle_taps(x, w, window)
    is_matrix = groups == 1 and math.prod(used.shape) == 1
    if forms is not None or is_matrix or x.dtype == jnp.int8:
        return _lowered(x, w, used, groups, forms if forms and used == window else {})
    # Under `shard_map`, this is what sums the shards' gradients for a replicated operand.
    x, w = vary_together((x, w))
    return _differentiable(x, w, used, groups)


def conv_transpose(
    x: Array, w: Array, window: Window, groups: int, forms: Forms | None = None
) -> Array:
    """One convolution for each phase of the strides, so that no product is with a zero."""
    sizes = window.covered(x)
    is_concrete = all(isinstance(n, int) and n > 0 for n in (*x.shape[1:], *sizes))
    if not (_takes(w, x) and is_concrete and _goes_by_phases(window)):
        return plain_conv_transpose(x, w, window, groups)
    counts = [-(-size // stride) for size, stride in zip(sizes, window.strides, strict=True)]
    w = reversed_kernel(w, groups)

    def phase(offsets: tuple[int, ...]) -> Array | None:
        firsts, padding = [], []
        for axis, (low, _) in enumerate(window.reversed().padding):
            stride, dilation = window.strides[axis], window.dilations[axis]
            # The first tap that meets an entry of `x`, and not a gap between two.
            before, first = divmod(low - offsets[axis], stride)
            if not (taps := len(range(first, window.shape[axis], stride))):
                return None
            length = counts[axis] + (taps - 1) * dilation
            firsts.append(first)
            padding.append((before, length - before - x.shape[1 + axis]))
        kernel, own = _phase(w, window, firsts, padding)
        kernel, made = forms[tuple(firsts)] if forms else (kernel, forms)
        return conv(x, kernel, own, groups, made)

    phases = list(map(phase, itertools.product(*map(range, window.strides))))
    zeros = jnp.zeros_like(next(y for y in phases if y is not None))
    parts = [zeros if y is None else y for y in phases]
    for axis, stride in reversed(list(enumerate(window.strides, 1))):
        runs = (parts[i : i + stride] for i in range(0, len(parts), stride))
        parts = [lax.collapse(jnp.stack(run, axis + 1), axis, axis + 2) for run in runs]
    return parts[0][:, *map(slice, sizes)]


def _takes(w: Array, x: Array | None = None) -> bool:
    types = (jnp.float32, jnp.float64, jnp.bfloat16, jnp.float16, jnp.int8)
    return (
        w.dtype in types and w.size > 0 and (x is None or (x.dtype == w.dtype and x.shape[0] != 0))
    )


def _goes_by_phases(window: Window) -> bool:
    is_spread = any(s > 1 and d > 1 for s, d in zip(window.strides, window.dilations, strict=True))
    return not is_spread and math.prod(window.strides) <= MAX_TAPS


def _phase(
    w: Array, window: Window, firsts: Sequence[int], padding: Padding
) -> tuple[Array, Window]:
    """The taps that lie a stride apart from `firsts` on, and their window."""
    w = lax.slice(w, (*firsts, 0, 0), w.shape, (*window.strides, 1, 1))
    return w, Window.of(w.shape[:-2], [1] * len(firsts), padding, window.dilations)


def _without_idle_taps(x: Array, w: Array, window: Window) -> tuple[Array, Window]:
    """Drops the kernel's rims where, on a small image, they only ever meet the padding."""
    padding = list(window.padding)
    for axis, count in enumerate(window.positions(x)):
        (low, high), dilation = padding[axis], window.dilations[axis]
        first = max(-(((count - 1) * window.strides[axis] - low) // dilation), 0)
        stop = min((x.shape[1 + axis] - 1 + low) // dilation + 1, w.shape[axis])
        if 0 < stop - first < w.shape[axis]:
            padding[axis] = low - first * dilation, high - (w.shape[axis] - stop) * dilation
            w = lax.slice_in_dim(w, first, stop, axis=axis)
    return w, Window.of(w.shape[:-2], window.strides, padding, window.dilations)


@partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def _differentiable(x: Array, w: Array, window: Window, groups: int) -> Array:
    return _lowered(x, w, window, groups, {})


@partial(_differentiable.defjvp, symbolic_zeros=True)
def _jvp(window: Window, groups: int, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """The transposes of slices are slow, so the input's gradient is a convolution in its turn."""
    (x, w), (dx, dw) = primals, tangents
    back = window.leading_to(x)

    def forward(fixed: Any, linear: Any) -> list[Array]:
        return [_differentiable(*linear, *fixed, window, groups)]

    def transpose(fixed: Any, linear: Any) -> list[Array]:
        return [conv_transpose(linear[0], fixed[0], back, groups)]

    def weigh(fixed: Any, linear: Any) -> list[Array]:
        return [_differentiable(*fixed, *linear, window, groups)]

    def correlate(fixed: Any, linear: Any) -> list[Array]:
        return [depthwise.kernel_gradient(*fixed, *linear, window)]

    terms = []
    if not isinstance(dx, SymbolicZero):
        terms += linear_map(forward, transpose, [w], [dx])
    if not isinstance(dw, SymbolicZero) and _is_depthwise(w, groups):
        terms += linear_map(weigh, correlate, [x], [dw])
    elif not isinstance(dw, SymbolicZero):
        terms.append(_lowered(x, dw, window, groups, {}, is_tangent=True))
    return _differentiable(x, w, window, groups), reduce(jnp.add, terms)


def _lowered(
    x: Array, w: Array, window: Window, groups: int, forms: Forms, is_tangent: bool = False
) -> Array:
    """If `w` is a tangent, what counts is the speed of the transpose."""
    taps, result_type = math.prod(window.shape), jnp.int32 if x.dtype == jnp.int8 else x.dtype
    if _is_depthwise(w, groups):
        return depthwise.conv(x, w, window).astype(result_type)
    if _has_long_phases(w, window, groups):
        x = _unstrided_input(x, window)
        return _lowered(x, *_unstrided_kernel(w, window), groups, forms, is_tangent)
    whole, count = bundled(w, groups)
    if tiles := winograd.plan(x, w, window, groups, forms):
        made = forms[tiles] if tiles in forms else winograd.kernel_at_points(whole, tiles)
        return winograd.conv(x, made, count, window, tiles)
    is_tiling = window.shape == window.strides and max(window.dilations) == 1
    if is_tiling and groups == 1:
        return _tiled(x, w, window).astype(result_type)
    has_long_rows = x.shape[-1] >= 8  # Shorter ones take longer to copy than to multiply.
    xla_is_slow = groups > 1 or x.dtype.itemsize < 4 or (is_tangent and has_long_rows)
    if taps <= MAX_TAPS and (taps == 1 or xla_is_slow or window.positions(x)[-1] < NARROW_IMAGE):
        return _unfolded(x, forms.get(_BUNDLED, whole), count, window).astype(result_type)
    if taps <= MAX_TAPS and groups == 1 and w.shape[-1] <= 4 and taps * w.shape[-1] <= x.shape[-1]:
        return _multiplied_first(x, w, window)
    return plain_conv(x, w, window, groups)


def _is_depthwise(w: Array, groups: int) -> bool:
    return w.shape[-2] == 1 and groups > 1 and math.prod(w.shape[:-2]) <= MAX_TAPS


def _has_long_phases(w: Array, window: Window, groups: int) -> bool:
    if groups > 1 or len(window.shape) != 1:
        return False
    (size,), (stride,), _, (dilation,) = window
    return stride > 1 and dilation == 1 and size > 2 * stride and stride * w.shape[-2] >= MIN_GROUP


def _unstrided_kernel(w: Array, window: Window) -> tuple[Array, Window]:
    """For the same 1-D convolution with the phases of its stride as further channels."""
    (size,), (stride,), _, _ = window
    taps = math.ceil(size / stride)
    w = jnp.pad(w, [(0, taps * stride - size), (0, 0), (0, 0)]).reshape(taps, -1, w.shape[-1])
    return w, Window.of([taps], [1], [(0, 0)], [1])


def _unstrided_input(x: Array, window: Window) -> Array:
    (size,), (stride,), ((low, _),), _ = window
    length = (window.positions(x)[0] + math.ceil(size / stride) - 1) * stride
    return pad(x, [(low, length - low - x.shape[1])]).reshape(x.shape[0], length // stride, -1)


def _multiplied_first(x: Array, w: Array, window: Window) -> Array:
    """With few outputs, it is cheaper to shift each tap's product than the input."""
    products = x @ jnp.moveaxis(w, -2, 0).reshape(x.shape[-1], -1)
    width = w.shape[-1]
    parts = (tap[..., i * width : (i + 1) * width] for i, tap in enumerate(window.taps(products)))
    return reduce(lax.add, parts)


def _unfolded(x: Array, w: Array, groups: int, window: Window) -> Array:
    """Lays the taps side by side, for one matrix product in each group."""
    taps = [tap.reshape(*tap.shape[:-1], groups, -1) for tap in window.taps(x)]
    patches = jnp.concatenate(taps, -1)
    y = grouped_product(lax.collapse(patches, 0, x.ndim - 1), lax.collapse(w, 0, w.ndim - 1))
    return y.reshape(*patches.shape[:-2], w.shape[-1])


def _tiled(x: Array, w: Array, window: Window) -> Array:
    """Windows that do not overlap are only a reshaping of `x`."""
    counts, rank = window.positions(x), len(window.shape)
    x = pad(x, window.padding)[:, *map(slice, np.multiply(counts, window.shape))]
    x = x.reshape(x.shape[0], *itertools.chain(*zip(counts, window.shape, strict=True)), -1)
    x = x.transpose(0, *range(1, 2 * rank, 2), *range(2, 2 * rank + 1, 2), -1)
    y = grouped_product(x.reshape(-1, 1, w.size // w.shape[-1]), lax.collapse(w, 0, w.ndim - 1))
    return y.reshape(x.shape[0], *counts, w.shape[-1])
