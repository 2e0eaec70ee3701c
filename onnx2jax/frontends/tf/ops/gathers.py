"""Reading at indices. TensorFlow never counts an index from the end."""

from jax import Array

from onnx2jax.frontends.shared.gathers import gather, gather_nd, one_hot
from onnx2jax.frontends.tf.registry import op
from onnx2jax.graph.static import Tensor, namespace
from onnx2jax.jax_support.faults import require
from onnx2jax.numerics.indices import indexing


def is_lenient(bad_indices_policy: str) -> bool:
    """Whether the policy passes over an index out of range."""
    if bad_indices_policy not in ("", "DEFAULT", "ERROR", "IGNORE"):
        raise ValueError(f"the policy '{bad_indices_policy}' is not DEFAULT, ERROR or IGNORE")
    return bad_indices_policy == "IGNORE"


op("Gather", "GatherV2", static=["axis"], checks=["indices"], folds=True)(gather)


@op("GatherNd", checks=["indices"])
def gather_by_policy(x: Array, indices: Tensor, *, bad_indices_policy: str = "") -> Array:
    if not is_lenient(bad_indices_policy):
        return gather_nd(x, indices)
    axes = range(indices.shape[-1])
    index = tuple(indexing.positions(indices[..., a], x.shape[a], from_end=False) for a in axes)
    return indexing.readable(x, axes).at[index].get(mode="fill", fill_value=0)


op("OneHot", static=["depth"])(one_hot)


@op("ReverseSequence", checks=["lengths"])
def reverse_sequence(x: Array, lengths: Array, *, seq_dim: int, batch_dim: int = 0) -> Array:
    return indexing.reverse_sequence(x, lengths, seq_dim, batch_dim)


@op("UnravelIndex", folds=True)
def unravel_index(indices: Tensor, dims: Tensor) -> Tensor:
    xp = namespace(indices, dims)
    require((indices >= 0) & (indices < dims.prod()), "an index is out of range for the shape")
    return xp.stack(xp.unravel_index(indices, tuple(dims))).astype(indices.dtype)
