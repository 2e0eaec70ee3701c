"""Reads a TFLite file into a `Source`."""

import json
import zlib
from pathlib import Path

from onnx2jax.frontends.source import Source, bytes_of
from onnx2jax.frontends.tflite import schema, tensors
from onnx2jax.frontends.tflite.merged_fills import unmerged
from onnx2jax.graph.limits import check_expansion


def read_bytes(content: memoryview, path: Path | None) -> Source | None:
    """A TFLite file as a source, or `None` for any other file.

    The source's `data` is the file with zeros in place of its constants, compressed. If fills were
    given copies, two more compressed parts follow: `copied_fills` as JSON, and `merged_file`.
    """
    if not (data := bytes_of(content)).startswith(schema.IDENTIFIER, 4):
        return None
    blanked = bytearray(data)
    file = schema.parse(blanked)
    stored = {tensors.key_of(tensor): tensor for _, tensor in tensors.constants(file)}
    check_expansion(sum(file.buffers[x.buffer].size for x in stored.values()) - len(data))
    values = {key: tensors.decode(x, file.buffers[x.buffer]) for key, x in stored.items()}
    for tensor in stored.values():
        file.buffers[tensor.buffer][:] = 0
    with schema.checking():
        extended, originals = unmerged(blanked, file, values)
    values |= {copy: values[fill].copy() for copy, fill in originals.items()}
    keys = bytearray(json.dumps(originals).encode())
    parts = [extended, keys, blanked] if originals else [blanked]
    return Source("tflite", b"".join(zlib.compress(part, 1) for part in parts), values)


def blanked_file(source: Source) -> bytearray:
    """The file with zeros in place of its constants, and with the copies of its fills."""
    return bytearray(_part(source, 0))


def merged_file(source: Source) -> bytearray:
    """The blanked file without the copies of its fills. It exists only if there are copies."""
    return bytearray(_part(source, 2))


def copied_fills(source: Source) -> dict[str, str]:
    """Maps the key of each copy of a fill to the key of the fill itself."""
    return json.loads(_part(source, 1) or "{}")


def _part(source: Source, number: int) -> bytes:
    rest = source.data
    for _ in range(number + 1):
        stream = zlib.decompressobj()
        part, rest = stream.decompress(rest), stream.unused_data
    return part
