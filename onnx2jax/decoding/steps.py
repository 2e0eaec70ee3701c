"""Feeds tokens to a language model.

Each row of a batch is a call of its own under `jax.vmap`, with its own true length of cache. So no
model ever sees padding on the left, or has to know how to mask it. Padding on the right
does no harm to a cache that grows. A model with states is given its true number of tokens too.
"""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnx2jax import arguments
from onnx2jax.core.context import Ambient, Env
from onnx2jax.core.dtypes import canonical
from onnx2jax.core.extents import Extents, Sized
from onnx2jax.decoding.wiring import SUPPLIED, Pair, Wiring, least_shape
from onnx2jax.errors import InputError
from onnx2jax.frozen import Frozen
from onnx2jax.numerics.bounded.sizes import Bound, Sum
from onnx2jax.numerics.faults import watched
from onnx2jax.numerics.settings import promotion
from onnx2jax.numerics.sharding import replicated
from onnx2jax.options import as_mapping

Arrays = dict[str, Array]


class Shown(NamedTuple):
    logits: Array
    taps: Arrays


class Cache(NamedTuple):
    """Each array has an axis for the batch in front of the model's own shape for one row."""

    length: Array
    past: Arrays
    cross: Arrays | None  # `None` until the model has seen its encoder's output.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Network:
    model: Frozen
    wiring: Wiring = field(metadata={"static": True})
    # If the model has taps or patches: the names of its own outputs, and those of the taps.
    names: tuple[tuple[str, ...], tuple[str, ...]] | None = field(
        default=None, metadata={"static": True}
    )

    def probed(self, taps: Sequence[str], patches: Any) -> "Network":
        if not taps and patches is None:
            return self
        cached = {name for pair in self.wiring.pairs for name in (pair.past, pair.present)}
        if names := sorted(cached.intersection(as_mapping("patches", patches))):
            raise InputError(
                f"a patch of the cache '{names[0]}' would act on old tokens again in each step; "
                f"patch the new keys or values, before they join it"
            )
        variant, trees = self.model._probed(taps, patches, can_pause=False)
        model = Frozen(variant, self.model._prepared({}, variant)[1] | trees)
        return Network(model, self.wiring, (self.model._graph.outputs, tuple(taps)))

    @property
    def ids_type(self) -> np.dtype:
        return canonical(self.model._graph.spec(self.wiring.ids).dtype or np.int64)

    def as_input(self, name: str, x: Any) -> Any:
        graph = self.model._graph
        spec = dataclasses.replace(graph.spec(name), shape=None)
        return arguments.as_values(graph.replace(specs={name: spec}), (), {name: x})[0][name]


def empty_cache(network: Network, batch: int, capacity: int) -> Cache:
    pairs = [pair for pair in network.wiring.pairs if not pair.is_cross]
    past = {p.past: jnp.zeros((batch, *p.shape_for(capacity)), canonical(p.dtype)) for p in pairs}
    return Cache(
        jnp.zeros(batch, jnp.int32), past, {} if len(pairs) == len(network.wiring.pairs) else None
    )


@jax.jit
@promotion()
def first(network: Network, ids: Array, valid: Array | None, others: Arrays) -> tuple[Shown, Cache]:
    """The logits of a prompt, and a cache with just the room for it."""
    ids, count, spread = _compacted(network.wiring, ids, valid)
    row = partial(_row, network, ids.shape[1], None, {})
    shown, presents = _by_row(row, network.wiring, len(ids), others)(
        ids, None if valid is None else count
    )
    past, cross = (
        {p.past: presents[p.past] for p in network.wiring.pairs if p.is_cross == c}
        for c in (False, True)
    )
    return spread(shown), Cache(count, past, cross)


@partial(jax.jit, static_argnames="capacities")
@promotion()
def advance(
    network: Network,
    cache: Cache,
    ids: Array,
    valid: Array | None,
    others: Arrays,
    capacities: tuple[int, ...],
) -> tuple[Shown, Cache]:
    """The model sees the cache at the least of the `capacities` that has room for the ids."""
    wiring, (batch, length) = network.wiring, ids.shape
    if cache.cross is None:
        shown, new = first(network, ids, valid, others)
        return shown, new._replace(past=_written(wiring, cache, new.past))
    if wiring.is_stepwise and length > 1:

        def one(cache: Cache, column: Any) -> tuple[Cache, Shown]:
            return advance(network, cache, *column, others, capacities)[::-1]

        cache, shown = lax.scan(one, cache, jax.tree.map(lambda x: x.T[..., None], (ids, valid)))
        return jax.tree.map(_joined, shown), cache
    ids, count, spread = _compacted(wiring, ids, valid)

    def within(capacity: int) -> tuple[Shown, Arrays]:
        past = {
            p.past: lax.slice_in_dim(cache.past[p.past], 0, capacity, axis=1 + p.axis)
            for p in wiring.growing
        }
        return _by_row(partial(_row, network, capacity), wiring, batch, others)(
            cache.length,
            cache.past | past | (cache.cross or {}),
            ids,
            None if valid is None else count,
        )

    index = jnp.sum(cache.length.max() + length > np.array(capacities[:-1], np.int32))
    shown, new = lax.switch(index, [partial(within, capacity) for capacity in capacities])
    return spread(shown), Cache(cache.length + count, _written(wiring, cache, new), cache.cross)


def _joined(steps: Array) -> Array:
    """Puts the steps in place of each one's axis for a single token, or else after the batch."""
    return (steps[:, :, 0] if steps.shape[2:3] == (1,) else steps).swapaxes(0, 1)


def _compacted(
    wiring: Wiring, ids: Array, valid: Array | None
) -> tuple[Array, Array, Callable[[Shown], Shown]]:
    """The ids with their padding last, where a causal model ignores it; their number; and the
    function that moves logits back."""
    if valid is None:
        return ids, jnp.full(len(ids), ids.shape[1], jnp.int32), lambda shown: shown
    order = jnp.argsort(~valid, 1, stable=True)

    def spread(logits: Array) -> Array:
        if wiring.is_pruned:
            return jnp.where(valid.any(1)[:, None, None], logits, 0)
        moved = jnp.take_along_axis(logits, jnp.argsort(order, 1)[..., None], 1)
        return jnp.where(valid[..., None], moved, 0)

    compact = jnp.take_along_axis(jnp.where(valid, ids, 0), order, 1)
    return compact, valid.sum(1, jnp.int32), lambda x: Shown(spread(x.logits), x.taps)


def _by_row(
    function: Callable[..., Any], wiring: Wiring, batch: int, others: Arrays
) -> Callable[..., Any]:
    """Maps `function(*args, others)`. Those `others` that have no batch axis serve all rows."""
    own = {name: x[:, None] for name, x in others.items() if x.shape[:1] == (batch,)}
    own = {name: x for name, x in own.items() if name not in wiring.shared}

    def of_row(args: Any, own: Arrays) -> Any:
        return function(*args, others | own)

    def mapped(*args: Any) -> Any:
        if batch > 1:
            return jax.vmap(of_row)(args, own)
        return jax.tree.map(lambda x: x[None], of_row(*jax.tree.map(lambda x: x[0], (args, own))))

    return mapped


def _written(wiring: Wiring, cache: Cache, new: Arrays) -> Arrays:
    def write(pair: Pair) -> Array:
        update = partial(lax.dynamic_update_slice_in_dim, allow_negative_indices=False)
        old, rows = cache.past[pair.past], new[pair.past]
        if len(old) == 1:
            return update(old, rows, cache.length[0], 1 + pair.axis)
        return jax.vmap(partial(update, axis=pair.axis))(old, rows, cache.length)

    return new | {pair.past: write(pair) for pair in wiring.growing}


def _row(
    network: Network,
    capacity: int,
    length: Array | None,
    past: Arrays,
    ids: Array,
    count: Array | None,
    others: Arrays,
) -> tuple[Shown, Arrays]:
    """The logits, the new states, and what the first `count` ids add to the other tensors.

    With no `length` it is the first call.
    """
    wiring, program, room = network.wiring, network.model._program, len(ids)
    extents, true, total = Extents(), room, Sum((), room)
    if length is None:
        past = {p.past: jnp.zeros(p.shape, canonical(p.dtype)) for p in wiring.pairs}
    values: Env = {**others, **past}  # type: ignore[dict-item]
    tokens: Any = room
    if count is not None and room > 1 and (wiring.states or wiring.is_pruned or network.names):
        true = jnp.maximum(count, 1)  # type: ignore[assignment]
        extents, tokens = extents.adding(Bound(1, room, room), true)
        total = tokens
    if length is not None:
        extents, held = extents.adding(Bound(0, capacity - room, capacity), length)
        total = Sum(total.indices + held.indices, total.constant)
        values |= {p.past: Sized(past[p.past], p.shape_for(held)) for p in wiring.growing}

    def with_true_size(x: Array, size: Any) -> Any:
        return Sized(x, (*x.shape[:-1], size)) if getattr(size, "indices", ()) else x

    start = 0 if length is None else length
    values[wiring.ids] = with_true_size(ids[None], tokens)
    known: Env = {}
    for spec in wiring.supplied:
        front, dtype = least_shape(spec)[:-1], canonical(spec.dtype or np.int64)
        match SUPPLIED[spec.name]:
            case "mask":
                values[spec.name] = with_true_size(jnp.ones((1, capacity), dtype), total)
            case "positions":
                positions = jnp.broadcast_to(start + jnp.arange(room), (*front, room))
                values[spec.name] = with_true_size(positions.astype(dtype), tokens)
            case "last":
                values[spec.name] = jnp.full((*front, 1), start + true - 1, dtype)
            case "total":
                known[spec.name] = np.full((), total if total.indices else room)
            case "branch":
                known[spec.name] = np.full((1,) * len(spec.shape or ()), length is not None)

    weights, bounded = network.model._weights, extents if extents.bounds else None
    results, _ = watched(program.run)(program.graph, weights, values, known, Ambient(), bounded)
    outputs, taps = network.names or (program.graph.outputs, ())
    arrays = (replicated(getattr(x, "array", x)) for x in results)
    named = dict(zip([*outputs, *taps], arrays, strict=True))
    if length is None:
        new = {p.past: named[p.present] for p in wiring.pairs}
    else:
        cut = partial(lax.dynamic_slice_in_dim, start_index=length, slice_size=room)
        new = {p.past: cut(named[p.present], axis=p.axis) for p in wiring.growing}
    for pair in wiring.states:
        state = named[pair.present]
        if state.shape != pair.shape:
            raise InputError(
                f"the cache '{pair.past}' grows, but has no free axis; input_shapes= can free one"
            )
        new[pair.past] = state if count is None else jnp.where(count > 0, state, past[pair.past])
    tapped = {n: named[n][0] if named[n].shape[:1] == (1,) else named[n] for n in taps}
    return Shown(named[wiring.logits][0], tapped), new
