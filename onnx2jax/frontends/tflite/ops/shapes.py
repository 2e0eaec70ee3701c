"""Operators that make, rearrange, join, split or pad tensors."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array

from onnx2jax.frontends.shared import shapes as shared
from onnx2jax.frontends.shared.slices import pack
from onnx2jax.frontends.tflite.registry import op
from onnx2jax.graph.static import Tensor, from_dims, ints, namespace

folding = partial(op, folds=True)
moving = partial(folding, passes_codes=slice(1))

op("RANK", shape_only=True)(shared.rank_of)
moving("EXPAND_DIMS", static=["axis"])(shared.expand_dims)
moving("SQUEEZE")(shared.squeeze)
moving("TRANSPOSE", static=["perm"])(shared.transpose)
moving("BROADCAST_TO", static=["shape"])(shared.broadcast_to)
moving("TILE", static=["multiples"])(shared.tile)
moving("REVERSE_V2", static=["axes"])(shared.reverse)
op("MIRROR_PAD", static=["paddings"], passes_codes=slice(1))(shared.mirror_pad)
folding("PAD", "PADV2", static=["paddings"])(shared.pad)
folding("BROADCAST_ARGS")(shared.broadcast_args)
folding("PACK")(pack)
folding("UNPACK")(shared.unpack)
folding("SPLIT_V", static=["sizes", "axis"])(shared.split_v)
folding("FILL", static=["shape"])(shared.fill)
folding("RANGE", static=["start", "limit", "delta"])(shared.range_)


@op("SHAPE", shape_only=True)
def shape_of(x: Tensor, *, dtype: np.dtype) -> Tensor:
    return shared.shape_of(x, out_type=dtype)


@op("ZEROS_LIKE", shape_only=True)
def zeros_like(x: Tensor) -> Tensor:
    return shared.fill(from_dims(x.shape), np.zeros((), x.dtype))


@moving("RESHAPE", static=["shape"])
def reshape(x: Tensor, shape: Tensor = None, *, new_shape: tuple[int, ...] = ()) -> Tensor:
    """`x` in a new shape. Older files give it as an option, where `[0]` stands for a scalar."""
    if shape is not None and shape.ndim == 1:
        return x.reshape(ints(shape))
    return x.reshape(() if new_shape == (0,) else new_shape)


@folding("CONCATENATION")
def concatenation(*parts: Tensor, axis: int = 0) -> Tensor:
    xp = namespace(*parts)
    return xp.concatenate([xp.atleast_1d(x) for x in parts], axis)


@folding("SPLIT", static=["axis"])
def split(axis: Tensor, x: Tensor, *, num_splits: int) -> tuple[Tensor, ...]:
    return shared.split(axis, x, num_split=num_splits)


@op("MATRIX_SET_DIAG")
def set_diagonal(x: Array, diagonal: Array) -> Array:
    places = jnp.arange(diagonal.shape[-1])
    return x.at[..., places, places].set(diagonal)


@op("MATRIX_DIAG")
def from_diagonal(diagonal: Array) -> Array:
    return set_diagonal(jnp.zeros(diagonal.shape + diagonal.shape[-1:], diagonal.dtype), diagonal)
