"""Random numbers. They match LiteRT's in distribution, not in value, and need `rng=`."""

import jax
import numpy as np
from jax import Array

from onnx2jax.frontends.tflite.registry import op
from onnx2jax.graph.static import Tensor, ints, scalar
from onnx2jax.runtime.context import Context


@op("RANDOM_UNIFORM", static=["shape"])
def uniform(ctx: Context, shape: Tensor, *, dtype: np.dtype) -> Array:
    return jax.random.uniform(ctx.key(), ints(shape), dtype)


@op("RANDOM_STANDARD_NORMAL", static=["shape"])
def normal(ctx: Context, shape: Tensor, *, dtype: np.dtype) -> Array:
    return jax.random.normal(ctx.key(), ints(shape), dtype)


@op("MULTINOMIAL", static=["count"])
def multinomial(ctx: Context, logits: Array, count: Tensor, *, dtype: np.dtype) -> Array:
    draws = jax.random.categorical(ctx.key(), logits, shape=(scalar(count), logits.shape[0]))
    return draws.T.astype(dtype)
