"""Reads a TFLite file into a `Source`."""

import json
import mmap
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from onnx2jax.frontends.buffers import aligned_copy
from onnx2jax.frontends.source import Source, bytes_of
from onnx2jax.frontends.tflite import schema, tensors
from onnx2jax.frontends.tflite.merged_fills import unmerged
from onnx2jax.graph.limits import check_expansion

_PIECE, _PAGES = 2**22, 2**14  # The bytes that are unpacked at a time, and tested for zeros.


def read_bytes(content: memoryview, path: Path | None) -> Source | None:
    """A TFLite file as a source, or `None` for any other file.

    The source's `data` is the file with zeros in place of its constants, compressed. If fills were
    given copies, two more compressed parts follow: `copied_fills` as JSON, and `merged_file`.
    """
    if not bytes_of(content).startswith(schema.IDENTIFIER, 4):
        return None
    data, values, halves = _split(content)
    for key in halves:  # This waits until the file is gone.
        values[key] = aligned_copy(values[key], np.float32)
    return Source("tflite", data, values)


def _split(content: memoryview) -> tuple[bytes, dict[str, np.ndarray], list[str]]:
    """A source's `data`, the constants in their stored types, and the keys of those in float16."""
    blanked = bytearray(content)
    content.release()
    file = schema.parse(blanked)
    stored = {tensors.key_of(tensor): tensor for _, tensor in tensors.constants(file)}
    check_expansion(sum(file.buffers[x.buffer].size for x in stored.values()) - len(blanked))
    values = {key: tensors.decode(x, file.buffers[x.buffer]) for key, x in stored.items()}
    for tensor in stored.values():
        file.buffers[tensor.buffer][:] = 0
    data = _compressed(blanked)
    with schema.checking():
        head, originals = unmerged(blanked, file, values)
    values |= {copy: values[fill].copy() for copy, fill in originals.items()}
    if originals:
        data = _compressed(head, blanked) + _compressed(json.dumps(originals).encode()) + data
    return data, values, [key for key, x in values.items() if x.dtype == np.float16]


def _compressed(*pieces: bytes | bytearray) -> bytes:
    stream = zlib.compressobj(1)
    return b"".join([*map(stream.compress, pieces), stream.flush()])


def blanked_file(source: Source) -> Any:
    """The file with zeros in place of its constants, and with the copies of its fills."""
    return _unpacked(source, 0)


def merged_file(source: Source) -> Any:
    """The blanked file without the copies of its fills. It exists only if there are copies."""
    return _unpacked(source, 2)


def copied_fills(source: Source) -> dict[str, str]:
    """Maps the key of each copy of a fill to the key of the fill itself."""
    return json.loads(b"".join(_pieces(source, 1)) or "{}")


def _unpacked(source: Source, number: int) -> memoryview:
    """A part of the source's data, as writable bytes whose runs of zeros take no memory."""
    written, size = {}, 0
    for piece in _pieces(source, number):
        for start in range(0, len(piece), _PAGES):
            if (pages := piece[start : start + _PAGES]) != bytes(len(pages)):
                written[size + start] = pages
        size += len(piece)
    data = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    for start, pages in written.items():
        data[start : start + len(pages)] = pages
    return memoryview(data)


def _pieces(source: Source, number: int) -> Iterator[bytes]:
    rest = source.data
    for part in range(number + 1):
        stream = zlib.decompressobj()
        while not stream.eof and (piece := stream.decompress(rest, _PIECE)):
            rest = stream.unconsumed_tail
            if part == number:
                yield piece
        rest = stream.unused_data
