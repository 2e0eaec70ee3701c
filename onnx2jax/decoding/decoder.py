"""`Decoder`: a language model with a cache of fixed capacity, and generation from it."""

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from onnx2jax.decoding import generation, probes, steps
from onnx2jax.decoding.cache import Cache, check_cache, empty_cache
from onnx2jax.decoding.ledger import settled_by_row
from onnx2jax.decoding.network import Arrays, Network
from onnx2jax.decoding.prompts import check, check_room, narrow_ids, token_counts, valid_ids
from onnx2jax.decoding.steps import Plan
from onnx2jax.decoding.wiring import Wiring, wiring_of
from onnx2jax.errors import DynamicShapeError, InputError, OperatorError
from onnx2jax.graph.static import describe, is_traced, is_unreadable, namespace
from onnx2jax.jax_support.faults import collected
from onnx2jax.model.arguments import check_key
from onnx2jax.model.frozen import Frozen, executable_of
from onnx2jax.model.model import Model
from onnx2jax.model.options import as_names
from onnx2jax.sizes.padded import cut_or_padded

LEAST_CAPACITY = 128
"""Below this many tokens, a step's time goes into the weights and not into the cache."""

LEAST_PROMPT = 16

MANY_STOPS = 32
"""All lists of fewer stop tokens share one compiled program."""


@jax.tree_util.register_pytree_node_class
class Decoder:
    """Runs a language model token by token, with up to `max_length` tokens in its cache.

    It pairs the `past` inputs with the `present` outputs, and supplies masks, positions and
    `use_cache_branch`. It is a pytree of the frozen model's weights.
    """

    __slots__ = ("__weakref__", "_found", "_network", "max_length")

    def __init__(self, model: Model | Frozen, max_length: int) -> None:
        if not isinstance(model, Model | Frozen):
            raise InputError(f"Decoder takes a converted model, not a {type(model).__name__}")
        frozen = executable_of(model.frozen() if isinstance(model, Model) else model)
        self.max_length = _count("max_length", max_length, least=1)
        self._network = Network(frozen, wiring_of(frozen)).rewired(may_stack=_is_on_cpu(frozen))
        self._found: dict[Hashable, tuple[Wiring, bool]] = {}

    def cache(self, batch: int = 1, **other_inputs: Any) -> Cache:
        """An empty cache. `cache.length` counts each row's tokens.

        A cross-attention cache is made by the first call, or here if its inputs are given.
        """
        batch = _count("batch", batch, least=1)
        cache = empty_cache(self._network, batch, self.max_length)
        if unknown := [name for name in other_inputs if name not in self._network.wiring.others]:
            raise InputError(f"cache takes batch= and the model's other inputs, not {unknown}")
        if cache.cross is not None or not other_inputs:
            return cache
        return cache._replace(cross=self(cache, np.zeros((batch, 1), int), **other_inputs)[1].cross)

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
        with collected() as found:
            ids, mask, others = self._inputs(ids, other_inputs)
            check_cache(cache, self._network.wiring, len(ids), self.max_length)
            valid = valid_ids(ids, mask, cache.length)
            ids = narrow_ids(ids, valid, self._network.ids_type)
        check_room(cache.length, token_counts(ids, valid), self.max_length)
        capacities, names = self._capacities(ids.shape[1], growth=4), as_names("taps", taps) or []
        if (
            names
            and valid is not None
            and (is_traced(valid) or (valid[:, 1:] > valid[:, :-1]).any())
        ):
            raise InputError("with taps, the attention_mask must be concrete, and pad on the right")
        # A tap's shape may depend on the capacity, which must then not depend on a traced value.
        capacities = capacities[-1:] if names else capacities

        def run(network: Network, counts: tuple[int, ...]) -> Any:
            plan = Plan(capacities, None, counts)
            return steps.advance(
                network.probed(names, patches), cache, ids, valid, others, plan=plan
            )

        shown, cache, verdict = self._within_limits(run, ids, valid, others)
        (logits, tapped), length = settled_by_row((shown, cache.length), found, [verdict])
        cache = cache._replace(length=length)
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
        with collected() as found:
            ids, mask, others = self._inputs(ids, other_inputs)
            valid = np.ones(ids.shape, bool) if mask is None else valid_ids(ids, mask)
            ids = narrow_ids(ids, valid, self._network.ids_type)
            check(valid.any(1), "each row needs a token that attention_mask does not hide")
            choice = generation.Choice(_stops(stop), *_sampling(temperature, rng))
        count, (batch, length) = _count("count", count, least=0), ids.shape
        check_room(token_counts(ids, valid), count, self.max_length)
        room = batch, max(1 << (length - 1).bit_length(), LEAST_PROMPT)
        prompt = cut_or_padded(ids, room), cut_or_padded(valid, room)
        capacities = self._capacities(room[1], growth=2)

        def run(network: Network, counts: tuple[int, ...]) -> Any:
            if names := sorted(network.wiring.per_token):
                raise InputError(f"generate has no {names} for new tokens; feed them in steps")
            network = network.probed((), patches).stacked()
            plan = Plan((min(room[1], self.max_length),), "empty", counts)
            state, verdict = generation.start(
                network, *prompt, others, choice, plan=plan, capacity=capacities[0]
            )
            verdicts = [verdict]
            if count <= 1:
                return state.token[:, None], verdicts
            tokens = np.zeros((batch, self.max_length), np.int32)
            for capacity in capacities:
                if capacity > capacities[0]:
                    state = generation.with_larger_cache(network, state, capacity=capacity)
                state, tokens, verdict = generation.proceed(
                    network, state, tokens, others, choice, count, capacity=capacity
                )
                verdicts.append(verdict)
                is_over = capacity >= length + count
                if is_over or (not is_unreadable(state) and state.is_over(count)):
                    break
            return tokens, verdicts

        tokens, verdicts = self._within_limits(run, ids, valid, others)
        return settled_by_row(cut_or_padded(tokens, (batch, count)), found, verdicts)

    def _within_limits(
        self, run: Callable[[Network, tuple[int, ...]], Any], ids: Any, valid: Any, others: Arrays
    ) -> Any:
        """`run(network, counts)`, in the most general way that the model can be traced for.

        It tries the sizes that the model declares, then the limits that its traces show, then no
        stacked caches, then each number of tokens apart. What worked is remembered, since JAX
        remembers no failed trace.
        """
        can_count = valid is not None and not is_traced(valid)
        key = ids.shape, can_count, *((name, x.shape) for name, x in others.items())
        wiring, is_exact = self._found.get(key, (self._network.wiring, False))
        while True:
            network = Network(self._network.model, wiring)
            counts = np.unique(token_counts(ids, valid).clip(1)).tolist() if is_exact else ()
            try:
                result = run(network, tuple(counts))
            except (DynamicShapeError, OperatorError):
                limited = probes.with_limits(network, others, ids.shape, self.max_length)
                if limited == wiring and network.stacked().wiring.pairs != wiring.pairs:
                    limited = dataclasses.replace(wiring, may_stack=False)
                if limited == wiring and (is_exact or not can_count):
                    raise
                wiring, is_exact = limited, limited == wiring
            else:
                if is_exact or wiring is not self._network.wiring:
                    self._found[key] = wiring, is_exact
                return result

    def _inputs(self, ids: Any, given: Mapping[str, Any]) -> tuple[Any, Any, Arrays]:
        """The ids, their mask, and the inputs that only the user can give."""
        network, given, names = self._network, dict(given), self._network.wiring.others
        ids = network.as_input(network.wiring.ids, ids)
        mask = given.pop("decoder_" * ("attention_mask" in names) + "attention_mask", None)
        if ids.ndim != 2 or ids.size == 0:
            raise InputError(f"ids must be [batch, tokens] and not empty, but are {describe(ids)}")
        if given.keys() != set(names):
            raise InputError(f"the model's other inputs are {list(names)}, but got {list(given)}")
        return ids, mask, {name: network.as_input(name, x) for name, x in given.items()}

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
        (decoder._network,), decoder.max_length, decoder._found = children, max_length, {}
        return decoder

    def __repr__(self) -> str:
        count = len(self._network.wiring.pairs)
        return f"Decoder({count} cached tensors, max_length={self.max_length})"


def _is_on_cpu(weights: Any) -> bool:
    arrays = (x for x in jax.tree.leaves(weights) if isinstance(x, jax.Array))
    return not is_traced(weights) and all(d.platform == "cpu" for x in arrays for d in x.devices())


def _count(name: str, value: Any, least: int) -> int:
    if not isinstance(value, int | np.integer) or value < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def _stops(stop: Any) -> Any:
    stops = stop if is_traced(stop) else np.asarray([] if stop is None else stop)
    if stops.size and stops.dtype.kind not in "iu":
        raise InputError(f"stop must be a token's id or a list of them, not {stop!r}")
    check(stops.astype(np.int32) == stops, "stop must be a token's id, which fits in 32 bits")
    room = MANY_STOPS * (stops.size // MANY_STOPS + 1)
    return namespace(stops).append(stops.astype(np.int32), np.full(room - stops.size, -1, np.int32))


def _sampling(temperature: Any, rng: Any) -> tuple[Any, Any]:
    """The temperature and a typed key. A temperature that is known to be 0 needs no `rng`."""
    check((temperature >= 0) & (temperature < np.inf), "temperature must be finite and at least 0")
    if not is_traced(temperature) and temperature == 0:
        return np.float32(0), jax.random.key(0)
    check_key(rng)
    key = jax.random.wrap_key_data(rng) if rng.dtype == np.uint32 else rng
    return temperature if is_traced(temperature) else np.float32(temperature), key
