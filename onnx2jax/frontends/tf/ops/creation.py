"""Operators that make a tensor from a few numbers."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from onnx2jax.frontends.shared.shapes import fill, range_
from onnx2jax.frontends.tf.ops.lists import Unwritten
from onnx2jax.frontends.tf.ops.optionals import Optional
from onnx2jax.frontends.tf.registry import op
from onnx2jax.graph.static import Tensor, from_dims, scalar

op("Fill", static=["shape"], folds=True)(fill)


@op("Empty", static=["shape"], folds=True)
def empty(shape: Tensor, *, dtype: np.dtype) -> Tensor:
    return fill(shape, np.zeros((), dtype))


@op("ZerosLike", shape_only=True)
def zeros_like(x: Tensor) -> Tensor:
    if isinstance(x, list):
        return list(map(zeros_like, x))
    if isinstance(x, Unwritten | Optional):
        return x.zeros() if isinstance(x, Optional) else x
    return fill(from_dims(x.shape), np.zeros((), x.dtype))


@op("OnesLike", shape_only=True)
def ones_like(x: Tensor) -> Tensor:
    return fill(from_dims(x.shape), np.ones((), x.dtype))


op("Range", static=["start", "limit", "delta"], folds=True)(range_)


@op("LinSpace", static=["count"])
def lin_space(start: Array, stop: Array, count: Tensor) -> Array:
    return jnp.linspace(start, stop, scalar(count), dtype=start.dtype)
