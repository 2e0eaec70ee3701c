"""The cache of a `Decoder`, and how a model's results are written into it."""

import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from onnx2jax.decoding.chunks import Chunk, map_rows, where_rows
from onnx2jax.decoding.network import Arrays, Network, Row
from onnx2jax.decoding.wiring import Pair, Wiring
from onnx2jax.errors import InputError
from onnx2jax.graph.dtypes import canonical
from onnx2jax.graph.rewriter import internal
from onnx2jax.sizes.padded import cut_or_padded

TOKENS = internal("tokens", "before the switch")
"""For a model with a `Switch`, the entry of `past` with the tokens to feed again at its limit."""


LEAST_CAPACITY = 128
"""Below this many tokens, a step's time goes into the weights and not into the cache."""

UNNOTICED_BYTES, UNNOTICED_SHARE = 2**20, 1 / 64
"""Nor does a step notice a row's cache of so many bytes, or of this share of the weights."""


class Cache(NamedTuple):
    """What a `Decoder` has seen. Each array is a batch of the model's own tensors for one row."""

    length: Array
    past: Arrays
    cross: Arrays | None  # `None` until the model has seen its encoder's output.


def empty_cache(network: Network, batch: int, capacity: int) -> Cache:
    pairs = [pair for pair in network.wiring.pairs if not pair.is_cross]
    past = {p.past: jnp.zeros((batch, *p.shape_for(capacity)), canonical(p.dtype)) for p in pairs}
    if switch := network.wiring.switch:
        shape = batch, switch.limit, *network.wiring.token_shape
        past[TOKENS] = jnp.zeros(shape, network.token_type)
    return Cache(
        jnp.zeros(batch, jnp.int32), past, {} if len(pairs) == len(network.wiring.pairs) else None
    )


def with_tokens(cache: Cache, chunk: Chunk) -> Cache:
    """The cache with the chunk among its `TOKENS`, as far as they have room."""

    def write(old: Array, new: Array, start: Array, count: Array) -> Array:
        places = jnp.where(jnp.arange(len(new)) < count, start + jnp.arange(len(new)), len(old))
        return old.at[places].set(new.astype(old.dtype), mode="drop")

    tokens = map_rows(write, cache.past[TOKENS], chunk.ids, cache.length, chunk.added)
    return cache._replace(past=cache.past | {TOKENS: tokens})


def capacities_for(network: Network, least: int, most: int, growth: int) -> tuple[int, ...]:
    """The lengths of cache that steps are compiled for. Each is `growth` times the one before."""
    if not (pairs := network.wiring.growing):
        return (most,)
    per_token = sum(math.prod(pair.shape_for(1)) * pair.dtype.itemsize for pair in pairs)
    weights = sum(getattr(x, "nbytes", 0) for x in jax.tree.leaves(network))
    unnoticed = max(UNNOTICED_BYTES, weights * UNNOTICED_SHARE) / max(per_token, 1)
    sizes = (LEAST_CAPACITY * growth**n for n in itertools.count())
    smaller = itertools.takewhile(lambda size: size < most, sizes)
    return *(n for n in smaller if n >= least and min(n * growth, most) > unnoticed), most


def check_cache(cache: Any, wiring: Wiring, batch: int, capacity: int) -> None:
    shapes = {p.past: (batch, *p.shape_for(capacity)) for p in wiring.pairs if not p.is_cross}
    if wiring.switch:
        shapes[TOKENS] = batch, wiring.switch.limit, *wiring.token_shape
    is_cache = isinstance(cache, Cache) and cache.length.shape == (batch,)
    if not is_cache or {name: x.shape for name, x in cache.past.items()} != shapes:
        raise InputError(
            f"the first argument must be a cache for a batch of {batch}, from a Decoder with this "
            f"model and max_length"
        )


def changed(pair: Pair, present: Array, start: Array, row: Row, capacity: int) -> Array:
    """The part of `present` to store: the new tokens from `start` on, or all if old ones change."""
    if not pair.is_appended:
        return cut_or_padded(present, pair.shape_for(capacity))
    room = len(row.ids)
    if row.past is None or pair.layers:
        return cut_or_padded(present, pair.shape_for(room))
    if row.filled is not None:
        present = cut_or_padded(present, pair.shape_for(present.shape[pair.axis] + room))
    return lax.dynamic_slice_in_dim(present, start, room, pair.axis)


def written(pair: Pair, old: Array, new: Array, starts: Array, active: Array | None) -> Array:
    """The cached tensor, with what has `changed` written into its `active` rows."""
    sharding = jax.typeof(new).sharding
    if sharding.mesh.explicit_axes:  # An empty cache is on no mesh yet.
        old = jax.sharding.reshard(old, sharding)
    if not (pair.grows and pair.is_appended):
        return where_rows(active, new, old)

    def write(old: Array, new: Array, start: Array, active: Array | None) -> Array:
        if active is not None:
            room = new.shape[pair.axis]
            new = jnp.where(active, new, lax.dynamic_slice_in_dim(old, start, room, pair.axis))
        return lax.dynamic_update_slice_in_dim(
            old, new, start, pair.axis, allow_negative_indices=False
        )

    return map_rows(write, old, new, starts, active)
