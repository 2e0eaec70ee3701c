"""Trades space for depth or for batch entries, with channels last."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from onnx2jax.numerics.spatial.windows import Padding


def space_to_depth(x: Array, b: int) -> Array:
    n, h, w, c = x.shape
    blocks = x.reshape(n, h // b, b, w // b, b, c).swapaxes(2, 3)
    return blocks.reshape(n, h // b, w // b, b * b * c)


def depth_to_space(x: Array, b: int) -> Array:
    n, h, w, c = x.shape
    blocks = x.reshape(n, h, w, b, b, c // (b * b)).swapaxes(2, 3)
    return blocks.reshape(n, h * b, w * b, c // (b * b))


def space_to_batch(x: Array, block: Sequence[int], padding: Padding) -> Array:
    rank = len(block)
    rest = x.shape[1 + rank :]
    x = jnp.pad(x, [(0, 0), *padding, *[(0, 0)] * len(rest)])
    counts = [size // b for size, b in zip(x.shape[1:], block, strict=False)]
    split = [n for pair in zip(counts, block, strict=True) for n in pair]
    y = jnp.moveaxis(x.reshape(x.shape[0], *split, *rest), range(2, 2 * rank + 1, 2), range(rank))
    return y.reshape(math.prod(block) * x.shape[0], *counts, *rest)


def batch_to_space(x: Array, block: Sequence[int], crops: Padding) -> Array:
    rank = len(block)
    batch, rest = x.shape[0] // math.prod(block), x.shape[1 + rank :]
    y = jnp.moveaxis(x.reshape(*block, batch, *x.shape[1:]), range(rank), range(2, 2 * rank + 1, 2))
    y = y.reshape(batch, *(count * b for count, b in zip(x.shape[1:], block, strict=False)), *rest)
    for axis, (low, high) in enumerate(crops, 1):
        y = lax.slice_in_dim(y, low, y.shape[axis] - high, axis=axis)
    return y
