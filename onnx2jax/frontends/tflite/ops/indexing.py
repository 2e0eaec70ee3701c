"""Slices, and reading and writing at indices."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnx2jax.frontends.shared import gathers as shared
from onnx2jax.frontends.shared.registry import with_attributes_of
from onnx2jax.frontends.shared.slices import strided_index
from onnx2jax.frontends.tflite.registry import op
from onnx2jax.graph.static import Tensor, ints
from onnx2jax.jax_support import faults
from onnx2jax.numerics.indices import indexing
from onnx2jax.numerics.quantized.packed_matrix import Packed
from onnx2jax.runtime.context import Context

op("SPARSE_TO_DENSE", static=["shape"], checks=["indices"])(shared.sparse_to_dense)


@op("EMBEDDING_LOOKUP", checks=["ids"])
def embedding_lookup(ids: Tensor, table: Array | Packed) -> Array:
    """The rows of a table. Of a packed one, only those are decoded."""
    if not isinstance(table, Packed):
        return shared.gather(table, ids)
    width, count = table.shape
    indexing.require_indices(ids, count, from_end=False)
    take = partial(jnp.take, indices=ids.ravel(), axis=0, mode="clip")
    rows = dataclasses.replace(jax.tree.map(take, table.turned(False)), shape=(width, ids.size))
    return rows.decoded().T.reshape(*ids.shape, width)


@op("HASHTABLE_LOOKUP")
def hashtable_lookup(wanted: Array, keys: Array, values: Array) -> tuple[Array, Array]:
    """The rows for some of the sorted keys, with zeros for any other, and which were found."""
    rows = jnp.searchsorted(keys, wanted)
    is_found = jnp.take(keys, rows, mode="clip") == wanted
    rows = jnp.where(is_found, rows, len(keys))
    return jnp.take(values, rows, 0, fill_value=0), is_found.astype(np.uint8)


@op("STRIDED_SLICE", static=["strides"], maybe_static=["begin", "end", "factors"], folds=True)
@with_attributes_of(strided_index)
def strided_slice(
    ctx: Context,
    x: Tensor,
    begin: Tensor,
    end: Tensor,
    strides: Tensor,
    *factors: Tensor,
    **how: Any,
) -> Tensor:
    return strided_index(ctx, x.shape, strides, factors, **how).read(x)


@op("GATHER", folds=True, checks=["indices"])
def gather(x: Tensor, indices: Tensor, *, axis: int = 0, batch_dims: int = 0) -> Tensor:
    return shared.gather(x, indices, np.asarray(axis), batch_dims=batch_dims)


@op("GATHER_ND", checks=["indices"])
def gather_nd(x: Array, indices: Tensor) -> Array:
    return indexing.gather_nd(x, indices, from_end=False)


@op("REVERSE_SEQUENCE", checks=["lengths"])
def reverse_sequence(x: Array, lengths: Array, *, seq_dim: int, batch_dim: int) -> Array:
    return indexing.reverse_sequence(x, lengths, seq_dim, batch_dim)


@op("SCATTER_ND", static=["shape"], checks=["indices"])
def scatter_nd(indices: Array, updates: Array, shape: Tensor) -> Array:
    return shared.scatter_at(jnp.zeros(ints(shape), updates.dtype), indices, updates, "add")


@op("DYNAMIC_UPDATE_SLICE")
def dynamic_update_slice(x: Array, update: Array, starts: Array) -> Array:
    """`x` with `update` written at `starts`. A window that sticks out is moved inside."""
    return lax.dynamic_update_slice(x, update, tuple(starts), allow_negative_indices=False)


@op("SET_ROW")
def set_row(x: Array, row: Array, index: Array) -> Array:
    faults.require((index >= 0) & (index < x.shape[0]), "row {} is out of range", index)
    return lax.dynamic_update_slice_in_dim(x, row, index, 0, allow_negative_indices=False)
