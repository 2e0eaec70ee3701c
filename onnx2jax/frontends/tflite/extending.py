"""Adds buffers to a TFLite file, without moving any of its tables.

Offsets only point forward. So a new root table and the new buffers go in front of the old bytes,
and the root's other fields point into those.
"""

import struct
from collections.abc import Mapping
from typing import Any

from onnx2jax.errors import ModelError
from onnx2jax.frontends.tflite import schema

_ALIGNMENT = 64
# The numbers of fields in their tables.
_SUBGRAPHS, _BUFFERS, _MODEL_FIELDS = 2, 4, 8
_TENSORS, _OPERATORS = 0, 3
_TENSOR_BUFFER, _BUFFER_OFFSET, _OPTIONS_OFFSET = 2, 1, 9


def with_buffers(data: bytearray, contents: Mapping[tuple[int, int], bytes]) -> bytes:
    """Gives each tensor, named by its subgraph's number and its own, a buffer with its contents."""
    import flatbuffers

    def field(table: int, number: int) -> int | None:
        offset = flatbuffers.table.Table(data, table).Offset(4 + 2 * number)
        return table + offset if offset else None

    def target(place: int) -> int:
        return place + struct.unpack_from("<I", data, place)[0]

    def tables(table: int, number: int) -> list[int]:
        if (place := field(table, number)) is None:
            return []
        (count,) = struct.unpack_from("<I", data, target(place))
        return [target(target(place) + 4 + 4 * i) for i in range(count)]

    root = target(0)
    subgraphs, buffers = tables(root, _SUBGRAPHS), tables(root, _BUFFERS)
    tensors = [tables(subgraph, _TENSORS) for subgraph in subgraphs]
    numbers = {x: len(buffers) + i for i, x in enumerate(dict.fromkeys(contents.values()))}
    for (subgraph, index), x in contents.items():
        place: Any = field(tensors[subgraph][index], _TENSOR_BUFFER)
        struct.pack_into("<I", data, place, numbers[x])

    tflite, builder = schema.package(), flatbuffers.Builder(len(data))
    try:
        start = _aligned_bytes(builder, data) - 4
        entries = [start - table for table in buffers] + [_buffer(builder, x) for x in numbers]
        tflite.ModelStartBuffersVector(builder, len(entries))
        for entry in reversed(entries):
            builder.PrependUOffsetTRelative(entry)
        vector = builder.EndVector()
        tflite.ModelStart(builder)
        tflite.ModelAddVersion(builder, schema.VERSION)
        for number in range(1, _MODEL_FIELDS):
            if (place := field(root, number)) is not None:
                offset = vector if number == _BUFFERS else start - target(place)
                builder.PrependUOffsetTRelativeSlot(number, offset, 0)
        builder.Finish(tflite.ModelEnd(builder), schema.IDENTIFIER)
    except flatbuffers.builder.BuilderSizeError:
        raise ModelError("with these weights the file would be over 2 GiB") from None

    result = builder.Output()
    shift = len(result) - start
    # What follows the tables is found by its distance from the start of the file.
    outside = [field(table, _BUFFER_OFFSET) for table in buffers]
    outside += [field(x, _OPTIONS_OFFSET) for graph in subgraphs for x in tables(graph, _OPERATORS)]
    for place in filter(None, outside):
        (distance,) = struct.unpack_from("<Q", data, place)
        struct.pack_into("<Q", result, shift + place, distance + shift * (distance > 1))
    return bytes(result[: shift + len(data)])


def _aligned_bytes(builder: Any, data: bytes | bytearray) -> int:
    builder.Prep(_ALIGNMENT, len(data))
    return builder.CreateByteVector(data)


def _buffer(builder: Any, data: bytes) -> int:
    tflite, vector = schema.package(), _aligned_bytes(builder, data)
    tflite.BufferStart(builder)
    tflite.BufferAddData(builder, vector)
    return tflite.BufferEnd(builder)
