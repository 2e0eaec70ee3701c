"""Reads images at arbitrary points, with channels last."""

import itertools
from collections.abc import Sequence
from functools import reduce
from operator import mul
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from onnx2jax.jax_support.kernel import materialized
from onnx2jax.numerics.elementwise import clamp
from onnx2jax.numerics.spatial.resize import LINEAR, Interpolant, neighbours


def sample(
    x: Array, points: Sequence[Array], kernel: Interpolant | None = LINEAR, padding: str = "zeros"
) -> Array:
    """The values of `x[*S, C]` at points, given as one array of coordinates for each axis.

    Without a kernel, the nearest entry is read. `padding` says what lies beyond the edges: "zeros",
    "edge", or a mirror image that repeats the edge ("symmetric") or does not ("reflect").
    """
    axes = [_taps(p, size, kernel, padding) for p, size in zip(points, x.shape[:-1], strict=True)]
    terms = []
    for corner in itertools.product(*axes):
        indices, weights = zip(*corner, strict=True)
        values = x.at[indices].get(mode="fill", fill_value=0)
        terms.append(values if kernel is None else values * reduce(mul, weights)[..., None])
    # Within a transposition that follows, the channels would be read one by one.
    return materialized(sum(terms[1:], terms[0]), firmly=True)


def _taps(
    points: Array, size: Any, kernel: Interpolant | None, padding: str
) -> list[tuple[Array, Any]]:
    """The index and weight of each neighbour along an axis. The index `size` stands for zero."""
    if padding in ("zeros", "edge"):  # Nothing changes further out, and infinity becomes finite.
        margin = 1 + (kernel.radius if kernel else 0)
        points = clamp(points, -margin, jnp.asarray(size + margin, points.dtype))
    if kernel is None:
        return [(_folded(jnp.round(points), size, padding), None)]
    taps, weights = neighbours(points, kernel)
    indices = _folded(taps, size, padding)
    return list(zip(jnp.unstack(indices, axis=-1), jnp.unstack(weights, axis=-1), strict=True))


def _folded(taps: Array, size: Any, padding: str) -> Array:
    indices = taps.astype(jnp.int32)
    if padding == "zeros":
        return jnp.where(indices < 0, size, indices)
    if padding == "edge":
        return jnp.clip(indices, 0, size - 1)
    repeats = int(padding == "symmetric")
    period = jax.core.max_dim(2 * (size - 1 + repeats), 1)
    indices %= period
    return jnp.minimum(indices, period - repeats - indices)
