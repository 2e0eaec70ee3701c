"""Strided slices: reading them, writing them, and their gradient."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from onnx2jax.frontends.shared.slices import strided_index
from onnx2jax.frontends.tf.registry import op
from onnx2jax.graph.static import Tensor, ints, is_static, scalar
from onnx2jax.runtime.context import Context

Widths = Sequence[tuple[int, Sequence[tuple[int, ...]]]]
"""For some positions, the terms of `end - begin`: a coefficient, then the indices of `factors`."""

strided = partial(op, static=["strides"], maybe_static=["begin", "end", "factors"])


@strided("StridedSlice", folds=True)
def strided_slice(
    ctx: Context,
    x: Tensor,
    begin: Tensor,
    end: Tensor,
    strides: Tensor,
    *factors: Tensor,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
    widths: Widths = (),
) -> Tensor:
    masks = begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask
    return strided_index(ctx, x.shape, strides, masks, _known(widths, factors)).read(x)


@strided("TensorStridedSliceUpdate")
def strided_slice_update(
    ctx: Context,
    x: Array,
    begin: Tensor,
    end: Tensor,
    strides: Tensor,
    value: Array,
    *factors: Tensor,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
    widths: Widths = (),
) -> Array:
    masks = begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask
    return strided_index(ctx, x.shape, strides, masks, _known(widths, factors)).write(x, value)


@strided("StridedSliceGrad", static=["shape", "strides"])
def strided_slice_grad(
    ctx: Context,
    shape: Tensor,
    begin: Tensor,
    end: Tensor,
    strides: Tensor,
    dy: Array,
    *factors: Tensor,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
    widths: Widths = (),
) -> Array:
    masks = begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask
    index = strided_index(ctx, ints(shape), strides, masks, _known(widths, factors))
    return jax.vjp(index.read, jnp.zeros(ints(shape), dy.dtype))[1](dy)[0]


def _known(widths: Widths, factors: Sequence[Tensor]) -> dict[int, Any]:
    """`end - begin` for each position whose factors are all static."""
    return {
        position: sum(n * math.prod(scalar(factors[i]) for i in term) for n, *term in terms)
        for position, terms in widths
        if all(is_static(factors[i]) for _, *term in terms for i in term)
    }
