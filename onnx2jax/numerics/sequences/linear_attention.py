"""Attention that sums keys and values into a state of fixed size."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from onnx2jax.jax_support.shard_map import vary_together


def linear_attention(
    q: Array,
    k: Array,
    v: Array,
    state: Array,
    log_decay: Array | None = None,
    rate: Array | None = None,
    keep_states: bool = False,
) -> tuple[Array, Array, Array | None]:
    """Runs the (gated) delta rule on [batch, heads, time, depth] from `state[batch, heads, k, v]`.

    Consecutive heads of `q` may share a head. Without a `rate`, values are added as they are. The
    result is the outputs, the last state and, if asked, all states as [batch, time, heads, k, v].
    """
    batch, heads = state.shape[:2]

    def step(state: Array, token: Any) -> tuple[Array, Any]:
        q, k, v, log_decay, rate = token
        if log_decay is not None:
            state = state * jnp.exp(log_decay)[..., None]
        if rate is not None:
            v = rate * (v - (k[..., None, :] @ state)[..., 0, :])
        state = state + k[..., None] * v[..., None, :]
        y = q.reshape(batch, heads, q.shape[1] // heads, q.shape[2]) @ state
        return state, (lax.collapse(y, 1, 3), state if keep_states else None)

    tokens = [None if x is None else jnp.moveaxis(x, 2, 0) for x in (q, k, v, log_decay, rate)]
    state, (y, states) = lax.scan(step, vary_together(state, tokens), tokens)
    return jnp.moveaxis(y, 0, 2), state, None if states is None else states.swapaxes(0, 1)
