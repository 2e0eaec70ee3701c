"""`Decoder`: a language model with a cache of fixed capacity, and generation from it."""

import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from onnx2jax.decoding import bundle, generation, scores, steps
from onnx2jax.decoding.attempts import Attempts
from onnx2jax.decoding.bundle import Bundle
from onnx2jax.decoding.cache import Cache, capacities_for, check_cache, empty_cache
from onnx2jax.decoding.choice import choice_of, only
from onnx2jax.decoding.encoder import Encoder
from onnx2jax.decoding.folder import Folder
from onnx2jax.decoding.inputs import Prompts, after_start, check_names, mask_name, prompts_of, typed
from onnx2jax.decoding.ledger import settled_by_row
from onnx2jax.decoding.network import Network
from onnx2jax.decoding.prompts import check, check_room, narrow_ids, token_counts, valid_ids
from onnx2jax.decoding.steps import Plan
from onnx2jax.errors import InputError
from onnx2jax.graph.static import is_traced, namespace
from onnx2jax.jax_support.alarms import own_alarms
from onnx2jax.jax_support.faults import collected
from onnx2jax.model.frozen import Frozen, executable_of
from onnx2jax.model.model import Model
from onnx2jax.model.options import as_mapping, as_names

_CHOICES = "temperature", "rng", "top_k", "top_p", "repetition_penalty", "process"
_PREFIX = "decoder_input_ids", "decoder_attention_mask"
_ONLY_THE_DECODER = (
    "taps= and patches= reach only the decoder, not {}. To probe another model of the folder, "
    "convert its file and use run"
)


@jax.tree_util.register_pytree_node_class
class Decoder:
    """Runs a language model token by token, with up to `max_length` tokens in its cache.

    It pairs the `past` inputs with the `present` outputs, and supplies masks, positions and
    `use_cache_branch`. It is a pytree of the frozen model's weights.
    """

    __slots__ = (
        "__weakref__",
        "_attempts",
        "_bundle",
        "_encoder",
        "_folder",
        "_network",
        "max_length",
    )

    def __init__(self, model: Model | Frozen | Bundle, max_length: int | None = None) -> None:
        if not isinstance(model, Model | Frozen | Bundle):
            advice = "; Decoder.load takes a path" * isinstance(model, str | os.PathLike)
            raise InputError(
                f"Decoder takes a converted model, not a {type(model).__name__}{advice}"
            )
        self._bundle = model if isinstance(model, Bundle) else None
        self._folder: Folder | None = model.folder if isinstance(model, Bundle) else None
        if max_length is None and not (self._folder and (max_length := self._folder.max_length)):
            raise InputError("give max_length, since no configuration says how long a text may be")
        self.max_length = _count("max_length", max_length, least=1)
        models = model.models() if isinstance(model, Bundle) else {"": model}
        parts = {
            at: executable_of(x.frozen() if isinstance(x, Model) else x) for at, x in models.items()
        }
        network = Network.of(parts[""], parts.get("embedding/"))
        self._network = network.rewired(may_stack=_is_on_cpu(parts))
        self._encoder = Encoder(parts["encoder/"]) if "encoder/" in parts else None
        self._attempts = Attempts(self.max_length)

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], max_length: int | None = None, **options: Any
    ) -> "Decoder":
        """The language model in a folder, which may be on the Hub as `hf://owner/name`.

        Its configuration gives the start and stop tokens, and `max_length`. To choose one of
        several precisions, give the path of its decoder. The `options` are those of `convert`.
        """
        return cls(bundle.load(path, options), max_length)

    @property
    def model(self) -> Bundle:
        """What `load` read, with `params`, `with_params`, `find`, `with_lora` and `save`."""
        if self._bundle is None:
            raise InputError(
                "only a Decoder from Decoder.load keeps its model, and not as an argument of "
                "jax.jit. Pass lm.model there, and make a Decoder of it"
            )
        return self._bundle

    @own_alarms
    def encode(self, source: Any, /, attention_mask: Any = None, **further: Any) -> dict[str, Any]:
        """The inputs that the encoder gives to each step, as in `lm(cache, ids, **encoded)`."""
        if self._encoder is None:
            raise InputError("this Decoder has no encoder; Decoder.load finds one in a folder")
        if further.keys() & {"taps", "patches"}:
            raise InputError(_ONLY_THE_DECODER.format("the encoder"))
        check_names(further, self._encoder.inputs[1:], ["attention_mask"])
        wanted = self._network.wiring.others
        return self._encoder(self._attempts, source, attention_mask, further, wanted)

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

    @own_alarms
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

        A model that takes `inputs_embeds` takes those, `[batch, tokens, width]`, for the ids.
        An `attention_mask` marks the ids that are only padding. Their logits are zeros.
        `taps` and `patches` are as for `Model.run`. With `taps`, their values are a third result.
        """
        wiring = self._network.wiring
        check_names(other_inputs, wiring.others, ["taps", "patches", mask_name(wiring)])
        with collected() as found:
            mask = other_inputs.pop(mask_name(wiring), None)
            network, ids, others = typed(self._network, ids, other_inputs)
            check_cache(cache, wiring, len(ids), self.max_length)
            valid = valid_ids(ids, mask, cache.length)
            ids = narrow_ids(ids, valid, network.ids_type)
        check_room(cache.length, token_counts(ids, valid), self.max_length)
        capacities = capacities_for(network, ids.shape[1], self.max_length, growth=4)
        names = as_names("taps", taps) or []
        self._check_reach(patches, names)
        if (
            names
            and valid is not None
            and (is_traced(valid) or (valid[:, 1:] > valid[:, :-1]).any())
        ):
            raise InputError("with taps, the attention_mask must be concrete, and pad on the right")
        # A tap's shape may depend on the capacity, which must then not depend on a traced value.
        capacities = capacities[-1:] if names else capacities

        def run(prompts: Prompts, counts: tuple[int, ...]) -> Iterator[Any]:
            plan, network = Plan(capacities, None, counts), prompts.network.probed(names, patches)
            yield steps.advance(network, cache, ids, valid, others, plan=plan)

        ((shown, cache, verdict),) = self._attempts.results(
            run, Prompts(network, ids, valid, others)
        )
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
        temperature: float | None = None,
        rng: Array | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float | None = None,
        beams: int = 1,
        process: Callable[[Array, Array, Array], Array] | None = None,
        patches: Mapping[str, Any] | None = None,
        **other_inputs: Any,
    ) -> Array:
        """The `count` tokens that follow each row of `ids`, as `[batch, count]`.

        Args:
            ids: The prompts, `[batch, tokens]`, or their embeddings. With an encoder, its input.
            count: The most tokens to make.
            stop: A row ends with the first of these, and is filled with it. By default, those of
                the configuration that `load` read.
            temperature: At 0 the likeliest token is taken, and otherwise one is drawn from `rng`.
                By default it is 0, or 1 with `top_k` or `top_p`.
            rng: A JAX random key.
            top_k: Draws only from so many of the likeliest tokens.
            top_p: Draws only from the fewest tokens that have this probability in all.
            repetition_penalty: Above 1, makes the tokens that a row has already less likely.
            beams: Keeps so many texts for each prompt, and gives the likeliest.
            process: Gives other logits for `logits[rows, vocabulary]`, where each row of `tokens`
                begins with its `length` tokens so far.
            patches: They act on each row's prompt, and then on each of its tokens.
            other_inputs: `attention_mask` marks the padding in `ids`. With an encoder,
                `decoder_input_ids` is a prefix for the answers.
        """
        given = locals()
        options = {name: given[name] for name in ("stop", *_CHOICES, "beams", "patches")}
        *_, tokens = self._generation(ids, count, count, **options, **other_inputs)
        return jax.device_put(tokens)

    def stream(self, ids: Any, count: int, /, **options: Any) -> Iterator[Array]:
        """Yields each step's tokens, `[batch]`, as they are made, until all rows have stopped.

        It takes the options of `generate`, but for `beams`, and gives the same tokens.
        """
        if options.get("beams", 1) != 1:
            raise InputError("beams know their best text only at the end; use generate")
        so_far = itertools.islice(self._generation(ids, count, 1, **options), count)
        return (jax.device_put(tokens[:, n]) for n, tokens in enumerate(so_far))

    @own_alarms
    def score(
        self,
        ids: Any,
        /,
        *,
        labels: Any = None,
        patches: Mapping[str, Any] | None = None,
        **other_inputs: Any,
    ) -> Array:
        """The log-probability of each token after those before it, as `[batch, tokens - 1]`.

        With an encoder, `ids` is its input, and there is an entry for each of the `labels`.
        Padding, and a label of -100, give 0. The result is differentiable.
        """
        self._check_reach(patches)
        has_prefix = other_inputs.get(_PREFIX[0]) is not None
        mask = other_inputs.pop(_PREFIX[1], None) if self._encoder and not has_prefix else None
        with collected() as found:
            text = self._prompts(ids, other_inputs, ["labels", "patches"], forces=False)
            text, wanted, counts = (
                scores.answers(text, labels, mask)
                if self._encoder
                else scores.own_tokens(text, labels)
            )
        check_room(0, token_counts(text.ids, text.valid), self.max_length)
        result = scores.scored(self._attempts, text, wanted, counts, patches, found)
        return result[:, -np.shape(labels)[1] :] if self._encoder and has_prefix else result

    def _check_reach(self, patches: Any, taps: Sequence[str] = ()) -> None:
        """Refuses the names that `model.find` gives for an encoder or an embedding model."""
        others = tuple(
            at for at, x in bundle.PARTS.items() if at and getattr(self._folder, x, None)
        )
        for name in (*taps, *as_mapping("patches", patches)):
            if str(name).startswith(others):
                raise InputError(_ONLY_THE_DECODER.format(repr(name)))

    def _prompts(
        self, first: Any, given: Mapping[str, Any], options: Sequence[str], forces: bool = True
    ) -> Prompts:
        """What the decoder begins with. Unless it `forces` a whole start, that has one token."""
        wiring, encoder, given = self._network.wiring, self._encoder, dict(given)
        if isinstance(first, Mapping):
            raise InputError("give a tokenizer's input_ids first, and attention_mask= by keyword")
        if encoder is None or self._folder is None:
            check_names(given, wiring.others, [*options, mask_name(wiring)])
            return prompts_of(self._network, first, given.pop(mask_name(wiring), None), given)
        unfed = [name for name in wiring.others if name not in encoder.feeding(wiring.others)]
        check_names(given, [*encoder.inputs[1:], *unfed], [*options, "attention_mask", *_PREFIX])
        prefix, mask = (given.pop(name, None) for name in _PREFIX)
        others = {name: given.pop(name) for name in unfed} | self.encode(first, **given)
        start = self._folder.start if forces and prefix is None else self._folder.start[:1]
        may_follow = len(self._folder.start) > 1 and start[0] not in self._folder.stop
        ids, mask = after_start(start, prefix, mask, len(first), may_follow)
        if len(start) > 1 and self._folder.languages:
            choice = choice_of(1, process=only(self._folder.languages))
            opening = prompts_of(self._network, ids[:, :1], None, others)
            (language,) = generation.generated(self._attempts, opening, choice)
            ids = namespace(language).where(np.arange(len(start)) == 1, language, ids)
        return prompts_of(self._network, ids, mask, others)

    @own_alarms
    def _generation(
        self,
        first: Any,
        count: int,
        stride: int,
        /,
        *,
        stop: Any = None,
        beams: int = 1,
        patches: Any = None,
        **given: Any,
    ) -> Iterator[Any]:
        """Checks the arguments of `generate`, and gives the iterator of the tokens so far."""
        count, beams = _count("count", count, least=0), _count("beams", beams, least=1)
        self._check_reach(patches)
        options, folder = {name: given.pop(name, None) for name in _CHOICES}, self._folder
        stop = (folder.stop if folder else ()) if stop is None else stop
        suppressed = (folder.suppressed, folder.suppressed_first) if folder else ((), ())
        with collected() as found:
            choice = choice_of(count, stop, suppressed, **options)
            check(
                beams == 1 or choice.temperature == 0,
                "beams draw no tokens, so they take no temperature, top_k or top_p",
            )
            prompts = self._prompts(first, given, ["stop", *_CHOICES, "beams", "patches"])
        if self._network.wiring.token_shape and not self._network.embedding:
            raise InputError(
                "this model takes embeddings, so generate needs an embedding model. Use "
                "Decoder.load on a folder with embed_tokens.onnx, or feed the embeddings in steps"
            )
        check_room(token_counts(prompts.ids, prompts.valid), count, self.max_length)
        return generation.generated(self._attempts, prompts, choice, beams, patches, stride, found)

    def tree_flatten(self) -> tuple[list[Any], tuple[int, Folder | None]]:
        return [self._network, self._encoder], (self.max_length, self._folder)

    @classmethod
    def tree_unflatten(cls, static: tuple[int, Folder | None], parts: Sequence[Any]) -> "Decoder":
        decoder = object.__new__(cls)
        (decoder._network, decoder._encoder), (decoder.max_length, decoder._folder) = parts, static
        decoder._bundle, decoder._attempts = None, Attempts(decoder.max_length)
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
