"""Matrices that stay in a few bits for each entry, with a scale for each block of rows."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnx2jax.jax_support.compat import firm_checkpoint
from onnx2jax.jax_support.kernel import Kernel
from onnx2jax.numerics.dense import Matrix
from onnx2jax.numerics.elementwise import widened
from onnx2jax.numerics.quantized.bits import in_groups, regroup


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """A `[K, N]` matrix whose entries are `(code - zero) * scale`, or `values[code] * scale`."""

    words: Array  # int32 [blocks, words, N]. Each holds the signed codes of consecutive rows.
    scales: Array  # [blocks, N], as are the zeros.
    zeros: Array | None
    groups: Array | None  # Each row's index into the scales, if rows are not in order.
    shape: tuple[int, int] = field(metadata={"static": True})
    bits: int = field(metadata={"static": True})
    block: int = field(metadata={"static": True})
    values: tuple[float, ...] | None = field(default=None, metadata={"static": True})

    @property
    def dtype(self) -> np.dtype:
        return self.scales.dtype

    def code(self, words: Array, index: Any) -> Array:
        """What the code at `index` in each word stands for, before its zero and scale."""
        code = (words << (32 - self.bits * (index + 1))) >> (32 - self.bits)
        if self.values is None:
            return code.astype(jnp.float32)
        return jnp.take(np.array(self.values, "f4"), code + len(self.values) // 2, mode="clip")

    def decoded(self) -> Array:
        places = jnp.arange(32 // self.bits, dtype=jnp.int32)[:, None]
        w = lax.collapse(self.code(self.words[:, :, None], places), 1, 3)[:, : self.block]

        def spread(x: Array) -> Array:
            if self.groups is None:
                return widened(x[:, None])
            return widened(jnp.take(x, in_groups(self.groups, len(x), self.block), 0, mode="clip"))

        w = w if self.zeros is None else w - spread(self.zeros)
        return lax.collapse(w * spread(self.scales), 0, 2)[: self.shape[0]]


def packed(
    data: Array,
    scales: Array,
    zeros: Array | None = None,
    groups: Array | None = None,
    *,
    rows: int,
    bits: int,
    block: int,
    values: tuple[float, ...] | None = None,
) -> Packed:
    """The matrix with unsigned codes `data[N, blocks, bytes]` and `scales[N, blocks]`.

    A byte's lowest code comes first. The zero points default to the middle of the codes' range.
    """
    if 8 % bits:
        wider = 4 if bits < 4 else 8
        data = regroup(regroup(data, 8, bits, block), wider, 8, -(-block * wider // 8))
        zeros = jnp.full(scales.shape, 2 ** (bits - 1)) if zeros is None else zeros
        bits = wider
    signs = np.uint8(sum(1 << place for place in range(bits - 1, 8, bits)))
    words = in_groups(data ^ signs, -(-data.shape[2] // 4), 4)
    words = lax.bitcast_convert_type(words, jnp.int32).transpose(1, 2, 0)
    if zeros is not None:
        is_whole = jnp.issubdtype(zeros.dtype, jnp.integer)
        zeros = (zeros.astype(jnp.float32).T - 2 ** (bits - 1)).astype("i1" if is_whole else "f4")
    return Packed(words, scales.T, zeros, groups, (rows, len(data)), bits, block, values)


def product(x: Array, w: Array | Matrix | Packed) -> Array:
    """`x @ w`. Neither the product nor its gradient keeps a packed matrix decoded."""
    if not isinstance(w, Packed):
        return x @ w
    if x.shape[-1:] != w.shape[:1]:
        raise ValueError(f"rows of the shape {list(x.shape)} do not suit a {list(w.shape)} matrix")
    return PACKED_PRODUCT(x, w)[0].astype(x.dtype)


def _by_decoding(x: Array, w: Packed) -> Array:
    # Tied to `x`, the decoding is not lifted out of a loop, which would hold all layers as floats.
    x, w = lax.optimization_barrier((x, w))
    wide = jnp.promote_types(x.dtype, jnp.float32)
    return jnp.matmul(x, w.decoded().astype(x.dtype), preferred_element_type=wide)


PACKED_PRODUCT = Kernel("packed_product", partial(firm_checkpoint, _by_decoding), is_packed=True)
