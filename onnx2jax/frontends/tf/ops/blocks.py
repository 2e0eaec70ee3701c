"""Operators that trade space for depth or for batch entries."""

import math

import jax.numpy as jnp
from jax import Array, lax

from onnx2jax.core.static import Tensor, ints
from onnx2jax.frontends.tf.ops.slicing import pairs
from onnx2jax.frontends.tf.ops.windows import Layout
from onnx2jax.frontends.tf.registry import op


@op("SpaceToDepth")
def space_to_depth(x: Array, *, block_size: int, data_format: str = "NHWC") -> Array:
    layout, b = Layout(data_format), block_size
    n, h, w, c = layout.ordered(x.shape)
    blocks = layout.to_last(x).reshape(n, h // b, b, w // b, b, c).swapaxes(2, 3)
    return layout.from_last(blocks.reshape(n, h // b, w // b, b * b * c))


@op("DepthToSpace")
def depth_to_space(x: Array, *, block_size: int, data_format: str = "NHWC") -> Array:
    layout, b = Layout(data_format), block_size
    n, h, w, c = layout.ordered(x.shape)
    blocks = layout.to_last(x).reshape(n, h, w, b, b, c // (b * b)).swapaxes(2, 3)
    return layout.from_last(blocks.reshape(n, h * b, w * b, c // (b * b)))


@op("SpaceToBatchND", static=["block_shape", "paddings"])
def space_to_batch(x: Array, block_shape: Tensor, paddings: Tensor) -> Array:
    block, rank = ints(block_shape), len(block_shape)
    rest = x.shape[1 + rank :]
    x = jnp.pad(x, [(0, 0), *pairs(paddings), *[(0, 0)] * len(rest)])
    counts = [size // b for size, b in zip(x.shape[1:], block, strict=False)]
    split = [n for pair in zip(counts, block, strict=True) for n in pair]
    y = jnp.moveaxis(x.reshape(x.shape[0], *split, *rest), range(2, 2 * rank + 1, 2), range(rank))
    return y.reshape(math.prod(block) * x.shape[0], *counts, *rest)


@op("BatchToSpaceND", static=["block_shape", "crops"])
def batch_to_space(x: Array, block_shape: Tensor, crops: Tensor) -> Array:
    block, rank = ints(block_shape), len(block_shape)
    batch, rest = x.shape[0] // math.prod(block), x.shape[1 + rank :]
    y = jnp.moveaxis(x.reshape(*block, batch, *x.shape[1:]), range(rank), range(2, 2 * rank + 1, 2))
    y = y.reshape(batch, *(count * b for count, b in zip(x.shape[1:], block, strict=False)), *rest)
    for axis, (low, high) in enumerate(pairs(crops), 1):
        y = lax.slice_in_dim(y, low, y.shape[axis] - high, axis=axis)
    return y
