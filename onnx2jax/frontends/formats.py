"""Reads a model of any format, by offering it to each frontend in turn."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from onnx2jax.errors import InputError, ModelError, printable
from onnx2jax.frontends.external_files import LFS_MARK, LFS_POINTER
from onnx2jax.frontends.locations import model_file
from onnx2jax.frontends.onnx.frontend import ONNX
from onnx2jax.frontends.source import Frontend, Source, bytes_of
from onnx2jax.frontends.tf.frontend import KERAS_IN_TRAINING, TENSORFLOW
from onnx2jax.frontends.tflite.frontend import TFLITE
from onnx2jax.frontends.tflite.schema import IDENTIFIER

FRONTENDS = (TFLITE, ONNX, TENSORFLOW)  # TFLite is first, as only its files carry a mark.

_MAX_MESSAGE_BYTES = 2**31  # Protobuf's own limit.
_HEAD_BYTES = 512

_PYTORCH = "a PyTorch file; load it in PyTorch and export it with torch.onnx.export"
_KERAS = "a Keras file; load it in Keras, and convert the model or its export"

# Files that people mistake for a model: a mark's offset (None: anywhere in the head), the mark, and
# what to tell the user.
_OTHER_FILES = [
    (0, LFS_MARK, LFS_POINTER),
    (4, b"ORTM", "an onnxruntime .ort file; convert the .onnx file that it was made from"),
    (0, b"\x89HDF", _KERAS),
    (30, b"metadata.json", _KERAS),
    (30, b"config.json", _KERAS),
    (0, b"\x80\x02\x8a\x0a", _PYTORCH),
    (None, b"data.pkl", _PYTORCH),
    (0, b"PK\x03\x04", "a zip archive; unpack it. Export a PyTorch file with torch.onnx.export"),
    (0, b"\x1f\x8b", "a gzip archive; unpack it first"),
    (0, b"GGUF", "a GGUF file; export the original model to ONNX"),
    (8, b'{"', "a safetensors file, which holds no graph; export the model to ONNX"),
    (None, b"<html", "an HTML page; download the raw file, not the page that shows it"),
    (None, b"<!doctype html", "an HTML page; download the raw file, not the page that shows it"),
]


def read(source: Any, training: bool = False) -> Source:
    frontends = (ONNX, KERAS_IN_TRAINING) if training else FRONTENDS
    if isinstance(source, Source):
        return source
    if isinstance(source, bytes | bytearray | memoryview):
        return _read_bytes(memoryview(bytes(source)), None, frontends)
    path = path_of(source)
    try:
        if hasattr(source, "read"):
            if not isinstance(source.read(0), bytes):
                raise InputError("the file is open as text; open it with mode 'rb'")
            return _read_bytes(memoryview(source.read()), path, frontends)
        if path is not None:
            return _read_file(model_file(source), frontends)
    except OSError as error:
        raise ModelError(f"cannot read {error.filename or 'it'}: {error.strerror}") from error
    for frontend in frontends:
        if loaded := frontend.read_object(source):
            return loaded
    advice = "; export it with torch.onnx.export" if hasattr(source, "state_dict") else ""
    raise InputError(
        f"cannot convert a {type(source).__name__}{advice}. Pass a path, bytes, an open binary "
        f"file, an onnx.ModelProto, or a TensorFlow GraphDef, function or Keras model"
    )


def frontend_of(source: Source) -> Frontend:
    return next(frontend for frontend in FRONTENDS if source.format in frontend.formats)


@contextmanager
def naming(source: Any) -> Iterator[None]:
    """Puts the path of `source`, if it has one, in front of each `ModelError` in the block."""
    try:
        yield
    except ModelError as error:
        path = source if isinstance(source, str) else path_of(source)
        if path and not str(error).startswith(printable(path)):
            raise type(error)(f"{path}: {error}") from error.__cause__
        raise


def path_of(source: Any) -> Path | None:
    name = getattr(source, "name", None) if hasattr(source, "read") else source
    return Path(name) if isinstance(name, str | os.PathLike) else None


def _read_file(path: Path, frontends: Sequence[Frontend]) -> Source:
    if "\0" in str(path) or path.is_char_device() or path.is_block_device():
        raise ModelError("this path is not that of a file")
    with path.open("rb") as stream:
        if path.stat().st_size < _MAX_MESSAGE_BYTES:
            return _read_bytes(memoryview(stream.read()), path, frontends)
        if (head := stream.read(_HEAD_BYTES)).startswith(IDENTIFIER, 4):  # TFLite has no limit.
            return _read_bytes(memoryview(path.read_bytes()), path, frontends)
        _refuse_other_files(head)
    raise ModelError("a model's own file is under 2 GiB. If this is its data, pass the model")


def _read_bytes(content: memoryview, path: Path | None, frontends: Sequence[Frontend]) -> Source:
    refusal = None
    for frontend in frontends:
        try:
            if loaded := frontend.read_bytes(content, path):
                return loaded
        except InputError as error:  # Another frontend may still read it as text.
            refusal = error
    data = bytes_of(content)
    cause = (
        f"these {len(data):,} bytes are no ONNX model, TensorFlow graph or TFLite file, in binary "
        f"or as Unicode text. They may be truncated or corrupt; download or export it again"
    )
    text = decoded(data)
    if not text and re.fullmatch(rb"[\s\x20-\xff]+", data[:_HEAD_BYTES]):
        cause = "this is text in an encoding that is not Unicode; save it as UTF-8"
    for frontend in frontends if text else ():
        try:
            if loaded := frontend.read_text(text, path):
                return loaded
        except SyntaxError as error:  # Another frontend may still read the text.
            cause = str(error)
    _refuse_other_files(data[:_HEAD_BYTES])
    raise refusal or ModelError(cause)


def decoded(data: bytes) -> str:
    """The text in UTF-8, UTF-16 or UTF-32 data, or an empty string for any other data."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        return ""


def _refuse_other_files(head: bytes) -> None:
    if not head:
        raise ModelError("the file is empty; download or export it again")
    for offset, mark, meaning in _OTHER_FILES:
        if mark in head.lower() if offset is None else head.startswith(mark, offset):
            raise ModelError(f"this is {meaning}")
