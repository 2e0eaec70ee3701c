"""Operators that read, change or check a tensor's shape, and those that join or split tensors."""

import itertools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import checkify
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from onnx2jax.core.context import Context
from onnx2jax.core.static import (
    Tensor,
    cast,
    from_dims,
    ints,
    is_static,
    namespace,
    namespace_for,
    scalar,
    to_device,
    unit_axes,
)
from onnx2jax.errors import printable
from onnx2jax.frontends.tf.ops.overrides import with_warning
from onnx2jax.frontends.tf.registry import op

INT32 = np.dtype(np.int32)


@op("Shape", shape_only=True)
def shape_of(x: Tensor, *, out_type: np.dtype = INT32) -> Tensor:
    return cast(from_dims(x.shape), out_type)


@op("ShapeN", shape_only=True)
def shapes_of(*tensors: Tensor, out_type: np.dtype = INT32) -> tuple[Tensor, ...]:
    return tuple(shape_of(x, out_type=out_type) for x in tensors)


@op("Size", shape_only=True)
def size_of(x: Tensor, *, out_type: np.dtype = INT32) -> Tensor:
    return cast(from_dims(math.prod(x.shape)), out_type)


@op("Rank", shape_only=True)
def rank_of(x: Tensor) -> Tensor:
    return np.int32(x.ndim)


@op("Snapshot", "DeepCopy", "GuaranteeConst", folds=True, elementwise=True)
def snapshot(x: Tensor) -> Tensor:
    return x


@op("StopGradient", folds=True, elementwise=True)
def stop_gradient(x: Tensor) -> Tensor:
    return x if is_static(x) else lax.stop_gradient(x)


@op("PreventGradient", folds=True, elementwise=True)
def prevent_gradient(x: Tensor, *, message: str = "") -> Tensor:
    text = f"a PreventGradient node gives the gradient zero, where TensorFlow raises. {message}"
    return x if is_static(x) else lax.stop_gradient(with_warning(text, x))


@op("CheckNumerics", "CheckNumericsV2")
def check_numerics(x: Array, *, message: str) -> Array:
    """Compiled code cannot raise, so only `checkify` sees this check."""
    text = printable(message).replace("{", "{{").replace("}", "}}")
    checkify.debug_check(jnp.isfinite(x).all(), f"{text}: a tensor holds NaN or infinity")
    return x


@op("EnsureShape", folds=True)
def ensure_shape(x: Tensor, *, shape: tuple[int | None, ...] | None) -> Tensor:
    def differs(size: Any, expected: int | None) -> bool:
        return isinstance(size, int) and expected not in (None, -1, size)

    if shape is not None and (len(shape) != x.ndim or any(map(differs, x.shape, shape))):
        raise ValueError(f"the model requires the shape {list(shape)} here")
    return x


@op("Reshape", static=["shape"], folds=True)
def reshape(x: Tensor, shape: Tensor) -> Tensor:
    sizes = ints(shape)
    if 0 in sizes and -1 in sizes:  # TensorFlow infers the size as if neither side had zeros.
        known = math.prod(n for n in sizes if n not in (0, -1))
        inferred = math.prod(n for n in x.shape if n != 0) // known
        sizes = tuple(inferred if n == -1 else n for n in sizes)
    return x.reshape(sizes)


@op("ExpandDims", static=["axis"], folds=True)
def expand_dims(x: Tensor, axis: Tensor) -> Tensor:
    return namespace(x).expand_dims(x, scalar(axis))


@op("Squeeze", folds=True)
def squeeze(x: Tensor, *, squeeze_dims: tuple[int, ...] = ()) -> Tensor:
    return x.squeeze(tuple({normalize_axis_index(a, x.ndim) for a in squeeze_dims}) or unit_axes(x))


@op("Transpose", static=["perm"], folds=True)
def transpose(x: Tensor, perm: Tensor) -> Tensor:
    return x.transpose(ints(perm))


@op("ConjugateTranspose", static=["perm"])
def conjugate_transpose(x: Array, perm: Tensor) -> Array:
    return transpose(x, perm).conj()


@op("InvertPermutation", folds=True)
def invert_permutation(x: Tensor) -> Tensor:
    return namespace(x).argsort(x).astype(x.dtype)


@op("BroadcastTo", static=["shape"], folds=True)
def broadcast_to(x: Tensor, shape: Tensor) -> Tensor:
    xp = namespace_for(ints(shape), x)
    return xp.broadcast_to(x if xp is np else to_device(x), ints(shape))


@op("BroadcastArgs", folds=True)
def broadcast_args(first: Tensor, second: Tensor) -> Tensor:
    if namespace(first, second) is np:
        return cast(from_dims(jnp.broadcast_shapes(ints(first), ints(second))), int_type(first))
    rank = max(len(first), len(second))
    first, second = (jnp.pad(s, (rank - len(s), 0), constant_values=1) for s in (first, second))
    return jnp.where(first == 1, second, first)


def int_type(x: Tensor) -> np.dtype:
    return INT32 if x.dtype == object else x.dtype


@op("Tile", static=["multiples"], folds=True)
def tile(x: Tensor, multiples: Tensor) -> Tensor:
    counts = ints(multiples)
    if len(counts) != x.ndim:
        raise ValueError(f"it needs one multiple for each of {x.ndim} axes, not {list(counts)}")
    xp = namespace_for((*x.shape, *counts), x)
    return xp.tile(x if xp is np else to_device(x), counts)


@op("Concat", static=["axis"], folds=True)
def concat(axis: Tensor, *values: Tensor) -> Tensor:
    return namespace(*values).concatenate(values, scalar(axis))


@op("ConcatV2", folds=True)
def concat_v2(ctx: Context, *inputs: Tensor) -> Tensor:
    """The axis follows a list of inputs, so no parameter can ask for it as a static value."""
    axis = ctx.read(ctx.env[ctx.node.inputs[-1]], "needs the value of its axis")
    return concat(axis, *inputs[:-1])


@op("ParallelConcat", folds=True)
def parallel_concat(*values: Tensor) -> Tensor:
    return namespace(*values).concatenate(values)


@op("Pack", folds=True)
def pack(ctx: Context, *values: Tensor, axis: int = 0) -> Tensor:
    if namespace(*values) is not np and values[0].ndim == 0:
        ctx.env[ctx.node.outputs[0], "items"] = [ctx.env[name] for name in ctx.node.inputs]
    return namespace(*values).stack(values, axis)


def items_of(ctx: Context, position: int) -> list[Any]:
    """The items of the node's integer vector input: Python numbers where known, else JAX scalars.

    TensorFlow packs the bounds of `x[1:3, i]` into vectors, which hides that 1 and 3 are known.
    """
    name = ctx.node.inputs[position]
    vector = ctx.env[name]
    if is_static(vector):
        return list(ints(vector))
    items: Any = ctx.env.get((name, "items"), vector)
    return [scalar(x) if is_static(x) else x for x in items]


@op("Unpack", folds=True)
def unpack(x: Tensor, *, num: int, axis: int = 0) -> tuple[Tensor, ...]:
    if x.shape[normalize_axis_index(axis, x.ndim)] != num:
        raise ValueError(f"axis {axis} must have the size {num}")
    return tuple(part.squeeze(axis) for part in namespace(x).split(x, num, axis)) if num else ()


@op("Split", static=["axis"], folds=True)
def split(axis: Tensor, x: Tensor, *, num_split: int) -> tuple[Tensor, ...]:
    size = x.shape[normalize_axis_index(scalar(axis), x.ndim)]
    return split_v(x, from_dims([size // num_split] * num_split), axis)


@op("SplitV", static=["sizes", "axis"], folds=True)
def split_v(x: Tensor, sizes: Tensor, axis: Tensor) -> tuple[Tensor, ...]:
    along = normalize_axis_index(scalar(axis), x.ndim)
    rest = x.shape[along] - sum(ints(sizes)) - 1
    parts = [rest if n == -1 else n for n in ints(sizes)]
    if sum(parts) != x.shape[along]:
        raise ValueError(f"parts of the sizes {parts} do not add up to axis {along}")
    if is_static(x):
        return tuple(np.split(x, list(itertools.accumulate(parts[:-1])), along))
    return tuple(lax.split(x, parts, along))


@op("ReverseV2", static=["axes"], folds=True)
def reverse(x: Tensor, axes: Tensor) -> Tensor:
    return namespace(x).flip(x, normalize_axis_tuple(ints(axes), x.ndim))


@op("Roll", static=["axes"], maybe_static=["shifts"])
def roll(x: Array, shifts: Tensor, axes: Tensor) -> Array:
    amounts = ints(shifts) if is_static(shifts) else shifts.reshape(-1)
    for shift, axis in zip(amounts, ints(axes), strict=True):
        x = jnp.roll(x, shift, axis)
    return x
