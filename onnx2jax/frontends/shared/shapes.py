"""Operators that make, repeat, split or pad tensors."""

import itertools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from onnx2jax.frontends.shared.dtypes import INT32
from onnx2jax.frontends.shared.registry import both
from onnx2jax.graph.dtypes import is_integer
from onnx2jax.graph.static import (
    Tensor,
    cast,
    from_dims,
    ints,
    is_static,
    is_symbolic,
    namespace,
    namespace_for,
    scalar,
    symbolic_range,
    to_device,
    type_of,
    unit_axes,
)
from onnx2jax.jax_support.faults import require

both("Rank", "RANK", shape_only=True)(lambda x: np.int32(x.ndim))


@both("Shape", "SHAPE", shape_only=True)
def shape_of(x: Tensor, *, out_type: np.dtype = INT32) -> Tensor:
    return cast(from_dims(x.shape), out_type)


@both("ExpandDims", "EXPAND_DIMS", static=["axis"], folds=True)
def expand_dims(x: Tensor, axis: Tensor) -> Tensor:
    return namespace(x).expand_dims(x, scalar(axis))


@both("Squeeze", "SQUEEZE", folds=True)
def squeeze(x: Tensor, *, squeeze_dims: tuple[int, ...] = ()) -> Tensor:
    return x.squeeze(tuple({normalize_axis_index(a, x.ndim) for a in squeeze_dims}) or unit_axes(x))


@both("Transpose", "TRANSPOSE", static=["perm"], folds=True, kind="transpose")
def transpose(x: Tensor, perm: Tensor) -> Tensor:
    return x.transpose(ints(perm))


@both("BroadcastTo", "BROADCAST_TO", static=["shape"], folds=True)
def broadcast_to(x: Tensor, shape: Tensor) -> Tensor:
    xp = namespace_for(ints(shape), x)
    return xp.broadcast_to(x if xp is np else to_device(x), ints(shape))


@both("BroadcastArgs", "BROADCAST_ARGS", folds=True)
def broadcast_args(first: Tensor, second: Tensor) -> Tensor:
    if namespace(first, second) is np:
        return cast(from_dims(jnp.broadcast_shapes(ints(first), ints(second))), type_of(first))
    rank = max(len(first), len(second))
    first, second = (jnp.pad(s, (rank - len(s), 0), constant_values=1) for s in (first, second))
    require((first == second) | (first == 1) | (second == 1), "the shapes do not broadcast")
    return jnp.where(first == 1, second, first)


@both("Tile", "TILE", static=["multiples"], folds=True)
def tile(x: Tensor, multiples: Tensor) -> Tensor:
    counts = ints(multiples)
    if len(counts) != x.ndim:
        raise ValueError(f"it needs one multiple for each of {x.ndim} axes, not {list(counts)}")
    xp = namespace_for((*x.shape, *counts), x)
    return xp.tile(x if xp is np else to_device(x), counts)


@both("Unpack", "UNPACK", folds=True)
def unpack(x: Tensor, *, num: int, axis: int = 0) -> tuple[Tensor, ...]:
    if x.shape[normalize_axis_index(axis, x.ndim)] != num:
        raise ValueError(f"axis {axis} must have the size {num}")
    return tuple(part.squeeze(axis) for part in namespace(x).split(x, num, axis)) if num else ()


def split(axis: Tensor, x: Tensor, *, num_split: int) -> tuple[Tensor, ...]:
    size = x.shape[normalize_axis_index(scalar(axis), x.ndim)]
    return split_v(x, from_dims([size // num_split] * num_split), axis)


@both("SplitV", "SPLIT_V", static=["sizes", "axis"], folds=True)
def split_v(x: Tensor, sizes: Tensor, axis: Tensor) -> tuple[Tensor, ...]:
    along = normalize_axis_index(scalar(axis), x.ndim)
    rest = x.shape[along] - sum(ints(sizes)) - 1
    parts = [rest if n == -1 else n for n in ints(sizes)]
    if sum(parts) != x.shape[along]:
        raise ValueError(f"parts of the sizes {parts} do not add up to axis {along}")
    if is_static(x):
        return tuple(np.split(x, list(itertools.accumulate(parts[:-1])), along))
    return tuple(lax.split(x, parts, along))


@both("ReverseV2", "REVERSE_V2", static=["axes"], folds=True)
def reverse(x: Tensor, axes: Tensor) -> Tensor:
    return namespace(x).flip(x, normalize_axis_tuple(ints(axes), x.ndim))


@both("Pad PadV2", "PAD PADV2", static=["paddings"], folds=True)
def pad(x: Tensor, paddings: Tensor, value: Tensor = None) -> Tensor:
    widths = pairs(paddings)
    if len(widths) != x.ndim or any(isinstance(n, int) and n < 0 for n in ints(paddings)):
        raise ValueError(f"it needs two widths of 0 or more for each axis, not {widths}")
    value = np.zeros((), x.dtype) if value is None else value.reshape(())
    shape = [n + low + high for n, (low, high) in zip(x.shape, widths, strict=True)]
    if namespace_for(shape, x, value) is np:
        return np.pad(x, widths, constant_values=value) if widths else x
    return lax.pad(to_device(x), to_device(value), [(*width, 0) for width in widths])


@both("MirrorPad", "MIRROR_PAD", static=["paddings"])
def mirror_pad(x: Array, paddings: Tensor, *, mode: str) -> Array:
    if mode not in ("REFLECT", "SYMMETRIC"):
        raise ValueError(f"the mode '{mode}' is neither REFLECT nor SYMMETRIC")
    for size, width in zip(x.shape, pairs(paddings), strict=True):
        if isinstance(size, int) and any(width) and max(width) > size - (mode == "REFLECT"):
            raise ValueError(f"an axis of {size} is too short to mirror {max(width)} entries")
    return jnp.pad(x, pairs(paddings), mode.lower())


def pairs(widths: Any) -> list[tuple[Any, Any]]:
    """The (low, high) pairs in a static value or an attribute."""
    flat = ints(widths)
    return list(zip(flat[::2], flat[1::2], strict=True))


@both("Fill", "FILL", static=["shape"], folds=True)
def fill(shape: Tensor, value: Tensor) -> Tensor:
    return broadcast_to(value.reshape(()), shape)


@both("Range", "RANGE", static=["start", "limit", "delta"], folds=True)
def range_(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    first, end, step = map(scalar, (start, limit, delta))
    if step == 0:
        raise ValueError("the step is 0")
    if any(map(is_symbolic, (start, limit, delta))):
        return symbolic_range(start, limit, delta)
    if (end - first) * step < 0:
        raise ValueError(f"steps of {step} never lead from {first} to {end}")
    count = -((first - end) // step) if is_integer(start) else math.ceil((limit - start) / delta)
    if namespace_for([count]) is np:
        return (start + np.arange(count).astype(start.dtype) * delta).astype(start.dtype)
    return to_device(start) + jnp.arange(count, dtype=start.dtype) * to_device(delta)
