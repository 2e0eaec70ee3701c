"""The encoder of a translation or speech model, whose results its decoder attends to."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from onnx2jax.decoding.attempts import Attempts
from onnx2jax.decoding.calls import results_of
from onnx2jax.decoding.chunks import map_rows
from onnx2jax.decoding.compiled import compiled
from onnx2jax.decoding.embedding import EMBEDDINGS
from onnx2jax.decoding.inputs import in_bucket
from onnx2jax.decoding.ledger import Ledger, Verdict, has_failed, settled_by_row, spoilt_rows
from onnx2jax.decoding.network import Arrays, as_input
from onnx2jax.decoding.prompts import valid_prompts
from onnx2jax.errors import InputError
from onnx2jax.graph.dtypes import canonical
from onnx2jax.graph.static import Env, describe, is_traced
from onnx2jax.jax_support.faults import collected
from onnx2jax.jax_support.settings import promotion
from onnx2jax.model.executable import Executable
from onnx2jax.sizes.extents import Extents, Sized
from onnx2jax.sizes.padded import Padded
from onnx2jax.sizes.symbols import Bound

MASK = "attention_mask"

SENTENCE, PARAGRAPH = 32, 128
"""The first two buckets for a source's length. The later ones double."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Encoder:
    """A frozen encoder. Like a decoder, it sees each row alone and at its true length."""

    model: Executable

    @property
    def inputs(self) -> list[str]:
        """The names of the source, and of any further inputs but the mask."""
        return [spec.name for spec in self.model.blueprint.inputs if spec.name != MASK]

    def feeding(self, wanted: Sequence[str]) -> dict[str, str]:
        """For those of a decoder's inputs that it gives, their output, or else `MASK`."""
        outputs = [spec.name for spec in self.model.blueprint.outputs]
        states = [name for name in outputs if re.search("hidden_states?$", name)] or outputs

        def output_for(name: str) -> str | None:
            if name in (MASK, f"encoder_{MASK}"):
                return MASK
            like = (
                name,
                name.replace("past", "present"),
                name.replace("past_key_values", "present"),
            )
            fallback = states[0] if name == "encoder_hidden_states" else None
            return next((x for x in like if x in outputs), fallback)

        return {name: output for name in wanted if (output := output_for(name))}

    def __call__(
        self,
        attempts: Attempts,
        source: Any,
        mask: Any,
        given: Mapping[str, Any],
        wanted: Sequence[str],
    ) -> dict[str, Any]:
        """The `wanted` inputs of a decoder. Those that vary in length are `Padded` by row."""
        graph, (name, *further), sources = self.model.graph, self.inputs, self.feeding(wanted)
        with collected() as found:
            source = as_input(graph, name, source)
            others = {name: as_input(graph, name, given[name]) for name in further}
            shape = graph.spec(name).shape or (None,) * source.ndim
            if source.ndim != len(shape) or source.ndim < 2 or source.size == 0:
                raise InputError(f"the encoder takes {graph.spec(name)}, not {describe(source)}")
            valid = np.ones(source.shape[:2], bool) if mask is None else mask
            if has_tokens := source.ndim == 2 or name == EMBEDDINGS:
                valid = valid_prompts(source, mask)
        outputs = tuple(x for x in sources.values() if x != MASK)
        varies = source.ndim == 2 and not isinstance(shape[1], int) and not further
        least = SENTENCE if source.shape[1] <= SENTENCE else PARAGRAPH
        kept = in_bucket(valid, least) if varies else valid

        def run(is_bounded: bool) -> Iterator[tuple[dict[str, Any], Verdict]]:
            if is_bounded:
                yield _encode(self, in_bucket(source, least), kept, {}, outputs=outputs)
                return
            if MASK in graph.inputs:
                others[MASK] = as_input(graph, MASK, valid)
            elif has_tokens and mask is not None and (is_traced(valid) or not valid.all()):
                raise InputError(f"this encoder takes no {MASK}, so its rows cannot be padded")
            yield _encode(self, source, None, others, outputs=outputs)

        key = "encoder", kept.shape
        ((results, verdict),) = attempts.narrowing(key, varies, run, lambda _: False)
        results = settled_by_row(results, found, [verdict])
        results[MASK] = _mask_for(results[outputs[0]], valid if has_tokens else None)
        return {name: results[output] for name, output in sources.items()}


def _mask_for(states: Any, valid: Any) -> Any:
    if isinstance(states, Padded):
        ((axis, size),) = states.sizes.items()
        return Padded(np.ones((len(size), states.array.shape[axis]), bool), {1: size})
    return np.ones(states.shape[:2], bool) if valid is None else valid


@compiled(static_argnames="outputs")
@promotion()
def _encode(
    encoder: Encoder, source: Array, valid: Array | None, others: Arrays, *, outputs: Sequence[str]
) -> tuple[dict[str, Any], Verdict]:
    """The outputs for each row's `valid` entries, or for all of it."""
    model, ledger = encoder.model, Ledger()

    def of_row(source: Array, valid: Array | None, others: Arrays) -> dict[str, Any]:
        values: Env = {name: x[None] for name, x in (others | {encoder.inputs[0]: source}).items()}
        extents = None
        if valid is not None:
            values = {encoder.inputs[0]: source[None, jnp.argsort(~valid, stable=True)]}
            if MASK in model.graph.inputs:
                values[MASK] = jnp.ones(
                    (1, len(valid)), canonical(model.graph.spec(MASK).dtype or bool)
                )
            bound = Bound(1, len(valid), len(valid))
            extents, dim = Extents().adding(bound, valid.sum(dtype=jnp.int32).clip(1))
            values = {name: Sized(x, (1, dim)) for name, x in values.items()}
        results = results_of(model, values, extents)
        named = dict(zip((spec.name for spec in model.blueprint.outputs), results, strict=True))
        return {name: _without_batch(named[name]) for name in outputs}

    results, entries = map_rows(ledger.watched(of_row), source, valid, others)
    return spoilt_rows(results, has_failed(entries)), ledger.verdict(entries)


def _without_batch(x: Any) -> Any:
    """One row's result. The axes of its sizes stay those that it has in a batch."""
    return jax.tree.map(lambda leaf: leaf[0] if leaf.ndim else leaf, x)
