import gzip
import io
import os
import textwrap
import zipfile

import numpy as np
import onnx
import pytest

import onnx2jax
from onnx2jax import Onnx2JaxError
from tests.helpers.onnx_models import assert_close, run_onnxruntime, small_network
from tests.helpers.tf_graph_texts import node

WHOLE = small_network().SerializeToString()
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"


def archive(member):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as file:
        file.writestr(member, "{}")
    return stream.getvalue()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty"),
        (WHOLE[: len(WHOLE) // 2], "truncated"),
        (LFS_POINTER, "git lfs pull"),
        (b"\n<!DOCTYPE html>\n<html><body>Sign in</body></html>", "HTML page"),
        (archive("model/data.pkl"), "torch.onnx.export"),
        (b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19.", "torch.onnx.export"),
        (b"\x1c\0\0\0TFL3" + bytes(20), "TFLite"),
        (gzip.compress(WHOLE), "unpack"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_named(tmp_path, data, message):
    (tmp_path / "model.onnx").write_bytes(data)
    with pytest.raises(Onnx2JaxError, match=f"model.onnx: .*{message}"):
        onnx2jax.convert(tmp_path / "model.onnx")


@pytest.mark.parametrize("suffix", ["onnxtxt", "json", "textproto", "pbtxt"])
def test_a_text_suffix_does_not_hide_what_a_file_is(tmp_path, suffix):
    for data, message in [(b"", "empty"), (LFS_POINTER, "git lfs pull"), (b"<html>", "HTML")]:
        (tmp_path / f"model.{suffix}").write_bytes(data)
        with pytest.raises(Onnx2JaxError, match=message):
            onnx2jax.convert(tmp_path / f"model.{suffix}")


ONNX_TEXTS = {
    format: onnx.serialization.registry.get(format).serialize_proto(small_network()).decode()
    for format in ("textproto", "json", "onnxtxt")
}
GRAPH_DEF = node("x", "Placeholder") + "\n" + node("größe", "Sin", "x")
SAVED_MODEL = f"""meta_graphs {{
graph_def {{ {GRAPH_DEF} }}
signature_def {{ key: "f" value {{
inputs {{ key: "x" value {{ name: "x:0" dtype: DT_FLOAT tensor_shape {{ unknown_rank: true }} }} }}
outputs {{ key: "y" value {{ name: "größe:0" dtype: DT_FLOAT }} }} }} }} }}"""
TEXTS = ONNX_TEXTS | {"GraphDef": GRAPH_DEF, "SavedModel": SAVED_MODEL}
SPELLINGS = {
    "indented": lambda text: textwrap.indent(text, " \t").encode(),
    "blank lines": lambda text: ("\n" * 70_000 + text.replace("\n", "\n\n")).encode(),
    "comment first": lambda text: f"# Größe {{ <html>\n{text}".encode(),
    "notepad": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
}


@pytest.mark.parametrize(
    ("format", "spelling"),
    [(f, s) for f in TEXTS for s in SPELLINGS if (f, s) != ("json", "comment first")],
)
def test_text_is_told_by_parsing_it(tmp_path, format, spelling):
    x, data = np.float32([[0.5, -1, 2]]), SPELLINGS[spelling](TEXTS[format])
    want = run_onnxruntime(small_network(), {"x": x})[0] if format in ONNX_TEXTS else np.sin(x)
    paths = [tmp_path / name for name in ("m", "m.onnx", "m.json", "m.pbtxt", "m.textproto")]
    for path in paths:
        path.write_bytes(data)
    for source in (data, *paths):
        assert_close(onnx2jax.convert(source)(x), want)


def test_a_text_saved_model_is_saved_as_utf_8(tmp_path):
    onnx2jax.convert(SAVED_MODEL.encode("utf-16")).save(tmp_path / "saved")
    assert (tmp_path / "saved/saved_model.pbtxt").read_text("utf-8") == SAVED_MODEL


def test_a_text_suffix_does_not_hide_a_binary_model(tmp_path):
    (tmp_path / "m.json").write_bytes(WHOLE)
    assert onnx2jax.convert(tmp_path / "m.json").params


@pytest.mark.parametrize(
    ("format", "name", "message"),
    [
        ("textproto", "m.pbtxt", r"no ONNX model in textproto format: \d+:\d+"),
        ("json", "m.json", r"no ONNX model in json format: .* line \d+"),
        ("onnxtxt", "m.onnxtxt", r"no ONNX model in onnxtxt format: .*line: \d+"),
        ("GraphDef", "m.textproto", r"no GraphDef in text format: \d+:\d+"),
        ("SavedModel", "m", r"no SavedModel in text format: \d+:\d+"),
    ],
)
def test_truncated_text_names_its_format_and_line(tmp_path, format, name, message):
    (tmp_path / name).write_text(TEXTS[format].rstrip()[:-4], "utf-8")
    with pytest.raises(Onnx2JaxError, match=message):
        onnx2jax.convert(tmp_path / name)


def test_text_in_a_legacy_encoding_is_not_guessed_at():
    with pytest.raises(Onnx2JaxError, match="not Unicode; save it as UTF-8"):
        onnx2jax.convert(GRAPH_DEF.encode("cp1252"))


@pytest.mark.parametrize(("head", "message"), [(b"GGUF", "GGUF"), (b"", "under 2 GiB")])
def test_a_huge_file_is_judged_by_its_head(tmp_path, head, message):
    with (tmp_path / "model.onnx").open("wb") as stream:
        stream.write(head)
        stream.truncate(2**31)
    with pytest.raises(Onnx2JaxError, match=message):
        onnx2jax.convert(tmp_path / "model.onnx")


def test_wrong_sources(tmp_path):
    sources = {
        "No such file": tmp_path / "absent.onnx",
        "saved_model.pb": tmp_path,
        "not that of a file": "model\0.onnx",
        "null: .* not that of a file": os.devnull,
        "mode 'rb'": io.StringIO("text"),
        "cannot convert a dict": {},
    }
    for message, source in sources.items():
        with pytest.raises(Onnx2JaxError, match=message):
            onnx2jax.convert(source)
