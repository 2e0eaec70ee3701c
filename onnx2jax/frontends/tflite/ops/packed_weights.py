"""The DEQUANTIZE of a weight that a model keeps packed.

The weight is a `Packed` matrix with a column for each index of its `axis`. Products and lookups
take that matrix, and for any other node it is decoded in each call.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnx2jax.frontends.shared.registry import with_attributes_of
from onnx2jax.frontends.tflite.ops.quantization import by_block
from onnx2jax.graph.graph import Node
from onnx2jax.graph.rule import Rule
from onnx2jax.numerics.preparation import Prepared, preparation, prepared
from onnx2jax.numerics.quantized.bits import in_groups
from onnx2jax.numerics.quantized.packed_matrix import Packed, packed
from onnx2jax.runtime.context import Context


@preparation
def _packed(
    x: Array,
    scales: Array | None = None,
    zero_points: Array | None = None,
    *,
    shape: Sequence[int],
    axis: int,
    block_size: int,
    scale: Any = 1.0,
    zero_point: Any = 0,
    quantized_dimension: int = 0,
    signed: bool = False,
    block_shape: Sequence[int] = (),
) -> Packed:
    info, columns = jnp.iinfo(x.dtype), x.shape[axis]
    codes = jnp.moveaxis(x, axis, 0).reshape(columns, -1, block_size)
    if scales is None:
        if np.size(scale) not in (1, columns):
            raise ValueError(f"its {np.size(scale)} scales do not fit axis {axis}")
        grids = np.float32(scale), np.int32(zero_point) if np.any(zero_point) else None
        scales, zeros = jax.tree.map(lambda g: jnp.broadcast_to(g, columns)[:, None], grids)
    else:
        grids = jax.tree.map(lambda g: by_block(g, x.shape, block_shape), (scales, zero_points))
        scales, zeros = jax.tree.map(lambda g: g.reshape(codes.shape[:2]), grids)
    if info.bits < 8:
        codes = in_groups(codes, -(-block_size * info.bits // 8), 8 // info.bits)
    data = codes if codes.dtype == np.uint8 else lax.bitcast_convert_type(codes, np.uint8)
    if signed or info.min:
        data ^= np.uint8(sum(1 << place for place in range(info.bits - 1, 8, info.bits)))
        zeros = None if zeros is None else zeros.astype(np.float32) + 2 ** (info.bits - 1)
    else:
        zeros = jnp.zeros(scales.shape, np.int8) if zeros is None else zeros.astype(np.float32)
    rows, scales = x.size // columns, scales.astype(np.float32)
    return packed(data, scales, zeros, rows=rows, bits=info.bits, block=block_size)


@with_attributes_of(_packed)
def _decoded(
    ctx: Context,  # A rule that takes it is never computed ahead.
    x: Array,
    scales: Array | None = None,
    zero_points: Array | None = None,
    **how: Any,
) -> Array:
    rest = list(how["shape"])
    del rest[how["axis"]]
    matrix = lax.optimization_barrier(_packed(x, scales, zero_points, **how))
    return jnp.moveaxis(matrix.decoded().reshape(*rest, -1), -1, how["axis"])


def _factor(x: Array, *grids: Array, **how: Any) -> Prepared:
    return prepared(x, _packed(x, *grids, **how), None)


DECODED = Rule(
    _decoded,
    prepare={"x": _packed},
    buffers=["x", "scales", "zero_points"],
    kind="dequantize",
    typed=True,
)
FACTOR = Rule(_factor, typed=True)


def suits(node: Node, decoder: Node) -> bool:
    """Whether the decoder's packed matrix is the node's second input, as the node would lay it."""
    is_transposed = node.op != "BATCH_MATMUL" or node.attributes.get("adj_y")
    how: Any = decoder.attributes
    return len(how["shape"]) == 2 and how["axis"] == (0 if is_transposed else 1)
