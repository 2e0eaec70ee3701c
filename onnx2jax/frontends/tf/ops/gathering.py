"""Reading at indices. TensorFlow never counts an index from the end."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.lib.array_utils import normalize_axis_index

from onnx2jax.core.static import Tensor, namespace, namespace_for, scalar, to_device
from onnx2jax.frontends.tf.registry import op
from onnx2jax.numerics import indexing

FIRST_AXIS = np.array(0)


def unwrapped(indices: Array) -> Array:
    """Moves negative indices past the end, where they are out of range for JAX too."""
    indices = indices.astype(np.int32) if indices.dtype.itemsize < 4 else indices
    return jnp.where(indices < 0, jnp.iinfo(indices.dtype).max, indices)


def check_policy(bad_indices_policy: str) -> None:
    if bad_indices_policy not in ("", "DEFAULT", "ERROR", "IGNORE"):
        raise ValueError(f"the policy '{bad_indices_policy}' is not DEFAULT, ERROR or IGNORE")


@op("Gather", "GatherV2", static=["axis"], folds=True)
def gather(x: Tensor, indices: Tensor, axis: Tensor = FIRST_AXIS, *, batch_dims: int = 0) -> Tensor:
    along = normalize_axis_index(scalar(axis), x.ndim)
    batch_dims += indices.ndim if batch_dims < 0 else 0
    if not 0 <= batch_dims <= along or x.shape[:batch_dims] != indices.shape[:batch_dims]:
        raise ValueError(f"the inputs do not share {batch_dims} batch axes before axis {along}")
    shape = x.shape[:along] + indices.shape + x.shape[along + 1 :]
    if batch_dims == 0 and namespace_for(shape, x, indices) is np:
        if indices.min(initial=0) < 0:
            raise ValueError(f"the index {indices.min()} is negative")
        return np.take(x, indices, along)
    take = partial(indexing.take, axis=along - batch_dims)
    for _ in range(batch_dims):
        take = jax.vmap(take)  # type: ignore[assignment]
    return take(to_device(x), unwrapped(to_device(indices)))


@op("GatherNd")
def gather_nd(x: Array, indices: Array, *, bad_indices_policy: str = "") -> Array:
    check_policy(bad_indices_policy)
    if bad_indices_policy == "IGNORE":
        index = jnp.unstack(unwrapped(indices), axis=-1)
        return x.at[index].get(mode="fill", fill_value=0)
    return indexing.gather_nd(x, unwrapped(indices))


@op("OneHot", static=["depth"])
def one_hot(indices: Array, depth: Tensor, on: Tensor, off: Tensor, *, axis: int = -1) -> Tensor:
    if not -1 <= axis <= indices.ndim:
        raise ValueError(f"the axis {axis} is not between -1 and {indices.ndim}")
    hot = indexing.one_hot(to_device(indices), scalar(depth), True, False, axis)
    return namespace_for(hot.shape, on, off).where(hot, on, off)


@op("ReverseSequence")
def reverse_sequence(x: Array, lengths: Array, *, seq_dim: int, batch_dim: int = 0) -> Array:
    return indexing.reverse_sequence(x, lengths, seq_dim, batch_dim)


@op("UnravelIndex", folds=True)
def unravel_index(indices: Tensor, dims: Tensor) -> Tensor:
    xp = namespace(indices, dims)
    return xp.stack(xp.unravel_index(indices, tuple(dims))).astype(indices.dtype)
