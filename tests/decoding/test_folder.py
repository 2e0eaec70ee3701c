"""Which files and tokens `read_folder` finds in the layouts of several exporters."""

import json

import pytest

from onnx2jax import Onnx2JaxError
from onnx2jax.decoding.folder import read_folder
from tests.helpers.hub import mocked_hub

MERGED, FIRST, LATER = "decoder_model_merged", "decoder_model", "decoder_with_past_model"
PARTS = "decoder", "first_decoder", "encoder", "embedding"
IN_JAVASCRIPT = [
    f"onnx/{part}{precision}"
    for part in (MERGED, FIRST, LATER, "encoder_model")
    for precision in ("", "_q4", "_q4f16")
]
GENAI = {"decoder": {"filename": "text.onnx"}, "embedding": {"filename": "words.onnx"}}
WHISPER = {
    "decoder_start_token_id": 50,
    "lang_to_id": {"<|fr|>": 52, "<|en|>": 51},
    "task_to_id": {"transcribe": 60, "translate": 61},
    "no_timestamps_token_id": 70,
}


def written(root, models, **configs):
    for name in models:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / f"{name}.onnx").write_text(name)
    for name, config in configs.items():
        (root / f"{name}.json").write_text(json.dumps(config))
    return root


@pytest.mark.parametrize(
    ("models", "inside", "want"),
    [
        (["model"], "", ["model", None, None, None]),
        (["gpt"], "", ["gpt", None, None, None]),
        ([MERGED, FIRST, LATER, "encoder_model"], "", [MERGED, None, "encoder_model", None]),
        ([FIRST, LATER], "", [LATER, FIRST, None, None]),
        (IN_JAVASCRIPT, f"onnx/{MERGED}_q4.onnx", [f"{MERGED}_q4", None, "encoder_model_q4", None]),
        (IN_JAVASCRIPT, f"onnx/{FIRST}.onnx", [LATER, FIRST, "encoder_model", None]),
        (["model_int8", "embed_tokens", "vision"], "", ["model_int8", None, None, "embed_tokens"]),
    ],
)
def test_the_parts_of_a_folder(tmp_path, models, inside, want):
    folder = read_folder(written(tmp_path, models, config={"eos_token_id": 2}) / inside)
    assert [file and file.stem for file in (getattr(folder, part) for part in PARTS)] == want
    assert (folder.root, folder.stop) == (tmp_path, (2,))


def test_the_configuration_above_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(written(tmp_path, ["onnx/model"], config={"eos_token_id": 2}) / "onnx")
    assert read_folder(".").stop == read_folder("model.onnx").stop == (2,)


def test_the_configuration_of_onnxruntime_genai(tmp_path):
    model = GENAI | {"bos_token_id": 1, "eos_token_id": [2, 7], "context_length": 99}
    written(tmp_path, ["text", "words", "vision", "encoder"], genai_config={"model": model})
    folder = read_folder(tmp_path)
    assert (folder.decoder.name, folder.embedding.name) == ("text.onnx", "words.onnx")
    assert (folder.start, folder.stop, folder.max_length) == ((), (2, 7), 99)


@pytest.mark.parametrize(
    ("config", "settings", "want"),
    [
        ({"n_positions": 9, "eos_token_id": 1}, {"max_length": 5}, {"max_length": 9, "stop": (1,)}),
        ({"eos_token_id": 1}, {"eos_token_id": [3, 4]}, {"stop": (3, 4), "max_length": None}),
        ({"text_config": {"max_position_embeddings": 9}}, {}, {"max_length": 9, "start": ()}),
        ({"decoder_start_token_id": 2, "forced_bos_token_id": 0}, {}, {"start": (2, 0)}),
        ({}, {"bad_words_ids": [[8], [1]], "eos_token_id": 1}, {"suppressed": (8,)}),
        ({}, {"begin_suppress_tokens": [5]}, {"suppressed_first": (5,), "suppressed": ()}),
        (
            {},
            WHISPER | {"forced_decoder_ids": [[1, None], [2, 60]]},
            {"start": (50, 51, 60, 70), "languages": (51, 52)},
        ),
        ({}, WHISPER | {"language": "fr"}, {"start": (50, 52, 60, 70), "languages": ()}),
    ],
)
def test_the_tokens_and_the_length(tmp_path, config, settings, want):
    written(tmp_path, [MERGED, "encoder_model"], config=config, generation_config=settings)
    assert {name: getattr(read_folder(tmp_path), name) for name in want} == want


@pytest.mark.parametrize(
    ("models", "configs", "message"),
    [
        (IN_JAVASCRIPT, {}, f"3 decoders.* onnx/{MERGED}.onnx, onnx/{MERGED}_q4.onnx, "),
        (["model", "encoder_model_a", "encoder_model_b"], {}, "has the suffix of model.onnx"),
        ([], {}, "has no decoder"),
        (["model"], {"config": []}, "no JSON object"),
        (["model"], {"config": {"eos_token_id": "</s>"}}, "malformed"),
        (["model"], {"genai_config": {"model": {"decoder": {"filename": "../x"}}}}, "no file of"),
    ],
)
def test_what_is_refused(tmp_path, models, configs, message):
    with pytest.raises(Onnx2JaxError, match=message):
        read_folder(written(tmp_path, models, **configs))


def test_the_hub_gives_only_the_files_of_one_precision(tmp_path):
    with mocked_hub(tmp_path / "cache") as hub:
        hub.add(written(tmp_path / "files", IN_JAVASCRIPT, config={"eos_token_id": 2}, vocab={}))
        folder = read_folder(f"hf://owner/name/onnx/{MERGED}_q4.onnx")
    assert (folder.stop, folder.encoder.read_text()) == ((2,), "onnx/encoder_model_q4")
    wanted = "config.json", f"onnx/{MERGED}_q4.onnx", "onnx/encoder_model_q4.onnx"
    assert sorted(hub.downloads) == [*wanted]
