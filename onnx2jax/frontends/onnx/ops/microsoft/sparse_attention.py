"""onnxruntime's attention in which each block of queries sees only some blocks of keys."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from onnx2jax.frontends.onnx.domains import microsoft
from onnx2jax.frontends.onnx.ops.microsoft.grouped_attention import group_query_attention
from onnx2jax.graph.static import Tensor, is_static, scalar
from onnx2jax.numerics.indices.ranges import require_lengths


@microsoft("SparseAttention", static=["total_length"], buffers=["cos", "sin"], product=True)
def sparse_attention(
    query: Array,
    key: Array | None,
    value: Array | None,
    past_key: Array | None,
    past_value: Array | None,
    row_starts: Array,
    columns: Array,
    total_length: Tensor,
    lengths: Array,
    cos: Array | None = None,
    sin: Array | None = None,
    *,
    num_heads: int,
    sparse_block_size: int,
    **attributes: Any,
) -> tuple[Array, ...]:
    """Dense attention with the unseen blocks masked. The heads take the layouts in turn."""
    count, room = query.shape[1], 0 if past_key is None else past_key.shape[2]
    room = jax.core.max_dim(room, scalar(total_length)) if is_static(total_length) else room
    layouts = jax.vmap(_as_mask)(row_starts, columns)[jnp.arange(num_heads) % len(columns)]
    require_lengths(lengths, layouts.shape[1] * sparse_block_size)
    queries = jnp.maximum(lengths.reshape(-1, 1) - count, 0) + jnp.arange(count)
    seen = jnp.take(layouts, queries // sparse_block_size, 1, mode="clip").swapaxes(0, 1)
    seen = jnp.take(seen, jnp.arange(room) // sparse_block_size, 3, mode="clip")
    return group_query_attention(
        query,
        key,
        value,
        past_key,
        past_value,
        lengths - 1,
        total_length,
        cos,
        sin,
        attention_bias=jnp.where(seen, 0, jnp.float32(-jnp.inf)),
        num_heads=num_heads,
        **attributes,
    )[:3]


def _as_mask(row_starts: Array, columns: Array) -> Array:
    """A square matrix from its compressed rows."""
    rows = jnp.searchsorted(row_starts[1:], jnp.arange(len(columns)), side="right")
    return jnp.zeros((len(row_starts) - 1,) * 2, bool).at[rows, columns].set(True, mode="drop")
