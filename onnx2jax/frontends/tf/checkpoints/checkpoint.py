"""Reads and writes the checkpoint of a SavedModel: an index, and shards of raw bytes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from onnx2jax.errors import ModelError, summary
from onnx2jax.frontends.external_files import ExternalFiles
from onnx2jax.frontends.tf import protos, tensors
from onnx2jax.frontends.tf.checkpoints.checksum import masked_crc
from onnx2jax.frontends.tf.checkpoints.sorted_table import (
    read_table,
    table_bytes,
)
from onnx2jax.frontends.tf.protos import Message
from onnx2jax.frontends.wire import varint_bytes, varints
from onnx2jax.graph.dtypes import STRING

INDEX, SHARDS = "variables/variables.index", "variables/variables.data-?????-of-?????"
_ARRAY, _ENTRY = "checkpoint:", "entry:"


@dataclass
class Checkpoint:
    """The tensors of a checkpoint, by key.

    Strings are arrays of `bytes` objects. A tensor of a type that NumPy lacks is its raw bytes.
    """

    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    # The index's entries for the tensors whose arrays do not tell their type.
    entries: dict[str, bytes] = field(default_factory=dict)

    def as_tensors(self) -> dict[str, np.ndarray]:
        """The checkpoint as entries of `Source.tensors`."""
        entries = {_ENTRY + key: np.frombuffer(x, np.uint8) for key, x in self.entries.items()}
        return {_ARRAY + key: x for key, x in self.arrays.items()} | entries

    @classmethod
    def from_tensors(cls, held: Mapping[str, np.ndarray]) -> "Checkpoint":
        entries = tensors.with_prefix(_ENTRY, held)
        return cls(tensors.with_prefix(_ARRAY, held), {k: x.tobytes() for k, x in entries.items()})

    def files(self) -> dict[str, list[Any]]:
        """For the checkpoint's one shard and its index, the file's name and its pieces."""
        header = protos.new("BundleHeaderProto", num_shards=1, version={"producer": 1})
        table, pieces, offset = {b"": header.SerializeToString()}, [], 0
        for key, x in sorted(self.arrays.items()):
            entry = protos.parse("BundleEntryProto", self.entries.get(key, b""))
            entry.dtype = entry.dtype or tensors.code_of(x)
            data, summed = _bytes_of(x)
            if tensors.dtype_of(entry.dtype) is not None:
                entry.shape.CopyFrom(tensors.shape_message(x.shape))
                entry.crc32c = masked_crc(summed)
            entry.offset, entry.size, offset = offset, len(data), offset + len(data)
            table[key.encode()] = entry.SerializeToString()
            pieces.append(data)
        return {_shard(0, 1): pieces, INDEX: [table_bytes(table)]}


def read_checkpoint(model: Path) -> Checkpoint:
    """The checkpoint beside the file `model`, verified, and with its slices joined."""
    try:
        return _Bundle(model).read()
    except (ValueError, DecodeError) as error:
        raise ModelError(
            f"the checkpoint is corrupt: {summary(error)}. Download or export the model again"
        ) from None


class _Bundle:
    def __init__(self, model: Path) -> None:
        self.folder = ExternalFiles(model)
        index = self.folder.read(INDEX, "the checkpoint's index")
        table = read_table(index.tobytes())
        header = protos.parse("BundleHeaderProto", table.pop(b"", b""))
        if header.endianness:
            raise ModelError("the checkpoint is big-endian; save it again on another machine")
        self.entries = {key: protos.parse("BundleEntryProto", x) for key, x in table.items()}
        self.shard_count = header.num_shards

    def read(self) -> Checkpoint:
        checkpoint = Checkpoint()
        # The keys of slices start with a zero byte.
        for key, entry in [item for item in self.entries.items() if item[0][0]]:
            name = key.decode()
            if tensors.dtype_of(entry.dtype) is None:
                checkpoint.arrays[name] = self.data(entry, name)
                entry.shard_id = 0
                checkpoint.entries[name] = entry.SerializeToString()
                continue
            x = checkpoint.arrays[name] = self.tensor(key)
            if tensors.code_of(x) != entry.dtype:
                typed = protos.new("BundleEntryProto", dtype=entry.dtype)
                checkpoint.entries[name] = typed.SerializeToString()
        return checkpoint

    def data(self, entry: Message, name: str) -> np.ndarray:
        file = _shard(entry.shard_id, self.shard_count)
        return self.folder.read(file, f"the variable '{name}'", entry.offset, entry.size)

    def tensor(self, key: bytes, is_slice: bool = False) -> np.ndarray:
        entry, name = self.entries.pop(key, None), key.decode(errors="replace")
        if entry is None or (dtype := tensors.dtype_of(entry.dtype)) is None:
            raise ValueError(f"'{name}' is missing or is no array")
        shape = tensors.full_shape(entry.shape)
        if entry.slices and not is_slice:
            return self.joined(key, entry, shape)
        data = self.data(entry, name)
        array, summed = _strings(data.tobytes(), shape) if dtype == STRING else (None, data)
        if masked_crc(summed) != entry.crc32c:
            file = _shard(entry.shard_id, self.shard_count)
            raise ValueError(f"'{name}' in {file} fails its checksum")
        return (data.view(dtype) if array is None else array).reshape(shape)

    def joined(self, key: bytes, entry: Message, shape: tuple[int, ...]) -> np.ndarray:
        """The whole of a tensor that is stored in slices."""
        extents = [
            [(e.start, e.length if e.HasField("length") else -1) for e in piece.extent]
            for piece in entry.slices
        ]
        parts = [self.tensor(_slice_key(key, extent), is_slice=True) for extent in extents]
        if sum(part.size for part in parts) != math.prod(shape):
            raise ValueError(f"the slices of '{key.decode()}' do not add up to its shape")
        whole = np.zeros(shape, parts[0].dtype)
        for extent, part in zip(extents, parts, strict=True):
            _region(whole, extent)[...] = part
        return whole


def sliced(x: np.ndarray, slices: str) -> np.ndarray:
    """The view of `x` that `slices` names, as in `10 4 5,5:-`: a shape, then `start,length`s."""
    if not slices:
        return x
    pairs = (part.replace("-", "0,-1").split(",") for part in slices.split()[-1].split(":"))
    return _region(x, [(int(start), int(length)) for start, length in pairs])


def _shard(number: int, count: int) -> str:
    return f"variables/variables.data-{number:05}-of-{count:05}"


def _region(x: np.ndarray, extents: Sequence[tuple[int, int]]) -> np.ndarray:
    """A view of `x` from a start and a length for each axis. A length of -1 takes all."""
    if len(extents) != x.ndim:
        raise ValueError("a slice and its tensor differ in rank")
    return x[(*(slice(start, None if n < 0 else start + n) for start, n in extents), ...)]


def _strings(data: bytes, shape: tuple[int, ...]) -> tuple[np.ndarray, bytes]:
    """A tensor's strings, and the bytes that its checksum covers."""
    # The layout is: all lengths as varints, a checksum of the lengths, and all strings.
    lengths, position = varints(data, 0, math.prod(shape))
    if position + 4 + sum(lengths) != len(data):
        raise ValueError("the lengths of some strings do not add up")
    bounds = pairwise(accumulate(lengths, initial=position + 4))
    items = np.array([data[start:end] for start, end in bounds], object)
    return items, np.array(lengths, "<u4").tobytes() + data[position:]


def _bytes_of(x: np.ndarray) -> tuple[Any, Any]:
    """A tensor's bytes as they are stored, and the bytes that its checksum covers."""
    if x.dtype not in (object, STRING):
        return (np.ascontiguousarray(x).reshape(-1).view(np.uint8),) * 2
    items = [item if isinstance(item, bytes) else item.encode() for item in x.flat]
    lengths = np.array([len(item) for item in items], "<u4")
    rest = masked_crc(lengths.tobytes()).to_bytes(4, "little") + b"".join(items)
    return varint_bytes(*lengths.tolist()) + rest, lengths.tobytes() + rest


def _slice_key(key: bytes, extents: Sequence[tuple[int, int]]) -> bytes:
    """The key of one slice, in an encoding that sorts like the numbers in it."""

    def signed(number: int) -> bytes:
        size = max(number, ~number).bit_length() // 7 + 1
        return ((number % 256**size) ^ (2**size - 1) << 7 * size).to_bytes(size, "big")

    rank = bytes([1, len(extents)]) if extents else b"\0"
    return b"\0" + key + b"\0\1" + rank + b"".join(signed(n) for pair in extents for n in pair)
