"""Random operators. They draw from the call's `rng=`, or else from the node's seed."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from onnx import TensorProto

from onnx2jax.frontends.onnx.domains import op
from onnx2jax.frontends.onnx.tensors import dtype_of
from onnx2jax.graph.static import Tensor, is_static, scalar, to_device
from onnx2jax.jax_support.faults import require
from onnx2jax.numerics.elementwise import widened
from onnx2jax.runtime.context import Context


def _result_type(code: int | None, like: Array | None) -> np.dtype:
    if code is not None:
        return dtype_of(code)
    return np.dtype(np.float32) if like is None else like.dtype


@op("RandomNormal", "RandomNormalLike")
def random_normal(
    ctx: Context,
    like: Array | None = None,
    *,
    shape: Sequence[int] = (),
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Array:
    sizes, result = shape if like is None else like.shape, _result_type(dtype, like)
    draws = jax.random.normal(ctx.key(seed), sizes, jnp.promote_types(result, jnp.float32))
    return (mean + scale * draws).astype(result)


@op("RandomUniform", "RandomUniformLike")
def random_uniform(
    ctx: Context,
    like: Array | None = None,
    *,
    shape: Sequence[int] = (),
    dtype: int | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Array:
    sizes = shape if like is None else like.shape
    return jax.random.uniform(ctx.key(seed), sizes, _result_type(dtype, like), low, high)


@op("Bernoulli")
def bernoulli(
    ctx: Context, p: Array, *, dtype: int | None = None, seed: float | None = None
) -> Array:
    return jax.random.bernoulli(ctx.key(seed), widened(p)).astype(_result_type(dtype, p))


@op("Multinomial")
def multinomial(
    ctx: Context,
    logits: Array,
    *,
    dtype: int = TensorProto.INT32,
    sample_size: int = 1,
    seed: float | None = None,
) -> Array:
    shape = (sample_size, logits.shape[0])
    draws = jax.random.categorical(ctx.key(seed), widened(logits), shape=shape)
    return draws.T.astype(dtype_of(dtype))


@op("Dropout", since=12, maybe_static=["ratio", "training"], buffers=["ratio"])
def dropout(
    ctx: Context,
    x: Array,
    ratio: Tensor = None,
    training: Tensor = None,
    *,
    seed: int | None = None,
) -> tuple[Array, Array]:
    ratio = np.array(0.5, np.float32) if ratio is None else ratio
    if training is not None and ctx.ambient.rng is None and seed is None:
        training = ctx.read(training, "has no random key, so it needs the value of training_mode")
    if training is None or any(is_static(v) and not scalar(v) for v in (training, ratio)):
        return x, jnp.ones(x.shape, bool)
    if is_static(ratio) and not 0 <= scalar(ratio) < 1:
        raise ValueError(f"the ratio {scalar(ratio)} is outside [0, 1)")
    keep = 1 - jnp.where(to_device(training), widened(to_device(ratio)), 0).reshape(())
    if not is_static(ratio):
        require((keep > 0) & (keep <= 1), "the ratio is outside [0, 1)")
    mask = jax.random.bernoulli(ctx.key(seed), keep, x.shape)
    return jnp.where(mask, widened(x) / keep, 0).astype(x.dtype), mask


@op("Dropout", since=10, elementwise=True)
def dropout_in_inference(x: Array, *, ratio: float = 0.5) -> tuple[Array, Array]:
    return x, jnp.ones(x.shape, bool)


@op("Dropout", since=7, elementwise=True)
def dropout_with_float_mask(x: Array, *, ratio: float = 0.5) -> tuple[Array, Array]:
    return x, jnp.ones_like(x)


@op("Dropout")
def dropout_unless_test(
    ctx: Context, x: Array, *, is_test: int = 0, ratio: float = 0.5
) -> tuple[Array, Array]:
    y, mask = dropout(ctx, x, np.array(ratio, np.float32), np.array(not is_test))
    return y, mask.astype(x.dtype)
