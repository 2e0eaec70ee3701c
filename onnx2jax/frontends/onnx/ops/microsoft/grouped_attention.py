"""onnxruntime's attention, dense or sparse, with a cache that may be quantised or hold a window."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from onnx2jax.frontends.onnx.choices import check_choice
from onnx2jax.frontends.onnx.domains import microsoft
from onnx2jax.frontends.onnx.ops.microsoft.attention import fitted, rotated, written
from onnx2jax.graph.static import Tensor, is_static, scalar, to_device
from onnx2jax.numerics.elementwise import widened
from onnx2jax.numerics.indices.ranges import counting, require_between, require_lengths
from onnx2jax.numerics.normalization import rms_norm
from onnx2jax.numerics.quantized.bits import regroup
from onnx2jax.numerics.quantized.linear import dequantize, quantize
from onnx2jax.numerics.sequences import attention as numerics
from onnx2jax.numerics.sequences.attention import merge_heads, split_heads


@microsoft(
    "GroupQueryAttention",
    static=["total_length"],
    buffers=["cos", "sin", "k_scale", "v_scale"],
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
    if key is None or value is None:
        qkv = split_heads(query, num_heads + 2 * kv_num_heads)
        q, k, v = jnp.split(qkv, [num_heads, num_heads + kv_num_heads], 1)
    else:
        q = split_heads(query, num_heads)
        k, v = split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    q = q if q_norm is None else rms_norm(q, q_norm, -1, q_norm_epsilon or qk_norm_epsilon)
    k = k if k_norm is None else rms_norm(k, k_norm, -1, k_norm_epsilon or qk_norm_epsilon)

    # A first prompt may be padded on the right, and then has fewer tokens than it is long.
    ends = last_positions.reshape(-1, 1) + 1
    count = q.shape[2] if query_lengths is None else query_lengths.reshape(-1, 1)
    steps = counting(q.shape[2])
    positions = jnp.maximum(ends - count, 0) + steps
    if do_rotary:
        if cos is None or sin is None:
            raise ValueError("do_rotary needs the inputs cos_cache and sin_cache")
        at = positions if position_ids is None else position_ids[:, : q.shape[2]]
        if position_ids is not None and query_lengths is None:
            # A first prompt counts on from the first position, in every sample.
            at = jnp.where(to_device(total_length) == count, at[:1, :1] + steps, at)
        at = jnp.where(steps < count, at, 0)  # Padding may lie beyond the tables.
        q, k = (rotated(x, at[:, : x.shape[2]], cos, sin, rotary_interleaved) for x in (q, k))
    # With no new keys, the cache is another layer's and holds this step's tokens already.
    starts = ends if k.shape[2] == 0 else positions[:, :1]
    k_format = _CacheFormat.of(k_quant_type, kv_cache_bit_width, k_scale, past_key, k)
    v_format = _CacheFormat.of(v_quant_type, kv_cache_bit_width, v_scale, past_value, v)
    past_key, past_value = k_format.decoded(past_key, k), v_format.decoded(past_value, v)
    k, v = k_format.rounded(k), v_format.rounded(v)

    evicted: Any = 0  # How many of each sample's first tokens the past has dropped.
    if sliding_window_cache:
        capacity = local_window_size if past_key.shape[2] == 0 else past_key.shape[2]
        if local_window_size < 1 or capacity < local_window_size or qk_output:
            raise ValueError("a sliding cache needs room for local_window_size, and no qk_output")
        if k.shape[2] == 0 and q.shape[2] != 1:
            raise ValueError("another layer's sliding cache serves only one token at a time")
        evicted, total = _evicted(starts, capacity, local_window_size), capacity + k.shape[2]
    elif is_static(total_length):
        total = scalar(total_length)
    elif past_key.shape[2] == 0 or qk_output:
        raise ValueError("a traced total_sequence_length needs a cache with room, and no qk_output")
    else:  # The cache cannot grow, so it must be a buffer.
        total = past_key.shape[2]
        message = "total_sequence_length is {}, but inside jax.jit its cache of {} cannot grow"
        require_between(total_length, 0, total, message, total)
    if not sliding_window_cache:
        _require_room(ends, starts, past_key.shape[2], total, query_lengths is None)
    new_key, slots = k, starts - evicted
    k, v = (_cached(*xs, slots, count, total) for xs in ((past_key, k), (past_value, v)))
    if new_key.shape[2] == q.shape[2] == 1:
        # A decoder stores only the new key, so the joined keys then need not be made.
        old, new = (numerics.scores(q, x, scale or None) for x in (past_key, new_key))
        is_new = counting(k.shape[2]) == slots[:, None, None]
        scores = jnp.where(is_new, new, fitted(old, k.shape[2]))
    else:
        scores = numerics.scores(q, k, scale or None)

    keys = (evicted + counting(k.shape[2]))[..., None, None, :]
    queries = positions[:, None, :, None]
    mask = keys < ends[:, None, None]
    mask &= keys <= queries if causal else True
    mask &= keys > queries - local_window_size if local_window_size >= 0 else True
    if attention_bias is None:
        bias = None
    elif sliding_window_cache:
        bias = jnp.take_along_axis(attention_bias, keys, 3, mode="clip")
    else:
        bias = fitted(attention_bias, k.shape[2])
    logits = numerics.masked(numerics.capped(scores, softcap), bias, mask)
    sink = jnp.zeros(1, logits.dtype) if head_sink is None and smooth_softmax == 1 else head_sink
    weights = _probabilities(logits, sink)
    shown = (weights if qk_output == 2 else jnp.where(mask, logits, 0))[..., :total]
    y = merge_heads(numerics.mix(weights, v))
    if sliding_window_cache:
        kept = _evicted(ends, capacity, local_window_size) - evicted + counting(capacity)
        k, v = (jnp.take_along_axis(x, kept[:, None, :, None], 2, fill_value=0) for x in (k, v))
    return y, k_format.encoded(k), v_format.encoded(v), shown.astype(q.dtype)


def _require_room(ends: Array, starts: Array, past: Any, total: Any, has_tokens: bool) -> None:
    """Reports a fault unless the past holds each sample's old tokens, and the present all."""
    room = jax.core.max_dim(past, total)
    message = "seqlens_k holds {}, which is out of range for a cache of {}"
    require_between(ends - 1, 0 if has_tokens else -1, room - 1, message, room)
    require_between(starts, 0, past, "seqlens_k counts {} earlier tokens in a past of {}", past)


def _evicted(length: Array, capacity: int, window: int) -> Array:
    """How many tokens a sliding cache has dropped. Once full, it drops all beyond the window."""
    step = capacity - window + 1
    return (jnp.maximum(length - capacity, 0) + step - 1) // step * step


class _CacheFormat(NamedTuple):
    """How a cache is stored: floats, or codes with a `scale`.

    4-bit codes are stored two to a byte, with an offset of 8.
    """

    scale: Array | None = None
    dtype: Any = None

    @classmethod
    def of(cls, kind: str, bits: int, scale: Array | None, past: Array | None, x: Array) -> Any:
        check_choice("the type of quantisation", kind, ("NONE", "PER_TENSOR", "PER_CHANNEL"))
        if kind == "NONE":
            return cls()
        check_choice("kv_cache_bit_width", bits, (4, 8))
        dtype = jnp.int4 if bits == 4 else jnp.int8 if past is None else past.dtype
        if scale is None or (past is not None and (past.dtype == jnp.uint8) != (bits == 4)):
            raise ValueError(
                "a quantised cache needs scales, and is uint8 exactly if it has 4 bits"
            )
        return cls(scale.reshape(x.shape[1] if kind == "PER_CHANNEL" else 1, 1, -1), dtype)

    def decoded(self, past: Array | None, like: Array) -> Array:
        if past is None or self.scale is None:
            return like[:, :, :0] if past is None else past
        if self.dtype == jnp.int4:
            past = regroup(past, 8, 4, like.shape[3]).astype(jnp.int8) - 8
        return dequantize(past, self.scale).astype(like.dtype)

    def rounded(self, x: Array) -> Array:
        if self.scale is None:
            return x
        codes = quantize(widened(x), self.scale, None, self.dtype)
        return dequantize(codes, self.scale).astype(x.dtype)

    def encoded(self, x: Array) -> Array:
        if self.scale is None:
            return x
        codes = quantize(widened(x), self.scale, None, self.dtype).exact
        if self.dtype != jnp.int4:
            return codes
        return regroup((codes.astype(jnp.int8) + 8).astype(jnp.uint8), 4, 8, -(-x.shape[3] // 2))


def _cached(past: Array, x: Array, starts: Array, count: Any, total_length: Any) -> Array:
    """The past, grown to `total_length` if it is shorter, and then `count` tokens of `x`."""
    growth = jax.core.max_dim(total_length - past.shape[2], 0)
    past = jnp.pad(past, [(0, 0), (0, 0), (0, growth), (0, 0)])
    # What a buffer holds beyond its tokens may be anything, even NaN.
    is_token = counting(past.shape[2])[:, None] < starts[:, None, :, None]
    steps = counting(x.shape[2])
    return written(jnp.where(is_token, past, 0), jnp.where(steps < count, starts + steps, -1), x)


def _probabilities(logits: Array, sink: Array | None) -> Array:
    """The logits' softmax. A sink is one more logit for each head, whose share is dropped."""
    if sink is None:
        return numerics.probabilities(logits)
    column = jnp.broadcast_to(sink.astype(logits.dtype)[:, None, None], (*logits.shape[:3], 1))
    return numerics.probabilities(jnp.concatenate([logits, column], -1))[..., :-1]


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
    inputs = query, key, value, past_key, past_value, lengths - 1, total_length, cos, sin
    bias = jnp.where(seen, 0, jnp.float32(-jnp.inf))
    results = group_query_attention(*inputs, attention_bias=bias, num_heads=num_heads, **attributes)
    return results[:3]


def _as_mask(row_starts: Array, columns: Array) -> Array:
    """A square matrix from its compressed rows."""
    rows = jnp.searchsorted(row_starts[1:], jnp.arange(len(columns)), side="right")
    return jnp.zeros((len(row_starts) - 1,) * 2, bool).at[rows, columns].set(True, mode="drop")
