"""Operators that exporters took from onnxruntime while the standard lacked them."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnx2jax.frontends.onnx.choices import check_choice
from onnx2jax.frontends.onnx.domains import microsoft
from onnx2jax.frontends.onnx.ops.creation import trilu
from onnx2jax.frontends.onnx.ops.sampling import grid_sample
from onnx2jax.graph.static import Tensor, is_host_only
from onnx2jax.numerics.elementwise import widened
from onnx2jax.numerics.normalization import root
from onnx2jax.numerics.quantized.linear import with_slope_of

microsoft("GridSample")(grid_sample)
microsoft("Trilu", maybe_static=["k"])(trilu)


@microsoft("Inverse")
def inverse(x: Array) -> Array:
    return jnp.linalg.inv(widened(x)).astype(x.dtype)


@microsoft("CDist")
def distances(a: Array, b: Array, *, metric: str = "sqeuclidean") -> Array:
    check_choice("metric", metric, ("euclidean", "sqeuclidean"))
    exact = jnp.square(lax.stop_gradient(a[:, None] - b)).sum(-1)
    squares = with_slope_of(_squares_by_product, exact, a, b)
    return root(squares, 2) if metric == "euclidean" else squares


def _squares_by_product(a: Array, b: Array) -> Array:
    """Squared distances by a product: inexact for near points, but with a cheap gradient."""
    origin = lax.stop_gradient(b[:1]).sum(0)
    a, b = a - origin, b - origin
    products = jnp.matmul(a, b.T, precision="highest")
    return jnp.square(a).sum(1, keepdims=True) + jnp.square(b).sum(1) - 2 * products


@microsoft("MurmurHash3", typed=True)
def murmur_hash(x: Tensor, *, positive: int = 1, seed: int = 0) -> Tensor:
    """The 32-bit hash of each element's bytes."""
    dtype = np.dtype(np.uint32 if positive else np.int32)
    if is_host_only(x):
        return _hash_texts([text.encode() for text in x.flat], seed).view(dtype).reshape(x.shape)
    words = lax.bitcast_convert_type(x, jnp.uint32)
    blocks = jnp.unstack(words, axis=-1) if x.dtype.itemsize == 8 else [words]
    return lax.bitcast_convert_type(_hash(blocks, 4 * len(blocks), seed), dtype)


def _hash_texts(texts: Sequence[bytes], seed: int) -> np.ndarray:
    """The hash of each text. Texts of one length are hashed together."""
    hashes, lengths = np.zeros(len(texts), np.uint32), np.array([len(text) for text in texts])
    for length in set(lengths.tolist()):
        places = np.flatnonzero(lengths == length).tolist()
        filled = b"".join(texts[i] + bytes(4 - length % 4) for i in places)
        words = np.frombuffer(filled, "<u4").reshape(len(places), -1)
        hashes[places] = _hash(words.T, length, seed)
    return hashes


def _hash(blocks: Any, length: int, seed: int) -> Any:
    """MurmurHash3_x86_32 of `length` bytes, which come in words that are filled up with zeros."""

    def rotated(x: Any, bits: int) -> Any:
        return x << bits | x >> 32 - bits

    state = np.uint32(seed % 2**32)
    for index, block in enumerate(blocks):
        state = state ^ rotated(block * np.uint32(0xCC9E2D51), 15) * np.uint32(0x1B873593)
        if index < length // 4:
            state = rotated(state, 13) * np.uint32(5) + np.uint32(0xE6546B64)
    state = state ^ np.uint32(length)
    state = (state ^ state >> 16) * np.uint32(0x85EBCA6B)
    state = (state ^ state >> 13) * np.uint32(0xC2B2AE35)
    return state ^ state >> 16
