"""Convolutions as matrix products and shifted slices, with gradients of their own.

XLA's own convolution is good only for wide images with one group, and its gradients are slower.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from onnx2jax.jax_support.kernel import Kernel
from onnx2jax.jax_support.linear_map import linear_map
from onnx2jax.jax_support.shard_map import vary_together
from onnx2jax.numerics.cpu.conv import methods
from onnx2jax.numerics.cpu.conv.groups import MIN_GROUP, accumulator, grouped_product
from onnx2jax.numerics.cpu.conv.methods import Ready
from onnx2jax.numerics.preparation import ADAPTERS
from onnx2jax.numerics.spatial.conv import (
    CONV,
    CONV_TRANSPOSE,
    Filter,
    absorbing_conv,
    plain_conv,
    plain_conv_transpose,
    reversed_weights,
)
from onnx2jax.numerics.spatial.windows import MAX_TAPS, Padding, Window


def _made_ready(filter: Filter, may_copy: bool) -> Filter:
    if not may_copy:
        return filter
    make = _ready_transposed if filter.transposed else partial(_ready_weights, as_rows=True)
    window = filter.window([(0, 0)] * len(filter.strides))
    return dataclasses.replace(filter, ready=make(filter.weights, window, filter.groups))


def _ready_weights(w: Array, window: Window, groups: int, as_rows: bool = False) -> Ready:
    return methods.ready_weights(w, window, groups, as_rows) if _takes(w) else {}


def _ready_transposed(w: Array, window: Window, groups: int) -> Ready:
    """The weights for each phase of the strides, each with its own ready-made weights."""
    if _takes(w) and _multiplies_first(w, window):
        return {(): _by_input(w, groups)}
    if not _takes(w) or not _goes_by_phases(window):
        return {}
    w, made = reversed_weights(w, groups), {}
    for firsts in itertools.product(*map(range, map(min, window.strides, window.shape))):
        part, own = _phase(w, window, firsts, window.padding)
        made[firsts] = part, _ready_weights(part, own, groups)
    return made


def conv(x: Array, w: Array, window: Window, groups: int, ready: Ready | None = None) -> Array:
    """The convolution: quick to differentiate if `ready` is `None`, and else quick to run."""
    if not _takes(w, x) or not window.is_concrete_on(x):
        return absorbing_conv(plain_conv, False, window, groups, x, w)
    w, used = _without_idle_taps(x, w, window)
    if ready is not None or x.dtype == jnp.int8:
        return _lowered(x, w, used, groups, ready if ready and used == window else {})
    # Under `shard_map`, this is what sums the shards' gradients for a replicated operand.
    x, w = vary_together((x, w))
    return _differentiable("y", used, groups, {"x": x, "w": w})


def conv_transpose(
    x: Array, w: Array, window: Window, groups: int, ready: Ready | None = None
) -> Array:
    """The transposed convolution with no products by zero: usually one `conv` for each phase."""
    sizes = window.covered(x)
    is_taken = _takes(w, x) and all(isinstance(n, int) and n > 0 for n in (*x.shape[1:], *sizes))
    if is_taken and _multiplies_first(w, window):
        if ready:
            return _overlapped(x, ready[()], window, groups)
        return absorbing_conv(_overlapped_by_weights, True, window, groups, x, w)
    if not (is_taken and _goes_by_phases(window)):
        return absorbing_conv(plain_conv_transpose, True, window, groups, x, w)
    counts = [-(-size // stride) for size, stride in zip(sizes, window.strides, strict=True)]
    w = reversed_weights(w, groups)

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
        part, own = _phase(w, window, firsts, padding)
        part, made = ready[tuple(firsts)] if ready else (part, ready)
        return conv(x, part, own, groups, made)

    phases = list(map(phase, itertools.product(*map(range, window.strides))))
    zeros = jnp.zeros_like(next(y for y in phases if y is not None))
    parts = [zeros if y is None else y for y in phases]
    for axis, stride in reversed(list(enumerate(window.strides, 1))):
        runs = (parts[i : i + stride] for i in range(0, len(parts), stride))
        parts = [lax.collapse(jnp.stack(run, axis + 1), axis, axis + 2) for run in runs]
    return parts[0][:, *map(slice, sizes)]


def _takes(w: Array, x: Array | None = None) -> bool:
    types = (jnp.float32, jnp.float64, jnp.bfloat16, jnp.float16, jnp.int8)
    takes_x = x is None or (x.dtype == w.dtype and x.shape[0] != 0)
    return w.dtype in types and w.size > 0 and takes_x


def _goes_by_phases(window: Window) -> bool:
    is_spread = any(s > 1 and d > 1 for s, d in zip(window.strides, window.dilations, strict=True))
    return not is_spread and math.prod(window.strides) <= MAX_TAPS


def _multiplies_first(w: Array, window: Window) -> bool:
    """Whether the phases would be too many, or their products too narrow."""
    phases = math.prod(window.strides)
    is_narrow = phases > 4 and w.shape[-2] < MIN_GROUP
    return (phases > MAX_TAPS or is_narrow) and window.overlaps <= MAX_TAPS


def _by_input(w: Array, groups: int) -> Array:
    """Transposed weights as a matrix: [C / groups, groups * taps * M / groups]."""
    w = w.reshape(-1, groups, w.shape[-1] // groups)
    return lax.collapse(w.transpose(2, 1, 0), 1)


def _overlapped_by_weights(x: Array, w: Array, window: Window, groups: int) -> Array:
    return _overlapped(x, _by_input(w, groups), window, groups)


def _overlapped(x: Array, matrix: Array, window: Window, groups: int) -> Array:
    """Makes a whole window of results from each entry of `x`, and adds the overlapping windows."""
    rows = x.reshape(-1, groups, len(matrix))
    if len(matrix) == 1:
        products = rows.astype(accumulator(x.dtype)) * matrix.reshape(1, groups, -1)
    else:
        products = grouped_product(rows, matrix)
    products = products.reshape(*x.shape[:-1], groups, *window.shape, -1)
    y = window.overlap_add(lax.collapse(jnp.moveaxis(products, x.ndim - 1, -2), products.ndim - 2))
    y = lax.optimization_barrier(y)  # Within a transposition, XLA would not vectorise the sums.
    return y if x.dtype == jnp.int8 else y.astype(x.dtype)


def _phase(
    w: Array, window: Window, firsts: Sequence[int], padding: Padding
) -> tuple[Array, Window]:
    """The taps that lie a stride apart from `firsts` on, and their window."""
    w = lax.slice(w, (*firsts, 0, 0), w.shape, (*window.strides, 1, 1))
    return w, Window.of(w.shape[:-2], [1] * len(firsts), padding, window.dilations)


def _without_idle_taps(x: Array, w: Array, window: Window) -> tuple[Array, Window]:
    """Drops the outer taps that, on a small image, only ever meet the padding."""
    padding = list(window.padding)
    for axis, count in enumerate(window.positions(x)):
        (low, high), dilation = padding[axis], window.dilations[axis]
        first = max(-(((count - 1) * window.strides[axis] - low) // dilation), 0)
        stop = min((x.shape[1 + axis] - 1 + low) // dilation + 1, w.shape[axis])
        if 0 < stop - first < w.shape[axis]:
            padding[axis] = low - first * dilation, high - (w.shape[axis] - stop) * dilation
            w = lax.slice_in_dim(w, first, stop, axis=axis)
    return w, Window.of(w.shape[:-2], window.strides, padding, window.dilations)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _differentiable(wanted: str, window: Window, groups: int, given: dict[str, Array]) -> Array:
    """The result "y" from the input "x" and the weights "w", or the gradient "w" from "x" and "y".

    The convolution and its two gradients are each other's transposes.
    """
    if wanted == "y":
        return _lowered(given["x"], given["w"], window, groups, {})
    return methods.weight_gradient(given["x"], given["y"], window, groups).astype(given["x"].dtype)


@partial(_differentiable.defjvp, symbolic_zeros=True)
def _jvp(wanted: str, window: Window, groups: int, primals: Any, tangents: Any) -> Any:
    # The transposes of slices are slow, so the input's gradient is a convolution too.
    (given,), (moves,) = primals, tangents
    back = window.leading_to(given["x"].shape[1:-1])

    def product(result: str, first: str, second: str, fixed: Any, linear: Any) -> list[Array]:
        pair = {first: fixed[0], second: linear[0]}
        if result == "x":
            return [conv_transpose(pair["y"], pair["w"], back, groups)]
        return [_differentiable(result, window, groups, pair)]

    terms = []
    for moving, other in itertools.permutations(given):
        if not isinstance(moves[moving], SymbolicZero):
            forward = partial(product, wanted, other, moving)
            transpose = partial(product, moving, other, wanted)
            terms += linear_map(forward, transpose, [given[other]], [moves[moving]])
    return _differentiable(wanted, window, groups, given), reduce(jnp.add, terms)


def _lowered(x: Array, w: Array, window: Window, groups: int, ready: Ready) -> Array:
    y = methods.conv(x, w, window, groups, ready)
    return y if x.dtype == jnp.int8 else y.astype(x.dtype)


def _register(kernel: Kernel, function: Callable[..., Array]) -> None:
    kernel.register(
        "cpu",
        lambda x, w, ready, **how: function(x, w, ready=ready or {}, **how),
        transformable=lambda x, w, _, **how: function(x, w, **how),
    )


_register(CONV, conv)
_register(CONV_TRANSPOSE, conv_transpose)
ADAPTERS["cpu", Filter] = _made_ready
