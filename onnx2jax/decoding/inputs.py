"""Sorts the arguments of a `Decoder` into tokens, masks and the model's other inputs."""

import difflib
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from onnx2jax.decoding.network import Arrays, Network, as_input
from onnx2jax.decoding.prompts import check, narrow_ids, valid_ids, valid_prompts
from onnx2jax.decoding.wiring import SOURCE_LENGTH, Wiring
from onnx2jax.errors import InputError
from onnx2jax.graph.dtypes import is_float
from onnx2jax.graph.static import describe, is_traced, namespace
from onnx2jax.sizes.capacities import check_max_dims
from onnx2jax.sizes.extents import bucket
from onnx2jax.sizes.padded import Padded, cut_or_padded

LEAST_PROMPT = 16

_IN_TRANSFORMERS = {
    "do_sample": ["temperature= and rng="],
    "eos_token_id": ["stop="],
    "language": ["decoder_input_ids=, with the language's token"],
    "logits_processor": ["process="],
    "max_length": ["the second argument, which counts the new tokens"],
    "max_new_tokens": ["the second argument"],
    "num_beams": ["beams="],
}


class Prompts(NamedTuple):
    """A batch of tokens, with all else that the network needs for them."""

    network: Network
    ids: Any
    valid: Any  # Which ids are no padding.
    others: Arrays

    def in_bucket(self, obeys_max_dims: bool) -> "Prompts":
        """The prompts padded to a power of 2, so that few programs serve all lengths."""
        padded = partial(in_bucket, least=LEAST_PROMPT)
        others = self.others | {n: padded(self.others[n]) for n in self.network.wiring.per_token}
        network, others = _with_sizes(
            self.network, others | (self._bounded() if obeys_max_dims else {})
        )
        return Prompts(network, padded(self.ids), padded(self.valid), others)

    def _bounded(self) -> dict[str, Padded]:
        """The other inputs in their bucket, if `max_dims=` bounds one size of theirs."""
        graph, wiring = self.network.model.graph, self.network.wiring
        check_max_dims(graph, dict(self.others.items()))
        places = [
            (name, axis, x.shape[axis], limit)
            for name, x in self.others.items()
            for axis, limit in graph.max_dims.get(name, {}).items()
            if 0 < axis < x.ndim and name not in wiring.named_like_ids
        ]
        is_one = len({place[2:] for place in places}) == 1 and places[0][2] > 1
        if not is_one or wiring.padded or len({place[0] for place in places}) < len(places):
            return {}

        def padded(x: Any, axis: int, size: int, limit: int) -> Padded:
            shape = *x.shape[:axis], bucket(size, limit).high, *x.shape[axis + 1 :]
            return Padded(cut_or_padded(x, shape), {axis: np.int32(size)})

        return {name: padded(self.others[name], *rest) for name, *rest in places}


def in_bucket(x: Any, least: int) -> Any:
    """`x[batch, tokens, ...]` padded to a power of 2 of tokens, and to at least `least`."""
    return cut_or_padded(x, (len(x), max(bucket(x.shape[1]).high, least), *x.shape[2:]))


def mask_name(wiring: Wiring) -> str:
    """The keyword for the mask of the decoder's own tokens."""
    return "decoder_" * ("attention_mask" in wiring.others) + "attention_mask"


def check_names(given: Collection[str], needed: Sequence[str], options: Sequence[str]) -> None:
    """Raises unless the keywords are the `needed` inputs, and perhaps some `options`."""
    inputs = f"the model's other inputs are {list(needed)}"
    if unknown := [name for name in given if name not in (*needed, *options)]:
        name = unknown[0]
        like = [f"{x}=" for x in difflib.get_close_matches(name, [*options, *needed], 1)]
        advice = "".join(f"; did you mean {x}?" for x in _IN_TRANSFORMERS.get(name, like)) or "."
        raise InputError(
            f"there is no option or input '{name}'{advice} The options are {list(options)}, "
            f"and {inputs}"
        )
    if missing := [name for name in needed if name not in given]:
        raise InputError(f"{inputs}, but {missing} are missing")


def as_tokens(name: str, x: Any) -> Any:
    x = jnp.asarray(x) if is_traced(x) else np.asarray(x)
    if x.ndim != 2 or x.size == 0 or x.dtype.kind not in "iu":
        raise InputError(
            f"{name} must be integers, [batch, tokens] and not empty, but are {describe(x)}"
        )
    return narrow_ids(x, None, np.dtype(np.int32))


def typed(network: Network, ids: Any, given: Mapping[str, Any]) -> tuple[Network, Any, Arrays]:
    """The network for those inputs that are `Padded`, and the ids and inputs in its types."""
    graph, ids = network.model.graph, _as_first_input(network, ids)

    def of(name: str, x: Any) -> Any:
        return (
            Padded(of(name, x.array), x.sizes)
            if isinstance(x, Padded)
            else as_input(graph, name, x)
        )

    network, others = _with_sizes(network, {name: of(name, x) for name, x in given.items()})
    return network, ids, others


def _as_first_input(network: Network, x: Any) -> Any:
    """The ids or the embeddings, in the type of the input that they go to."""
    wiring, embedding = network.wiring, network.embedding
    graph, name, token = network.model.graph, wiring.ids, wiring.token_shape
    is_only_for_ids = not token or len(wiring.embedded) > 1
    if embedding and (is_only_for_ids or not is_float(x if hasattr(x, "dtype") else np.asarray(x))):
        graph, name, token = embedding.model.graph, embedding.ids.name, ()
    x = as_input(graph, name, x)
    if x.ndim < 2 or x.shape[2:] != token or x.size == 0:
        wanted = (
            f"embeddings must be [batch, tokens, {token[0]}]"
            if token
            else "ids must be [batch, tokens]"
        )
        raise InputError(f"{wanted} and not empty, but are {describe(x)}")
    return x


def _with_sizes(network: Network, given: Mapping[str, Any]) -> tuple[Network, Arrays]:
    """The network that knows which inputs are `Padded`, and their arrays with the true size."""
    padded = {name: x for name, x in given.items() if isinstance(x, Padded)}
    others = {**given, **{name: x.array for name, x in padded.items()}}
    if not padded:
        return network, others
    sizes = [
        n if is_traced(n) else np.asarray(n) for x in padded.values() for n in x.sizes.values()
    ]
    for size in sizes:
        is_same = all(len(x.sizes) == 1 for x in padded.values()) and size == sizes[0]
        check(is_same, "a Decoder's Padded inputs must each have one size, and all the same")
    others[SOURCE_LENGTH] = sizes[0].reshape(-1).astype(np.int32)
    return network.rewired(padded=tuple((n, *x.sizes) for n, x in padded.items())), others


def prompts_of(network: Network, ids: Any, mask: Any, given: Mapping[str, Any]) -> Prompts:
    network, ids, others = typed(network, ids, given)
    valid = valid_prompts(ids, mask)
    return Prompts(network, narrow_ids(ids, valid, network.ids_type), valid, others)


def after_start(
    start: Sequence[int], prefix: Any, mask: Any, batch: int, may_follow: bool
) -> tuple[Any, Any]:
    """The first ids of an encoder-decoder and their mask: the `start`, or the user's `prefix`.

    As in transformers, a prefix gets the start token unless it begins with it. With `may_follow`,
    that token may also come later, as Whisper's does after a prompt.
    """
    if prefix is None and not start:
        raise InputError("the configuration names no start token, so give decoder_input_ids=")
    if prefix is None:
        return np.tile(start, (batch, 1)), None
    prefix = as_tokens("decoder_input_ids", prefix)
    if len(prefix) not in (1, batch):
        raise InputError(f"decoder_input_ids are {describe(prefix)}, but there are {batch} sources")
    valid = np.ones(prefix.shape, bool) if mask is None else valid_ids(prefix, mask)
    xp = namespace(prefix, valid)
    if start:
        counts = valid & (may_follow | (valid.cumsum(1) == 1))
        lacks = ~(counts & (prefix == start[0])).any(1, keepdims=True)
        prefix = xp.pad(prefix, [(0, 0), (1, 0)], constant_values=start[0])
        valid = xp.concatenate([lacks, valid], 1)
    return prefix.repeat(batch // len(prefix), 0), valid.repeat(batch // len(prefix), 0)
