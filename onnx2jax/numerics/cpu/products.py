"""Matrix products on a CPU: with large, widening, 16-bit or packed weights."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnx2jax.jax_support.compat import firm_checkpoint
from onnx2jax.jax_support.shard_map import vary_together
from onnx2jax.numerics.cpu.thin_products import fused_sum
from onnx2jax.numerics.dense import (
    EXACT_PRODUCT,
    TRANSPOSED_PRODUCT,
    WIDENING_PRODUCT,
    Matrix,
    has_at_most,
)
from onnx2jax.numerics.elementwise import widened
from onnx2jax.numerics.narrow_products import MAX_WIDENED, STORED_PRODUCT
from onnx2jax.numerics.preparation import ADAPTERS, WIDENING_PLATFORMS
from onnx2jax.numerics.quantized.bits import in_groups
from onnx2jax.numerics.quantized.packed_matrix import PACKED_PRODUCT, Packed
from onnx2jax.numerics.quantized.row_formats import Bytes

FEW_ROWS, MANY_ROWS = 32, 256
"""In every call XLA packs a product's right factor, in strips of columns. A large matrix is packed
more quickly from its transpose, and few rows are best packed in its place."""

DECODED_PER_ROW, HUGE_MATRIX = 8, 2**24
"""Up to this many rows, decoding the weights for each is quicker than storing them decoded. With
more entries than the second number, that holds for half as many."""

UNROLLED = 32
"""The most terms in one elementwise sum."""

TILE, STRIP = 2**19, 128
"""The entries of a tile that is multiplied while it is in the cache, and the unit of its width."""


def transposed_product(x: Array, w: Array, **_: Any) -> Array:
    """`x @ w.T`."""
    if not has_at_most(FEW_ROWS, x):
        return jnp.inner(x, w)
    # Without the barrier, XLA would exchange the factors again.
    y = lax.optimization_barrier(jnp.inner(w, x.reshape(-1, x.shape[-1])))
    return y.T.reshape(*x.shape[:-1], len(w))


def _widening_product(x: Array, w: Array, **_: Any) -> Array:
    """`x @ w`, written so that XLA transposes `x` for the gradient of `w`, not the wide result."""
    y = x.reshape(-1, len(w)) @ lax.optimization_barrier(w)
    return y.reshape(*x.shape[:-1], w.shape[1])


def _transposed(w: Matrix, may_copy: bool) -> Matrix:
    return Matrix(w.stored.T, True) if may_copy and not w.is_transposed else w


def _packed_product(x: Array, w: Packed) -> Array:
    rows = DECODED_PER_ROW // 2 if math.prod(w.shape) > HUGE_MATRIX else DECODED_PER_ROW
    if has_at_most(rows, x) and w.groups is None:
        return firm_checkpoint(_by_parts, x, w.turned())
    return _by_decoding(x, w)


def _by_decoding(x: Array, w: Packed) -> Array:
    if math.prod(w.shape) <= MAX_WIDENED:
        return PACKED_PRODUCT.plain(x, w.turned())

    def tile(x: Array, w: Packed, start: Array, width: int) -> Array:
        return PACKED_PRODUCT.plain(x, w.columns(start, width).turned())

    return _by_tiles(tile, x, w, w.shape[1])


def _stored_product(x: Array, w: Array, **how: Any) -> Array:
    (_, (summed,)), _ = how["dimension_numbers"]
    is_narrowed = how["platforms"] is None and how["dtype"].itemsize < x.dtype.itemsize

    def tile(x: Array, w: Array, start: Array, width: int) -> Array:
        part = lax.dynamic_slice_in_dim(w, start, width, 1 - summed).astype(x.dtype)
        if is_narrowed:
            return STORED_PRODUCT.plain(x, part, **how)
        return transposed_product(x, part) if summed else x @ part

    return firm_checkpoint(partial(_by_tiles, tile, columns=w.shape[1 - summed]), x, w)


def _by_tiles(tile: Callable[..., Array], x: Array, w: Any, columns: int) -> Array:
    """`x @ w`, where `tile(x, w, start, width)` gives some of its columns. The last may overlap."""
    count = -(-x.shape[-1] * columns // TILE)
    width = min(STRIP * -(-columns // (count * STRIP)), columns)

    def step(y: Array, start: Array) -> tuple[Array, None]:
        return lax.dynamic_update_slice_in_dim(y, tile(x, w, start, width), start, -1), None

    y = jnp.zeros((*x.shape[:-1], columns), jnp.promote_types(x.dtype, jnp.float32))
    starts = jnp.arange(0, columns, width, dtype=jnp.int32)
    return lax.scan(step, vary_together(y, x, w), starts)[0]


def _by_parts(x: Array, w: Packed) -> Array:
    """`x @ w`, as one elementwise loop that decodes and sums each part of a block."""
    blocks, strips, words, lanes = w.words.shape
    codes = 32 // w.bits
    step = math.gcd(words, UNROLLED // codes)
    parts = in_groups(in_groups(widened(x), blocks, w.block), words // step, step * codes)
    sums, parts = parts.sum(-1, keepdims=True), parts.reshape(*parts.shape[:-1], step, codes)
    # A code is only masked, and its factor makes up for its place. The top one holds the sign.
    places = [w.bits * j * (w.values is None) for j in range(codes - 1)] + [0]
    parts *= np.exp2(-np.array(places, np.float32))
    parts, sums, w = lax.optimization_barrier((parts, sums, w))
    columns = w.words.reshape(blocks, strips, words // step, step, lanes).swapaxes(1, 2)

    def code(j: int) -> Array:
        if w.values is not None:
            return w.code(columns, j)
        if j == codes - 1:
            return lax.shift_right_logical(columns, np.int32(32 - w.bits)).astype(jnp.float32)
        return (columns & (2**w.bits - 1) << places[j]).astype(jnp.float32)

    terms = [parts[..., None, :, j, None] * code(j) for j in range(codes)]
    y = reduce(lax.add, terms[::2]) + reduce(lax.add, terms[1::2])
    y = fused_sum(y)
    y = y.reshape(*y.shape[:-2], -1)
    if w.values is None:
        y -= sums * (w.middle if w.zeros is None else w.zeros[:, None] + np.float32(w.middle))
    y, ones = lax.optimization_barrier((y * w.scales[:, None], jnp.ones(y.shape[-3:-1], y.dtype)))
    if not has_at_most(1, x):
        return y.sum((-3, -2))
    return jnp.tensordot(ones, y, ((0, 1), (-3, -2)), precision="default")  # Quicker than a sum.


TRANSPOSED_PRODUCT.register("cpu", transposed_product, transformable=TRANSPOSED_PRODUCT.plain)
WIDENING_PRODUCT.register("cpu", WIDENING_PRODUCT.plain, transformable=_widening_product)
EXACT_PRODUCT.register("cpu", partial(lax.dot_general, precision=lax.Precision.DEFAULT))
PACKED_PRODUCT.register("cpu", _packed_product, transformable=_by_decoding)
STORED_PRODUCT.register("cpu", _stored_product)
ADAPTERS["cpu", Matrix] = _transposed
ADAPTERS["cpu", Packed] = lambda w, _: w.turned()
ADAPTERS["cpu", Bytes] = lambda w, _: w.turned()
WIDENING_PLATFORMS.add("cpu")
