"""`Decoder`: a language model with a cache of fixed capacity, and generation from it."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from onnx2jax.core.padded import resized
from onnx2jax.core.static import describe, is_traced, is_unreadable
from onnx2jax.decoding import generation, steps
from onnx2jax.decoding.steps import Cache, Network
from onnx2jax.decoding.wiring import wiring_of
from onnx2jax.errors import InputError
from onnx2jax.frozen import Frozen, check_key
from onnx2jax.model import Model
from onnx2jax.options import as_names

LEAST_CAPACITY = 128
"""Below this many tokens, a step's time goes into the weights and not into the cache."""

LEAST_PROMPT = 16


@jax.tree_util.register_pytree_node_class
class Decoder:
    """Runs a language model token by token, with up to `max_length` tokens in its cache.

    It pairs the `past` inputs with the `present` outputs, and supplies masks, positions and
    `use_cache_branch`. It is a pytree of the frozen model's weights.
    """

    __slots__ = ("__weakref__", "_network", "max_length")

    def __init__(self, model: Model | Frozen, max_length: int) -> None:
        if not isinstance(model, Model | Frozen):
            raise InputError(f"Decoder takes a converted model, not a {type(model).__name__}")
        frozen = model.frozen() if isinstance(model, Model) else model
        self.max_length = _count("max_length", max_length, least=1)
        self._network = Network(frozen, wiring_of(frozen))

    def cache(self, batch: int = 1, **other_inputs: Any) -> Cache:
        """An empty cache. `cache.length` counts each row's tokens.

        A cross-attention cache is made by the first call, or here if its inputs are given.
        """
        batch = _count("batch", batch, least=1)
        cache = steps.empty_cache(self._network, batch, self.max_length)
        if unknown := [name for name in other_inputs if name not in self._network.wiring.others]:
            raise InputError(f"cache takes batch= and the model's other inputs, not {unknown}")
        if cache.cross is not None or not other_inputs:
            return cache
        prompt = self._inputs(np.zeros((batch, 1), np.int32), other_inputs)
        return cache._replace(cross=steps.first(self._network, *prompt)[1].cross)

    def __call__(
        self,
        cache: Cache,
        ids: Any,
        /,
        *,
        taps: Sequence[str] | None = None,
        patches: Mapping[str, Any] | None = None,
        **other_inputs: Any,
    ) -> tuple[Any, ...]:
        """The logits for `ids[batch, tokens]`, and the cache with them.

        An `attention_mask` marks the ids that are only padding. Their logits are zeros.
        `taps` and `patches` are as for `Model.run`. With `taps`, their values are a third result.
        """
        ids, valid, others = self._inputs(ids, other_inputs)
        if not isinstance(cache, Cache) or cache.length.shape != ids.shape[:1]:
            raise InputError(f"the first argument must be a cache for a batch of {len(ids)}")
        used = 0 if is_traced(cache.length) else int(np.max(np.asarray(cache.length)))
        self._check_room(used, ids.shape[1])
        capacities, names = self._capacities(ids.shape[1], growth=4), as_names("taps", taps) or []
        if (
            names
            and valid is not None
            and (is_traced(valid) or (valid[:, 1:] > valid[:, :-1]).any())
        ):
            raise InputError("with taps, the attention_mask must be concrete, and pad on the right")
        # A tap's shape may depend on the capacity, which must then not depend on a traced value.
        capacities = capacities[-1:] if names else capacities
        network = self._network.probed(names, patches)
        (logits, tapped), cache = steps.advance(network, cache, ids, valid, others, capacities)
        return (logits, cache) if taps is None else (logits, cache, tapped)

    def generate(
        self,
        ids: Any,
        count: int,
        /,
        *,
        stop: int | Sequence[int] | None = None,
        temperature: float = 0.0,
        rng: Array | None = None,
        patches: Mapping[str, Any] | None = None,
        **other_inputs: Any,
    ) -> Array:
        """The `count` tokens that follow each row of `ids`, as `[batch, count]`.

        A row ends with its first `stop` token, and is filled with that. At a temperature of 0 the
        likeliest token is taken; otherwise they are drawn from `rng`. An `attention_mask` marks
        the padding in prompts of different lengths. `patches` act on each row's prompt, and then
        on each of its tokens.
        """
        ids, valid, others = self._inputs(ids, other_inputs)
        count, (batch, length) = _count("count", count, least=0), ids.shape
        self._check_room(length, count)
        choice = generation.Choice(_stops(stop), *_sampling(temperature, rng))
        room = batch, min(max(1 << (length - 1).bit_length(), LEAST_PROMPT), self.max_length)
        valid = np.ones(ids.shape, bool) if valid is None else valid
        network = self._network.probed((), patches)
        state = generation.start(network, resized(ids, room), resized(valid, room), others, choice)
        tokens = np.zeros((batch, self.max_length), np.int32)
        for capacity in self._capacities(room[1], growth=2):
            state = generation.with_capacity(network.wiring, state, capacity)
            state, tokens = generation.proceed(
                network, state, tokens, others, choice, count, capacity
            )
            if capacity >= length + count or (not is_unreadable(state) and state.is_over(count)):
                break
        return resized(tokens, (batch, count))

    def _inputs(self, ids: Any, given: Mapping[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
        """The ids, which of them are no padding, and the inputs that only the user can give."""
        network, given = self._network, dict(given)
        ids, mask = network.as_input(network.wiring.ids, ids), given.pop("attention_mask", None)
        if ids.ndim != 2 or ids.size == 0:
            raise InputError(f"ids must be [batch, tokens] and not empty, but are {describe(ids)}")
        if mask is not None:
            mask = mask if isinstance(mask, jax.Array) else np.asarray(mask)
            if mask.ndim != 2 or len(mask) != len(ids) or mask.shape[1] < ids.shape[1]:
                raise InputError(f"attention_mask is {describe(mask)}, but ids are {describe(ids)}")
            mask = (mask if is_traced(mask) else np.asarray(mask))[:, -ids.shape[1] :] != 0
        if given.keys() != set(network.wiring.others):
            raise InputError(
                f"the model's other inputs are {list(network.wiring.others)}, but got {list(given)}"
            )
        return ids, mask, {name: network.as_input(name, x) for name, x in given.items()}

    def _check_room(self, used: int, more: int) -> None:
        if used + more > self.max_length:
            raise InputError(
                f"{used} tokens and {more} more do not fit in max_length={self.max_length}"
            )

    def _capacities(self, least: int, growth: int) -> tuple[int, ...]:
        """The lengths of cache that steps are compiled for."""
        if not self._network.wiring.growing:
            return (self.max_length,)
        sizes = (LEAST_CAPACITY * growth**n for n in itertools.count())
        smaller = itertools.takewhile(lambda size: size < self.max_length, sizes)
        return *(size for size in smaller if size >= least), self.max_length

    def tree_flatten(self) -> tuple[list[Network], int]:
        return [self._network], self.max_length

    @classmethod
    def tree_unflatten(cls, max_length: int, children: Sequence[Network]) -> "Decoder":
        decoder = object.__new__(cls)
        (decoder._network,), decoder.max_length = children, max_length
        return decoder

    def __repr__(self) -> str:
        count = len(self._network.wiring.pairs)
        return f"Decoder({count} cached tensors, max_length={self.max_length})"


def _count(name: str, value: Any, least: int) -> int:
    if not isinstance(value, int | np.integer) or value < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def _stops(stop: Any) -> Any:
    stops = stop if is_traced(stop) else np.asarray([] if stop is None else stop)
    if stops.size and stops.dtype.kind not in "iu":
        raise InputError(f"stop must be a token's id or a list of them, not {stop!r}")
    return stops.astype(np.int32).ravel()


def _sampling(temperature: Any, rng: Any) -> tuple[Any, Any]:
    """The temperature, and no key if it is known to be 0."""
    if not is_traced(temperature) and not temperature >= 0:
        raise InputError(f"temperature must be at least 0, not {temperature!r}")
    if not is_traced(temperature) and temperature == 0:
        return np.float32(0), None
    check_key(rng)
    return temperature if is_traced(temperature) else np.float32(temperature), rng
