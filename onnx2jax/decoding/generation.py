"""The compiled loop that chooses tokens and feeds them back."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnx2jax.decoding.cache import Cache, empty_cache
from onnx2jax.decoding.chunks import Chunk, compacted, last_logits, where_rows
from onnx2jax.decoding.ledger import Ledger, Verdict, earlier, has_failed, no_entries, spoilt_rows
from onnx2jax.decoding.network import Arrays, Network, compiled
from onnx2jax.decoding.steps import Feeder, Plan, Step, require_numbers
from onnx2jax.errors import OperatorError
from onnx2jax.jax_support.faults import require
from onnx2jax.jax_support.settings import promotion
from onnx2jax.transforms.x64 import in_x64


class Choice(NamedTuple):
    """How tokens are chosen. All choices have the same types, so that they share compiled code."""

    stops: Array  # Padded with -1.
    temperature: Array  # At 0 the likeliest token is taken.
    rng: Array

    def token(self, logits: Array, number: Any) -> Array:
        logits = logits.astype(jnp.promote_types(logits.dtype, jnp.float32))

        def noisy() -> Array:
            key = jax.random.fold_in(self.rng, number)
            return logits + self.temperature * jax.random.gumbel(key, logits.shape, jnp.float32)

        return lax.cond(self.temperature > 0, noisy, lambda: logits).argmax(-1).astype(jnp.int32)

    def is_stop(self, token: Array) -> Array:
        return (token[:, None] == self.stops).any(1)


class Generation(NamedTuple):
    cache: Cache
    token: Array  # Each row's last token, which the cache does not hold yet.
    made: Array  # How many tokens each row has got.
    has_stopped: Array  # A row with a fault stops too, and its token is the least integer.

    def is_over(self, count: int) -> bool:
        return bool(np.asarray(self.made) >= count or np.asarray(self.has_stopped).all())


def _in_model_types(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps the cache and the logits 64 bits wide if the model's are. Neither leaves `generate`."""

    @wraps(function)
    def call(network: Network, *args: Any, **static: Any) -> Any:
        run = partial(function, **static)
        with promotion():
            return in_x64(run, network, *args) if network.is_wide else run(network, *args)

    return call


@compiled(static_argnames=("plan", "capacity"))
@_in_model_types
def start(
    network: Network,
    ids: Array,
    valid: Array,
    others: Arrays,
    choice: Choice,
    *,
    plan: Plan,
    capacity: int,
) -> tuple[Generation, Verdict]:
    """Feeds the prompts to an empty cache of that `capacity`, and chooses each first token."""
    network, others = lax.stop_gradient((network, others))
    feeder, chunk = Feeder(network, plan, Ledger()), compacted(network.wiring, ids, valid, others)
    outcome = feeder.feed(empty_cache(network, len(ids), plan.capacities[-1]), chunk)
    token, entries = _next_tokens(feeder.ledger, outcome, chunk, choice, 0)
    state = Generation(
        outcome.cache, token, jnp.int32(1), choice.is_stop(token) | has_failed(entries)
    )
    return _grown(network, state, capacity=capacity), feeder.ledger.verdict(entries)


def _next_tokens(
    ledger: Ledger, outcome: Step, chunk: Chunk, choice: Choice, number: Any
) -> tuple[Array, Array]:
    """Each row's token, and the entry for its fault."""

    def check(logits: Array) -> None:
        require_numbers(logits)
        require(logits.max() > -jnp.inf, "all of the model's logits are -inf", error=OperatorError)

    logits = last_logits(outcome.shown.logits, chunk)
    entries = earlier(outcome.entries, jax.vmap(ledger.watched(check))(logits)[1])
    return spoilt_rows(choice.token(logits, number), has_failed(entries)), entries


def _grown(network: Network, state: Generation, *, capacity: int) -> Generation:
    def grown(x: Array, axis: int) -> Array:
        return jnp.pad(x, [(0, (capacity - n) * (a == axis)) for a, n in enumerate(x.shape)])

    past = {p.past: grown(state.cache.past[p.past], 1 + p.axis) for p in network.wiring.growing}
    return state._replace(cache=state.cache._replace(past=state.cache.past | past))


with_larger_cache = compiled(static_argnames="capacity")(_in_model_types(_grown))


@compiled(donate_argnames="state", static_argnames="capacity")
@_in_model_types
def proceed(
    network: Network,
    state: Generation,
    tokens: Array,
    others: Arrays,
    choice: Choice,
    count: Array,
    *,
    capacity: int,
) -> tuple[Generation, Array, Verdict]:
    """Goes on until there are `count` tokens, all rows have stopped, or the cache is full."""
    network, others = lax.stop_gradient((network, others))
    feeder = Feeder(network, Plan((capacity,), "started"), Ledger())

    def filled(state: Generation, tokens: Array) -> Array:
        """The tokens, with each row's last one repeated to the row's end."""
        is_due = jnp.arange(tokens.shape[1]) >= state.made - 1
        return jnp.where(is_due | (state.token[:, None] < 0), state.token[:, None], tokens)

    def goes_on(carry: tuple[Generation, Array, Array]) -> Array:
        state = carry[0]
        has_room = (state.cache.length < capacity) | state.has_stopped | is_last
        return (state.made < count) & ~state.has_stopped.all() & has_room.all()

    def step(carry: tuple[Generation, Array, Array]) -> tuple[Generation, Array, Array]:
        # Rows that have stopped run on, since that is quickest, but their results are dropped.
        state, tokens, before = carry
        chunk = Chunk(state.token[:, None].astype(network.ids_type), others)
        outcome = feeder.feed(state.cache, chunk)
        token, entries = _next_tokens(feeder.ledger, outcome, chunk, choice, state.made)
        token = jnp.where(state.has_stopped, state.token, token)
        entries = where_rows(state.has_stopped, before, entries)
        has_stopped = choice.is_stop(token) | state.has_stopped | has_failed(entries)
        state = Generation(outcome.cache, token, state.made + 1, has_stopped)
        return state, filled(state, tokens), entries

    is_last = capacity == tokens.shape[1]
    carry = state, filled(state, tokens), no_entries(len(tokens))
    state, tokens, entries = lax.while_loop(goes_on, step, carry)
    return state, tokens, feeder.ledger.verdict(entries)
