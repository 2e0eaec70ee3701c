"""Operators that make a tensor from a few numbers."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from onnx2jax.core.dtypes import canonical, is_integer
from onnx2jax.core.static import (
    Tensor,
    from_dims,
    is_symbolic,
    namespace_for,
    scalar,
    symbolic_range,
    to_device,
)
from onnx2jax.frontends.tf.ops.lists import Unwritten
from onnx2jax.frontends.tf.ops.optionals import Optional
from onnx2jax.frontends.tf.ops.shapes import broadcast_to
from onnx2jax.frontends.tf.registry import op


@op("Fill", static=["shape"], folds=True)
def fill(shape: Tensor, value: Tensor) -> Tensor:
    return broadcast_to(value.reshape(()), shape)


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


@op("Range", static=["start", "limit", "delta"], counts=["start", "limit"], folds=True)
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
    to_device(np.asarray(first + (count - 1) * step, start.dtype))  # Refuses what would wrap.
    return to_device(start) + jnp.arange(count, dtype=canonical(start.dtype)) * to_device(delta)


@op("LinSpace", static=["count"])
def lin_space(start: Array, stop: Array, count: Tensor) -> Array:
    return jnp.linspace(start, stop, scalar(count), dtype=start.dtype)
