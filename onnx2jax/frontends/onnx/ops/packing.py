"""Pack, Unpack and DequantizePacked."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array
from onnx import TensorProto

from onnx2jax.frontends.onnx.domains import op
from onnx2jax.frontends.onnx.tensors import dtype_of
from onnx2jax.graph.static import scalar
from onnx2jax.numerics.quantized import gguf
from onnx2jax.numerics.quantized.bits import in_groups, regroup


@op("Pack", since=29)
def pack(x: Array, *, axis: int = -1, output_type: int = TensorProto.UINT8, **digits: int) -> Array:
    _, places, width = _digits(**digits)
    x, word = jnp.moveaxis(x, axis, -1), dtype_of(output_type)
    word_bits, count = _word_bits(word), -(-x.shape[-1] // len(places))
    groups = (in_groups(x, count, len(places)) * places).sum(-1, places.dtype)
    words = regroup(groups, width, word_bits, -(-count * width // word_bits), word)
    return jnp.moveaxis(words, -1, axis)


@op("Unpack", since=29, static=["count"], buffers=["x"])
def unpack(x: Array, count: np.ndarray, *, axis: int = -1, **digits: int) -> Array:
    radix, places, width = _digits(**digits)
    x, length, word_bits = jnp.moveaxis(x, axis, -1), scalar(count), _word_bits(x.dtype)
    groups = -(-length // len(places))
    if length < 0 or x.shape[-1] != -(-groups * width // word_bits):
        raise ValueError(f"{x.shape[-1]} words do not hold exactly {length} codes")
    codes = regroup(x, word_bits, width, groups, places.dtype)[..., None] // places % radix
    codes = codes.reshape(*x.shape[:-1], groups * len(places))[..., :length]
    return jnp.moveaxis(codes.astype(jnp.uint8), -1, axis)


def _digits(
    bits: int | None = None, radix: int | None = None, group_size: int | None = None
) -> tuple[int, np.ndarray, int]:
    """The radix, the place value of each code in a group, and the bits that a group takes."""
    if bits is not None and radix is None and group_size is None and 1 <= bits <= 8:
        radix, group_size = 2**bits, 1
    elif bits is not None or radix is None or group_size is None:
        raise ValueError("it needs either bits from 1 to 8, or radix and group_size")
    if not (2 <= radix <= 256 and 1 <= group_size < 63 and radix**group_size < 2**63):
        raise ValueError("radix must be from 2 to 256, and radix ** group_size below 2 ** 63")
    width = (radix**group_size - 1).bit_length()
    dtype = np.uint32 if width <= 32 else np.uint64
    return radix, np.array([radix**place for place in range(group_size)], dtype), width


def _word_bits(dtype: np.dtype) -> int:
    if dtype not in (np.uint8, np.uint32):
        raise ValueError(f"packed words are uint8 or uint32, not {dtype}")
    return 8 * dtype.itemsize


@op("DequantizePacked", since=29, buffers=["x"])
def dequantize_packed(
    x: Array, *, format: str, shape: Sequence[int], output_dtype: int = TensorProto.FLOAT
) -> Array:
    layouts = {f"gguf:{name}": layout for name, layout in gguf.FORMATS.items()}
    if format not in layouts:
        raise ValueError(f"the format '{format}' is not supported; use one of {', '.join(layouts)}")
    layout, dtype = layouts[format], dtype_of(output_dtype)
    blocks = math.prod(shape) // layout.elements
    if shape[-1] % layout.elements or x.shape != (blocks * layout.bytes,):
        raise ValueError(
            f"the data is not the shape {list(shape)} in blocks of {layout.elements} elements "
            f"and {layout.bytes} bytes"
        )
    if not blocks:
        return jnp.zeros(shape, dtype)
    return layout.decode(x.reshape(blocks, layout.bytes)).reshape(shape).astype(dtype)
