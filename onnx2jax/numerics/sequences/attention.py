"""The steps of attention, on arrays of shape [batch, heads, sequence, depth].

Consecutive heads of the queries may share a head of the keys and values.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.export import is_symbolic_dim

from onnx2jax.jax_support.kernel import Kernel
from onnx2jax.numerics.elementwise import widened


def scores(q: Array, k: Array, scale: float | None = None) -> Array:
    """The scaled products of queries and keys, at least 32 bits wide."""
    # The range of float16 is too small for the products; that of bfloat16 is not.
    if q.dtype == jnp.float16:
        q, k = widened(q), widened(k)
    products = widened(jnp.einsum("bhgqd,bhkd->bhgqk", _by_shared_head(q, k.shape[1]), k))
    factor = jnp.asarray(q.shape[-1], products.dtype) ** -0.5 if scale is None else scale
    return products.reshape(*q.shape[:3], k.shape[2]) * factor


def capped(logits: Array, softcap: float) -> Array:
    return softcap * jnp.tanh(logits / softcap) if softcap > 0 else logits


def masked(logits: Array, bias: Array | None, mask: Array | None) -> Array:
    """The logits plus `bias`, and minus infinity where `mask` is false."""
    logits = logits if bias is None else logits + bias.astype(logits.dtype)
    return logits if mask is None else jnp.where(mask, logits, -jnp.inf)


def probabilities(logits: Array) -> Array:
    """A softmax over the keys, with zeros where all of them are masked."""
    peak = lax.stop_gradient(jnp.max(logits, -1, keepdims=True, initial=-jnp.inf))
    weights = jnp.exp(logits - jnp.where(peak == -jnp.inf, 0, peak))
    totals = weights.sum(-1, keepdims=True)
    return weights * (1 / jnp.where(totals == 0, 1, totals))


def mix(weights: Array, v: Array) -> Array:
    """The weighted sums of the values."""
    sums = mixing_product(_by_shared_head(weights.astype(v.dtype), v.shape[1]), v)
    return sums.reshape(*weights.shape[:3], v.shape[3])


def is_like_mixing(a: Array, b: Any) -> bool:
    """Whether `a @ b` has the types of weights and values, with more keys than depth."""
    if not (isinstance(b, Array) and a.ndim == b.ndim == 4 and a.dtype == b.dtype):
        return False
    *heads, keys, depth = b.shape
    is_narrow = not is_symbolic_dim(depth) and (is_symbolic_dim(keys) or depth < keys)
    return is_narrow and (*a.shape[:2], a.shape[3]) == (*heads, keys)


def mixing_product(weights: Array, v: Array) -> Array:
    """The product of `weights[batch, heads, ..., keys]` and `v[batch, heads, keys, depth]`."""
    numbers = ((weights.ndim - 1,), (2,)), ((0, 1), (0, 1))
    return MIXING(weights, v, dimension_numbers=numbers)[0]


def _values_first(weights: Array, v: Array, dimension_numbers: Any) -> Array:
    """The product with the depth next to the heads, so that merging them needs no copy."""
    summed, batch = dimension_numbers
    return jnp.moveaxis(lax.dot_general(v, weights, (summed[::-1], batch)), len(batch[0]), -1)


MIXING = Kernel("mixing", _values_first, is_bilinear=True)


def split_heads(x: Array, heads: int) -> Array:
    """From [batch, sequence, heads * depth] to [batch, heads, sequence, depth]."""
    batch, length, width = x.shape
    if heads < 1 or width % heads:
        raise ValueError(f"a width of {width} does not divide into {heads} heads")
    return x.reshape(batch, length, heads, width // heads).swapaxes(1, 2)


def merge_heads(x: Array) -> Array:
    return lax.collapse(x.swapaxes(1, 2), 2, 4)


def rotate(x: Array, cos: Array, sin: Array, interleaved: bool) -> Array:
    """Rotates as many leading pairs of the last axis as there are angles, and keeps the rest."""
    half = cos.shape[-1]
    if 2 * half > x.shape[-1]:
        raise ValueError(f"{half} angles are too many for a head size of {x.shape[-1]}")
    axis, shape = (-1, (half, 2)) if interleaved else (-2, (2, half))
    a, b = jnp.unstack(widened(x[..., : 2 * half]).reshape(*x.shape[:-1], *shape), axis=axis)
    turned = lax.collapse(jnp.stack([a * cos - b * sin, a * sin + b * cos], axis), x.ndim - 1)
    return jnp.concatenate([turned.astype(x.dtype), x[..., 2 * half :]], -1)


def _by_shared_head(x: Array, heads: int) -> Array:
    """Groups the query heads that share a head, so that the shared head is not copied."""
    batch, query_heads, length, depth = x.shape
    if query_heads % heads:
        raise ValueError(f"{query_heads} query heads cannot share {heads} key or value heads")
    return x.reshape(batch, heads, query_heads // heads, length, depth)
