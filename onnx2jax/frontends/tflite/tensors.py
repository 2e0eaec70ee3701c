"""The types of tensors, and the bytes that constants are stored as."""

import itertools
from collections.abc import Iterator

import ml_dtypes
import numpy as np

from onnx2jax.errors import ModelError, UnsupportedError
from onnx2jax.frontends.buffers import aligned_copy
from onnx2jax.frontends.tflite.schema import File, Tensor
from onnx2jax.graph.dtypes import STRING
from onnx2jax.graph.graph import TensorSpec
from onnx2jax.graph.limits import element_count

_PLAIN = """bool complex64 complex128 float16 float32 float64 int8 int16 int32 int64 uint8 uint16
uint32 uint64"""
_NARROW = "bfloat16 float8_e4m3fn float8_e5m2 int2 int4 uint4"
DTYPES: dict[str, np.dtype] = {
    **{name.upper(): np.dtype(name) for name in _PLAIN.split()},
    **{name.upper(): np.dtype(getattr(ml_dtypes, name)) for name in _NARROW.split()},
    "STRING": STRING,
}
BITS = {"INT2": 2, "INT4": 4, "UINT4": 4}
"""The types of which a byte holds several, the first in its lowest bits."""


def dtype_of(tensor: Tensor) -> np.dtype:
    if tensor.type not in DTYPES:
        raise ModelError(f"the tensor '{tensor.name}' has the unsupported type {tensor.type}")
    return DTYPES[tensor.type]


def spec_of(name: str, tensor: Tensor) -> TensorSpec:
    dims = tensor.signature
    shape = None if dims is None else tuple(None if n < 0 else n for n in dims)
    return TensorSpec(name, DTYPES.get(tensor.type), shape)


def key_of(tensor: Tensor) -> str:
    """A constant's key in `Source.tensors`. The converter lets all equal bytes share a buffer."""
    return f"{tensor.buffer} {tensor.type} {'sparse' if tensor.sparsity else list(tensor.shape)}"


def constants(file: File) -> Iterator[tuple[tuple[int, int], Tensor]]:
    """The tensors that the file stores, each with its subgraph's index and its own."""
    for number, subgraph in enumerate(file.subgraphs):
        for index, tensor in enumerate(subgraph.tensors):
            if tensor.buffer and file.buffers[tensor.buffer].size and tensor.type in DTYPES:
                yield (number, index), tensor


def decode(tensor: Tensor, data: np.ndarray) -> np.ndarray:
    """A constant as an array. A sparse one gives only its stored values."""
    try:
        count = element_count(tensor.shape)
        if tensor.type == "STRING":
            values = _strings(data)
        elif bits := BITS.get(tensor.type):
            fields = np.stack([data >> shift & 2**bits - 1 for shift in range(0, 8, bits)], 1)
            is_too_long = data.size > -(-count * bits // 8)
            values = fields.ravel()[: None if is_too_long else count].view(dtype_of(tensor))
        else:
            values = data.view(np.uint8 if tensor.type == "BOOL" else dtype_of(tensor))
        values = values if tensor.type == "STRING" else aligned_copy(values, dtype_of(tensor))
        return values if tensor.sparsity else values.reshape(tensor.shape)
    except UnicodeDecodeError:
        raise UnsupportedError(f"the strings in '{tensor.name}' are not UTF-8") from None
    except ValueError:
        raise ModelError(
            f"the {data.size:,} bytes of the tensor '{tensor.name}' are no "
            f"{tensor.type.lower()}{list(tensor.shape[:33])}. The file is corrupt"
        ) from None


def encode(tensor: Tensor, x: np.ndarray) -> bytes:
    if tensor.type == "STRING":
        texts = [text.encode() for text in x.ravel().tolist()]
        ends = itertools.accumulate(map(len, texts), initial=4 * (len(texts) + 2))
        return np.array([len(texts), *ends], np.int32).tobytes() + b"".join(texts)
    if bits := BITS.get(tensor.type):
        count = 8 // bits
        fields = np.pad(x.ravel().astype(np.int8).view(np.uint8), (0, -x.size % count))
        return sum((fields[i::count] & 2**bits - 1) << i * bits for i in range(count)).tobytes()  # type: ignore[union-attr]
    return x.astype(dtype_of(tensor), copy=False).tobytes()


def _strings(data: np.ndarray) -> np.ndarray:
    """The strings in a buffer, which begins with their count and the offsets of their edges."""
    (count,) = np.frombuffer(data, np.uint32, 1).tolist()
    edges = np.frombuffer(data, np.uint32, count + 1, 4).tolist()
    if edges != sorted(edges) or edges[-1] > data.size:
        raise ValueError("the strings overlap")
    return np.array([data[a:b].tobytes().decode() for a, b in itertools.pairwise(edges)], STRING)
