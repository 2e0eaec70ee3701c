"""Feeds a batch of tokens to a language model, and keeps its cache.

Each row is a call of its own under `jax.vmap`, with its true numbers of old and new tokens. So no
model sees padding or another row, whatever it computes over its positions.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnx2jax.decoding import probes
from onnx2jax.decoding.cache import Cache, changed, written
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
from onnx2jax.decoding.ledger import Ledger, Verdict, earlier, has_failed, no_entries, spoilt_rows
from onnx2jax.decoding.network import Arrays, Network, Row, Shown, compiled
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
        batch, length = len(chunk.ids), cache.length
        check = self.ledger.watched(self._require_room)
        entries = jax.vmap(check)(length, chunk.added)[1]
        cut = chunk.mapped(self.network.wiring, lambda x: x[:, : self._most])
        feeder = replace(self, network=probes.resolved(self.network, cut.others, batch))
        wiring, results = feeder.network.wiring, []
        if self.plan.cache_is or cache.cross is None or not wiring.has_branch:
            ways = [(cut, self.plan.cache_is == "empty" or cache.cross is None)]
        else:
            ways = [(cut.among(length > 0), False), (cut.among(length == 0), True)]
        others = probes.first_row(wiring, cut.others, batch)
        for rows, is_first in ways:
            is_stepwise = rows.room > 1 and probes.is_stepwise(feeder.network, others, is_first)
            run = feeder._one_by_one if is_stepwise else feeder._at_once
            for part in by_count(wiring, rows, () if is_stepwise else self.plan.counts):
                shown, cache, more = run(cache, part, is_first)
                results.append(Fed(shown, part.active, part.room))
                entries = earlier(entries, more)
        return Step(merged(results, chunk), cache, entries)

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
        return Step(shown, Cache(ends, past, cross), entries)


def _by_row(function: Callable[..., Any], wiring: Wiring, rows: Row, starts: Array) -> Any:
    """Maps `function(row, start)` over a batch. An input with no batch axis serves all rows."""
    own = {name: rows.others[name][:, None] for name in wiring.own_inputs(rows.others, len(starts))}

    def of_row(row: Row, start: Array) -> Any:
        return function(row._replace(others=rows.others | row.others), start)

    return map_rows(of_row, rows._replace(others=own), starts)
