"""onnxruntime's attention operators and rotary embedding."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import checkify

from onnx2jax.core.static import Tensor, is_static, scalar, to_device
from onnx2jax.frontends.onnx.choices import check_choice
from onnx2jax.frontends.onnx.domains import microsoft
from onnx2jax.numerics import attention as numerics
from onnx2jax.numerics.attention import merge_heads, rotate, split_heads
from onnx2jax.numerics.indexing import take
from onnx2jax.numerics.normalization import rms_norm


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
    """Attention and QAttention, from their projected inputs on."""
    if past_present_share_buffer and past_length is None:
        raise ValueError("past_present_share_buffer needs the input past_sequence_length")
    past_length = past_length if past_present_share_buffer else None
    cuts = list(accumulate(qkv_hidden_sizes[:2])) or 3
    q, k, v = (split_heads(x, num_heads) for x in jnp.split(qkv, cuts, -1))
    past_k, past_v = (None, None) if past is None else past
    if do_rotary:
        size = rotary_embedding_dim or q.shape[3]
        positions = _start(past_k, past_length) + jnp.arange(q.shape[2])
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
    queries, mask = start + jnp.arange(q.shape[2])[:, None], None
    if past_k is not None and past_v is not None:
        if past_length is None:
            k, v = jnp.concatenate([past_k, k], 2), jnp.concatenate([past_v, v], 2)
        else:
            rows = (start + jnp.arange(count))[None]
            k, v = _written(past_k, rows, k), _written(past_v, rows, v)
            mask = jnp.arange(k.shape[2]) < start + count
            bias = None if bias is None else _fitted(bias, k.shape[2])
            if padding is not None and padding.ndim > 1:
                padding = _fitted(padding, k.shape[2])
    if unidirectional and q.shape[2] != 1:
        mask = jnp.arange(k.shape[2]) <= queries
    logits = numerics.masked(numerics.scores(q, k, scale or None), bias, mask)
    if padding is not None:
        kept = _kept_keys(padding, q.shape[0], queries[:, 0], k.shape[2])
        logits += jnp.where(kept, 0, mask_filter_value)
    y = numerics.mix(numerics.probabilities(logits), v)
    return merge_heads(y), k, v, logits.astype(q.dtype)


def _start(past: Array | None, past_length: Array | None) -> Any:
    """The position of the first new token."""
    return 0 if past is None else past.shape[2] if past_length is None else past_length.reshape(())


def _written(cache: Array, rows: Array, x: Array) -> Array:
    """Writes each sample's new tokens to its `rows`. Rows beyond the cache are dropped."""
    slots = cache.at[jnp.arange(cache.shape[0])[:, None], :, rows]
    return slots.set(x.swapaxes(1, 2), mode="drop", wrap_negative_indices=False)


def _fitted(x: Array, keys: Any) -> Array:
    """A bias or mask with a column for each row of a cache that may not be full."""
    return jax.lax.pad(
        x, x.dtype.type(0), [*[(0, 0, 0)] * (x.ndim - 1), (0, keys - x.shape[-1], 0)]
    )


def _kept_keys(padding: Array, batch: Any, queries: Array, keys: Any) -> Array:
    """Any of the forms of a padding mask, as one for [batch, heads, queries, keys]."""
    if padding.ndim == 1:  # Where the keys end, and then perhaps where they start.
        starts = padding[batch:, None] if padding.shape[0] == 2 * batch else 0
        columns = jnp.arange(keys)
        return ((starts <= columns) & (columns < padding[:batch, None]))[:, None, None]
    if padding.ndim == 4:  # It has rows and columns for the longest sequence.
        return _fitted(take(padding, queries, 2), keys) > 0
    return jnp.expand_dims(padding > 0, range(1, 5 - padding.ndim))


@microsoft("RotaryEmbedding", buffers=["cos", "sin"])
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
        positions = positions.reshape(1, 1) + jnp.arange(heads.shape[2])
    half = rotary_embedding_dim // 2 or cos.shape[1]
    y = _rotated(heads, positions, cos[:, :half], sin[:, :half], interleaved)
    return y if x.ndim == 4 else merge_heads(y)


def _rotated(x: Array, positions: Array, cos: Array, sin: Array, interleaved: int) -> Array:
    cos, sin = (take(table, positions, 0)[:, None] for table in (cos, sin))
    return rotate(x, cos, sin, bool(interleaved))


@microsoft(
    "GroupQueryAttention",
    static=["total_length"],
    static_if_readable=["total_length"],
    buffers=["cos", "sin"],
    learnt=["head_sink", "q_norm", "k_norm"],
)
def group_query_attention(
    query: Array,
    key: Array | None,
    value: Array | None,
    past_key: Array | None,
    past_value: Array | None,
    last_positions: Array,
    total_length: Tensor,
    cos: Array | None = None,
    sin: Array | None = None,
    position_ids: Array | None = None,
    attention_bias: Array | None = None,
    head_sink: Array | None = None,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
    q_norm: Array | None = None,
    k_norm: Array | None = None,
    query_lengths: Array | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float | None = None,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float | None = None,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
) -> tuple[Array, ...]:
    check_choice("qk_output", qk_output, (0, 1, 2))
    if sliding_window_cache or {k_quant_type, v_quant_type} != {"NONE"}:
        raise ValueError("quantised and sliding caches are not supported; export a plain one")
    if key is None or value is None:
        packed = split_heads(query, num_heads + 2 * kv_num_heads)
        q, k, v = jnp.split(packed, [num_heads, num_heads + kv_num_heads], 1)
    else:
        q = split_heads(query, num_heads)
        k, v = split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    q = q if q_norm is None else rms_norm(q, q_norm, -1, q_norm_epsilon or qk_norm_epsilon)
    k = k if k_norm is None else rms_norm(k, k_norm, -1, k_norm_epsilon or qk_norm_epsilon)

    # A first prompt may be padded on the right, and then has fewer tokens than it is long.
    ends = last_positions.reshape(-1, 1) + 1
    count = q.shape[2] if query_lengths is None else query_lengths.reshape(-1, 1)
    steps = jnp.arange(q.shape[2])
    positions = jnp.maximum(ends - count, 0) + steps
    if do_rotary:
        if cos is None or sin is None:
            raise ValueError("do_rotary needs the inputs cos_cache and sin_cache")
        at = positions if position_ids is None else position_ids[:, : q.shape[2]]
        if position_ids is not None and query_lengths is None:
            # A first prompt counts on from the first position, in every sample.
            at = jnp.where(to_device(total_length) == count, at[:1, :1] + steps, at)
        q, k = (_rotated(x, at[:, : x.shape[2]], cos, sin, rotary_interleaved) for x in (q, k))
    # With no new keys, the cache is another layer's and holds this step's tokens already.
    starts = ends if k.shape[2] == 0 else positions[:, :1]
    if is_static(total_length):
        total = scalar(total_length)
    elif past_key is None or past_key.shape[2] == 0 or qk_output:
        raise ValueError("a traced total_sequence_length needs a cache with room, and no qk_output")
    else:  # The cache cannot grow, so it must be a buffer.
        total = past_key.shape[2]
        fits = (total_length <= total).all()
        checkify.debug_check(fits, "total_sequence_length exceeds the cache of GroupQueryAttention")
        q, k, v = (x * jnp.where(fits, 1, jnp.nan).astype(x.dtype) for x in (q, k, v))
    k, v = _cached(past_key, k, starts, count, total), _cached(past_value, v, starts, count, total)

    keys, queries = jnp.arange(k.shape[2]), positions[:, None, :, None]
    mask = keys < ends[:, None, None]
    mask &= keys <= queries if causal else True
    mask &= keys > queries - local_window_size if local_window_size >= 0 else True
    bias = None if attention_bias is None else _fitted(attention_bias, k.shape[2])
    logits = numerics.capped(numerics.scores(q, k, scale or None), softcap)
    logits = numerics.masked(logits, bias, mask)
    sink = jnp.zeros(1) if head_sink is None and smooth_softmax == 1 else head_sink
    weights = _probabilities(logits, sink)
    shown = (weights if qk_output == 2 else jnp.where(mask, logits, 0))[..., :total]
    return merge_heads(numerics.mix(weights, v)), k, v, shown.astype(q.dtype)


def _cached(past: Array | None, x: Array, starts: Array, count: Any, total_length: Any) -> Array:
    """The past, grown to `total_length` if it is shorter, and then `count` tokens of `x`."""
    past = x[:, :, :0] if past is None else past
    growth = jax.core.max_dim(total_length - past.shape[2], 0)
    past = jnp.pad(past, [(0, 0), (0, 0), (0, growth), (0, 0)])
    # What a buffer holds beyond its tokens may be anything, even NaN.
    is_token = jnp.arange(past.shape[2])[:, None] < starts[:, None, :, None]
    steps = jnp.arange(x.shape[2])
    return _written(jnp.where(is_token, past, 0), jnp.where(steps < count, starts + steps, -1), x)


def _probabilities(logits: Array, sink: Array | None) -> Array:
    """A sink is one more logit for each head, whose share of the weight goes nowhere."""
    if sink is None:
        return numerics.probabilities(logits)
    column = jnp.broadcast_to(sink.astype(logits.dtype)[:, None, None], (*logits.shape[:3], 1))
    return numerics.probabilities(jnp.concatenate([logits, column], -1))[..., :-1]
