"""The options that decide a token, with the meanings that they have in transformers."""

import inspect
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from onnx2jax.decoding.prompts import check
from onnx2jax.errors import InputError
from onnx2jax.graph.static import describe, is_traced, namespace
from onnx2jax.model.arguments import check_key
from onnx2jax.transforms.jaxprs import Closure, Code, trace
from onnx2jax.transforms.parts import signature

NO_TOKEN = np.iinfo(np.int32).max
"""Fills a list of tokens. It equals no id, and `.at[].set` drops it."""

MANY_TOKENS = 32
"""All shorter lists of tokens share one compiled program."""


class Choice(NamedTuple):
    """How tokens are chosen. The numbers are arrays, so that all choices share compiled code."""

    most_tokens: Any
    stops: Array
    temperature: Array  # At 0 the likeliest token is taken.
    rng: Array
    top_k: Array  # 0 keeps all tokens.
    top_p: Array
    penalty: Array
    # The tokens that are never chosen, and those that are not chosen first.
    suppressed: Array | None
    suppressed_first: Array | None
    process: Callable[..., Array] | None = None

    def scores(
        self, logits: Array, tokens: Array, length: Array, made: Array, most: int | None
    ) -> Array:
        """The logits for what follows each row's `length` tokens. No row has more than `most`."""
        rows, seen = jnp.arange(len(tokens))[:, None], tokens[:, :most]
        old = logits.at[rows, seen].get(mode="clip")
        new = jnp.where(old < 0, old * self.penalty, old / self.penalty)
        logits = logits.at[rows, seen].set(new, mode="drop")
        if self.suppressed is not None and self.suppressed_first is not None:
            first = jnp.where(made == 0, self.suppressed_first, NO_TOKEN)
            logits = logits.at[:, jnp.append(self.suppressed, first)].set(-jnp.inf, mode="drop")
        if self.process is None:
            return logits
        return self.process(logits.astype(jnp.float32), tokens, length).astype(logits.dtype)

    def token(self, scores: Array, made: Array) -> Array:
        """Each row's likeliest token, or one that is drawn."""

        def noisy() -> Array:
            noise = jax.random.gumbel(jax.random.fold_in(self.rng, made), scores.shape, jnp.float32)
            is_kept = candidates(scores / self.temperature, self.top_k, self.top_p)
            return jnp.where(is_kept, scores + self.temperature * noise, -jnp.inf)

        return lax.cond(self.temperature > 0, noisy, lambda: scores).argmax(-1).astype(jnp.int32)

    def is_stop(self, token: Array) -> Array:
        return (token[..., None] == self.stops).any(-1)


def candidates(logits: Array, top_k: Array, top_p: Array) -> Array:
    """Which tokens are among the `top_k`, and among the fewest of those that have `top_p` in all.

    Tokens that tie with the k-th stay. For `top_p`, the higher of two equal ids ranks first.
    """
    logits, words = logits.astype(jnp.float32), logits.shape[-1]
    ids = jnp.arange(words, dtype=jnp.uint32)
    is_kept = _above_cut(logits, 0 * ids, 1.0, words - top_k, (top_k > 0) & (top_k < words))
    shares = jax.nn.softmax(jnp.where(is_kept, logits, -jnp.inf))
    is_kept &= _above_cut(logits, ids, shares, 1 - top_p, top_p < 1)
    return is_kept | (ids == words - 1 - logits[:, ::-1].argmax(-1, keepdims=True))


def _above_cut(logits: Array, ranks: Array, weights: Any, most: Array, is_on: Array) -> Array:
    """The tokens that remain when the lowest, with weights of at `most` in all, are dropped.

    The cut is a logit and a rank. It is found bit by bit, since XLA takes far longer to sort.
    """

    def is_below(cut: Array) -> Array:
        # In this code, the order of the integers is that of the floats.
        bits = jnp.where(cut[0] >> 31 == 1, cut[0] ^ np.uint32(2**31), ~cut[0])
        logit = lax.bitcast_convert_type(bits, jnp.float32)
        return (logits < logit) | ((logits == logit) & (ranks < cut[1]))

    def step(number: Array, cut: Array) -> Array:
        tried = cut | jnp.asarray(bits)[number, :, None, None]
        dropped = jnp.where(is_below(tried), weights, np.float32(0)).sum(-1, keepdims=True)
        return jnp.where((dropped <= most) & (tried[0] <= _INFINITY), tried, cut)

    places = reversed(range((logits.shape[-1] - 1).bit_length()))
    bits = np.array(
        [*((2**n, 0) for n in range(31, -1, -1)), *((0, 2**n) for n in places)], np.uint32
    )
    start = jnp.zeros((2, len(logits), 1), jnp.uint32)
    return ~is_below(lax.fori_loop(0, jnp.where(is_on, len(bits), 0), step, start))


_INFINITY = np.uint32(0xFF800000)


def choice_of(
    count: int,
    stop: Any = (),
    suppressed: tuple[Sequence[int], Sequence[int]] = ((), ()),
    *,
    temperature: Any = None,
    rng: Any = None,
    top_k: Any = None,
    top_p: Any = None,
    repetition_penalty: Any = None,
    process: Any = None,
) -> Choice:
    """The checked options. Without a temperature, `top_k` or `top_p` mean one of 1."""
    if temperature is None:
        temperature = float(top_k is not None or top_p is not None)
    temperature = _number("temperature", temperature, 0, "finite and at least 0", np.inf)
    if not is_traced(temperature) and temperature == 0:
        rng = jax.random.key(0)
    elif rng is None:
        raise InputError("to draw tokens, rng must be given, as in rng=jax.random.key(0)")
    check_key(rng)
    k = _number("top_k", 0 if top_k is None else top_k, 0, "a whole number", np.inf)
    check(k % 1 == 0, "top_k must be a whole number")
    p = _number(
        "top_p", 1 if top_p is None else top_p, 0, "from 0 to 1", np.nextafter(1, 2, dtype="f")
    )
    penalty = 1 if repetition_penalty is None else repetition_penalty
    penalty = _number("repetition_penalty", penalty, np.finfo("f").tiny, "above 0", np.inf)
    key = jax.random.wrap_key_data(rng) if rng.dtype == np.uint32 else rng
    never, first = (_token_list(x) if any(suppressed) else None for x in suppressed)
    return Choice(
        np.int32(count), _token_list(stop), temperature, key, k, p, penalty, never, first, process
    )


def only(tokens: Sequence[int]) -> Callable[..., Array]:
    """The `process` that leaves just these tokens."""
    return lambda logits, *_: jnp.where(
        np.isin(np.arange(logits.shape[1]), tokens), logits, -jnp.inf
    )


def _number(name: str, value: Any, least: Any, wanted: str, beyond: Any) -> Any:
    x = value if is_traced(value) else np.asarray(value)
    if x.shape != () or x.dtype.kind not in "iufV":
        raise InputError(f"{name} must be one number, not {value!r}")
    x = x.astype(np.float32)
    check((x >= least) & (x < beyond), f"{name} must be {wanted}")
    return x


def _token_list(stop: Any) -> Any:
    ids = jnp.asarray(stop) if is_traced(stop) else np.asarray(stop)
    if ids.ndim > 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise InputError(f"stop must be a token's id or a list of them, not {stop!r}")
    check(ids.astype(np.int32) == ids, "stop must be a token's id, which fits in 32 bits")
    filling = np.full(MANY_TOKENS - ids.size % MANY_TOKENS, NO_TOKEN, np.int32)
    return namespace(ids).append(ids.astype(np.int32), filling)


def traced_process(process: Any, rows: int, words: int, room: int) -> Partial:
    """The user's function as a pytree, whose structure is equal for all that compute alike.

    JAX cannot see what a function closes over, so it is traced in each generation. Its arrays
    become leaves, and the network is compiled again only if its equations have changed.
    """
    try:
        inspect.signature(process).bind("logits", "tokens", "length")
    except TypeError:
        message = f"process must be a JAX function of logits, tokens and length, not {process!r}"
        raise InputError(message) from None
    process, like = (
        process if isinstance(process, Partial) else Partial(process),
        jax.ShapeDtypeStruct,
    )
    logits = like((rows, words), np.float32)
    types = logits, like((rows, room), np.int32), like((rows,), np.int32)
    traced = trace(lambda function, *args: function(*args), process, *types)
    code, result = traced.code, traced.result_types
    if getattr(result, "shape", None) != logits.shape:
        raise InputError(f"process must return logits, {describe(logits)}, not {describe(result)}")
    opened = replace(
        code, known={}, captured=[], inputs=[*code.known, *code.captured, *code.inputs]
    )
    arrays = [*code.known.values(), *traced.captured, *jax.tree.leaves(process)]
    return Partial(_Equations(signature(opened), opened), list(map(jnp.array, arrays)))


@dataclass(frozen=True)
class _Equations:
    signature: Hashable
    code: Code = field(compare=False)

    def __call__(self, *args: Any) -> Array:
        return Closure([], self.code)(*args)
