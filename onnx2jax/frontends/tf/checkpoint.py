"""Reads the checkpoint of a SavedModel: an index, and shards of raw bytes."""

import math
from collections.abc import Collection, Sequence
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError

from onnx2jax.core.dtypes import STRING
from onnx2jax.errors import ModelError, summary
from onnx2jax.frontends.folder import Folder
from onnx2jax.frontends.tf import protos, tensors
from onnx2jax.frontends.tf.checksum import masked_crc
from onnx2jax.frontends.tf.protos import Message
from onnx2jax.frontends.tf.table import read_table, varints


def read_checkpoint(model: Path, keys: Collection[str]) -> dict[str, np.ndarray]:
    """Those of `keys` that the checkpoint beside the file `model` has. All of it is verified.

    A string tensor is an array of `bytes` objects.
    """
    try:
        return _Bundle(model).read(keys)
    except (ValueError, DecodeError) as error:
        raise ModelError(
            f"the checkpoint is corrupt: {summary(error)}. Download or export the model again"
        ) from None


class _Bundle:
    def __init__(self, model: Path) -> None:
        self.folder = Folder(model)
        index = self.folder.read("variables/variables.index", "the checkpoint's index")
        table = read_table(index.tobytes())
        header = protos.parse("BundleHeaderProto", table.pop(b"", b""))
        if header.endianness:
            raise ModelError("the checkpoint is big-endian; save it again on another machine")
        self.entries = {key: protos.parse("BundleEntryProto", x) for key, x in table.items()}
        self.shard_count = header.num_shards

    def read(self, keys: Collection[str]) -> dict[str, np.ndarray]:
        arrays = {key: self.tensor(key.encode()) for key in keys if key.encode() in self.entries}
        for key, entry in list(self.entries.items()):
            if not entry.slices and tensors.dtype_of(entry.dtype) is not None:
                self.tensor(key)
        return arrays

    def tensor(self, key: bytes, is_slice: bool = False) -> np.ndarray:
        entry, name = self.entries.pop(key, None), key.decode(errors="replace")
        if entry is None or (dtype := tensors.dtype_of(entry.dtype)) is None:
            raise ValueError(f"'{name}' is missing or is no array")
        shape = tensors.full_shape(entry.shape)
        if entry.slices and not is_slice:
            return self.joined(key, entry, shape)
        file = f"variables/variables.data-{entry.shard_id:05}-of-{self.shard_count:05}"
        data = self.folder.read(file, f"the variable '{name}'", entry.offset, entry.size)
        array, summed = _strings(data.tobytes(), shape) if dtype == STRING else (None, data)
        if masked_crc(summed) != entry.crc32c:
            raise ValueError(f"'{name}' in {file} fails its checksum")
        return (data.view(dtype) if array is None else array).reshape(shape)

    def joined(self, key: bytes, entry: Message, shape: tuple[int, ...]) -> np.ndarray:
        """A tensor that is stored in slices."""
        extents = [
            [(e.start, e.length if e.HasField("length") else -1) for e in piece.extent]
            for piece in entry.slices
        ]
        parts = [self.tensor(_slice_key(key, extent), is_slice=True) for extent in extents]
        if sum(part.size for part in parts) != math.prod(shape):
            raise ValueError(f"the slices of '{key.decode()}' do not add up to its shape")
        whole = np.zeros(shape, parts[0].dtype)
        for extent, part in zip(extents, parts, strict=True):
            region(whole, extent)[...] = part
        return whole


def region(x: np.ndarray, extents: Sequence[tuple[int, int]]) -> np.ndarray:
    """A view of `x` from a start and a length for each axis. A length of -1 takes all."""
    if len(extents) != x.ndim:
        raise ValueError("a slice and its tensor differ in rank")
    return x[(*(slice(start, None if n < 0 else start + n) for start, n in extents), ...)]


def _strings(data: bytes, shape: tuple[int, ...]) -> tuple[np.ndarray, bytes]:
    """The strings, which follow their lengths and a checksum of those, and the bytes to verify."""
    lengths, position = varints(data, 0, math.prod(shape))
    if position + 4 + sum(lengths) != len(data):
        raise ValueError("the lengths of some strings do not add up")
    bounds = pairwise(accumulate(lengths, initial=position + 4))
    items = np.array([data[start:end] for start, end in bounds], object)
    return items, np.array(lengths, "<u4").tobytes() + data[position:]


def _slice_key(key: bytes, extents: Sequence[tuple[int, int]]) -> bytes:
    """The key of one slice, in an encoding that sorts like the numbers in it."""

    def signed(number: int) -> bytes:
        size = max(number, ~number).bit_length() // 7 + 1
        return ((number % 256**size) ^ (2**size - 1) << 7 * size).to_bytes(size, "big")

    rank = bytes([1, len(extents)]) if extents else b"\0"
    return b"\0" + key + b"\0\1" + rank + b"".join(signed(n) for pair in extents for n in pair)
