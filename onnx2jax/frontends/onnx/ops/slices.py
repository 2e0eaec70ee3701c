"""Slice, Pad and CenterCropPad."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import max_dim, min_dim
from jax.export import is_symbolic_dim

from onnx2jax.frontends.onnx.choices import check_choice
from onnx2jax.frontends.onnx.domains import op
from onnx2jax.frontends.onnx.ops.operands import Ints, axes_of, cut, placed
from onnx2jax.graph.static import Tensor, ints, is_static

_HUGE = 2**31 - 1
"""From here on, a bound lies beyond any size that a symbolic dimension stands for."""


def _clamped(index: Any, size: Any, low: Any, high: Any) -> Any:
    if is_symbolic_dim(size) and not is_symbolic_dim(index) and abs(index) >= _HUGE:
        return low if index < 0 else high
    return min_dim(max_dim(index + size if index < 0 else index, low), high)


@op("Slice", folds=True, static=["starts", "ends", "axes", "steps"])
def slice_(
    x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Tensor:
    axes = axes_of(range(np.size(starts)) if axes is None else axes, x.ndim)
    steps = (1,) * len(axes) if steps is None else ints(steps)
    if 0 in steps or not np.size(starts) == np.size(ends) == len(axes) == len(steps):
        raise ValueError("a step is 0, or the starts, ends, axes and steps differ in length")
    for axis, start, end, step in zip(axes, ints(starts), ints(ends), steps, strict=True):
        n, back = x.shape[axis], int(step < 0)
        start, end = _clamped(start, n, 0, n - back), _clamped(end, n, -back, n - back)
        x = cut(x, axis, *((end + 1, start + 1) if back else (start, end)), step)
    return x


@op("Pad", since=11, folds=True, static=["pads", "axes"])
def pad(
    x: Tensor, pads: Ints, value: Tensor = None, axes: Ints | None = None, *, mode: str = "constant"
) -> Tensor:
    check_choice("mode", mode, ("constant", "reflect", "edge", "wrap"))
    axes, amounts = axes_of(range(x.ndim) if axes is None else axes, x.ndim), ints(pads)
    if len(amounts) != 2 * len(axes):
        raise ValueError(f"it has {len(amounts)} pads for {len(axes)} axes, and needs two for each")
    by_axis = dict(zip(axes, zip(amounts, amounts[len(axes) :], strict=False), strict=True))
    widths = [by_axis.get(axis, (0, 0)) for axis in range(x.ndim)]
    sizes = [n + low + high for n, (low, high) in zip(x.shape, widths, strict=True)]
    fill = np.zeros((), x.dtype) if value is None or value.size == 0 else value.reshape(())
    xp, x, fill = placed(sizes, x, fill)
    if xp is jnp and mode == "constant":
        return lax.pad(x, fill.astype(x.dtype), [(*width, 0) for width in widths])
    for axis, (low, high) in by_axis.items():
        x = _pad_axis(x, axis, low, high, mode, fill)
    return x


def _pad_axis(x: Tensor, axis: int, low: Any, high: Any, mode: str, fill: Tensor) -> Tensor:
    """Crops by the negative amounts, and then extends what is left by the positive ones."""
    size = x.shape[axis] + low + high
    start = min_dim(max_dim(-low, 0), x.shape[axis])
    x = cut(x, axis, start, x.shape[axis] + min_dim(high, 0))
    kept = x.shape[axis]
    if kept == size:
        return x
    if kept == 0 and mode != "constant":
        raise ValueError(f"axis {axis} is empty, so the mode '{mode}' has nothing to repeat")
    low = min_dim(max_dim(low, 0), size - kept)
    widths = [(low, size - kept - low) if a == axis else (0, 0) for a in range(x.ndim)]
    if is_static(x):
        how: dict[str, Any] = {"constant_values": fill} if mode == "constant" else {"mode": mode}
        return np.pad(x, widths, **how)
    if is_symbolic_dim(kept) or is_symbolic_dim(size) or max(widths[axis]) >= kept:
        return jnp.take(x, _sources(jnp.arange(size) - low, kept, mode), axis, mode="clip")
    return jnp.pad(x, widths, mode)


def _sources(offsets: Array, size: Any, mode: str) -> Array:
    """The entry that each position repeats, however far outside it lies."""
    if mode == "edge":
        return jnp.clip(offsets, 0, size - 1)
    if mode == "wrap":
        return offsets % size
    period = max_dim(2 * size - 2, 1)
    return jnp.minimum(offsets % period, -offsets % period)


@op("Pad", folds=True)
def pad_by_attributes(
    x: Tensor,
    *,
    pads: Sequence[int] = (),
    paddings: Sequence[int] = (),
    value: float = 0.0,
    mode: str = "constant",
) -> Tensor:
    return pad(x, pads or paddings, np.array(value).astype(x.dtype), mode=mode)


@op("CenterCropPad", static=["shape"])
def center_crop_pad(x: Tensor, shape: np.ndarray, *, axes: Sequence[int] | None = None) -> Tensor:
    axes = axes_of(range(x.ndim) if axes is None else axes, x.ndim)
    if len(axes) != shape.size:
        raise ValueError(f"it has {shape.size} sizes for {len(axes)} axes")
    growth = [size - x.shape[axis] for size, axis in zip(ints(shape), axes, strict=True)]
    before = [max_dim(n, 0) // 2 - max_dim(-n, 0) // 2 for n in growth]
    return pad(x, [*before, *(n - low for n, low in zip(growth, before, strict=True))], axes=axes)
