"""Operators that read a shape, or rearrange a tensor's elements."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.core import max_dim, min_dim
from numpy.lib.array_utils import normalize_axis_index

from onnx2jax.frontends.onnx.choices import check_choice
from onnx2jax.frontends.onnx.domains import op
from onnx2jax.frontends.onnx.ops.operands import Ints, axes_of, cut, placed
from onnx2jax.graph.static import Tensor, Value, from_dims, ints, namespace, scalar, unit_axes
from onnx2jax.runtime.context import Context


@op("Identity", folds=True, elementwise=True, maybe_static=["x"])
def identity(x: Value) -> Value:
    return x


@op("Shape", shape_only=True)
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> np.ndarray:
    return from_dims(x.shape[start:end])


@op("Size", shape_only=True)
def size_of(x: Tensor) -> np.ndarray:
    return from_dims(math.prod(x.shape))


@op("Reshape", folds=True, static=["shape"])
def reshape(x: Tensor, shape: Ints, *, allowzero: int = 0) -> Tensor:
    sizes = ints(shape)
    if any(isinstance(n, int) and n < -1 for n in sizes):
        raise ValueError(f"the shape {sizes} has a size below -1")
    if not allowzero:
        if 0 in sizes[x.ndim :]:
            raise ValueError(f"a 0 in the shape {sizes} copies a dimension that the input lacks")
        sizes = tuple(x.shape[axis] if n == 0 else n for axis, n in enumerate(sizes))
    if -1 in sizes and 0 in sizes:
        raise ValueError(f"the -1 in the empty shape {sizes} could be any size")
    return x.reshape(sizes)


@op("Flatten", folds=True)
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    if not -x.ndim <= axis <= x.ndim:
        raise ValueError(f"axis {axis} is out of range for rank {x.ndim}")
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@op("Squeeze", folds=True, static=["axes"])
def squeeze(x: Tensor, axes: Ints | None = None) -> Tensor:
    named = () if axes is None else axes_of(sorted(set(ints(axes))), x.ndim)
    return x.squeeze(named or unit_axes(x))


@op("Unsqueeze", folds=True, static=["axes"])
def unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    return namespace(x).expand_dims(x, axes_of(axes, x.ndim + np.size(axes)))


@op("Transpose", folds=True)
def transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return x.transpose(perm or None)


@op("Concat", folds=True, along_axis=True)
def concat(*inputs: Tensor, axis: int = 1) -> Tensor:
    # Exporters start a growing tensor from an empty one of any shape.
    filled = [x for x in inputs if x.size != 0]
    if filled and any(x.ndim != filled[0].ndim or x.shape[axis] == 0 for x in inputs):
        inputs = tuple(filled)
    return namespace(*inputs).concatenate(inputs, axis)


def pieces(x: Tensor, sizes: Sequence[Any], axis: int) -> list[Tensor]:
    """Cuts `x` into consecutive parts of the given sizes."""
    if sum(sizes) != x.shape[axis] or any(isinstance(n, int) and n < 0 for n in sizes):
        raise ValueError(f"parts of sizes {list(sizes)} do not make up a size of {x.shape[axis]}")
    return [cut(x, axis, *ends) for ends in pairwise(accumulate(sizes, initial=0))]


@op("Split", folds=True, static=["split"], along_axis=True)
def split_(
    ctx: Context,
    x: Tensor,
    split: Ints | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
) -> tuple[Tensor, ...]:
    axis, count = normalize_axis_index(axis, x.ndim), len(ctx.node.outputs)
    sizes, length = () if split is None else ints(split), x.shape[axis]
    if len(sizes or [0] * count) != count or num_outputs not in (None, count):
        raise ValueError(f"it names {count} outputs, but asks for {num_outputs or len(sizes)}")
    if not sizes and (num_outputs is None or length % count == 0):
        sizes = (length // count,) * count
    elif not sizes:
        step = -(-length // count)
        sizes = tuple(max_dim(min_dim(step, length - i * step), 0) for i in range(count))
    return tuple(pieces(x, sizes, axis))


@op("Expand", folds=True, static=["shape"])
def expand(x: Tensor, shape: np.ndarray) -> Tensor:
    sizes = jnp.broadcast_shapes(x.shape, ints(shape))
    xp, x = placed(sizes, x)
    return xp.broadcast_to(x, sizes)


@op("Tile", since=6, folds=True, static=["repeats"])
def tile(x: Tensor, repeats: Ints) -> Tensor:
    counts = ints(repeats)
    if len(counts) != x.ndim:
        raise ValueError(f"it has {len(counts)} repeats for {x.ndim} dimensions")
    sizes = [count * n for count, n in zip(counts, x.shape, strict=True)]
    xp, x = placed(sizes, x)
    spread = [n for pair in zip(counts, x.shape, strict=True) for n in pair]
    return xp.broadcast_to(xp.expand_dims(x, tuple(range(0, 2 * x.ndim, 2))), spread).reshape(sizes)


@op("Tile", folds=True, static=["tiles", "axis"])
def tile_one_axis(x: Tensor, tiles: np.ndarray, axis: np.ndarray) -> Tensor:
    (chosen,) = axes_of(axis, x.ndim)
    return tile(x, [scalar(tiles) if a == chosen else 1 for a in range(x.ndim)])


@op("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    check_choice("mode", mode, ("DCR", "CRD"))
    (n, c, h, w), b = x.shape, blocksize
    if mode == "DCR":
        x = x.reshape(n, b, b, c // b**2, h, w).transpose(0, 3, 4, 1, 5, 2)
    else:
        x = x.reshape(n, c // b**2, b, b, h, w).transpose(0, 1, 4, 2, 5, 3)
    return x.reshape(n, c // b**2, h * b, w * b)


@op("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    check_choice("mode", mode, ("DCR", "CRD"))
    (n, c, h, w), b = x.shape, blocksize
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    x = x.reshape(n, c, h // b, b, w // b, b).transpose(order)
    return x.reshape(n, c * b**2, h // b, w // b)
