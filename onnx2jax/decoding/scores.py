"""The log-probability that a language model gives to each token of a text."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from onnx2jax.decoding.attempts import Attempts
from onnx2jax.decoding.cache import empty_cache
from onnx2jax.decoding.chunks import compacted
from onnx2jax.decoding.compiled import compiled
from onnx2jax.decoding.inputs import Prompts, as_tokens
from onnx2jax.decoding.ledger import (
    Ledger,
    Verdict,
    earlier,
    has_failed,
    settled_by_row,
    spoilt_rows,
)
from onnx2jax.decoding.network import Arrays, Network
from onnx2jax.decoding.prompts import valid_ids
from onnx2jax.decoding.steps import Feeder, Plan, require_numbers
from onnx2jax.errors import InputError
from onnx2jax.graph.static import describe, is_traced, is_unreadable, namespace
from onnx2jax.jax_support.faults import Fault, require
from onnx2jax.jax_support.settings import promotion
from onnx2jax.sizes.padded import cut_or_padded

IGNORED = -100
"""The label that transformers gives to padding."""


def own_tokens(text: Prompts, labels: Any) -> tuple[Prompts, Any, Any]:
    """What a text's score needs: what to feed, the token wanted after each id, and which count."""
    if labels is None and text.ids.ndim > 2:
        raise InputError("with embeddings, score needs labels=, the tokens that they stand for")
    wanted = text.ids if labels is None else as_tokens("labels", labels)
    if wanted.shape != text.ids.shape[:2]:
        raise InputError(f"labels are {describe(wanted)}, but ids are {describe(text.ids)}")
    counts = text.valid[:, 1:] & (text.valid[:, :-1].cumsum(1) > 0)
    return text, wanted[:, 1:], counts if labels is None else counts & (wanted[:, 1:] != IGNORED)


def answers(prefix: Prompts, labels: Any, mask: Any) -> tuple[Prompts, Any, Any]:
    """As `own_tokens`, for the labels that follow the prefix of an encoder-decoder."""
    if labels is None:
        raise InputError("with an encoder, score needs labels=, the tokens of the answers")
    labels = as_tokens("labels", labels)
    if len(labels) != len(prefix.ids):
        raise InputError(f"labels are {describe(labels)}, but there are {len(prefix.ids)} sources")
    counts = (labels != IGNORED) & (True if mask is None else valid_ids(labels, mask))
    xp = namespace(prefix.ids, prefix.valid, labels, counts)
    is_fed = counts & (counts.cumsum(1) < counts.sum(1, keepdims=True))  # Nothing follows the last.
    ids = xp.concatenate([prefix.ids, labels[:, :-1].astype(prefix.ids.dtype)], 1)
    valid = xp.concatenate([prefix.valid, is_fed[:, :-1]], 1)
    before = [(0, 0), (prefix.ids.shape[1] - 1, 0)]
    return prefix._replace(ids=ids, valid=valid), xp.pad(labels, before), xp.pad(counts, before)


def scored(
    attempts: Attempts,
    text: Prompts,
    wanted: Any,
    counts: Any,
    patches: Any,
    found: Sequence[Fault],
) -> Array:
    """The scores for what `own_tokens` or `answers` gave, with the arguments' `found` faults."""

    def run(text: Prompts, lengths: tuple[int, ...]) -> Iterator[Any]:
        if not is_unreadable(text):  # The caller's jit compiles for each shape anyway.
            text = text.in_bucket(obeys_max_dims=not lengths)
        network, ids, valid, others = text
        plan = Plan((min(ids.shape[1], attempts.max_length),), "empty", lengths)
        targets = [cut_or_padded(x, valid.shape) for x in (wanted, counts)]
        valid = valid if is_traced(valid) or not valid.all() else None
        yield _log_probabilities(
            network.probed((), patches), ids, valid, others, *targets, plan=plan
        )

    ((scores, verdict),) = attempts.results(run, text)
    return cut_or_padded(settled_by_row(scores, found, [verdict]), wanted.shape)


@compiled(static_argnames="plan")
@promotion()
def _log_probabilities(
    network: Network,
    ids: Array,
    valid: Any,
    others: Arrays,
    wanted: Array,
    counts: Array,
    *,
    plan: Plan,
) -> tuple[Array, Verdict]:
    """Where it `counts`, that of the `wanted` token after the valid ids up to that place."""
    ledger, chunk = Ledger(), compacted(network.wiring, ids, valid, others)
    cache = empty_cache(network, len(ids), plan.capacities[-1])
    (logits, _), _, entries = Feeder(network, plan, ledger).feed(cache, chunk)
    if logits.shape[1] < chunk.room:  # The model gives only its last token's logits.
        stepwise = network.rewired(stepwise=frozenset([True, False]))
        (logits, _), _, entries = Feeder(stepwise, plan, ledger).feed(cache, chunk)
    logits, words = logits.astype(jnp.promote_types(logits.dtype, jnp.float32)), logits.shape[-1]

    def of_row(logits: Array, places: Array, wanted: Array, counts: Array) -> Array:
        is_known = ~counts | ((wanted >= 0) & (wanted < words))
        message = f"the token {{}} is not in the vocabulary of {words}"
        require(is_known, message, wanted[is_known.argmin()], error=InputError)
        chosen = logits[places, wanted.clip(0, words - 1)]
        scores = jnp.where(counts, chosen - jax.nn.logsumexp(logits, -1)[places], 0)
        require_numbers(scores)
        return scores

    seen = np.ones(ids.shape[:2], bool) if valid is None else valid
    places = (jnp.cumsum(seen, 1) - 1).clip(0)
    scores, later = jax.vmap(ledger.watched(of_row))(logits, places, wanted, counts)
    entries = earlier(entries, later)
    return spoilt_rows(scores, has_failed(entries)), ledger.verdict(entries)
