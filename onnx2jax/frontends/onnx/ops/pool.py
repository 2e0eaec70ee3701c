"""Pooling over windows and over whole images, and MaxUnpool."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from onnx2jax.frontends.onnx.domains import op
from onnx2jax.frontends.onnx.windows import place_transposed_window, place_window
from onnx2jax.graph.static import ints
from onnx2jax.numerics.elementwise import absolute, widened
from onnx2jax.numerics.indices.indexing import checked
from onnx2jax.numerics.normalization import root
from onnx2jax.numerics.spatial import pool
from onnx2jax.numerics.spatial.channels import channels_first, channels_last
from onnx2jax.runtime.context import Context


@op("MaxPool", spatial=True)
def max_pool(
    ctx: Context, x: Array, *, kernel_shape: Sequence[int], storage_order: int = 0, **window: Any
) -> Array | tuple[Array, Array]:
    at = place_window(x.shape[2:], kernel_shape, **window)
    y = channels_first(pool.max_pool(channels_last(x), kernel_shape, **at))
    if not any(ctx.node.outputs[1:]):
        return y
    labels = channels_last(jnp.arange(x.size, dtype=np.int64).reshape(x.shape))
    indices = channels_first(pool.argmax_pool(channels_last(x), labels, kernel_shape, **at))
    return y, _column_major(indices, x.shape[2:]) if storage_order else indices


def _column_major(indices: Array, sizes: Sequence[int]) -> Array:
    """Renumbers flat indices so that, within an image, the first spatial axis runs fastest."""
    within = jnp.zeros_like(indices)
    for size in reversed(sizes):
        indices, within = indices // size, within * size + indices % size
    return indices * math.prod(sizes) + within


@op("AveragePool", spatial=True)
def average_pool(
    x: Array,
    *,
    kernel_shape: Sequence[int],
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sequence[int] = (),
    **window: Any,
) -> Array:
    sizes = x.shape[2:]
    at = place_window(sizes, kernel_shape, ceil_mode=ceil_mode, dilations=dilations, **window)
    counted: Any = bool(count_include_pad)
    if counted and ceil_mode and not window.get("auto_pad", "").startswith("SAME"):
        # What a last window overhangs is not padding.
        counted = place_window(sizes, [1] * len(sizes), **window)["padding"]
    y = pool.average_pool(channels_last(x), kernel_shape, count_padding=counted, **at)
    return channels_first(y)


@op("LpPool", spatial=True)
def lp_pool(x: Array, *, kernel_shape: Sequence[int], p: float = 2, **window: Any) -> Array:
    at = place_window(x.shape[2:], kernel_shape, **window)
    sums = pool.sum_pool(_powers(channels_last(x), p), kernel_shape, **at)
    return channels_first(root(sums, p).astype(x.dtype))


def _globally(reduce: Callable[..., Array], x: Array) -> Array:
    return channels_first(reduce(channels_last(x), tuple(range(1, x.ndim - 1)), keepdims=True))


global_average_pool = op("GlobalAveragePool", spatial=True)(partial(_globally, jnp.mean))
op("GlobalMaxPool", spatial=True)(partial(_globally, jnp.max))


@op("GlobalLpPool", spatial=True)
def global_lp_pool(x: Array, *, p: float = 2) -> Array:
    sums = jnp.sum(_powers(channels_last(x), p), tuple(range(1, x.ndim - 1)), keepdims=True)
    return channels_first(root(sums, p).astype(x.dtype))


def _powers(x: Array, p: float) -> Array:
    if p <= 0:
        raise ValueError(f"p must be positive, not {p}")
    return absolute(widened(x)) ** p


@op("MaxUnpool", since=9, static=["output_shape"], checks=["indices"])
def max_unpool(
    x: Array,
    indices: Array,
    output_shape: np.ndarray | None = None,
    *,
    kernel_shape: Sequence[int],
    **window: Any,
) -> Array:
    at = place_transposed_window(x.shape[2:], kernel_shape, **window)
    axes = zip(x.shape[2:], kernel_shape, at["strides"], at["padding"], strict=True)
    sizes = [(size - 1) * stride + span - sum(pair) for size, span, stride, pair in axes]
    shape = (*x.shape[:2], *sizes) if output_shape is None else ints(output_shape)
    if indices.shape != x.shape or len(shape) != x.ndim:
        raise ValueError("the indices must have the input's shape, and output_shape its rank")
    size = math.prod(shape)
    slots = jnp.zeros(size, x.dtype).at[checked(indices, size, from_end=False)]
    return slots.set(x, mode="drop").reshape(shape)
