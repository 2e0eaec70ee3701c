"""Chooses how a CPU computes a convolution, and the gradient for its weights."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from onnx2jax.jax_support.compat import firm_barrier
from onnx2jax.jax_support.shard_map import vary_together
from onnx2jax.numerics.cpu.conv import depthwise, parts, repair, unfolding, winograd
from onnx2jax.numerics.cpu.conv.groups import MIN_GROUP, accumulator, bundled
from onnx2jax.numerics.cpu.conv.magnitudes import largest_magnitude
from onnx2jax.numerics.dense import is_large
from onnx2jax.numerics.spatial.conv import plain_conv
from onnx2jax.numerics.spatial.pool import slide
from onnx2jax.numerics.spatial.windows import MAX_TAPS, Window, pad, spread

NARROW_IMAGE = 24
"""XLA multiplies one row of results at a time, which is slow if a row is shorter than this."""

FEW_CHANNELS = 8
"""With fewer channels than this, whole images are quicker to copy than pixels."""

THIN_COLUMN, THIN_ROW = 75, 16
"""The most weights for each output, and the most outputs, for which copying whole images pays."""

MAX_SCRATCH, BAND = 2**26, 2**24
"""A method that needs over `MAX_SCRATCH` bytes goes by bands of rows of about `BAND` bytes."""

Ready = dict[tuple[Any, ...], Any]
"""A convolution's weights as each method needs them, made in advance, under the method's key."""

_BUNDLED, _TRANSPOSED = (), ((),)  # Keys must sort beside Winograd's.


def ready_weights(w: Array, window: Window, groups: int, as_rows: bool) -> Ready:
    """All that `conv` may need of the weights, whatever the size of its input.

    With `as_rows`, that includes large ones as a transposed matrix.
    """
    if _is_depthwise(w, groups) or _piece(w, window, groups):
        return {}
    if _has_long_phases(w, window, groups):
        return ready_weights(*unfolding.unstrided_weights(w, window), groups, as_rows)
    if len(window.shape) > 2:
        return ready_weights(*unfolding.planar_weights(w, window), groups, as_rows)
    whole, count = bundled(w, groups)
    made: Ready = winograd.ready_weights(whole, winograd.choices(w, window, groups))
    if as_rows and groups == 1 and is_large(w):
        made[_TRANSPOSED] = lax.collapse(w, 0, w.ndim - 1).T
    return made if count == groups else {_BUNDLED: whole, **made}


def conv(x: Array, w: Array, window: Window, groups: int, ready: Ready) -> Array:
    """The convolution by the best method, in the type that its sums are made in."""
    if piece := _piece(w, window, groups):
        axis, length = piece
        part = parts.by_taps(x, window, axis, lambda x, own, cut: conv(x, cut(w), own, groups, {}))
        return parts.summed(part, window.shape[axis], length)
    if _is_depthwise(w, groups):
        return depthwise.conv(x, w, window)
    if rows := _band(x, w, window, groups, ready):
        part = parts.by_rows(x, window, lambda x, own, _: _at_once(x, w, own, groups, ready))
        return parts.joined(part, window.positions(x)[0], rows, 1)
    return _at_once(x, w, window, groups, ready)


def weight_gradient(x: Array, dy: Array, window: Window, groups: int) -> Array:
    """The gradient of `conv` for its weights.

    `conv` adds up the results of a window's pieces, so their gradients are concatenated. It
    concatenates bands of rows, so their gradients are added up.
    """
    shape = (*window.shape, x.shape[-1] // groups, dy.shape[-1])
    w = vary_together(jnp.zeros(shape, x.dtype), x)
    if piece := _piece(w, window, groups, is_tangent=True):
        axis, length = piece
        part = parts.by_taps(x, window, axis, lambda x, own, _: weight_gradient(x, dy, own, groups))
        return parts.joined(part, window.shape[axis], length, axis)
    if _is_depthwise(w, groups):
        return depthwise.weight_gradient(x, dy, window)
    x = _without_unused(x, dy, window, groups)

    def transposed(x: Array, window: Window, dy: Array) -> Array:
        has_few_channels = groups == 1 and x.shape[-1] < FEW_CHANNELS
        if has_few_channels and not window.is_tiling and math.prod(window.shape) <= MAX_TAPS:
            return unfolding.weight_gradient(x, dy, window)
        product = partial(_at_once, x, window=window, groups=groups, ready={}, is_tangent=True)
        y, pull_back = jax.vjp(product, w)
        return pull_back(dy.astype(y.dtype))[0].astype(accumulator(w.dtype))

    if rows := _band(x, w, window, groups, {}, is_tangent=True):
        part = parts.by_rows(x, window, lambda x, own, cut: transposed(x, own, cut(dy)))
        return parts.summed(part, dy.shape[1], rows)
    return transposed(x, window, dy)


def _without_unused(x: Array, dy: Array, window: Window, groups: int) -> Array:
    """`x`, with zeros where only results with no gradient read it, so that no NaN gets out."""
    rows = dy.reshape(*dy.shape[:-1], groups, dy.shape[-1] // groups)
    back = window.leading_to(x.shape[1:-1]).reversed()
    largest = spread(largest_magnitude(rows), back.padding, window.strides)
    is_used = firm_barrier(slide(lax.max, largest, 0, back.unpadded())) > 0
    grouped = x.reshape(*x.shape[:-1], groups, x.shape[-1] // groups)
    return jnp.where(is_used[..., None], grouped, 0).reshape(x.shape)


def _piece(
    w: Array, window: Window, groups: int, is_tangent: bool = False
) -> tuple[int, int] | None:
    """The axis along which to cut a window that is too large, and the length of a piece."""
    taps = math.prod(window.shape)
    has_wide_rows = len(window.shape) == 1 and w.shape[-2] >= MIN_GROUP // 2
    suits_xla = (groups == 1 or has_wide_rows) and w.dtype.itemsize >= 4
    suits_xla = suits_xla and not is_tangent and not _is_depthwise(w, groups)
    if taps <= MAX_TAPS or suits_xla or _is_tiling(window, groups):
        return None
    if _has_long_phases(w, window, groups) and not _is_depthwise(w, groups):
        return None
    axis, size = next((axis, size) for axis, size in enumerate(window.shape) if size > 1)
    longest = max(MAX_TAPS // 2 * size // taps, 1)
    return axis, next((n for n in range(longest, longest // 2, -1) if size % n == 0), longest)


def _band(
    x: Array, w: Array, window: Window, groups: int, ready: Ready, is_tangent: bool = False
) -> int | None:
    """How many rows of the result to compute at a time, if not all."""
    rows, *others = window.positions(x)
    batch = 1 if jax.export.is_symbolic_dim(x.shape[0]) else x.shape[0]
    taps = math.prod(window.shape)
    row = batch * math.prod(others) * (taps * x.shape[-1] + w.shape[-1]) * x.dtype.itemsize
    if rows * row <= MAX_SCRATCH or taps == 1 or _is_tiling(window, groups):
        return None
    if len(others) < 2 and _is_left_to_xla(x, w, window, groups, ready, is_tangent):
        return None
    tile = 4 if len(others) < 2 else 1  # Winograd's larger tile.
    length = math.ceil(rows / math.ceil(rows * row / BAND) / tile) * tile
    return length if length < rows else None


def _at_once(
    x: Array, w: Array, window: Window, groups: int, ready: Ready, is_tangent: bool = False
) -> Array:
    """The convolution in one piece. If `w` is a tangent, the method suits the transpose."""
    if _is_tiling(window, groups):
        return unfolding.tiled(x, w, window, ready.get(_TRANSPOSED))
    if _has_long_phases(w, window, groups):
        phases = unfolding.unstrided_input(x, window)
        y = _at_once(phases, *unfolding.unstrided_weights(w, window), groups, ready, is_tangent)
        has_zeros = window.shape[0] % window.strides[0] != 0
        return _within_windows(y, x, w, window) if has_zeros and not is_tangent else y
    if len(window.shape) > 2:
        planes = unfolding.planes(x, window, groups)
        y = _at_once(planes, *unfolding.planar_weights(w, window), groups, ready, is_tangent)
        return y.reshape(x.shape[0], *window.positions(x), w.shape[-1])
    if _is_thin(w, groups) and not is_tangent:
        return unfolding.by_images(x, w, window)
    if _is_left_to_xla(x, w, window, groups, ready, is_tangent):
        return plain_conv(x, w, window, groups)
    whole, count = bundled(w, groups)
    if tiles := winograd.plan(x, w, window, groups, ready):
        made = ready[tiles] if tiles in ready else winograd.weights_at_points(whole, tiles)
        return winograd.conv(x, w, made, count, window, tiles, is_tangent)
    if count == groups or is_tangent:
        return unfolding.unfolded(x, whole, count, window, ready.get(_TRANSPOSED))
    x, window = pad(x, window.padding), window.unpadded()
    y = unfolding.unfolded(x, ready.get(_BUNDLED, whole), count, window, None)
    return _within_windows(y, x, w, window)


def _within_windows(y: Array, x: Array, w: Array, window: Window) -> Array:
    """Repairs `y` if the zeros that were added to `w` have spread a NaN or an infinity of `x`."""
    if x.dtype == jnp.int8:
        return y
    rows = y.reshape(-1, y.shape[-1])  # With axes of one entry, jax 0.10 would copy it.
    return repair.conv(jnp.isnan((y * 0).sum()), rows, x, w, window, y.shape[1:-1]).reshape(y.shape)


def _is_left_to_xla(
    x: Array, w: Array, window: Window, groups: int, ready: Ready, is_tangent: bool
) -> bool:
    if winograd.plan(x, w, window, groups, ready) or _is_thin(w, groups):
        return False
    return math.prod(window.shape) > MAX_TAPS or not _unfolds(x, window, groups, is_tangent)


def _unfolds(x: Array, window: Window, groups: int, is_tangent: bool) -> bool:
    xla_is_slow = groups > 1 or x.dtype.itemsize < 4 or is_tangent
    return xla_is_slow or max(window.shape) == 1 or window.positions(x)[-1] < NARROW_IMAGE


def _is_thin(w: Array, groups: int) -> bool:
    """Whether `w` is like an image network's first layer, for which XLA is slow."""
    *shape, inputs, outputs = w.shape
    is_plain = groups == 1 and len(shape) == 2 and w.dtype == jnp.float32
    is_small = 1 < math.prod(shape) <= MAX_TAPS and w.size // outputs <= THIN_COLUMN
    return is_plain and is_small and inputs < FEW_CHANNELS and outputs <= THIN_ROW


def _is_depthwise(w: Array, groups: int) -> bool:
    return w.shape[-2] == 1 and (groups > 1 or w.shape[-1] == 1)


def _is_tiling(window: Window, groups: int) -> bool:
    return groups == 1 and window.is_tiling


def _has_long_phases(w: Array, window: Window, groups: int) -> bool:
    if groups > 1 or len(window.shape) != 1:
        return False
    (size,), (stride,), _, (dilation,) = window
    return stride > 1 and dilation == 1 and size > 2 * stride and stride * w.shape[-2] >= MIN_GROUP
