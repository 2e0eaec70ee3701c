"""`Draft`: a TFLite source as objects that can be changed, without a copy of its weights.

All its tables are written anew, so it can remove things. `Editor` only adds to a file, but keeps
the fields that the schema does not know, and takes files of over 2 GiB.
"""

import zlib
from collections.abc import Collection
from typing import Any

import numpy as np

from onnx2jax.frontends.source import Source
from onnx2jax.frontends.tflite import packing, reader, schema, tensors
from onnx2jax.graph.dtypes import is_float
from onnx2jax.graph.graph import Shape


class Draft:
    """A source's tables as objects that can be changed. Their constants are blank."""

    def __init__(self, source: Source) -> None:
        self._data = reader.blanked_file(source)
        self.file, self.values = schema.parse(self._data), dict(source.tensors)
        self.model = schema.package().ModelT.InitFromPackedBuf(self._data)
        self._contents: list[Any] = list(self.file.buffers)
        self._stored: dict[int, np.ndarray] = {}

    def store(self, places: Collection[tuple[int, int]], x: np.ndarray) -> None:
        """Makes some tensors, each given by its subgraph and its index, one new constant."""
        for number, index in places:
            table = self.model.subgraphs[number].tensors[index]
            table.buffer = len(self._contents)
            declare_shape(table, x.shape)
            old = self.file.subgraphs[number].tensors[index]
        is_plain = is_float(x) and table.type == schema.package().TensorType.FLOAT32
        size = x.nbytes if is_plain else len(tensors.encode(old, x))
        self._stored[len(self._contents)] = x.astype(np.float32) if x.dtype == np.float16 else x
        self._contents.append(np.zeros(size, np.uint8))

    def source(self) -> Source:
        data = packing.packed(self.model, self._contents, self._data)
        stored = {tensors.key_of(x): x.buffer for _, x in tensors.constants(schema.parse(data))}
        values = {
            k: self._stored[i] if i in self._stored else self.values[k] for k, i in stored.items()
        }
        state = {key: x for key, x in self.values.items() if not key[0].isdigit()}
        return Source("tflite", zlib.compress(data, 1), values | state)


def declare_shape(tensor: Any, shape: Shape) -> None:
    """Sets a tensor's shape. A free axis starts at its old size."""
    old = [] if tensor.shape is None else list(tensor.shape)
    sizes = zip(shape, old if len(old) == len(shape) else [1] * len(shape), strict=True)
    tensor.shape = [dim if isinstance(dim, int) else size for dim, size in sizes]
    signature = [dim if isinstance(dim, int) else -1 for dim in shape]
    tensor.shapeSignature, tensor.hasRank = signature if -1 in signature else None, True
