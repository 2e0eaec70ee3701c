"""Reading at indices. TensorFlow never counts an index from the end."""

import jax.numpy as jnp
from jax import Array

from onnx2jax.core.static import Tensor, namespace
from onnx2jax.frontends.shared.gathering import gather, one_hot, unwrapped
from onnx2jax.frontends.tf.registry import op
from onnx2jax.numerics import indexing


def check_policy(bad_indices_policy: str) -> None:
    if bad_indices_policy not in ("", "DEFAULT", "ERROR", "IGNORE"):
        raise ValueError(f"the policy '{bad_indices_policy}' is not DEFAULT, ERROR or IGNORE")


op("Gather", "GatherV2", static=["axis"], folds=True)(gather)


@op("GatherNd")
def gather_nd(x: Array, indices: Array, *, bad_indices_policy: str = "") -> Array:
    check_policy(bad_indices_policy)
    if bad_indices_policy == "IGNORE":
        index = jnp.unstack(unwrapped(indices), axis=-1)
        return x.at[index].get(mode="fill", fill_value=0)
    return indexing.gather_nd(x, unwrapped(indices))


op("OneHot", static=["depth"])(one_hot)


@op("ReverseSequence")
def reverse_sequence(x: Array, lengths: Array, *, seq_dim: int, batch_dim: int = 0) -> Array:
    return indexing.reverse_sequence(x, lengths, seq_dim, batch_dim)


@op("UnravelIndex", folds=True)
def unravel_index(indices: Tensor, dims: Tensor) -> Tensor:
    xp = namespace(indices, dims)
    return xp.stack(xp.unravel_index(indices, tuple(dims))).astype(indices.dtype)
