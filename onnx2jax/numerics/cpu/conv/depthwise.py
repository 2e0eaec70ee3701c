"""Convolutions with one input channel in each group, as sums of shifted slices."""

import math
from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax import Array, lax

from onnx2jax.numerics.cpu.conv.groups import accumulator
from onnx2jax.numerics.spatial.windows import Window, pad

UNROLLED_ROWS = 7


@partial(jax.jit, static_argnames="window")
def conv(x: Array, w: Array, window: Window) -> Array:
    rows = w.reshape(-1, *[1] * (x.ndim - 1), w.shape[-1]).astype(accumulator(w.dtype))
    return reduce(lax.add, map(lax.mul, _taps(x, w.shape[-1], window), jnp.unstack(rows)))


@partial(jax.jit, static_argnames="window")
def weight_gradient(x: Array, dy: Array, window: Window) -> Array:
    # XLA would store each tap's products to sum them, so some rows are added up on the way.
    count = min(UNROLLED_ROWS, dy.shape[1])
    extra = -dy.shape[1] % count
    rest = [(0, 0)] * (dy.ndim - 3)

    def rows(z: Array) -> list[Array]:
        z = pad(z, [(0, extra), *rest])
        return [lax.slice_in_dim(z, start, None, count, axis=1) for start in range(count)]

    factors = rows(dy.astype(accumulator(dy.dtype)))
    taps = _taps(x, dy.shape[-1], window)

    def product(tap: Array, factor: Array) -> Array:
        return jnp.where(factor == 0, 0, tap * factor)  # An unused NaN stays out.

    sums = jnp.stack([reduce(lax.add, map(product, rows(tap), factors)) for tap in taps])
    totals = sums.reshape(math.prod(window.shape), -1, dy.shape[-1]).sum(1)
    return totals.reshape(*window.shape, 1, -1)


def _taps(x: Array, outputs: int, window: Window) -> list[Array]:
    x = jnp.repeat(x, outputs // x.shape[-1], -1) if outputs > x.shape[-1] else x
    return window.taps(x.astype(accumulator(x.dtype)))
