"""Changes a TFLite file's buffers, tensors and operators, without moving any of its tables.

Offsets only point forward. So a new root and the new tables go in front of the old bytes, and their
unchanged fields point into the old bytes.
"""

import struct
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from onnx2jax.errors import ModelError
from onnx2jax.frontends.tflite import offsets, packing, schema

# The width in bytes of each field of a table, where 0 stands for an offset.
_MODEL = (4, 0, 0, 0, 0, 0, 0, 0, 0, 0)
_SUBGRAPH = (0, 0, 0, 0, 0, 4)
_TENSOR = (0, 1, 4, 0, 0, 1, 0, 0, 1, 0, 4)
_OPERATOR = (4, 0, 0, 1, 0)
# The numbers of fields in their tables.
_SUBGRAPHS, _BUFFERS = 2, 4
_TENSORS, _OPERATORS = 0, 3
_TENSOR_TYPE, _TENSOR_BUFFER, _TENSOR_NAME = 1, 2, 3
_INPUTS, _OUTPUTS, _OPTIONS_OFFSET = 1, 2, 9
_BUFFER_OFFSET = 1


class Editor:
    """Collects changes to a file, and overwrites parts of `data`. `head` gives the rest."""

    def __init__(self, data: bytearray) -> None:
        self._data = data
        self._root = offsets.target(data, 0)
        self._subgraphs = offsets.tables(data, self._root, _SUBGRAPHS)
        self._buffers = offsets.tables(data, self._root, _BUFFERS)
        self._tensors = [offsets.tables(data, subgraph, _TENSORS) for subgraph in self._subgraphs]
        self._operators = [offsets.tables(data, x, _OPERATORS) for x in self._subgraphs]
        self._contents: list[bytes] = []
        # By subgraph: the table that is copied, the name and the buffer.
        self._new_tensors: dict[int, list[tuple[int, str, int]]] = defaultdict(list)
        # By the table that is copied: the input and the output.
        self._new_operators: dict[int, list[tuple[int, int]]] = defaultdict(list)
        self._dropped: set[int] = set()

    def add_buffer(self, contents: bytes) -> int:
        self._contents.append(contents)
        return len(self._buffers) + len(self._contents) - 1

    def set_buffer(self, subgraph: int, tensor: int, buffer: int) -> None:
        """Points a tensor at another buffer. The tensor must have a buffer already."""
        place: Any = offsets.field(self._data, self._tensors[subgraph][tensor], _TENSOR_BUFFER)
        struct.pack_into("<I", self._data, place, buffer)

    def set_type(self, subgraph: int, tensor: int, type: str) -> None:
        """Changes the type of a tensor that is not FLOAT32."""
        if place := offsets.field(self._data, self._tensors[subgraph][tensor], _TENSOR_TYPE):
            self._data[place] = getattr(schema.package().TensorType, type)

    def drop_operator(self, subgraph: int, operator: int) -> None:
        self._dropped.add(self._operators[subgraph][operator])

    def set_input(self, subgraph: int, operator: int, position: int, tensor: int) -> None:
        place: Any = offsets.field(self._data, self._operators[subgraph][operator], _INPUTS)
        inputs = offsets.target(self._data, place)
        struct.pack_into("<i", self._data, inputs + 4 + 4 * position, tensor)

    def copy_tensor(self, subgraph: int, tensor: int, name: str, buffer: int = 0) -> int:
        tables, added = self._tensors[subgraph], self._new_tensors[subgraph]
        added.append((tables[tensor], name, buffer))
        return len(tables) + len(added) - 1

    def copy_operator(self, subgraph: int, operator: int, source: int, result: int) -> None:
        """Adds a copy of a builtin operator after it, from the tensor `source` to `result`."""
        self._new_operators[self._operators[subgraph][operator]].append((source, result))

    def head(self) -> bytes:
        """The bytes that go before `data` in the new file."""
        import flatbuffers

        # Large contents lie after the tables, at a distance from the file's start, which will move.
        places = [offsets.field(self._data, table, _BUFFER_OFFSET) for table in self._buffers]
        for operators in self._operators:
            places += [offsets.field(self._data, x, _OPTIONS_OFFSET) for x in operators]
        distances = {at: struct.unpack_from("<Q", self._data, at)[0] for at in places if at}
        outside = {at: distance for at, distance in distances.items() if distance > 1}
        end_of_tables = min([len(self._data), *outside.values()])

        builder = self._builder = flatbuffers.Builder()
        builder.Prep(packing.ALIGNMENT, 0)  # The old bytes keep their alignment.
        try:
            added = [packing.add_buffer(builder, contents) for contents in self._contents]
            buffers = [*map(self._old, self._buffers), *added]
            subgraphs = list(map(self._subgraph, range(len(self._subgraphs))))
            fields = {_BUFFERS: self._vector(buffers), _SUBGRAPHS: self._vector(subgraphs)}
            builder.Finish(self._copy(self._root, _MODEL, fields), schema.IDENTIFIER)
            fits = builder.Offset() + end_of_tables <= builder.MAX_BUFFER_SIZE
        except flatbuffers.builder.BuilderSizeError:
            fits = False
        if not fits:
            raise ModelError("with these weights the file's tables would be over 2 GiB")
        for place, distance in outside.items():
            struct.pack_into("<Q", self._data, place, distance + builder.Offset())
        return builder.Output()

    def _old(self, place: int) -> int:
        """A place in the old bytes as the builder counts, which is back from their start."""
        return -place

    def _subgraph(self, number: int) -> int:
        builder, table = self._builder, self._subgraphs[number]
        if not self._new_tensors[number] and self._dropped.isdisjoint(self._operators[number]):
            return self._old(table)
        tensors, operators = list(map(self._old, self._tensors[number])), []
        for tensor, name, buffer in self._new_tensors[number]:
            fields = {_TENSOR_NAME: builder.CreateString(name), _TENSOR_BUFFER: buffer}
            tensors.append(self._copy(tensor, _TENSOR, fields))
        for operator in self._operators[number]:
            operators += [] if operator in self._dropped else [self._old(operator)]
            for ends in self._new_operators[operator]:
                vectors = [builder.CreateNumpyVector(np.array([i], np.int32)) for i in ends]
                fields = {_INPUTS: vectors[0], _OUTPUTS: vectors[1]}
                operators.append(self._copy(operator, _OPERATOR, fields))
        fields = {_TENSORS: self._vector(tensors), _OPERATORS: self._vector(operators)}
        return self._copy(table, _SUBGRAPH, fields)

    def _copy(self, table: int, widths: Sequence[int], changed: Mapping[int, int]) -> int:
        builder = self._builder
        setters = builder.PrependUOffsetTRelativeSlot, builder.PrependUint8Slot
        builder.StartObject(len(widths))
        for number, width in enumerate(widths):
            setter = builder.PrependUint32Slot if width == 4 else setters[width]
            if number in changed:
                setter(number, changed[number], None)
            elif (place := offsets.field(self._data, table, number)) is not None:
                scalar = int.from_bytes(self._data[place : place + width], "little")
                value = scalar if width else self._old(offsets.target(self._data, place))
                setter(number, value, None)
        return builder.EndObject()

    def _vector(self, tables: Iterable[int]) -> int:
        entries = list(tables)
        self._builder.StartVector(4, len(entries), 4)
        for entry in reversed(entries):
            self._builder.PrependUOffsetTRelative(entry)
        return self._builder.EndVector()
