"""The tokens of a generation so far, and how one more is added: alone, or in beams."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnx2jax.decoding.choice import NO_TOKEN, Choice
from onnx2jax.decoding.chunks import where_rows
from onnx2jax.graph.static import is_traced
from onnx2jax.sizes.padded import cut_or_padded

SPOILT = np.iinfo(np.int32).min


class Texts(NamedTuple):
    """For each row, its prompt and the tokens that follow it."""

    tokens: Array  # Filled with `NO_TOKEN`.
    length: Array

    @classmethod
    def of(cls, ids: Array, length: Array, room: int) -> "Texts":
        """The first `length` ids of each row, with `room` for so many. Embeddings are no tokens."""
        ids = ids if ids.ndim == 2 else jnp.full(ids.shape[:2], NO_TOKEN)
        tokens = cut_or_padded(ids.astype(jnp.int32), (len(ids), room))
        return cls(jnp.where(jnp.arange(room) < length[:, None], tokens, NO_TOKEN), length)

    @property
    def last(self) -> Array:
        return self.tokens[jnp.arange(len(self.length)), self.length - 1]

    def rows(self, which: Array) -> "Texts":
        return Texts(self.tokens[which], self.length[which])

    def then(self, token: Array) -> "Texts":
        is_next = jnp.arange(self.tokens.shape[1]) == self.length[:, None]
        return Texts(jnp.where(is_next, token[:, None], self.tokens), self.length + 1)

    def unless(self, rows: Array, other: "Texts") -> "Texts":
        return Texts(*(where_rows(rows, y, x) for x, y in zip(self, other, strict=True)))


class Beams(NamedTuple):
    """For each prompt, how its beams stand."""

    running: Array  # [batch, beams]: the log-probability of each beam that goes on.
    finished: Array  # [batch, beams]: the best means of a token's log-probability, in order.
    best: Texts


class Search(NamedTuple):
    """What has been made for a batch of prompts. With beams, `texts` has a row for each."""

    texts: Texts
    prompt_length: Array
    made: Array  # How many tokens each running text has got.
    is_done: Array
    has_failed: Array
    beams: Beams | None

    @classmethod
    def after(cls, texts: Texts, has_failed: Array, beams: int) -> "Search":
        """The search that begins with these prompts."""
        batch, search = (
            len(has_failed),
            cls(texts, texts.length, jnp.int32(0), has_failed, has_failed, None),
        )
        if beams == 1:
            return search
        none = jnp.full((batch, beams), -jnp.inf, jnp.float32)
        standing = Beams(none.at[:, 0].set(0), none, texts)
        return search._replace(texts=texts.rows(jnp.arange(batch).repeat(beams)), beams=standing)

    def scores(self, logits: Array, choice: Choice, most: int | None) -> Array:
        """What decides each text's next token. No text has more tokens than `most`."""
        logits = logits.astype(jnp.promote_types(logits.dtype, jnp.float32))
        if self.beams is not None:
            logits = jax.nn.log_softmax(logits).astype(jnp.float32)
        return choice.scores(logits, *self.texts, self.made, most)

    def has_way(self, scores: Array) -> Array:
        """Whether each text's prompt can still get a result."""
        best = scores.max(-1)
        if self.beams is None:
            return best > -jnp.inf
        running, finished, _ = self.beams
        best = jnp.maximum((running + best.reshape(running.shape)).max(1), finished[:, 0])
        return (best > -jnp.inf).repeat(running.shape[1])

    def extended(
        self, scores: Array, choice: Choice, fails: Array
    ) -> tuple["Search", Array | None]:
        """The search with one more token, and with beams the text that each new one continues."""
        fails = fails.reshape(len(self.is_done), -1).any(1) & ~self.is_done
        if self.beams is None:
            token = choice.token(scores, self.made)
            texts = self.texts.then(token).unless(self.is_done, self.texts)
            beams, parents, ends = None, None, choice.is_stop(token)
        else:
            texts, beams, parents, ends = self._in_beams(self.beams, scores, choice)
        is_done, has_failed = self.is_done | ends | fails, self.has_failed | fails
        return Search(texts, self.prompt_length, self.made + 1, is_done, has_failed, beams), parents

    def _in_beams(
        self, old: Beams, scores: Array, choice: Choice
    ) -> tuple[Texts, Beams, Array, Array]:
        """One step of transformers' beam search, with its default length penalty and stopping."""
        (batch, width), words, made = old.running.shape, scores.shape[-1], self.made + 1
        totals = (scores + old.running.reshape(-1, 1)).reshape(batch, width, words)
        firsts = width * jnp.arange(batch, dtype=jnp.int32)

        def best_of(totals: Array) -> tuple[Array, Array, Array]:
            # XLA would sort the whole row if it could see that only a part of the result is used.
            values, places = lax.optimization_barrier(lax.top_k(totals.reshape(batch, -1), width))
            return values, firsts[:, None] + places // words, places % words

        # Of the best continuations, those that end compete with the texts that ended earlier.
        values, parents, tokens = best_of(totals)
        ends = (choice.is_stop(tokens) | (made >= choice.most_tokens)) & ~self.is_done[:, None]
        means = jnp.where(ends, values / made, -jnp.inf)
        winner = jnp.arange(batch), means.argmax(1)
        best = self.texts.rows(parents[winner]).then(tokens[winner])
        best = old.best.unless(means[winner] > old.finished[:, 0], best)
        finished = lax.top_k(jnp.concatenate([old.finished, means], 1), width)[0]

        stops = jnp.where(choice.stops < 0, NO_TOKEN, choice.stops)
        running, parents, tokens = best_of(totals.at[..., stops].set(-jnp.inf, mode="drop"))
        texts = self.texts.rows(parents.ravel()).then(tokens.ravel())
        is_settled = running[:, 0] / made <= finished[:, -1]
        return texts, Beams(running, finished, best), parents.ravel(), is_settled

    def result(self, count: int) -> Any:
        """The first `count` new tokens. A text that has ended repeats its last one."""
        texts = self.texts if self.beams is None else self.beams.best
        xp = jnp if is_traced(self) else np
        tokens, length, first, has_failed = map(
            xp.asarray, (*texts, self.prompt_length, self.has_failed)
        )
        places = xp.minimum(first[:, None] + xp.arange(count), length[:, None] - 1)
        return xp.where(has_failed[:, None], SPOILT, xp.take_along_axis(tokens, places, 1))
