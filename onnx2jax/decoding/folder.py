"""Reads a language model's folder, as optimum, transformers.js or onnxruntime-genai wrote it."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

from onnx2jax.decoding.configuration import CONFIGS, GENAI, Config, token_settings
from onnx2jax.errors import InputError, ModelError, summary
from onnx2jax.frontends import formats
from onnx2jax.frontends.locations import Location

# The names of files, before the suffix for their precision. The decoders are in order of choice.
_MERGED, _FIRST, _LATER = "decoder_model_merged", "decoder_model", "decoder_with_past_model"
_DECODERS = _MERGED, "model", "decoder", _LATER, _FIRST
_PARTS = {"encoder": ("encoder_model", "encoder"), "embedding": ("embed_tokens", "embedding")}
_STEMS = sorted({*_DECODERS, *_PARTS["encoder"], *_PARTS["embedding"]}, key=len, reverse=True)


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
        files = {"decoder": decoder, **_other_parts(decoder, beside, configs[GENAI])}
        paths: dict[str, Any] = dict(zip(files, location.fetch([*files.values()]), strict=True))
        try:
            tokens = token_settings(configs, "encoder" in paths)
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
    for config in (file for file in files if file.name == GENAI):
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
        raise ModelError(f"{GENAI} names {entry!r}, which is no file of the model's folder")
    return entry or None


def _configs(location: Location, folder: PurePosixPath) -> tuple[Path | None, dict[str, Config]]:
    """The folder with the configuration, and its files. transformers.js has it one level up."""
    configs: dict[str, Config] = defaultdict(dict)
    for place in (folder, folder.parent) if folder.name == "onnx" else (folder,):
        if paths := location.fetch([x for x in location.files(place, 1) if x.name in CONFIGS]):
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
