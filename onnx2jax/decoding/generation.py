"""The compiled loop that chooses tokens and feeds them back."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnx2jax.decoding import steps
from onnx2jax.decoding.steps import Arrays, Cache, Network
from onnx2jax.decoding.wiring import Wiring
from onnx2jax.numerics.settings import promotion


class Choice(NamedTuple):
    """How tokens are chosen. With no key, the likeliest one is."""

    stops: Array
    temperature: Array
    rng: Array | None

    def token(self, logits: Array, number: Any) -> Array:
        logits = logits.astype(jnp.float32)
        if self.rng is not None:
            noise = jax.random.gumbel(
                jax.random.fold_in(self.rng, number), logits.shape, jnp.float32
            )
            logits += self.temperature * noise
        return logits.argmax(-1).astype(jnp.int32)

    def is_stop(self, token: Array) -> Array:
        return (token[:, None] == self.stops).any(1)


class State(NamedTuple):
    cache: Cache
    token: Array  # Each row's last one, which the cache does not hold yet.
    made: Array  # How many tokens each row has got.
    has_stopped: Array

    def is_over(self, count: int) -> bool:
        return bool(np.asarray(self.made) >= count or np.asarray(self.has_stopped).all())


@jax.jit
@promotion()
def start(network: Network, ids: Array, valid: Array, others: Arrays, choice: Choice) -> State:
    (logits, _), cache = lax.stop_gradient(steps.first(network, ids, valid, others))
    last = jnp.where(valid, jnp.arange(ids.shape[1]), 0).max(1)
    token = choice.token(logits[jnp.arange(len(ids)), 0 if network.wiring.is_pruned else last], 0)
    return State(cache, token, jnp.int32(1), choice.is_stop(token))


@partial(jax.jit, static_argnums=(0, 2))
def with_capacity(wiring: Wiring, state: State, capacity: int) -> State:
    def grown(x: Array, axis: int) -> Array:
        return jnp.pad(x, [(0, (capacity - n) * (a == axis)) for a, n in enumerate(x.shape)])

    past = {p.past: grown(state.cache.past[p.past], 1 + p.axis) for p in wiring.growing}
    return state._replace(cache=state.cache._replace(past=state.cache.past | past))


@partial(jax.jit, donate_argnames="state", static_argnames="capacity")
@promotion()
def proceed(
    network: Network,
    state: State,
    tokens: Array,
    others: Arrays,
    choice: Choice,
    count: Array,
    capacity: int,
) -> tuple[State, Array]:
    """Goes on until there are `count` tokens, all rows have stopped, or the cache is full."""
    network, others = lax.stop_gradient((network, others))

    def filled(state: State, tokens: Array) -> Array:
        """Each row's last token also stands for all that follow."""
        return jnp.where(
            jnp.arange(tokens.shape[1]) >= state.made - 1, state.token[:, None], tokens
        )

    def goes_on(carry: tuple[State, Array]) -> Array:
        state = carry[0]
        return (
            (state.made < count) & ~state.has_stopped.all() & (state.cache.length.max() < capacity)
        )

    def step(carry: tuple[State, Array]) -> tuple[State, Array]:
        state, ids = carry[0], carry[0].token[:, None].astype(network.ids_type)
        (logits, _), cache = steps.advance(network, state.cache, ids, None, others, (capacity,))
        token = jnp.where(state.has_stopped, state.token, choice.token(logits[:, 0], state.made))
        state = State(cache, token, state.made + 1, choice.is_stop(token))
        return state, filled(state, carry[1])

    return lax.while_loop(goes_on, step, (state, filled(state, tokens)))
