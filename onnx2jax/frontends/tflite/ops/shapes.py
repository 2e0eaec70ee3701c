"""Operators that make, reshape, join or split tensors."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from onnx2jax.frontends.shared import shapes as shared
from onnx2jax.frontends.tflite.registry import op
from onnx2jax.graph.static import Tensor, from_dims, ints, namespace


@op("ZEROS_LIKE", shape_only=True)
def zeros_like(x: Tensor) -> Tensor:
    return shared.fill(from_dims(x.shape), np.zeros((), x.dtype))


@op("RESHAPE", static=["shape"], folds=True)
def reshape(x: Tensor, shape: Tensor = None, *, new_shape: tuple[int, ...] = ()) -> Tensor:
    """`x` in a new shape. Older files give it as an option, where `[0]` stands for a scalar."""
    if shape is not None and shape.ndim == 1:
        return x.reshape(ints(shape))
    return x.reshape(() if new_shape == (0,) else new_shape)


@op("CONCATENATION", folds=True)
def concatenation(*parts: Tensor, axis: int = 0) -> Tensor:
    xp = namespace(*parts)
    return xp.concatenate([xp.atleast_1d(x) for x in parts], axis)


@op("SPLIT", static=["axis"], folds=True)
def split(axis: Tensor, x: Tensor, *, num_splits: int) -> tuple[Tensor, ...]:
    return shared.split(axis, x, num_split=num_splits)


@op("MATRIX_SET_DIAG")
def set_diagonal(x: Array, diagonal: Array) -> Array:
    places = jnp.arange(diagonal.shape[-1])
    return x.at[..., places, places].set(diagonal)


@op("MATRIX_DIAG")
def from_diagonal(diagonal: Array) -> Array:
    return set_diagonal(jnp.zeros(diagonal.shape + diagonal.shape[-1:], diagonal.dtype), diagonal)
