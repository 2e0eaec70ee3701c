"""Reductions, running totals, sorting and searching."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnx2jax.frontends.shared import reductions as shared
from onnx2jax.frontends.shared.dtypes import INT32
from onnx2jax.frontends.tf.registry import op
from onnx2jax.graph.static import Tensor
from onnx2jax.numerics.elementwise import widened

op("Cumprod", static=["axis"])(shared.running(lax.cumprod))
op("CumulativeLogsumexp", static=["axis"])(shared.running(lax.cumlogsumexp))


@op("EuclideanNorm", static=["axes"])
def euclidean_norm(x: Array, axes: Tensor, *, keep_dims: bool = False) -> Array:
    total = jnp.sum(jnp.abs(widened(x)) ** 2, shared.distinct_axes(x, axes), keepdims=keep_dims)
    return jnp.sqrt(total).astype(x.dtype)


@op("InTopKV2")
def in_top_k(predictions: Array, targets: Array, k: Array) -> Array:
    chosen = jnp.take_along_axis(predictions, targets[:, None], 1, mode="clip")
    valid = (targets >= 0) & (targets < predictions.shape[1]) & jnp.isfinite(predictions).all(1)
    return valid & (jnp.sum(predictions > chosen, 1) < k)


@op("LowerBound")
def lower_bound(rows: Array, values: Array, *, out_type: np.dtype = INT32) -> Array:
    found = jax.vmap(jnp.searchsorted)(rows, values)
    return jnp.where(jnp.isnan(values), 0, found).astype(out_type)


@op("UpperBound")
def upper_bound(rows: Array, values: Array, *, out_type: np.dtype = INT32) -> Array:
    search = jax.vmap(lambda row, v: jnp.searchsorted(row, v, side="right"))
    return search(rows, values).astype(out_type)
