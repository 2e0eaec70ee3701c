"""Matrices that stay in a few bits for each entry, with a scale for each block of rows."""

from dataclasses import dataclass, field, replace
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

LANES = 8
"""So many columns of a turned matrix lie side by side, as in a vector register."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """A `[K, N]` matrix whose entries are `(code - zero) * scale`, or `values[code] * scale`."""

    words: Array  # int32 [N, blocks, words]. Each holds the unsigned codes of consecutive rows.
    scales: Array  # [N, blocks], as are the zeros. Those count from the middle of the codes' range.
    zeros: Array | None
    groups: Array | None  # Each row's index into the scales, if rows are not in order.
    shape: tuple[int, int] = field(metadata={"static": True})
    bits: int = field(metadata={"static": True})
    block: int = field(metadata={"static": True})
    values: tuple[float, ...] | None = field(default=None, metadata={"static": True})
    # The scales are [blocks, N], and the words [blocks, N / lanes, words, lanes].
    is_turned: bool = field(default=False, metadata={"static": True})

    @property
    def dtype(self) -> np.dtype:
        return self.scales.dtype

    @property
    def middle(self) -> int:
        """The code that stands for 0 if there are no zeros."""
        return 2 ** (self.bits - 1)

    def code(self, words: Array, index: Any) -> Array:
        """What the code at `index` in each word stands for, before its zero and scale."""
        code = (words >> self.bits * index) & (2**self.bits - 1)
        if self.values is None:
            return (code - self.middle).astype(jnp.float32)
        return jnp.take(np.array(self.values, "f4"), code, mode="clip")

    def turned(self, is_turned: bool = True) -> "Packed":
        """The same matrix, with its columns side by side or one after another."""
        if is_turned == self.is_turned:
            return self
        if is_turned:
            columns, *rest = self.words.shape
            lanes = columns if columns % LANES else LANES
            words = self.words.reshape(-1, lanes, *rest).transpose(2, 0, 3, 1)
        else:
            words = lax.collapse(self.words.transpose(1, 3, 0, 2), 0, 2)
        scales, zeros = jax.tree.map(jnp.transpose, (self.scales, self.zeros))
        return replace(self, words=words, scales=scales, zeros=zeros, is_turned=is_turned)

    def columns(self, start: Array, width: int) -> "Packed":
        """Some of the columns. Both numbers are multiples of `LANES`, unless N is not."""
        cut = partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=width)
        cut = partial(cut, axis=-self.is_turned)
        if self.is_turned and self.words.shape[1] > 1:
            words = lax.dynamic_slice_in_dim(self.words, start // LANES, width // LANES, 1)
        else:
            words = cut(self.words)
        scales, zeros = jax.tree.map(cut, (self.scales, self.zeros))
        return replace(self, words=words, scales=scales, zeros=zeros, shape=(self.shape[0], width))

    def decoded(self) -> Array:
        axis = 0 if self.is_turned else 1  # That of the blocks.
        words = self.words.swapaxes(1, 2) if self.is_turned else self.words
        places = jnp.arange(32 // self.bits, dtype=jnp.int32).reshape(-1, *[1, 1] * self.is_turned)
        w = lax.collapse(self.code(jnp.expand_dims(words, axis + 2), places), axis + 1, axis + 3)
        w = lax.slice_in_dim(lax.collapse(w, 2), 0, self.block, axis=axis + 1)

        def spread(x: Array) -> Array:
            if self.groups is None:
                return widened(jnp.expand_dims(x, axis + 1))
            groups = in_groups(self.groups, x.shape[axis], self.block)
            return widened(jnp.take(x, groups, axis, mode="clip"))

        w = w if self.zeros is None else w - spread(self.zeros)
        w = lax.collapse(w * spread(self.scales), axis, axis + 2)
        return (w if self.is_turned else w.T)[: self.shape[0]]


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
    words = in_groups(data, -(-data.shape[2] // 4), 4)
    words = lax.bitcast_convert_type(words, jnp.int32)
    zeros = None if zeros is None else centred(zeros, bits)
    return Packed(words, scales, zeros, groups, (rows, len(data)), bits, block, values)


def centred(zeros: Array, bits: int) -> Array:
    """Zero points as `Packed` holds them."""
    is_whole = jnp.issubdtype(zeros.dtype, jnp.integer)
    return (zeros.astype(jnp.float32) - 2 ** (bits - 1)).astype("i1" if is_whole else "f4")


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
