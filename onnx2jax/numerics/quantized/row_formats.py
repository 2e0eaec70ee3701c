"""Products of `x[rows, K]` with a matrix that is stored as N rows of K, in floats or in codes."""

from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from onnx2jax.numerics.dense import has_at_most
from onnx2jax.numerics.quantized.bits import regroup
from onnx2jax.numerics.quantized.linear import repeat_blocks
from onnx2jax.numerics.quantized.packed_matrix import LANES, Packed, centred, product

FEW_ROWS = 8
"""More rows are multiplied sooner by codes in their stored order, even if that must be restored."""


def floats(x: Array, w: Array) -> Array:
    """`x @ w.T`, with the matrix on the left so that XLA need not transpose it."""
    w = w.astype(x.dtype)
    return (w @ x[0])[None] if x.shape[0] == 1 else (w @ x.T).T


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Bytes:
    """The bytes of several matrices for `Integers`, which are stored as `[matrices, N, bytes]`."""

    data: Array
    shape: tuple[int, ...] = field(metadata={"static": True})

    def turned(self) -> "Bytes":
        """The bytes as words `[matrices, N / LANES, words, LANES]`, if they divide into those."""
        count, rows, size = self.shape
        if rows % LANES or size % 4 or self.data.dtype != jnp.uint8:
            return self
        data = self.data.reshape(count, rows // LANES, LANES, size // 4, 4)
        return replace(self, data=lax.bitcast_convert_type(data, jnp.int32).swapaxes(2, 3))


@dataclass(frozen=True)
class Integers:
    """The product with packed unsigned codes that have `scales[N, blocks]`.

    The codes may be turned. Zero points are packed along the blocks, or along N if they have one
    axis.
    """

    bits: int

    def __call__(self, x: Array, scales: Array, codes: Array, zeros: Array | None = None) -> Array:
        (count, blocks), width, bits = scales.shape, x.shape[1], self.bits
        block = width // blocks
        if zeros is not None:
            zeros = regroup(zeros, 8, bits, blocks if zeros.ndim == 2 else count)
            zeros = zeros.reshape(count, blocks)
        is_in_words = 8 % bits == 0 and block * bits % 32 == 0
        if codes.ndim == 3 and is_in_words and has_at_most(FEW_ROWS, x):
            words = codes.reshape(len(codes), blocks, -1, LANES).swapaxes(0, 1)
            how = None if zeros is None else centred(zeros.T, bits), None, (width, count)
            return product(x, Packed(words, scales.T, *how, bits, block, is_turned=True))
        if codes.ndim == 3:
            codes = lax.bitcast_convert_type(codes.swapaxes(1, 2), jnp.uint8).reshape(count, -1)
        zeros = jnp.full((), 2 ** (bits - 1), jnp.uint8) if zeros is None else zeros[..., None]
        # Interleaving the codes of a byte is slow, so each place in it has a product of its own.
        if 8 % bits == 0 and block * bits % 8 == 0:
            planes = [codes >> shift & 2**bits - 1 for shift in range(0, 8, bits)]
        else:
            planes = [regroup(codes, 8, bits, width)]

        def term(x: Array, plane: Array) -> Array:
            steps = plane.reshape(count, blocks, -1).astype(x.dtype) - zeros.astype(x.dtype)
            return floats(x, lax.collapse(steps * scales.astype(x.dtype)[..., None], 1))

        columns = jnp.unstack(x.reshape(x.shape[0], width // len(planes), len(planes)), axis=2)
        first, *others = map(term, columns, planes)
        return sum(others, first)


@dataclass(frozen=True)
class SmallFloats:
    """The product with 8-bit floats, or pairs of 4-bit ones, with a scale for each `block`."""

    block: tuple[int, int]
    is_transposed: bool = False  # The codes are stored as K rows of N.

    def __call__(self, x: Array, scales: Array, codes: Array) -> Array:
        if codes.dtype == jnp.uint8:
            codes = lax.collapse(lax.bitcast_convert_type(codes, jnp.float4_e2m1fn), 1)
        values, scales = (codes.T if self.is_transposed else codes), scales.astype(x.dtype)
        for axis, size in enumerate(self.block):
            scales = repeat_blocks(scales, size, axis, values.shape[axis])
        return floats(x, values.astype(x.dtype) * scales)
