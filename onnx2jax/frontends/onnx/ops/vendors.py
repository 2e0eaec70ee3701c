"""Operators outside the standard that early ONNX, MNN, AMD Quark and Brevitas models use."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax
from numpy.lib.array_utils import normalize_axis_index
from onnx import TensorProto

from onnx2jax.frontends.onnx.choices import check_choice, chosen
from onnx2jax.frontends.onnx.domains import op, quark
from onnx2jax.frontends.onnx.ops.normalization import AFFINE, layer_normalization
from onnx2jax.frontends.onnx.ops.slices import slice_
from onnx2jax.numerics.elementwise import softplus
from onnx2jax.numerics.quantized import microscaling

_ROUNDINGS = {0: lax.round, 1: lambda x: jnp.floor(x + 0.5), 2: jnp.round}
"""Ties go away from zero, upwards, or to even."""

_ELEMENT_TYPES: dict[int, str] = {
    TensorProto.FLOAT4E2M1: "fp4_e2m1",
    TensorProto.FLOAT8E4M3FN: "fp8_e4m3",
    TensorProto.FLOAT8E5M2: "fp8_e5m2",
}


@op("ImageScaler")
def image_scaler(x: Array, *, bias: Sequence[float] = (0.0,), scale: float = 1.0) -> Array:
    return scale * x + jnp.array(bias, x.dtype).reshape(-1, *[1] * (x.ndim - 2))


@op("Affine", "Scale", elementwise=True)
def affine(x: Array, *, alpha: float = 1.0, beta: float = 0.0, scale: float = 1.0) -> Array:
    return scale * alpha * x + beta


@op("ScaledTanh", elementwise=True)
def scaled_tanh(x: Array, *, alpha: float, beta: float) -> Array:
    return alpha * jnp.tanh(beta * x)


@op("ParametricSoftplus", elementwise=True)
def parametric_softplus(x: Array, *, alpha: float, beta: float) -> Array:
    return alpha * softplus(beta * x)


@op("Crop")
def crop(x: Array, *, border: Sequence[int], scale: Sequence[int] = ()) -> Array:
    left, top, right, bottom = border
    height, width = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    return lax.slice(x, (0, 0, top, left), (*x.shape[:2], top + height, left + width))


op("DynamicSlice", folds=True, static=["starts", "ends", "axes"])(slice_)


@op("LayerNorm", learnt=AFFINE)
def layer_norm(
    x: Array,
    scale: Array,
    bias: Array | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    group: int = 1,
) -> Array:
    check_choice("group", group, [1])
    return layer_normalization(x, scale, bias, axis=axis, epsilon=epsilon)[0]


@quark("MXFixNeuron", "MXQuantizeDequantize")
@op("MXFixNeuron", "MXQuantizeDequantize")
def mx_quantize_dequantize(
    x: Array,
    *,
    axis: int = 1,
    block_size: int = 32,
    element_dtype: str = "int8",
    rounding_mode: int = 2,
) -> Array:
    element = chosen("element_dtype", element_dtype, microscaling.FORMATS)
    rounding = chosen("rounding_mode", rounding_mode, _ROUNDINGS)
    # Quark gives biases and scalars the axis of the tensors that they are added to.
    axis = normalize_axis_index(axis, x.ndim) if x.ndim > 1 else 0
    y = microscaling.round_trip(jnp.atleast_1d(x), axis, block_size, element, rounding)
    return y.reshape(x.shape)


@op("DynamicScale")
def dynamic_scale(
    x: Array,
    *,
    group_dim: int,
    group_size: int,
    output_dtype: int,
    scale_selection_method: str = "floor",
    zero_point_selection_method: str = "None",
) -> Array:
    element = microscaling.FORMATS[chosen("output_dtype", output_dtype, _ELEMENT_TYPES)]
    check_choice("scale_selection_method", scale_selection_method, ["floor"])
    check_choice("zero_point_selection_method", zero_point_selection_method, ["None"])
    scales = microscaling.block_scales(x, group_dim, group_size, element.max_exponent)
    return jnp.maximum(scales.astype(x.dtype), jnp.finfo(x.dtype).smallest_subnormal)
