"""Packs a TFLite model's tables and buffers into bytes."""

import io
import zipfile
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from onnx2jax.errors import ModelError
from onnx2jax.frontends.tflite import schema

ALIGNMENT = 64


def add_buffer(writer: Any, contents: bytes) -> int:
    """Writes a buffer's table, with aligned contents, and gives its offset."""
    package, vector = schema.package(), 0
    if contents:
        writer.Prep(ALIGNMENT, len(contents))
        vector = writer.CreateByteVector(contents)
    package.BufferStart(writer)
    package.BufferAddData(writer, vector)
    return package.BufferEnd(writer)


def packed(model: Any, contents: Sequence[np.ndarray], old: Any) -> bytes:
    """The file of a `ModelT` that was read from `old`, with those `contents` that it still uses."""
    import flatbuffers

    writer, nothing = flatbuffers.Builder(), np.zeros(0, np.uint8)
    used = {tensor.buffer for subgraph in model.subgraphs for tensor in subgraph.tensors or ()}
    used.update(note.buffer for note in model.metadata or ())
    used.update(() if model.metadataBuffer is None else model.metadataBuffer)
    model.buffers = [_Buffer(x if i in used else nothing) for i, x in enumerate(contents)]
    for operator in (x for subgraph in model.subgraphs for x in subgraph.operators or ()):
        if (start := operator.largeCustomOptionsOffset) > 1:
            size, operator.largeCustomOptionsOffset = operator.largeCustomOptionsSize, 0
            operator.customOptions = np.frombuffer(old, np.uint8, size, start)
    try:
        writer.Finish(model.Pack(writer), schema.IDENTIFIER)
    except flatbuffers.builder.BuilderSizeError:
        raise ModelError("a TFLite file of over 2 GiB cannot be cut or reshaped") from None
    return _with_attachments(writer.Output(), old)


class _Buffer(NamedTuple):
    """Stands for the schema's `BufferT`, which does not align its contents."""

    contents: np.ndarray

    def Pack(self, writer: Any) -> int:
        return add_buffer(writer, self.contents.tobytes())


def _with_attachments(data: bytearray, old: Any) -> bytes:
    """The file with the archive that follows the `old` one, which holds labels and the like."""
    stream = io.BytesIO(data)
    try:
        with zipfile.ZipFile(io.BytesIO(old)) as files, zipfile.ZipFile(stream, "a") as copy:
            for entry in files.infolist():
                copy.writestr(entry, files.read(entry))
    except zipfile.BadZipFile:
        return bytes(data)
    return stream.getvalue()
