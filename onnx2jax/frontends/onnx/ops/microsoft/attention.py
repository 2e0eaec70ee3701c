"""onnxruntime's attention operators and rotary embedding."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from onnx2jax.frontends.onnx.choices import check_choice
from onnx2jax.frontends.onnx.domains import microsoft
from onnx2jax.frontends.onnx.ops.attention import angles_at
from onnx2jax.numerics.indices.indexing import take
from onnx2jax.numerics.indices.ranges import counting, require_between
from onnx2jax.numerics.sequences import attention as numerics
from onnx2jax.numerics.sequences.attention import merge_heads, rotate, split_heads


@microsoft("Attention", product=True)
def attention(
    x: Array,
    w: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    past: Array | None = None,
    attention_bias: Array | None = None,
    past_length: Array | None = None,
    **attributes: Any,
) -> tuple[Array, ...]:
    qkv = x @ w if bias is None else x @ w + bias
    return attend_to_self(qkv, mask, past, attention_bias, past_length, **attributes)


def attend_to_self(
    qkv: Array,
    mask: Array | None,
    past: Array | None,
    attention_bias: Array | None,
    past_length: Array | None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    **attributes: Any,
) -> tuple[Array, ...]:
    """The results of Attention and QAttention, from the projected queries, keys and values."""
    if past_present_share_buffer and past_length is None:
        raise ValueError("past_present_share_buffer needs the input past_sequence_length")
    past_length = past_length if past_present_share_buffer else None
    cuts = list(accumulate(qkv_hidden_sizes[:2])) or 3
    q, k, v = (split_heads(x, num_heads) for x in jnp.split(qkv, cuts, -1))
    past_k, past_v = (None, None) if past is None else past
    if do_rotary:
        size = rotary_embedding_dim or q.shape[3]
        positions = _start(past_k, past_length) + counting(q.shape[2])
        angles = positions[:, None] * 10000.0 ** -(jnp.arange(0, size, 2, jnp.float32) / size)
        q, k = (rotate(x, jnp.cos(angles), jnp.sin(angles), False) for x in (q, k))
    y, k, v, _ = _attend(q, k, v, mask, attention_bias, past_k, past_v, past_length, **attributes)
    return (y, jnp.stack([k, v])) if k.shape == v.shape else (y,)


@microsoft("MultiHeadAttention", learnt=["bias"])
def multi_head_attention(
    query: Array,
    key: Array | None = None,
    value: Array | None = None,
    bias: Array | None = None,
    mask: Array | None = None,
    attention_bias: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    past_length: Array | None = None,
    cache_indirection: Array | None = None,
    *,
    num_heads: int,
    **attributes: Any,
) -> tuple[Array, ...]:
    if cache_indirection is not None:
        raise ValueError("cache_indirection is not supported; export without fused beam search")
    given = [x for x in (query, key, value) if x is not None]
    parts: list[Array] = []
    for x in given:
        if x.ndim == 5:  # Packed, as [batch, sequence, heads, parts, depth].
            parts += jnp.unstack(x.swapaxes(1, 2), axis=3)
        else:
            parts.append(split_heads(x, num_heads) if x.ndim == 3 else x)
    q, k, v = parts
    if bias is not None:
        width = num_heads * q.shape[3]
        biases = [b.reshape(num_heads, 1, -1) for b in jnp.split(bias, [width, 2 * width])]
        q += biases[0]
        if given[-1].ndim != 4:  # Keys and values that come in heads have their bias already.
            k, v = k + biases[1], v + biases[2]
    return _attend(q, k, v, mask, attention_bias, past_key, past_value, past_length, **attributes)


def _attend(
    q: Array,
    k: Array,
    v: Array,
    padding: Array | None,
    bias: Array | None,
    past_k: Array | None,
    past_v: Array | None,
    past_length: Array | None,
    *,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Array, Array, Array, Array]:
    """The result, all keys and values, and the logits. With `past_length`, the past is a buffer."""
    start, count = _start(past_k, past_length), k.shape[2]
    queries, mask = start + counting(q.shape[2])[:, None], None
    if past_k is not None and past_v is not None:
        if past_length is None:
            k, v = jnp.concatenate([past_k, k], 2), jnp.concatenate([past_v, v], 2)
        else:
            message, room = "after {} tokens, {} more do not fit in a cache of {}", past_k.shape[2]
            require_between(start, 0, room - count, message, count, room)
            rows = (start + counting(count))[None]
            k, v = written(past_k, rows, k), written(past_v, rows, v)
            mask = counting(k.shape[2]) < start + count
            bias = None if bias is None else fitted(bias, k.shape[2])
            if padding is not None and padding.ndim > 1:
                padding = fitted(padding, k.shape[2])
    if unidirectional and q.shape[2] != 1:
        mask = counting(k.shape[2]) <= queries
    logits = numerics.masked(numerics.scores(q, k, scale or None), bias, mask)
    if padding is not None:
        kept = _kept_keys(padding, q.shape[0], queries[:, 0], k.shape[2])
        logits += jnp.where(kept, 0, jnp.asarray(mask_filter_value, logits.dtype))
    y = numerics.mix(numerics.probabilities(logits), v)
    return merge_heads(y), k, v, logits.astype(q.dtype)


def _start(past: Array | None, past_length: Array | None) -> Any:
    """The position of the first new token."""
    return 0 if past is None else past.shape[2] if past_length is None else past_length.reshape(())


def written(cache: Array, rows: Array, x: Array) -> Array:
    """The cache with each sample's new tokens at its `rows`. A negative row drops its token."""
    if x.shape[2] == 1:  # XLA fuses a choice with the casts and masks around it, but no scatter.
        return jnp.where(counting(cache.shape[2])[:, None] == rows[:, None, :, None], x, cache)
    # With a slice for the heads, XLA would transpose the whole cache to put the rows before them.
    samples, heads = counting(cache.shape[0]), counting(cache.shape[1])
    slots = cache.at[samples[:, None, None], heads[:, None], rows[:, None]]
    return slots.set(x, mode="drop", wrap_negative_indices=False)


def fitted(x: Array, keys: Any) -> Array:
    """A bias or mask, padded or cut to a column for each of a cache's `keys`."""
    widths = [(0, 0, 0)] * (x.ndim - 1) + [(0, keys - x.shape[-1], 0)]
    return jax.lax.pad(x, x.dtype.type(0), widths)


def _kept_keys(padding: Array, batch: Any, queries: Array, keys: Any) -> Array:
    """A padding mask of any form as a mask for [batch, heads, queries, keys]."""
    if padding.ndim == 1:  # Where the keys end, and then perhaps where they start.
        starts = padding[batch:, None] if padding.shape[0] == 2 * batch else 0
        columns = counting(keys)
        return ((starts <= columns) & (columns < padding[:batch, None]))[:, None, None]
    if padding.ndim == 4:  # It has rows and columns for the longest sequence.
        return fitted(take(padding, queries, 2), keys) > 0
    return jnp.expand_dims(padding > 0, range(1, 5 - padding.ndim))


@microsoft("RotaryEmbedding", buffers=["cos", "sin"], checks=["positions"])
def rotary_embedding(
    x: Array,
    positions: Array,
    cos: Array,
    sin: Array,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,  # These two change nothing in onnxruntime's result.
    scale: float = 1.0,
) -> Array:
    heads = x if x.ndim == 4 else split_heads(x, num_heads or x.shape[2] // (2 * cos.shape[1]))
    if positions.ndim < 2:
        positions = positions.reshape(1, 1) + counting(heads.shape[2])
    half = rotary_embedding_dim // 2 or cos.shape[1]
    y = rotated(heads, positions, cos[:, :half], sin[:, :half], interleaved)
    return y if x.ndim == 4 else merge_heads(y)


@microsoft("MRotaryEmbedding", buffers=["cos", "sin"])
def multimodal_rotary_embedding(
    x: Array,
    positions: Array,
    cos: Array,
    sin: Array,
    *,
    mrope_section: Sequence[int],
    interleaved: int = 0,
    is_packed_batching: int = 0,
    mrope_layout: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Array:
    """A rotary embedding in which each angle follows a position in time, height or width."""
    check_choice("mrope_layout", mrope_layout, (0, 1))
    heads = x if x.ndim == 4 else split_heads(x, num_heads or x.shape[2] // (2 * cos.shape[1]))
    half = (rotary_embedding_dim or heads.shape[3]) // 2
    if len(mrope_section) != 3 or sum(mrope_section) != half or min(mrope_section) < 0:
        raise ValueError(f"mrope_section must share {half} angles among three positions")
    angles, sections = np.arange(half), np.array(mrope_section)
    in_turns = np.where(angles // 3 < sections[angles % 3], angles % 3, 0)
    streams = in_turns if mrope_layout else np.repeat(np.arange(3), sections)
    is_used = (streams == np.arange(3)[:, None])[:, None, None]
    cos, sin = (
        scale * jnp.where(is_used, rows, 0).sum(0)[:, None]
        for rows in angles_at(positions, cos[:, :half], sin[:, :half])
    )
    y = rotate(heads, cos, sin, bool(interleaved))
    return y if x.ndim == 4 else merge_heads(y)


def rotated(x: Array, positions: Array, cos: Array, sin: Array, interleaved: int) -> Array:
    cos, sin = (rows[:, None] for rows in angles_at(positions, cos, sin))
    return rotate(x, cos, sin, bool(interleaved))
