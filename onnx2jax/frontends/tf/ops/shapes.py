"""Operators that make, join or split tensors, and those that read, change or check a shape."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnx2jax.errors import printable
from onnx2jax.frontends.shared import shapes as shared
from onnx2jax.frontends.shared.dtypes import INT32
from onnx2jax.frontends.tf.ops.gradients_custom import without_gradient
from onnx2jax.frontends.tf.ops.lists import Unwritten
from onnx2jax.frontends.tf.ops.optionals import Optional
from onnx2jax.frontends.tf.registry import op
from onnx2jax.graph.static import Tensor, cast, from_dims, ints, is_static, namespace, scalar
from onnx2jax.jax_support.faults import escaped, require
from onnx2jax.runtime.context import Context

op("Split", static=["axis"], folds=True)(shared.split)
op("Snapshot", "DeepCopy", "GuaranteeConst", folds=True, elementwise=True)(lambda x: x)


@op("ShapeN", shape_only=True)
def shapes_of(*tensors: Tensor, out_type: np.dtype = INT32) -> tuple[Tensor, ...]:
    return tuple(shared.shape_of(x, out_type=out_type) for x in tensors)


@op("Size", shape_only=True)
def size_of(x: Tensor, *, out_type: np.dtype = INT32) -> Tensor:
    return cast(from_dims(math.prod(x.shape)), out_type)


@op("StopGradient", folds=True, elementwise=True)
def stop_gradient(x: Tensor) -> Tensor:
    return x if is_static(x) else lax.stop_gradient(x)


@op("PreventGradient", folds=True, elementwise=True)
def prevent_gradient(ctx: Context, x: Tensor, *, message: str = "") -> Tensor:
    return x if is_static(x) else without_gradient(f"{ctx.node} forbids a gradient. {message}", x)


@op("CheckNumerics", "CheckNumericsV2")
def check_numerics(x: Array, *, message: str) -> Array:
    require(jnp.isfinite(x), f"its input holds NaN or infinity: {escaped(printable(message))}")
    return x


@op("EnsureShape", folds=True)
def ensure_shape(x: Tensor, *, shape: tuple[int | None, ...] | None) -> Tensor:
    def differs(size: Any, expected: int | None) -> bool:
        return isinstance(size, int) and expected not in (None, -1, size)

    if shape is not None and (len(shape) != x.ndim or any(map(differs, x.shape, shape))):
        raise ValueError(f"the model requires the shape {list(shape)} here")
    for size, expected in zip(x.shape, shape or (), strict=False):
        if not isinstance(size, int) and expected not in (None, -1):
            message = f"an axis has the size {{}}, where the model requires {expected}"
            require(jnp.asarray(size) == expected, message, size)
    return x


@op("Reshape", static=["shape"], folds=True)
def reshape(x: Tensor, shape: Tensor) -> Tensor:
    sizes = ints(shape)
    if 0 in sizes and -1 in sizes:  # TensorFlow infers the size as if neither side had zeros.
        known = math.prod(n for n in sizes if n not in (0, -1))
        inferred = math.prod(n for n in x.shape if n != 0) // known
        sizes = tuple(inferred if n == -1 else n for n in sizes)
    return x.reshape(sizes)


@op("ConjugateTranspose", static=["perm"])
def conjugate_transpose(x: Array, perm: Tensor) -> Array:
    return shared.transpose(x, perm).conj()


@op("InvertPermutation", folds=True)
def invert_permutation(x: Tensor) -> Tensor:
    xp = namespace(x)
    order = xp.argsort(x).astype(x.dtype)
    require(x[order] == xp.arange(x.size, dtype=x.dtype), "its input is no permutation")
    return order


@op("Concat", static=["axis"], folds=True)
def concat(axis: Tensor, *values: Tensor) -> Tensor:
    return namespace(*values).concatenate(values, scalar(axis))


@op("ConcatV2", folds=True)
def concat_v2(ctx: Context, *inputs: Tensor) -> Tensor:
    """Concat with the axis as its last input, where no parameter can ask for a static value."""
    axis = ctx.read(ctx.env[ctx.node.inputs[-1]], "needs the value of its axis")
    return concat(axis, *inputs[:-1])


@op("ParallelConcat", folds=True)
def parallel_concat(*values: Tensor) -> Tensor:
    return namespace(*values).concatenate(values)


@op("Roll", static=["axes"], maybe_static=["shifts"])
def roll(x: Array, shifts: Tensor, axes: Tensor) -> Array:
    amounts = ints(shifts) if is_static(shifts) else shifts.reshape(-1)
    for shift, axis in zip(amounts, ints(axes), strict=True):
        x = jnp.roll(x, shift, axis)
    return x


@op("Empty", static=["shape"], folds=True)
def empty(shape: Tensor, *, dtype: np.dtype) -> Tensor:
    return shared.fill(shape, np.zeros((), dtype))


@op("ZerosLike", shape_only=True)
def zeros_like(x: Tensor) -> Tensor:
    if isinstance(x, list):
        return list(map(zeros_like, x))
    if isinstance(x, Unwritten | Optional):
        return x.zeros() if isinstance(x, Optional) else x
    return shared.fill(from_dims(x.shape), np.zeros((), x.dtype))


@op("OnesLike", shape_only=True)
def ones_like(x: Tensor) -> Tensor:
    return shared.fill(from_dims(x.shape), np.ones((), x.dtype))


@op("LinSpace", static=["count"])
def lin_space(start: Array, stop: Array, count: Tensor) -> Array:
    return jnp.linspace(start, stop, scalar(count), dtype=start.dtype)
