"""Reads a language model's folder, as optimum, transformers.js or onnxruntime-genai wrote it."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

from onnx2jax.errors import InputError, ModelError, summary
from onnx2jax.frontends import formats
from onnx2jax.frontends.locations import Location

# The names of files, before the suffix for their precision. The decoders are in order of choice.
_MERGED, _FIRST, _LATER = "decoder_model_merged", "decoder_model", "decoder_with_past_model"
_DECODERS = _MERGED, "model", "decoder", _LATER, _FIRST
_PARTS = {"encoder": ("encoder_model", "encoder"), "embedding": ("embed_tokens", "embedding")}
_STEMS = sorted({*_DECODERS, *_PARTS["encoder"], *_PARTS["embedding"]}, key=len, reverse=True)

_GENAI = "genai_config.json"
_CONFIGS = "config.json", "generation_config.json", _GENAI
_LENGTHS = "context_length", "max_target_positions", "max_position_embeddings", "n_positions"

Config = Mapping[str, Any]


@dataclass(frozen=True)
class Folder:
    """The files of a language model, on disk, and what its configuration says of its tokens."""

    root: Path  # The folder with the configuration.
    decoder: Path
    first_decoder: Path | None = None  # If there is one, `decoder` makes only the later calls.
    encoder: Path | None = None
    embedding: Path | None = None
    start: tuple[int, ...] = ()  # What the decoder of an encoder-decoder begins with.
    stop: tuple[int, ...] = ()
    max_length: int | None = None
    suppressed: tuple[int, ...] = ()  # Tokens that are never chosen.
    suppressed_first: tuple[int, ...] = ()  # Tokens that are not chosen right after the prompt.
    # If there are any, `start[1]` stands for the likeliest of these after `start[0]`.
    languages: tuple[int, ...] = ()

    def merged(self) -> "Folder":
        """The folder with the file that a first and a later decoder are saved to as one."""
        file = self.decoder.with_name(self.decoder.name.replace(_LATER, _MERGED))
        return replace(self, decoder=file, first_decoder=None) if self.first_decoder else self


def read_folder(path: str | os.PathLike[str]) -> Folder:
    """The language model in a folder, on disk or on the Hub, or the one with this decoder."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"a language model is loaded from a path, not a {type(path).__name__}")
    with formats.naming(path):
        location = Location(path)
        decoder = location.path
        if location.is_folder:
            decoder = location.only(_decoders(location), "decoder")
        beside = location.files(decoder.parent, 1)
        if decoder not in beside:
            raise ModelError("there is no such file or folder")
        root, configs = _configs(location, decoder.parent)
        files = {"decoder": decoder, **_other_parts(decoder, beside, configs[_GENAI])}
        paths: dict[str, Any] = dict(zip(files, location.fetch([*files.values()]), strict=True))
        try:
            tokens = _tokens(configs, "encoder" in paths)
        except (TypeError, ValueError, AttributeError, KeyError) as error:
            raise ModelError(f"its configuration is malformed: {summary(error)}") from error
        return Folder(root or paths["decoder"].parent, **paths, **tokens)


def _split(file: PurePosixPath) -> tuple[str | None, str]:
    """The name of a part, if it is a known one, and the suffix for its precision."""
    match = re.fullmatch(rf"({'|'.join(_STEMS)})([_.-].*)?\.onnx", file.name)
    return (match[1], match[2] or "") if match else (None, "")


def _decoders(location: Location) -> list[PurePosixPath]:
    """The best decoder of each precision in each folder."""
    files = location.files(location.path)
    models = [file for file in files if file.suffix == ".onnx"]
    named = {}
    for config in (file for file in files if file.name == _GENAI):
        if name := _file_name(_read(location.fetch([config])[0]), "decoder"):
            named[config.parent] = config.parent / name
    kinds = defaultdict(list)
    for file in models:
        stem, precision = _split(file)
        if stem in _DECODERS and file.parent not in named:
            kinds[file.parent, precision].append((_DECODERS.index(stem), file))
    return sorted([*named.values(), *(min(kind)[1] for kind in kinds.values())]) or models


def _other_parts(
    decoder: PurePosixPath, beside: Sequence[PurePosixPath], genai: Config
) -> dict[str, PurePosixPath]:
    """The files that go with a decoder, by the fields of `Folder`."""
    (stem, precision), files = _split(decoder), {_split(file): file for file in beside}
    parts = {}
    if stem in (_FIRST, _LATER) and {(_FIRST, precision), (_LATER, precision)} <= files.keys():
        parts = {"decoder": files[_LATER, precision], "first_decoder": files[_FIRST, precision]}
    for part, stems in _PARTS.items():
        kinds = {suffix: file for (name, suffix), file in files.items() if name in stems}
        found = [kinds[x] for x in (precision, "") if x in kinds][:1] or list(kinds.values())
        if name := _file_name(genai, part):
            parts[part] = decoder.parent / name
        elif len(found) > 1:
            raise ModelError(f"none of {[x.name for x in found]} has the suffix of {decoder.name}")
        elif found:
            parts[part] = found[0]
    return parts


def _file_name(genai: Config, part: str) -> str | None:
    """The file that onnxruntime-genai's configuration names for a part of the model."""
    entry: Any = genai
    for key in ("model", part, "filename"):
        entry = entry.get(key) if isinstance(entry, dict) else None
    if entry and (not isinstance(entry, str) or entry[0] == "/" or ".." in entry.split("/")):
        raise ModelError(f"{_GENAI} names {entry!r}, which is no file of the model's folder")
    return entry or None


def _configs(location: Location, folder: PurePosixPath) -> tuple[Path | None, dict[str, Config]]:
    """The folder with the configuration, and its files. transformers.js has it one level up."""
    configs: dict[str, Config] = defaultdict(dict)
    for place in (folder, folder.parent) if folder.name == "onnx" else (folder,):
        if paths := location.fetch([x for x in location.files(place, 1) if x.name in _CONFIGS]):
            configs |= {path.name: _read(path) for path in paths}
            return paths[0].parent, configs
    return None, configs


def _read(path: Path) -> Config:
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path.name}: {summary(error)}") from error
    if not isinstance(config, dict):
        raise ModelError(f"{path.name} holds no JSON object")
    return config


def _tokens(configs: Mapping[str, Config], has_encoder: bool) -> dict[str, Any]:
    """The fields of `Folder` that the configuration gives."""
    whole, genai = configs["config.json"], configs[_GENAI].get("model", {})
    # A model of several parts has a section for the one that writes text.
    layers = whole, whole.get("text_config") or whole.get("decoder") or {}
    model = {key: x for layer in layers for key, x in layer.items() if x is not None}
    # As in transformers, a generation_config.json takes the place of the model's own settings.
    # The bos_token_id of onnxruntime-genai is not where its Whisper starts.
    settings = genai | {"bos_token_id": None} | (configs["generation_config.json"] or model)
    lengths = [(model | genai).get(key) for key in _LENGTHS] + [settings.get("max_length")]
    banned = [word[0] for word in settings.get("bad_words_ids") or () if len(word) == 1]
    stop = _ids(settings.get("eos_token_id", model.get("eos_token_id")))
    fields = {
        "stop": stop,
        "max_length": next((int(n) for n in lengths if n and n > 0), None),
        "suppressed": _ids(settings.get("suppress_tokens")) + _ids([*{*banned} - {*stop}]),
        "suppressed_first": _ids(settings.get("begin_suppress_tokens")),
    }
    return fields | _start(settings, model) if has_encoder else fields


def _start(settings: Config, model: Config) -> dict[str, tuple[int, ...]]:
    """The decoder's first token and those that are forced after it, as in transformers."""
    keys = "decoder_start_token_id", "bos_token_id"
    first = next((x[k] for k in keys for x in (settings, model) if x.get(k) is not None), None)
    forced = dict(settings.get("forced_decoder_ids") or model.get("forced_decoder_ids") or ())
    if settings.get("forced_bos_token_id") is not None:
        forced[1] = settings["forced_bos_token_id"]
    names, language = settings.get("lang_to_id") or {}, settings.get("language")
    if names and (language or settings.get("task")):
        task = settings["task_to_id"][settings.get("task") or "transcribe"]
        forced = {1: names.get(language) or names.get(f"<|{language}|>"), 2: task}
    languages = _ids(sorted(names.values())) if forced.get(1) is None else ()
    start = [first, *languages[:1]]
    while forced.get(len(start)) is not None:
        start.append(forced[len(start)])
    plain = settings.get("no_timestamps_token_id")
    if plain is not None and plain not in start and not settings.get("return_timestamps"):
        start.append(plain)
    return {"start": () if first is None else _ids(start), "languages": languages}


def _ids(tokens: Any) -> tuple[int, ...]:
    ids = () if tokens is None else tuple(tokens) if isinstance(tokens, list) else (tokens,)
    if not all(isinstance(token, int) for token in ids):
        raise ValueError(f"{tokens!r} are no ids of tokens")
    return ids
