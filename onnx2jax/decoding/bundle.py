"""`Bundle`: the models of a language model's folder, which are tuned and saved as one."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn

import jax
from jax import Array

from onnx2jax.decoding.folder import Folder, read_folder
from onnx2jax.decoding.saving import save_folder
from onnx2jax.errors import InputError, ModelError
from onnx2jax.frontends import formats
from onnx2jax.frontends.source import Source
from onnx2jax.graph.ties import copies_of, find_copies
from onnx2jax.model.convert import convert
from onnx2jax.model.model import Model, parts_of
from onnx2jax.model.names import Found, is_pattern
from onnx2jax.model.options import as_names
from onnx2jax.model.released import at_hand
from onnx2jax.model.summary import Summary, joined, summarised

PARTS = {"": "decoder", "encoder/": "encoder", "embedding/": "embedding"}
"""The prefix of each model's names, and its field in a `Folder`."""

_NAMING = "outputs", "inputs", "constants", "input_shapes", "weights", "max_sizes", "max_dims"


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Bundle:
    """A decoder with its encoder or embedding model, whose members mean what those of `Model` do.

    Those models' names begin with `encoder/` and `embedding/`. `Decoder.load(...).model` gives one.
    """

    _models: dict[str, Model]  # By prefix. A tied copy is `None`, so that it is no leaf.
    folder: Folder = field(metadata={"static": True})
    # The items of the `Ties` between the models.
    _ties: tuple[tuple[str, tuple[str, bool]], ...] = field(default=(), metadata={"static": True})

    @property
    def params(self) -> dict[str, Array]:
        return self._weights(lambda model: model.params)

    @property
    def buffers(self) -> dict[str, Array]:
        return self._weights(lambda model: model.buffers)

    def with_params(self, params: Mapping[str, Any]) -> "Bundle":
        if not isinstance(params, Mapping):
            raise InputError(
                f"params must be a dict like model.params, not {type(params).__name__}"
            )
        params = {**params, **copies_of(dict(self._ties), params)}
        models = {
            at: x.with_params(_own(at, self._models, params)) for at, x in self._models.items()
        }
        return self._holding(models)

    def find(self, glob: str) -> Found:
        found, copies = Found([], []), {copy: of for copy, (of, _) in self._ties}
        for at, model in self._models.items():
            is_for_all = not isinstance(glob, str) or is_pattern(glob)
            if _prefix(glob, self._models) == at or (
                is_for_all and not _prefix(glob, self._models)
            ):
                weights, tensors = model.find(glob.removeprefix(at) if at else glob)
                found.weights.extend(copies.get(at + name, at + name) for name in weights)
                found.tensors.extend(at + name for name in tensors)
        return Found(list(dict.fromkeys(found.weights)), found.tensors)

    def summary(self, /, *inputs: Any, depth: int | None = None, **named: Any) -> Summary:
        """The table of all the models. Inputs by position go to the model that runs first."""
        order, copies = sorted(self._models, reverse=True), dict(self._ties).keys()
        match inputs:
            case [Mapping() as feeds]:
                inputs, named = (), {**feeds, **named}
        summaries = {}
        for at in order:
            blueprint, args = parts_of(self._models[at])[0], inputs if at == order[0] else ()
            summaries[PARTS[at]] = summarised(
                blueprint,
                args,
                _own(at, self._models, named),
                depth,
                _own(at, self._models, copies),
            )
        return joined(summaries, depth) if order[1:] else summaries["decoder"]

    def with_lora(
        self,
        weights: Sequence[str],
        rank: int = 8,
        rng: Array | None = None,
        alpha: float | None = None,
    ) -> "Bundle":
        asked = as_names("weights", weights) or []
        names = [x for n in asked for x in (is_pattern(n) and self.find(n).weights) or [n]]
        if tied := [name for copy, (of, _) in self._ties for name in (copy, of) if name in names]:
            raise InputError(f"an adapter would untie '{tied[0]}'; leave it out, or drop tie=True")
        keys, models = jax.random.split(jax.random.key(0) if rng is None else rng, len(PARTS)), {}
        for (at, model), key in zip(self.models().items(), keys, strict=False):
            own = _own(at, self._models, names)
            models[at] = (
                model.with_lora(own, rank, key, alpha) if own or not names else _fixed(model)
            )
        return self._holding(models)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the models to a folder, with the configuration and the tokenizer's files."""
        folder, target = self.folder.merged(), Path(path)
        names = {at: getattr(folder, PARTS[at]).relative_to(folder.root) for at in self._models}
        save_folder({names[at]: x for at, x in self.models().items()}, folder.root, target)

    def models(self) -> dict[str, Model]:
        """Each model by its prefix, with its copies of the tied matrices."""

        def weight(name: str) -> Array:
            at = _prefix(name, self._models)
            return at_hand(parts_of(self._models[at])[1][name.removeprefix(at)])

        copies = copies_of(dict(self._ties), {of: weight(of) for _, (of, _) in self._ties})
        return {
            at: _with_leaves(x, _own(at, self._models, copies)) for at, x in self._models.items()
        }

    def _holding(self, models: Mapping[str, Model]) -> "Bundle":
        blanks = dict.fromkeys(dict(self._ties))
        return replace(
            self,
            _models={
                at: _with_leaves(x, _own(at, self._models, blanks)) for at, x in models.items()
            },
        )

    def _weights(self, of: Callable[[Model], Mapping[str, Any]]) -> dict[str, Array]:
        items = (
            (at + name, x) for at, model in self._models.items() for name, x in of(model).items()
        )
        return {name: x for name, x in items if x is not None}

    def __reduce__(self) -> NoReturn:
        raise InputError("the models of a folder cannot be pickled; save them, or store params")

    def __deepcopy__(self, memo: dict[int, Any]) -> "Bundle":
        return self

    def __repr__(self) -> str:
        return "\n".join(f"{PARTS[at]}: {model!r}" for at, model in self._models.items())


def load(path: str | os.PathLike[str], options: Mapping[str, Any]) -> Bundle:
    """The models of a folder. Of an option that lists names, each gets its own."""
    folder, models = read_folder(path), {}
    parts = [at for at, part in PARTS.items() if getattr(folder, part)]
    for at in parts:
        own = {
            key: _own(at, parts, x) or None for key, x in options.items() if key in _NAMING and x
        }
        if callable(trainable := options.get("trainable")):
            own["trainable"] = lambda name, at=at, test=trainable: test(at + name)
        elif trainable is not None:
            own["trainable"] = _own(at, parts, trainable)
        file = getattr(folder, PARTS[at])
        source = _merged(folder.first_decoder, file) if folder.first_decoder and not at else file
        with formats.naming(file):
            models[at] = convert(source, **{**options, **own})
    bundle = Bundle(models, folder)
    if not options.get("tie") or len(models) == 1:
        return bundle
    ties = tuple(find_copies(bundle.params).items())
    return replace(bundle, _ties=ties)._holding(models)


def _merged(*decoders: Path) -> Source:
    def read(file: Path) -> Source:
        with formats.naming(file):
            return formats.read(file)

    first, later = map(read, decoders)
    if first.format != later.format or not (merged := formats.frontend_of(first).merged):
        raise ModelError(f"{decoders[0]} and {decoders[1].name} must both be ONNX models")
    return merged(first, later)


def _prefix(name: Any, parts: Iterable[str]) -> str:
    return max((at for at in parts if str(name).startswith(at)), key=len)


def _own(prefix: str, parts: Collection[str], names: Iterable[Any]) -> Any:
    """The names, or the entries of a mapping, that are one model's, as that model calls them."""
    listed = [names] if isinstance(names, str) else names
    own = {
        x: x.removeprefix(prefix) if prefix else x for x in listed if _prefix(x, parts) == prefix
    }
    return (
        {new: names[x] for x, new in own.items()} if isinstance(names, Mapping) else [*own.values()]
    )


def _with_leaves(model: Model, leaves: Mapping[str, Any]) -> Model:
    blueprint, weights = parts_of(model)
    return Model(blueprint, {**weights, **leaves}) if leaves else model


def _fixed(model: Model) -> Model:
    """The model with no params but its adapters."""
    blueprint, weights = parts_of(model)
    return model if blueprint.adapters else Model(blueprint.adapted(()), dict(weights))
