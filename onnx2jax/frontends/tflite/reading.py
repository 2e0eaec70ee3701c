"""Reads a TFLite file into a `Source`."""

import zlib
from pathlib import Path

from onnx2jax.core.limits import check_expansion
from onnx2jax.frontends.source import Source
from onnx2jax.frontends.tflite import schema, tensors


def read_bytes(data: bytes, path: Path | None) -> Source | None:
    """The source's `data` is the file with zeros in place of its constants, compressed."""
    if not data.startswith(schema.IDENTIFIER, 4):
        return None
    blanked = bytearray(data)
    file = schema.parse(blanked)
    stored = {tensors.key_of(tensor): tensor for _, tensor in tensors.constants(file)}
    check_expansion(sum(file.buffers[x.buffer].size for x in stored.values()) - len(data))
    values = {key: tensors.decode(x, file.buffers[x.buffer]) for key, x in stored.items()}
    for tensor in stored.values():
        file.buffers[tensor.buffer][:] = 0
    return Source("tflite", zlib.compress(blanked, 1), values)


def blanked_file(source: Source) -> bytearray:
    return bytearray(zlib.decompress(source.data))
