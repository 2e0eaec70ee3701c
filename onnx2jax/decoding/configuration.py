"""Reads a language model's start, stop and suppressed tokens, and its length, from its settings."""

from collections.abc import Mapping
from typing import Any

GENAI = "genai_config.json"
CONFIGS = "config.json", "generation_config.json", GENAI
_LENGTHS = "context_length", "max_target_positions", "max_position_embeddings", "n_positions"

Config = Mapping[str, Any]


def token_settings(configs: Mapping[str, Config], has_encoder: bool) -> dict[str, Any]:
    """The fields of `Folder` that the configuration gives."""
    whole, genai = configs["config.json"], configs[GENAI].get("model", {})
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
        if language and forced[1] is None:
            raise ValueError(f"the language {language!r} is not in lang_to_id; give its code")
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
