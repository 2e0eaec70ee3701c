"""Strided slices: reading them, writing them, and their gradient."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from onnx2jax.frontends.shared.registry import with_attributes_of
from onnx2jax.frontends.shared.slices import strided_index
from onnx2jax.frontends.tf.registry import op
from onnx2jax.graph.static import Tensor, ints
from onnx2jax.runtime.context import Context

strided = partial(op, static=["strides"], maybe_static=["begin", "end", "factors"])


@strided("StridedSlice", folds=True)
@with_attributes_of(strided_index)
def strided_slice(
    ctx: Context,
    x: Tensor,
    begin: Tensor,
    end: Tensor,
    strides: Tensor,
    *factors: Tensor,
    **how: Any,
) -> Tensor:
    return strided_index(ctx, x.shape, strides, factors, **how).read(x)


@strided("TensorStridedSliceUpdate")
@with_attributes_of(strided_index)
def strided_slice_update(
    ctx: Context,
    x: Array,
    begin: Tensor,
    end: Tensor,
    strides: Tensor,
    value: Array,
    *factors: Tensor,
    **how: Any,
) -> Array:
    return strided_index(ctx, x.shape, strides, factors, **how).write(x, value)


@strided("StridedSliceGrad", static=["shape", "strides"])
@with_attributes_of(strided_index)
def strided_slice_grad(
    ctx: Context,
    shape: Tensor,
    begin: Tensor,
    end: Tensor,
    strides: Tensor,
    dy: Array,
    *factors: Tensor,
    **how: Any,
) -> Array:
    index = strided_index(ctx, ints(shape), strides, factors, **how)
    return jax.vjp(index.read, jnp.zeros(ints(shape), dy.dtype))[1](dy)[0]
