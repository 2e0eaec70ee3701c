"""Products with packed weights on a GPU, where few rows are bound by the speed of memory."""

from functools import reduce

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnx2jax.numerics.dense import has_at_most
from onnx2jax.numerics.elementwise import widened
from onnx2jax.numerics.quantized.bits import in_groups
from onnx2jax.numerics.quantized.packed_matrix import PACKED_PRODUCT, Packed

FEW_ROWS = 8
"""Each row decodes the weights anew, so for more they are written out once, as floats."""

_TERMS = 8
"""With more codes of a word in one reduction, XLA may store the sum of each word."""

_WHOLE = np.float32(2**23)
"""From this float on, the lowest bits count in ones."""


def _packed_product(x: Array, w: Packed) -> Array:
    if x.size and has_at_most(FEW_ROWS, x) and w.groups is None:
        return _by_sums(x.reshape(-1, x.shape[-1]), w.turned(False)).reshape(*x.shape[:-1], -1)
    return PACKED_PRODUCT.plain(x, w)


def _by_sums(x: Array, w: Packed) -> Array:
    """`x @ w`, as reductions that decode the words in registers, for each row anew."""
    (_, blocks, words), codes = w.words.shape, 32 // w.bits
    parts = in_groups(in_groups(widened(x), blocks, w.block), words, codes)
    # Without the barrier, what computes `x` would be repeated for each column.
    parts, sums = lax.optimization_barrier((jnp.moveaxis(parts, -1, 0), parts.sum(-1)))

    def spread(by_block: Array) -> Array:
        return by_block[:, None, :, None].astype(parts.dtype)

    terms = [parts[j, None] * _code(w, w.words[:, None], j) for j in range(codes)]
    ys = [reduce(lax.add, terms[j : j + _TERMS]) for j in range(0, codes, _TERMS)]
    ys[0] = ys[0] if w.zeros is None else ys[0] - sums * spread(w.zeros)
    return reduce(lax.add, ((y * spread(w.scales)).sum((2, 3)) for y in ys)).T


def _code(w: Packed, words: Array, index: int) -> Array:
    """`w.code`, with no conversion of an integer, which is slow on a GPU."""
    if w.values is not None:
        return w.code(words, index)
    bits = ((words >> w.bits * index) & (2**w.bits - 1)) | int(_WHOLE.view(np.int32))
    return lax.bitcast_convert_type(bits, jnp.float32) - (_WHOLE + np.float32(w.middle))


PACKED_PRODUCT.register("cuda", _packed_product, transformable=PACKED_PRODUCT.plain)
