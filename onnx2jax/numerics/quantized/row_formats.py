"""Products of `x[rows, K]` with a matrix that is stored as N rows of K, in floats or in codes."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from onnx2jax.numerics.quantized.bits import regroup
from onnx2jax.numerics.quantized.linear import repeat_blocks


def floats(x: Array, w: Array) -> Array:
    """`x @ w.T`, with the matrix on the left so that XLA need not transpose it."""
    w = w.astype(x.dtype)
    return (w @ x[0])[None] if x.shape[0] == 1 else (w @ x.T).T


@dataclass(frozen=True)
class Integers:
    """The product with packed unsigned codes that have `scales[N, blocks]`.

    Zero points are packed along the blocks, or along N if they have one axis.
    """

    bits: int

    def __call__(self, x: Array, scales: Array, codes: Array, zeros: Array | None = None) -> Array:
        (count, blocks), width, bits = scales.shape, x.shape[1], self.bits
        if zeros is None:
            zeros = jnp.full((), 2 ** (bits - 1), jnp.uint8)
        else:
            zeros = regroup(zeros, 8, bits, blocks if zeros.ndim == 2 else count)
            zeros = zeros.reshape(count, blocks, 1)
        # Interleaving the codes of a byte is slow, so each place in it has a product of its own.
        if 8 % bits == 0 and width // blocks * bits % 8 == 0:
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
