"""Operators that read or write images at computed places: grids, offsets and blocks."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import max_dim

from onnx2jax.frontends.onnx.choices import chosen
from onnx2jax.frontends.onnx.domains import op
from onnx2jax.frontends.onnx.windows import place_window
from onnx2jax.graph.dtypes import is_integer
from onnx2jax.graph.static import ints
from onnx2jax.numerics.elementwise import widened
from onnx2jax.numerics.spatial.channels import channels_first, channels_last
from onnx2jax.numerics.spatial.resize import LINEAR, cubic
from onnx2jax.numerics.spatial.sampling import sample
from onnx2jax.numerics.spatial.windows import MAX_TAPS, Window, spans

KERNELS = {"nearest": None, "linear": LINEAR, "cubic": cubic()}
KERNELS |= {"bilinear": LINEAR, "bicubic": cubic()}  # Their names before opset 20.


@op("GridSample", since=16)
def grid_sample(
    x: Array,
    grid: Array,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Array:
    mirror = "reflect" if align_corners else "symmetric"
    paddings = {"zeros": "zeros", "border": "edge", "reflection": mirror}
    kernel, padding = chosen("mode", mode, KERNELS), chosen("padding_mode", padding_mode, paddings)
    if grid.ndim != x.ndim or grid.shape[-1] != x.ndim - 2:
        raise ValueError("the grid must have the input's rank, and a coordinate per spatial axis")
    grid = widened(grid)
    points = [
        (p + 1) / 2 * (size - 1) if align_corners else ((p + 1) * size - 1) / 2
        for p, size in zip(jnp.unstack(grid, axis=-1)[::-1], x.shape[2:], strict=True)
    ]
    blends_integers = is_integer(x) and mode != "nearest"
    image = channels_last(x.astype(np.float64) if blends_integers else x)
    read = partial(sample, kernel=kernel, padding=padding)
    return channels_first(jax.vmap(read)(image, points).astype(x.dtype))


@op("AffineGrid", since=20, static=["size"])
def affine_grid(theta: Array, size: np.ndarray, *, align_corners: int = 0) -> Array:
    sizes, wide = ints(size)[2:], widened(theta)
    if theta.shape[1:] != (len(sizes), len(sizes) + 1):
        raise ValueError(f"theta does not hold affine maps of {len(sizes)} spatial axes")
    columns = jnp.unstack(jnp.expand_dims(wide, range(1, len(sizes) + 1)), axis=-1)
    grid = columns[-1]
    for axis, count in enumerate(sizes):
        index = lax.broadcasted_iota(wide.dtype, (*sizes, 1), axis)
        steps = 2 * index / max_dim(count - 1, 1) if align_corners else (2 * index + 1) / count
        grid = grid + columns[-2 - axis] * (steps - 1)
    return grid.astype(theta.dtype)


@op("DeformConv", since=19, learnt=["w", "b"])
def deform_conv(
    x: Array,
    w: Array,
    offset: Array,
    b: Array | None = None,
    mask: Array | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    **window: Any,
) -> Array:
    (batch, channels, *sizes), kernel = x.shape, w.shape[2:]
    places, rank = _window_places(sizes, kernel, window), len(sizes)
    results = jnp.broadcast_shapes(*(p.shape for p in places))[rank:]
    if min(group, offset_group) < 1 or channels != w.shape[1] * group or channels % offset_group:
        raise ValueError(f"{channels} channels do not suit the kernel, group and offset_group")
    if offset.shape != (expected := (batch, offset_group * math.prod(kernel) * rank, *results)):
        raise ValueError(f"the offsets must have the shape {list(expected)}")

    offset = widened(offset).reshape(batch, offset_group, *kernel, rank, *results)
    points = list(map(jnp.add, places, jnp.unstack(offset, axis=2 + rank)))
    images = jnp.moveaxis(x.reshape(batch, offset_group, channels // offset_group, *sizes), 2, -1)
    patches = jax.vmap(jax.vmap(sample))(images, points)
    if mask is not None:
        patches = patches * mask.reshape(*patches.shape[:-1], 1)
    depth = math.prod(w.shape[1:])
    patches = jnp.moveaxis(patches, -1, 2).reshape(batch, group, depth, math.prod(results))
    y = jnp.einsum("gmk,ngkp->ngmp", w.reshape(group, -1, depth), patches.astype(w.dtype))
    y = y.reshape(batch, w.shape[0], *results)
    return y if b is None else y + b.reshape(-1, *[1] * rank)


@op("Col2Im", since=18, static=["image_shape", "block_shape"])
def col2im(x: Array, image_shape: np.ndarray, block_shape: np.ndarray, **window: Any) -> Array:
    sizes, block = ints(image_shape), ints(block_shape)
    places = _window_places(sizes, block, window)
    grid = jnp.broadcast_shapes(*(p.shape for p in places))
    area, count = math.prod(block), math.prod(grid[len(block) :])
    if x.ndim != 3 or x.shape[1] % area or x.shape[2] != count:
        raise ValueError(f"the input must have the shape [N, C * {area}, {count}]")
    leading, wide = (x.shape[0], x.shape[1] // area), widened(x)
    at, rank = Window.of(block, **place_window(sizes, block, **window)), len(block)
    if all(isinstance(n, int) and n > 0 for n in grid) and at.overlaps <= MAX_TAPS:
        patches = wide.reshape(math.prod(leading), *grid, 1)
        patches = jnp.moveaxis(patches, range(1, 1 + rank), range(1 + rank, 1 + 2 * rank))
        y = at.leading_to(sizes).overlap_add(patches)
        return y.reshape(*leading, *sizes).astype(x.dtype)
    slots = jnp.zeros((*leading, *sizes), wide.dtype).at[:, :, *places]
    y = slots.add(wide.reshape(*leading, *grid), mode="drop", wrap_negative_indices=False)
    return y.astype(x.dtype)


def _window_places(sizes: Sequence[int], kernel: Sequence[int], window: Any) -> list[Array]:
    """For each axis, where each tap of each window lies. They broadcast to [*kernel, *windows]."""
    at, rank, places = place_window(sizes, kernel, **window), len(sizes), []
    for axis, span in enumerate(spans(kernel, at["dilations"])):
        stride, (low, high) = at["strides"][axis], at["padding"][axis]
        shape, count = [1] * (2 * rank), (sizes[axis] + low + high - span) // stride + 1
        shape[axis], shape[rank + axis] = kernel[axis], count
        taps, starts = (lax.broadcasted_iota(np.int32, shape, a) for a in (axis, rank + axis))
        places.append(taps * at["dilations"][axis] + starts * stride - low)
    return places
