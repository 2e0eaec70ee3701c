"""Takes a padded batch of tokens apart, and puts the results for its rows together."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from onnx2jax.decoding.network import Arrays, Shown, last_rows
from onnx2jax.decoding.wiring import Wiring
from onnx2jax.sizes.padded import cut_or_padded


class Chunk(NamedTuple):
    """A batch of tokens, with each row's padding last."""

    ids: Array  # Or their embeddings.
    others: Arrays
    filled: Array | None = None  # How many tokens each row has, if there is padding.
    active: Array | None = None  # The rows that take part, if not all do.

    @property
    def room(self) -> int:
        return self.ids.shape[1]

    @property
    def added(self) -> Array:
        count = (
            jnp.full(len(self.ids), self.room, jnp.int32) if self.filled is None else self.filled
        )
        return count if self.active is None else jnp.where(self.active, count, 0)

    def among(self, rows: Array) -> "Chunk":
        return self._replace(active=rows if self.active is None else self.active & rows)

    def mapped(self, wiring: Wiring, change: Callable[[Array], Array]) -> "Chunk":
        """Changes each array that has an entry for each token."""
        others = self.others | {name: change(self.others[name]) for name in wiring.per_token}
        return self._replace(ids=change(self.ids), others=others)


class Fed(NamedTuple):
    """The logits and taps for some `rows` of a chunk, which had `room` for so many tokens."""

    shown: Shown
    rows: Array | None
    room: int


def spread(logits: Array, valid: Array) -> Array:
    """The inverse of `compacted`: each logit at its id's place, and zeros for padding."""
    if logits.shape[1] < valid.shape[1]:
        return where_rows(valid.any(1), logits, jnp.zeros_like(logits))
    places = jnp.maximum(jnp.cumsum(valid, 1) - 1, 0)[..., None]
    return jnp.where(valid[..., None], jnp.take_along_axis(logits, places, 1), 0)


def compacted(wiring: Wiring, ids: Array, valid: Array | None, others: Arrays) -> Chunk:
    if valid is None:
        return Chunk(ids, others)
    order = jnp.argsort(~valid, 1, stable=True)
    chunk = Chunk(
        jnp.where(valid if ids.ndim == 2 else valid[..., None], ids, 0),
        others,
        valid.sum(1, jnp.int32),
    )
    return chunk.mapped(wiring, lambda x: jax.vmap(partial(jnp.take, axis=0))(x, order))


def last_logits(logits: Array, chunk: Chunk) -> Array:
    """The logits of each row's last token, out of what `feed` gave for the chunk."""
    if logits.shape[1] < chunk.room or chunk.filled is None:
        return logits[:, -1]
    return logits[jnp.arange(len(logits)), chunk.filled - 1]


def by_count(wiring: Wiring, chunk: Chunk, counts: Sequence[int]) -> list[Chunk]:
    """For each of the `counts`, the rows with that many tokens, without their padding."""
    if not counts or chunk.filled is None:
        return [chunk]
    parts = (chunk.among(chunk.filled == n).mapped(wiring, lambda x, n=n: x[:, :n]) for n in counts)  # type: ignore[misc]
    return [part._replace(filled=None) for part in parts]


def merged(results: Sequence[Fed], chunk: Chunk) -> Shown:
    """One result for all rows. If some have only their last logits, all are cut to as many."""
    kept = max((n for x in results if (n := x.shown.logits.shape[1]) < x.room), default=0)

    def aligned(result: Fed) -> Shown:
        (logits, taps), (batch, rows, words) = result.shown, result.shown.logits.shape
        if not kept:
            return Shown(cut_or_padded(logits, (batch, chunk.room, words)), taps)
        ends = chunk.added if rows == result.room else jnp.full(batch, rows)
        return Shown(jax.vmap(partial(last_rows, wanted=kept))(logits, ends), taps)

    def joined(shown: Shown, result: Fed) -> Shown:
        pick = partial(where_rows, result.rows)
        return jax.tree.map(lambda *xs: pick(*_equally_large(*xs)), aligned(result), shown)

    return reduce(joined, results[1:], aligned(results[0]))


def map_rows(function: Callable[..., Any], *args: Any) -> Any:
    """`jax.vmap`, but a plain call for one row, whose slices `vmap` would turn into gathers."""
    if len(jax.tree.leaves(args)[0]) > 1:
        return jax.vmap(function)(*args)
    return jax.tree.map(lambda x: x[None], function(*jax.tree.map(lambda x: x[0], args)))


def where_rows(rows: Array | None, x: Array, y: Array) -> Array:
    return x if rows is None else jnp.where(rows.reshape(-1, *[1] * (x.ndim - 1)), x, y)


def _equally_large(x: Array, y: Array) -> tuple[Array, Array]:
    shape = tuple(map(max, x.shape, y.shape))
    return cut_or_padded(x, shape), cut_or_padded(y, shape)
