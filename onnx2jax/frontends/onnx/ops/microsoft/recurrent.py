"""onnxruntime's layers that keep a state of fixed size in place of a cache, and their gates."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from onnx2jax.frontends.onnx.choices import check_choice, chosen
from onnx2jax.frontends.onnx.domains import microsoft
from onnx2jax.frontends.onnx.ops.attention import causal_conv_with_state, recur
from onnx2jax.numerics.elementwise import softplus, widened
from onnx2jax.numerics.normalization import rms_norm
from onnx2jax.numerics.sequences.attention import merge_heads, split_heads


@microsoft("LinearAttention")
def packed_linear_attention(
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
    state_window: int = 0,
    update_rule: str = "gated_delta",
) -> tuple[Array, Array]:
    decay, beta = _used_gates(update_rule, decay, beta)
    q, v = split_heads(q, q_num_heads), split_heads(v, kv_num_heads)
    k = split_heads(k, k.shape[2] // q.shape[3])
    past = past[-1] if state_window and past is not None else past
    decay = None if decay is None else split_heads(decay, kv_num_heads)
    beta = None if beta is None else split_heads(beta, beta.shape[2])
    y, state, states = recur(q, k, v, past, decay, beta, scale, keep_states=state_window > 0)
    state = state if states is None else _last(states.swapaxes(0, 1), state_window)
    return merge_heads(y).astype(q.dtype), state.astype(q.dtype if past is None else past.dtype)


@microsoft("GatedDeltaNet", learnt=["a_log", "dt_bias"])
def gated_delta_net(
    q: Array,
    k: Array | None = None,
    v: Array | None = None,
    offsets: Array | None = None,
    decay: Array | None = None,
    beta: Array | None = None,
    past: Array | None = None,
    a_log: Array | None = None,
    dt_bias: Array | None = None,
    *,
    beta_activation: str = "none",
    chunk_size: int = 64,
    gate_activation: str = "none",
    gate_lower_bound: float = -5.0,
    qk_l2_norm: int = 0,
    scale: float = 0.0,
    state_update_capacity: int = 0,
    update_rule: str = "gated_delta",
) -> tuple[Array, Array]:
    """Linear attention with one or two axes of tokens, and states as [..., values, keys]."""
    if offsets is not None or state_update_capacity:
        raise ValueError(
            "ragged batches and captured updates are not supported; export without paging"
        )
    check_choice("gate_activation", gate_activation, ("none", "softplus", "qwen", "sigmoid", "kda"))
    check_choice("beta_activation", beta_activation, ("none", "sigmoid"))
    decay, beta = _used_gates(update_rule, decay, beta)
    if past is None and (k is None or q.ndim != 4):
        raise ValueError("it needs initial_state to tell the sizes of the batch and the heads")
    if k is None or v is None:
        heads, v_depth, depth = past.shape[1:]  # type: ignore[union-attr]
        width = (q.shape[-1] - heads * v_depth) // 2
        parts = zip(jnp.split(q, [width, 2 * width], -1), (depth, depth, v_depth), strict=True)
        q, k, v = (x.reshape(*x.shape[:-1], x.shape[-1] // n, n) for x, n in parts)
    tokens, batch = q.shape[:-2], q.shape[0] if past is None else past.shape[0]

    def by_head(x: Array) -> Array:
        x = widened(x if x.ndim == len(tokens) + 2 else x[..., None])
        return x.reshape(batch, -1, *x.shape[-2:]).swapaxes(1, 2)

    def unit(x: Array) -> Array:
        return x * lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-12) if qk_l2_norm else x

    decay, beta = (None if x is None else by_head(x) for x in (decay, beta))
    if decay is not None and gate_activation != "none":
        if a_log is None or dt_bias is None:
            raise ValueError("gate_activation needs the inputs a_log and dt_bias")
        rate, decay = jnp.exp(a_log)[:, None, None], decay + dt_bias.reshape(len(a_log), 1, -1)
        if gate_activation in ("sigmoid", "kda"):
            decay = gate_lower_bound * jax.nn.sigmoid(rate * decay)
        else:
            decay = -rate * softplus(decay)
    beta = beta if beta is None or beta_activation == "none" else jax.nn.sigmoid(beta)
    past = None if past is None else past.mT
    y, state, _ = recur(unit(by_head(q)), unit(by_head(k)), by_head(v), past, decay, beta, scale)
    return y.swapaxes(1, 2).reshape(v.shape).astype(q.dtype), state.mT


def _used_gates(rule: str, decay: Array | None, beta: Array | None) -> tuple[Array | None, ...]:
    check_choice("update_rule", rule, ("linear", "gated", "delta", "gated_delta"))
    if ("gated" in rule and decay is None) or ("delta" in rule and beta is None):
        raise ValueError("the gated rules need the input decay, and the delta rules beta")
    return decay if "gated" in rule else None, beta if "delta" in rule else None


def _last(states: Array, window: int) -> Array:
    """The states after the last tokens, with zeros in front if there are too few."""
    return jnp.concatenate([jnp.zeros((window, *states.shape[1:]), states.dtype), states])[-window:]


@microsoft("CausalConvWithState", product=True)
def causal_conv_with_states(
    x: Array,
    w: Array,
    b: Array | None = None,
    past: Array | None = None,
    *,
    activation: str = "none",
    channels_last: int = 0,
    dilation: int = 1,
    ndim: int = 1,
    state_window: int = 0,
) -> tuple[Array, Array]:
    check_choice("ndim", ndim, [1])
    trailing, past = x.shape[2:], past[-1] if state_window and past is not None else past
    if channels_last:
        x, past = lax.collapse(x, 2).mT, None if past is None else lax.collapse(past, 2).mT
    y, state = causal_conv_with_state(x, w, b, past, activation=activation, dilation=dilation)
    if state_window:
        history = jnp.concatenate([jnp.zeros_like(state) if past is None else past, x], 2)
        rows = jnp.arange(1, x.shape[2] + 1)[:, None] + jnp.arange(state.shape[2])
        state = _last(jnp.moveaxis(history[..., rows], 2, 0), state_window)
    if channels_last:
        y, state = (z.mT.reshape(*z.mT.shape[:-1], *trailing) for z in (y, state))
    return y, state


@microsoft("LinearAttentionGate", learnt=["dt_bias", "decay_scale"])
def linear_attention_gate(
    a: Array, dt_bias: Array, decay_scale: Array, b: Array | None = None
) -> tuple[Array, ...]:
    decay = (decay_scale * softplus(widened(a) + dt_bias)).astype(a.dtype)
    return (decay,) if b is None else (decay, jax.nn.sigmoid(b))


@microsoft("GatedRMSNorm", learnt=["scale"])
def gated_rms_norm(
    x: Array, scale: Array, gate: Array, *, activation: str = "silu", epsilon: float = 1e-5
) -> Array:
    gates = {"silu": jax.nn.silu, "swish": jax.nn.silu, "sigmoid": jax.nn.sigmoid}
    heads = widened(x).reshape(*x.shape[:-1], x.shape[-1] // scale.size, scale.size)
    y = rms_norm(heads, scale, -1, epsilon).reshape(x.shape)
    return (y * chosen("activation", activation, gates)(widened(gate))).astype(x.dtype)


@microsoft("GatedAdd", learnt=["w"])
def gated_add(x: Array, y: Array, gate: Array, w: Array | None = None) -> Array:
    return x + y * (gate if w is None else jax.nn.sigmoid(gate @ w))
