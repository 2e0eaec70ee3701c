"""Feeds a batch of tokens to a language model, and keeps its cache.

Each row is a call of its own under `jax.vmap`, with its true numbers of old and new tokens. So no
model sees padding or another row, whatever it computes over its positions.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnx2jax.decoding import probes
from onnx2jax.decoding.cache import TOKENS, Cache, changed, with_tokens, written
from onnx2jax.decoding.chunks import (
    Chunk,
    Fed,
    by_count,
    compacted,
    map_rows,
    merged,
    spread,
    where_rows,
)
from onnx2jax.decoding.compiled import compiled
from onnx2jax.decoding.ledger import Ledger, Verdict, earlier, has_failed, no_entries, spoilt_rows
from onnx2jax.decoding.network import Arrays, Network, Row, Shown
from onnx2jax.decoding.wiring import Wiring
from onnx2jax.errors import InputError, OperatorError
from onnx2jax.jax_support.faults import require
from onnx2jax.jax_support.settings import promotion
from onnx2jax.sizes.padded import cut_or_padded


class Plan(NamedTuple):
    """What is known about a step before it is compiled."""

    # The model sees the cache cut to the least of these sizes that fits. The last is its full size.
    capacities: tuple[int, ...]
    cache_is: Literal["empty", "started"] | None = None
    # For a model that cannot be traced for all numbers of tokens: the rows' numbers.
    counts: tuple[int, ...] = ()


class Step(NamedTuple):
    shown: Shown
    cache: Cache
    entries: Array  # Each row's first fault, as a `Ledger` writes it.


@compiled(static_argnames="plan")
@promotion()
def advance(
    network: Network, cache: Cache, ids: Array, valid: Array | None, others: Arrays, *, plan: Plan
) -> tuple[Shown, Cache, Verdict]:
    """Feeds the `valid` ids. Gives their logits and taps, the new cache, and each row's fault.

    A row with a fault gets NaN, and a negative length, so that its later steps get NaN too.
    """
    feeder, chunk = Feeder(network, plan, Ledger()), compacted(network.wiring, ids, valid, others)
    shown, cache, entries = feeder.feed(
        cache, chunk if valid is None else chunk.among(valid.any(1))
    )
    if valid is not None:
        shown = shown._replace(logits=spread(shown.logits, valid))
    if not shown.taps:  # With taps, the caller may be looking for the source of a NaN.
        entries = earlier(
            entries, jax.vmap(feeder.ledger.watched(require_numbers))(shown.logits)[1]
        )
    shown, length = spoilt_rows((shown, cache.length), has_failed(entries))
    return shown, cache._replace(length=length), feeder.ledger.verdict(entries)


def require_numbers(logits: Array) -> None:
    require(~jnp.isnan(logits), "the model's logits are NaN", error=OperatorError)


@dataclass(frozen=True)
class Feeder:
    """Feeds chunks within one traced program."""

    network: Network
    plan: Plan
    ledger: Ledger

    @property
    def _most(self) -> int:
        """The most tokens that a row can have."""
        top = self.plan.capacities[-1]
        return min(top, self.network.wiring.most_tokens or top)

    def feed(self, cache: Cache, chunk: Chunk) -> Step:
        """Runs each row in the way that suits it, and puts their results together."""
        check = self.ledger.watched(self._require_room)
        entries = jax.vmap(check)(cache.length, chunk.added)[1]
        feeder, chunk, more = self._embedded(chunk)
        cut, entries = feeder._cut(chunk), earlier(entries, more)
        feeder = replace(feeder, network=probes.resolved(feeder.network, cut.others, len(entries)))
        if feeder.network.wiring.switch:
            cache, more = feeder._renewed(with_tokens(cache, cut), cut)
            entries = earlier(entries, more)
        results = []
        for way, rows, is_first in feeder._ways(cache, cut):
            wiring = way.network.wiring
            is_stepwise = way._is_stepwise(rows, is_first)
            run = way._one_by_one if is_stepwise else way._at_once
            for part in by_count(wiring, rows, () if is_stepwise else self.plan.counts):
                shown, cache, more = run(cache, part, is_first)
                results.append(Fed(shown, part.active, part.room))
                entries = earlier(entries, more)
        return Step(merged(results, chunk), cache, entries)

    def _cut(self, chunk: Chunk) -> Chunk:
        return chunk.mapped(self.network.wiring, lambda x: x[:, : self._most])

    def _rewired(self, **changes: Any) -> "Feeder":
        return replace(self, network=self.network.rewired(**changes))

    def _embedded(self, chunk: Chunk) -> tuple["Feeder", Chunk, Array]:
        """The chunk with what an embedding model makes of its ids, and each row's fault."""
        wiring, embedding = self.network.wiring, self.network.embedding
        if embedding is None or chunk.ids.ndim > 2:
            return self, chunk, no_entries(len(chunk.ids))
        results, entries = map_rows(self.ledger.watched(embedding), chunk.ids)
        ids = results.get(wiring.ids, chunk.ids).astype(self.network.token_type)
        more = {name: results[name] for name in wiring.embedded - {wiring.ids}}
        feeder = self._rewired(per_token=wiring.per_token.union(more))
        return feeder, chunk._replace(ids=ids, others=chunk.others | more), entries

    def _ways(self, cache: Cache, chunk: Chunk) -> Iterator[tuple["Feeder", Chunk, bool]]:
        """The rows that go one way through the model, with a feeder and whether they are new."""
        wiring, length, sides = self.network.wiring, cache.length, [(self, chunk)]
        if wiring.switch and self._most > (limit := wiring.switch.limit):
            short, is_long = (
                self._rewired(is_long=False, most_tokens=limit),
                length + chunk.added > limit,
            )
            sides = [
                (short, short._cut(chunk).among(~is_long)),
                (self._long(), chunk.among(is_long)),
            ]
        for feeder, rows in sides:
            if self.plan.cache_is or cache.cross is None or not wiring.has_branch:
                yield feeder, rows, self.plan.cache_is == "empty" or cache.cross is None
            else:
                yield feeder, rows.among(length > 0), False
                yield feeder, rows.among(length == 0), True

    def _long(self) -> "Feeder":
        """The feeder for texts beyond the model's switch."""
        limit = self.network.wiring.switch.limit  # type: ignore[union-attr]
        plan = self.plan._replace(capacities=tuple(n for n in self.plan.capacities if n > limit))
        return replace(self._rewired(is_long=True), plan=plan)

    def _renewed(self, cache: Cache, chunk: Chunk) -> tuple[Cache, Array]:
        """The cache with new keys for the rows that the chunk takes past the model's switch."""
        tokens, length, fine = cache.past[TOKENS], cache.length, no_entries(len(chunk.ids))
        limit = tokens.shape[1]
        if self._most <= limit or self.plan.cache_is == "empty" or cache.cross is None:
            return cache, fine
        if names := sorted(self.network.wiring.per_token):
            raise InputError(
                f"after {limit} tokens the model needs them all again, but {names} are not kept; "
                f"set max_length to at most that"
            )
        passes = (length > 0) & (length <= limit) & (length + chunk.added > limit)
        feeder, old = self._long(), Chunk(tokens, chunk.others, length, passes)
        run = feeder._one_by_one if feeder._is_stepwise(old, True) else feeder._at_once

        def renewed() -> tuple[Cache, Array]:
            return run(cache._replace(length=jnp.where(passes, 0, length)), old, True)[1:]

        return lax.cond(passes.any(), renewed, lambda: (cache, fine))

    def _is_stepwise(self, chunk: Chunk, is_first: bool) -> bool:
        others = probes.first_row(self.network.wiring, chunk.others, len(chunk.ids))
        return chunk.room > 1 and probes.is_stepwise(self.network, others, is_first)

    def _require_room(self, length: Array, more: Array) -> None:
        require(length >= 0, "an earlier step on this cache had a fault", error=InputError)
        limit = f"max_length={self.plan.capacities[-1]}"
        if self._most == self.network.wiring.most_tokens:
            limit = f"the {self._most} positions that the model has"
        message = f"{{}} tokens and {{}} more do not fit in {limit}"
        require(length + more <= self._most, message, length, more, error=InputError)

    def _one_by_one(self, cache: Cache, chunk: Chunk, is_first: bool) -> Step:
        """One call of the model for each token."""

        def step(before: tuple[Cache, Array], at: Any, is_first: bool = False) -> Any:
            one = chunk.mapped(self.network.wiring, lambda x: lax.dynamic_slice_in_dim(x, at, 1, 1))
            one = (
                one if chunk.filled is None else one.among(at < chunk.filled)._replace(filled=None)
            )
            shown, cache, entries = self._at_once(before[0], one, is_first)
            return (cache, earlier(before[1], entries)), shown

        def joined(steps: Array) -> Array:
            """Moves the steps' axis behind the batch, in place of a token axis of size 1."""
            return (steps[:, :, 0] if steps.shape[2:3] == (1,) else steps).swapaxes(0, 1)

        def preceded(x: Array, rest: Array) -> Array:
            return jnp.concatenate([cut_or_padded(x, rest.shape[1:])[None], rest])

        state = cache, no_entries(len(chunk.ids))
        if is_first:
            state, first = step(state, 0, is_first)
        state, steps = lax.scan(step, state, jnp.arange(int(is_first), chunk.room))
        steps = jax.tree.map(preceded, first, steps) if is_first else steps
        return Step(jax.tree.map(joined, steps), *state)

    def _at_once(self, cache: Cache, chunk: Chunk, is_first: bool) -> Step:
        """One call of the model for each row."""
        wiring, top, most = self.network.wiring, self.plan.capacities[-1], self._most
        sizes = [chunk.room] if is_first else [*(n for n in self.plan.capacities if n < most), most]
        # A window of the chunk's room must lie in the cache, even if only its tokens fit.
        starts = jnp.clip(cache.length, 0, top - chunk.room)
        rows = Row(chunk.ids, chunk.others, chunk.filled)
        if not is_first:
            rows = rows._replace(past=cache.past | (cache.cross or {}), length=cache.length)

        def call(capacity: int, row: Row, start: Array) -> tuple[Shown, Arrays]:
            shown, new = self.network(row, capacity)
            parts = {p.past: changed(p, new[p.past], start, row, top) for p in wiring.growing}
            return shown, new | parts

        calls = (self.ledger.watched(partial(call, capacity)) for capacity in sizes)
        branches = [partial(_by_row, function, wiring, rows, starts) for function in calls]
        ends = cache.length + chunk.added
        index = jnp.sum(ends.max() > np.array(sizes[:-1], np.int32))
        if chunk.active is not None and cache.cross is not None:
            branches.append(partial(jax.tree.map, jnp.zeros_like, jax.eval_shape(branches[0])))
            index = jnp.where(chunk.active.any(), index, len(sizes))
        (shown, new), entries = lax.switch(index, branches)
        past = {
            pair.past: written(pair, cache.past[pair.past], new[pair.past], starts, chunk.active)
            for pair in wiring.pairs
            if not pair.is_cross
        }
        cross = cache.cross or {p.past: new[p.past] for p in wiring.pairs if p.is_cross}
        entries = where_rows(chunk.active, entries, jnp.zeros_like(entries))
        return Step(shown, Cache(ends, cache.past | past, cross), entries)


def _by_row(function: Callable[..., Any], wiring: Wiring, rows: Row, starts: Array) -> Any:
    """Maps `function(row, start)` over a batch. An input with no batch axis serves all rows."""
    own = {name: rows.others[name][:, None] for name in wiring.own_inputs(rows.others, len(starts))}

    def of_row(row: Row, start: Array) -> Any:
        return function(row._replace(others=rows.others | row.others), start)

    return map_rows(of_row, rows._replace(others=own), starts)
