"""Attention in its forms, rotary embeddings, and the causal convolution that goes with them."""

import jax
import jax.numpy as jnp
from jax import Array
from onnx import TensorProto

from onnx2jax.frontends.onnx.choices import check_choice
from onnx2jax.frontends.onnx.domains import op, preview
from onnx2jax.frontends.onnx.ops.conv import conv
from onnx2jax.frontends.onnx.tensors import dtype_of
from onnx2jax.graph.graph import Graph
from onnx2jax.graph.static import to_device
from onnx2jax.numerics.elementwise import widened
from onnx2jax.numerics.indices.ranges import counting, narrowest, require_between, require_lengths
from onnx2jax.numerics.sequences import attention as steps
from onnx2jax.numerics.sequences.attention import merge_heads, split_heads
from onnx2jax.numerics.sequences.linear_attention import linear_attention
from onnx2jax.runtime.context import Context


@op("Attention", since=23, product=True, buffers=["attn_mask"], checks=["lengths"])
def attention(
    q: Array,
    k: Array,
    v: Array,
    attn_mask: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    lengths: Array | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = TensorProto.FLOAT,
) -> tuple[Array, Array, Array, Array]:
    check_choice("qk_matmul_output_mode", qk_matmul_output_mode, range(4))
    if (past_key is None) != (past_value is None) or not (past_key is None or lengths is None):
        raise ValueError("past_key and past_value go together, and exclude nonpad_kv_seqlen")
    if min(left_window_size, right_window_size) < -1:
        raise ValueError("a window size must be at least 0, or -1 for no bound")
    is_merged = q.ndim == 3
    if is_merged:
        q, k, v = map(split_heads, (q, k, v), (q_num_heads, kv_num_heads, kv_num_heads))
    past = 0
    if past_key is not None and past_value is not None:
        past = past_key.shape[2]
        k, v = jnp.concatenate([past_key, k], 2), jnp.concatenate([past_value, v], 2)

    reach = left_window_size, 0 if is_causal else right_window_size
    bias, mask = _given_mask(attn_mask, k.shape[2])
    for visible in _visible_keys(q.shape[2], k.shape[2], past, lengths, *reach):
        mask = visible if mask is None else mask & visible
    scores = steps.scores(q, k, scale)
    capped = steps.capped(scores, softcap)
    logits = steps.masked(capped, bias, mask)
    precise = softmax_precision == TensorProto.DOUBLE
    weights = steps.probabilities(logits.astype(jnp.float64) if precise else logits)
    y = steps.mix(weights, v).astype(q.dtype)
    shown = (scores, capped, logits, weights)[qk_matmul_output_mode]
    return merge_heads(y) if is_merged else y, k, v, shown.astype(q.dtype)


def _given_mask(mask: Array | None, keys: int) -> tuple[Array | None, Array | None]:
    """A bias or a boolean mask. The keys beyond its end are hidden."""
    if mask is None:
        return None, None
    boolean = mask.dtype == bool
    mask = mask if boolean or jnp.issubdtype(mask.dtype, jnp.floating) else mask.astype(jnp.float32)
    if mask.ndim and mask.shape[-1] != keys:
        widths = [(0, 0)] * (mask.ndim - 1) + [(0, keys - mask.shape[-1])]
        mask = jnp.pad(mask, widths, constant_values=False if boolean else -jnp.inf)
    return (None, mask) if boolean else (mask, None)


def _visible_keys(
    queries: int, keys: int, past: int, lengths: Array | None, left: int, right: int
) -> list[Array]:
    """The conditions on a key's position. Queries follow the past, or end with their sequence."""
    key, query, conditions = counting(keys), counting(queries)[:, None] + past, []
    if lengths is not None:
        require_lengths(lengths, keys)
        lengths = lengths.reshape(-1, 1, 1, 1).astype(key.dtype)
        query = query + lengths - queries
        conditions.append(key < lengths)
    for distance, bound in ((query - key, left), (key - query, right)):
        if 0 <= bound <= jnp.iinfo(distance.dtype).max:
            conditions.append(distance <= bound)
    return conditions


@preview("FlexAttention", product=True)
def flex_attention(
    ctx: Context,
    q: Array,
    k: Array,
    v: Array,
    *,
    prob_mod: Graph | None = None,
    scale: float | None = None,
    score_mod: Graph | None = None,
    softmax_precision: int | None = None,
) -> Array:
    def modified(graph: Graph | None, x: Array) -> Array:
        if graph is None:
            return x
        if softmax_precision:
            x = x.astype(dtype_of(softmax_precision))
        return widened(to_device(ctx.call(graph, x)[0]))

    weights = steps.probabilities(modified(score_mod, steps.scores(q, k, scale)))
    return steps.mix(modified(prob_mod, weights), widened(v)).astype(q.dtype)


@op("LinearAttention", since=27)
def linear_attention_rule(
    ctx: Context,
    q: Array,
    k: Array,
    v: Array,
    past: Array | None = None,
    decay: Array | None = None,
    beta: Array | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    update_rule: str = "gated_delta",
    v_num_heads: int = 0,
) -> tuple[Array, ...]:
    check_choice("update_rule", update_rule, ("linear", "gated", "delta", "gated_delta"))
    if ("gated" in update_rule, "delta" in update_rule) != (decay is not None, beta is not None):
        raise ValueError("decay goes with exactly the gated rules, and beta with the delta rules")
    dtype, heads = q.dtype, v_num_heads or kv_num_heads
    q, k, v = map(split_heads, (q, k, v), (q_num_heads, kv_num_heads, heads))
    if q_num_heads % kv_num_heads or (v_num_heads and q_num_heads != kv_num_heads):
        raise ValueError("q_num_heads must be a multiple of kv_num_heads; with v_num_heads, equal")
    decay = None if decay is None else split_heads(decay, heads)
    beta = None if beta is None else split_heads(beta, beta.shape[2])
    y, *states = recur(q, k, v, past, decay, beta, scale, keep_states=any(ctx.node.outputs[2:]))
    state_type = dtype if past is None else past.dtype
    return merge_heads(y).astype(dtype), *(s.astype(state_type) for s in states if s is not None)


def recur(
    q: Array,
    k: Array,
    v: Array,
    past: Array | None,
    decay: Array | None,
    beta: Array | None,
    scale: float,
    keep_states: bool = False,
) -> tuple[Array, Array, Array | None]:
    """Linear attention with a state for each head of `v`. These may share heads of `q` or `k`."""
    q, k, v = map(widened, (q, k, v))
    batch, heads, _, depth = v.shape
    if heads % k.shape[1] or max(heads, q.shape[1]) % min(heads, q.shape[1]):
        raise ValueError("the numbers of heads must be multiples of each other")
    q, k = (jnp.repeat(x, heads // x.shape[1], 1) if x.shape[1] < heads else x for x in (q, k))
    past = jnp.zeros((batch, heads, k.shape[3], depth), q.dtype) if past is None else past
    decay, beta = (None if x is None else x.astype(q.dtype) for x in (decay, beta))
    q *= scale or q.shape[3] ** -0.5
    return linear_attention(q, k, v, past.astype(q.dtype), decay, beta, keep_states)


def angles_at(positions: Array, cos: Array, sin: Array) -> tuple[Array, Array]:
    """The rows of a rotary embedding's two tables at the positions."""
    message = "the position {} is out of range for a table of {}"
    require_between(positions, 0, cos.shape[0] - 1, message, cos.shape[0])
    rows = narrowest(positions)
    return jnp.take(cos, rows, 0, mode="clip"), jnp.take(sin, rows, 0, mode="clip")


@op("RotaryEmbedding", since=23, buffers=["cos", "sin"], checks=["position_ids"])
def rotary_embedding(
    x: Array,
    cos: Array,
    sin: Array,
    position_ids: Array | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Array:
    heads = split_heads(x, num_heads) if x.ndim == 3 else x
    half = (rotary_embedding_dim or heads.shape[3]) // 2
    if cos.shape[-1] != half:
        raise ValueError(f"the caches must hold {half} angles for each position")
    if position_ids is not None:
        cos, sin = angles_at(position_ids, cos, sin)
    y = steps.rotate(heads, cos[..., None, :, :], sin[..., None, :, :], bool(interleaved))
    return merge_heads(y) if x.ndim == 3 else y


@op("CausalConvWithState", since=27, product=True)
def causal_conv_with_state(
    x: Array,
    w: Array,
    b: Array | None = None,
    past: Array | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> tuple[Array, Array]:
    check_choice("activation", activation, ("none", "silu", "swish"))
    batch, channels, length = x.shape
    shape = (batch, channels, (w.shape[2] - 1) * dilation)
    if past is not None and past.shape != shape:
        raise ValueError(f"past_state must have the shape {list(shape)}")
    history = jnp.concatenate([jnp.zeros(shape, x.dtype) if past is None else past, x], 2)
    if length == 0:
        return x, history
    y = conv(widened(history), widened(w), b, group=channels, dilations=[dilation])
    return (y if activation == "none" else jax.nn.silu(y)).astype(x.dtype), history[..., length:]
