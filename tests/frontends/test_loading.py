import gzip
import io
import zipfile

import pytest

import onnx2jax
from onnx2jax import Onnx2JaxError
from tests.onnx_models import small_network

WHOLE = small_network().SerializeToString()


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
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
        (b"\n<!DOCTYPE html>\n<html><body>Sign in</body></html>", "HTML page"),
        (archive("model/data.pkl"), "torch.onnx.export"),
        (b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19.", "torch.onnx.export"),
        (b"\x1c\0\0\0TFL3" + bytes(20), "TFLite"),
        (archive("metadata.json"), r"Keras.*export"),
        (b"\x89HDF\r\n\x1a\n" + bytes(20), r"Keras.*export"),
        (gzip.compress(WHOLE), "unpack"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_named(tmp_path, data, message):
    (tmp_path / "model.onnx").write_bytes(data)
    with pytest.raises(Onnx2JaxError, match=f"model.onnx: .*{message}"):
        onnx2jax.convert(tmp_path / "model.onnx")


def test_wrong_sources(tmp_path):
    sources = {
        "No such file": tmp_path / "absent.onnx",
        "saved_model.pb": tmp_path,
        "mode 'rb'": io.StringIO("text"),
        "cannot convert a dict": {},
    }
    for message, source in sources.items():
        with pytest.raises(Onnx2JaxError, match=message):
            onnx2jax.convert(source)
