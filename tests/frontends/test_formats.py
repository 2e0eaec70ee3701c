import gzip
import io
import os
import zipfile

import pytest

import onnx2jax
from onnx2jax import Onnx2JaxError
from tests.helpers.onnx_models import small_network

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
