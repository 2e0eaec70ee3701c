"""Operators that make a tensor from a size or a pattern."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import max_dim
from onnx import TensorProto

from onnx2jax.frontends.onnx.domains import op
from onnx2jax.frontends.onnx.ops.operands import Ints, placed
from onnx2jax.frontends.onnx.tensors import dtype_of
from onnx2jax.graph import static
from onnx2jax.graph.dtypes import is_integer
from onnx2jax.graph.static import Tensor, ints, is_symbolic, namespace, scalar, to_device, type_of
from onnx2jax.numerics.elementwise import widened
from onnx2jax.numerics.indices import indexing
from onnx2jax.numerics.indices.ranges import narrowest


@op("ConstantOfShape", folds=True, static=["shape"])
def constant_of_shape(shape: Ints, *, value: np.ndarray | None = None) -> Tensor:
    xp, fill = placed(ints(shape), np.zeros((), np.float32) if value is None else value.reshape(()))
    return xp.full(ints(shape), fill)


@op("ConstantFill", folds=True, static=["x"])
def constant_fill(
    x: np.ndarray | None = None,
    *,
    value: float = 0.0,
    dtype: int = TensorProto.FLOAT,
    shape: Sequence[int] = (),
    extra_shape: Sequence[int] = (),
    input_as_shape: int = 0,
) -> Tensor:
    if (x is None and (input_as_shape or extra_shape)) or (x is not None and shape):
        raise ValueError("it takes a shape attribute, or else an input and maybe extra_shape")
    sizes = shape if x is None else ints(x) if input_as_shape else x.shape
    return constant_of_shape([*sizes, *extra_shape], value=np.array(value).astype(dtype_of(dtype)))


@op("Range", folds=True, static=["start", "limit", "delta"])
def range_(
    start: np.ndarray, limit: np.ndarray, delta: np.ndarray, *, stash_type: int = 1
) -> Tensor:
    first, step, dtype = start.reshape(()), delta.reshape(()), type_of(start)
    if scalar(step) == 0:
        raise ValueError("the step is 0")
    if not is_integer(delta) and (is_symbolic(start) or is_symbolic(limit)):
        return static.symbolic_range(start, limit, delta)
    if is_integer(start):
        span = scalar(limit) - scalar(first)
        count = max_dim(span if scalar(step) == 1 else -(-span // scalar(step)), 0)
    else:
        # As in onnxruntime, the length is found in float64, whatever the type.
        count = max(math.ceil((scalar(limit) - scalar(first)) / scalar(step)), 0)
        first, step = widened(first), widened(step)
    xp, first, step = placed([count], first, step)
    if is_symbolic(first) or is_symbolic(step):
        return first + np.arange(count) * step
    values = first + xp.arange(count, dtype=first.dtype) * step.astype(first.dtype)
    return values.astype(dtype)


@op("EyeLike")
def eye_like(x: Array, *, dtype: int | None = None, k: int = 0) -> Array:
    if x.ndim != 2:
        raise ValueError("the input must be a matrix")
    diagonal = _diagonals(x) == to_device(narrowest(np.array(k)))
    return diagonal.astype(x.dtype if dtype is None else dtype_of(dtype))


@op("Trilu", maybe_static=["k"])
def trilu(x: Tensor, k: Tensor = None, *, upper: int = 1) -> Tensor:
    if x.ndim < 2:
        raise ValueError("the input must have at least two dimensions")
    offset = 0 if k is None else to_device(narrowest(k)).reshape(())
    keep = _diagonals(x) >= offset if upper else _diagonals(x) <= offset
    return namespace(x).where(keep, x, np.zeros((), x.dtype))


def _diagonals(x: Tensor) -> Array:
    """How far each element of a matrix lies above the main diagonal."""
    rows, columns = (lax.broadcasted_iota(jnp.int32, x.shape[-2:], axis) for axis in (0, 1))
    return columns - rows


@op("OneHot", since=11, static=["depth"], buffers=["values"])
def one_hot(indices: Tensor, depth: np.ndarray, values: Tensor, *, axis: int = -1) -> Tensor:
    wrapped = indexing.positions(_as_index(indices), *ints(depth))
    return one_hot_without_wrapping(wrapped, depth, values, axis=axis)


@op("OneHot", static=["depth"], buffers=["values"])
def one_hot_without_wrapping(
    indices: Tensor, depth: np.ndarray, values: Tensor, *, axis: int = -1
) -> Tensor:
    (size,), (off, on) = ints(depth), values.ravel()
    xp, _ = placed([*indices.shape, size], values)
    hot = indexing.one_hot(_as_index(indices), size, True, False, axis)
    return xp.where(hot, on, off).astype(values.dtype)


def _as_index(indices: Tensor) -> Array:
    index = to_device(indices)
    return index if is_integer(index) else index.astype(int)
