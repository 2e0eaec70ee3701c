"""The fused activations, normalisations and products that onnxruntime's optimisers write."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.export import is_symbolic_dim

from onnx2jax.frontends.onnx.choices import check_choice
from onnx2jax.frontends.onnx.domains import microsoft, op
from onnx2jax.frontends.onnx.ops.conv import as_filter, conv
from onnx2jax.frontends.onnx.ops.linear_algebra import gemm, right_factor
from onnx2jax.frontends.onnx.ops.normalization import AFFINE, axes_from, layer_normalization
from onnx2jax.numerics.elementwise import gelu, widened
from onnx2jax.numerics.indices.indexing import take
from onnx2jax.numerics.normalization import group_norm, layer_norm, rms_norm
from onnx2jax.numerics.preparation import Prepared, preparation
from onnx2jax.numerics.spatial import channels
from onnx2jax.numerics.spatial.conv import Filter

_ACTIVATIONS = """Clip Elu HardSigmoid HardSwish LeakyRelu Relu Selu Sigmoid Softplus Softsign Tanh
    ThresholdedRelu"""


def standard(name: str, version: int) -> Callable[..., Any]:
    """The function that computes a standard operator at an opset."""
    rule = op.find(name, version)
    assert rule is not None
    return rule.function


def _plus(x: Array, *terms: Array | None) -> Array:
    return sum((term for term in terms if term is not None), x)


@microsoft("Gelu", "BiasGelu", learnt=["bias"], elementwise=True)
def bias_gelu(x: Array, bias: Array | None = None) -> Array:
    return gelu(_plus(x, bias), approximate=False)


@microsoft("FastGelu", learnt=["bias"], elementwise=True)
def fast_gelu(x: Array, bias: Array | None = None) -> Array:
    return gelu(_plus(x, bias), approximate=True)


@microsoft("QuickGelu", elementwise=True)
def quick_gelu(x: Array, *, alpha: float = 1.702) -> Array:
    return x * jax.nn.sigmoid(alpha * x)


@microsoft("BiasSplitGelu", learnt=["bias"])
def bias_split_gelu(x: Array, bias: Array) -> Array:
    value, gate = jnp.split(x + bias, 2, -1)
    return value * bias_gelu(gate)


@microsoft("BiasAdd", learnt=["bias"], elementwise=True)
def bias_add(x: Array, bias: Array, skip: Array) -> Array:
    return x + bias + skip


@op("SimplifiedLayerNormalization", learnt=["scale"])
def simplified_layer_normalization(
    x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Array, Array]:
    axes = axes_from(axis, x)
    inverse = lax.rsqrt(jnp.mean(jnp.square(widened(x)), axes, keepdims=True) + epsilon)
    return rms_norm(widened(x), scale, axes, epsilon).astype(scale.dtype), inverse


@microsoft("SkipLayerNormalization", learnt=[*AFFINE, "shift"])
def skip_layer_normalization(
    x: Array,
    skip: Array,
    scale: Array,
    shift: Array | None = None,
    bias: Array | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Array, ...]:
    total = _plus(widened(x), skip, bias)
    y, mean, inverse = layer_normalization(total, scale, shift, epsilon=epsilon)
    return y.astype(x.dtype), mean, inverse, total.astype(x.dtype)


@microsoft("SkipSimplifiedLayerNormalization", learnt=AFFINE)
def skip_simplified_layer_normalization(
    x: Array, skip: Array, scale: Array, bias: Array | None = None, *, epsilon: float = 1e-12
) -> tuple[Array, ...]:
    total = _plus(widened(x), skip, bias)
    y, inverse = simplified_layer_normalization(total, scale, epsilon=epsilon)
    return y, jnp.zeros_like(inverse), inverse, total.astype(x.dtype)


@microsoft("EmbedLayerNormalization", learnt=["words", "positions", "segments", *AFFINE])
def embed_layer_normalization(
    ids: Array,
    segment_ids: Array | None,
    words: Array,
    positions: Array,
    segments: Array | None,
    scale: Array,
    bias: Array,
    mask: Array | None = None,
    position_ids: Array | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 0,
) -> tuple[Array, ...]:
    count, look_up = ids.shape[1], partial(take, axis=0, from_end=False)
    steps = jnp.arange(count) if is_symbolic_dim(count) else np.arange(count)
    total = widened(look_up(words, ids))
    total += look_up(positions, steps if position_ids is None else position_ids)
    if segments is not None and segment_ids is not None:
        total += look_up(segments, segment_ids)
    lengths = jnp.sum(jnp.zeros_like(ids) if mask is None else mask == 1, 1, jnp.int32)
    y = layer_norm(total, scale, bias, -1, epsilon)
    return y.astype(words.dtype), lengths, total.astype(words.dtype)


@microsoft("GroupNorm", learnt=AFFINE)
def group_norm_with_silu(
    x: Array,
    scale: Array,
    bias: Array,
    *,
    groups: int,
    activation: int = 0,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Array:
    check_choice("activation", activation, (0, 1))
    y = group_norm(x, scale, bias, groups, epsilon, axis=-1 if channels_last else 1)
    return jax.nn.silu(y) if activation else y


@microsoft("SkipGroupNorm", learnt=[*AFFINE, "shift"])
def skip_group_norm(
    x: Array,
    scale: Array,
    shift: Array,
    skip: Array,
    bias: Array | None = None,
    *,
    channels_last: int = 1,
    **attributes: Any,
) -> tuple[Array, Array]:
    spatial = range(1, x.ndim - 1) if channels_last else range(2, x.ndim)
    skip = jnp.expand_dims(skip, spatial) if skip.ndim == 2 else skip
    total = _plus(x, skip, None if bias is None else jnp.expand_dims(bias[None], spatial))
    y = group_norm_with_silu(total, scale, shift, channels_last=channels_last, **attributes)
    return y, total


@microsoft("FusedMatMul", "TransposeMatMul", product=True)
def fused_matmul(
    a: Array,
    b: Array,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Array:
    def operand(x: Array, rows_first: int, transposed: int) -> Array:
        x = jnp.moveaxis(x, 0, -2) if rows_first else x
        return x.mT if transposed and x.ndim > 1 else x

    return alpha * (operand(a, transBatchA, transA) @ operand(b, transBatchB, transB))


@microsoft("GemmFastGelu", product=True)
def gemm_fast_gelu(x: Array, w: Array, bias: Array | None = None) -> Array:
    return fast_gelu(x @ w, bias)


@microsoft("FusedGemm", product=True, prepare={"b": right_factor})
def fused_gemm(
    a: Array, b: Array, c: Array | None = None, *, activation: str = "", **attributes: Any
) -> Array:
    prefixed = [name for name in attributes if name.startswith("activation_")]
    settings = {name.removeprefix("activation_"): attributes.pop(name) for name in prefixed}
    return _activated(gemm(a, b, c, **attributes), activation, settings)


@microsoft("FusedConv", product=True, prepare={"w": as_filter})
def fused_conv(
    x: Array,
    w: Array,
    b: Array | None = None,
    z: Array | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **window: Any,
) -> Array:
    names = ("min", "max") if activation == "Clip" else ("alpha", "beta")
    settings = dict(zip(names, activation_params, strict=False))
    return _activated(_plus(conv(x, w, b, **window), z), activation, settings)


def _activated(x: Array, activation: str, settings: dict[str, float]) -> Array:
    if not activation:
        return x
    check_choice("activation", activation, _ACTIVATIONS.split())
    # At opset 6, every such activation takes its settings as attributes.
    return standard(activation, 6)(x, **settings)


@preparation
def _nhwc_filter(
    w: Array, *, group: int = 1, strides: Sequence[int] = (), dilations: Sequence[int] = ()
) -> Filter:
    return as_filter(channels.channels_first(w), group=group, strides=strides, dilations=dilations)


@microsoft("NhwcConv", product=True, prepare={"w": _nhwc_filter})
def nhwc_conv(x: Array, w: Array, b: Array | None = None, **window: Any) -> Array:
    w = w if isinstance(w, Prepared) else channels.channels_first(w)
    return channels.channels_last(conv(channels.channels_first(x), w, b, **window))
