"""Convolutions and their transposes. Two-dimensional weights are `[outputs, H, W, inputs]`."""

import struct
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from onnx2jax.frontends.shared.windows import grouped, named_padding
from onnx2jax.frontends.tflite.registry import custom, op
from onnx2jax.graph.static import Tensor, ints
from onnx2jax.numerics.preparation import preparation
from onnx2jax.numerics.spatial.channels import with_bias
from onnx2jax.numerics.spatial.conv import Filter, convolve
from onnx2jax.numerics.spatial.windows import spans


def _forward(x: Array, filter: Filter, bias: Array | None, padding: str) -> Array:
    window = filter.weights.shape[:-2], filter.strides, filter.dilations
    widths = named_padding(padding, x.shape[1:-1], *window)
    return with_bias(convolve(x, grouped(filter, x.shape[-1]), widths), bias)


def _transposed(
    x: Array, filter: Filter, bias: Array | None, sizes: Sequence[Any], padding: str
) -> Array:
    """A transposed convolution whose result has the spatial `sizes`, whatever the input's are."""
    window, strides, dilations = filter.weights.shape[:-2], filter.strides, filter.dilations
    widths = named_padding(padding, sizes, window, strides, dilations)
    axes = zip(x.shape[1:-1], strides, spans(window, dilations), sizes, widths, strict=True)
    crops = [(low, (n - 1) * step + span - low - size) for n, step, span, size, (low, _) in axes]
    return with_bias(convolve(x, filter, crops), bias)


@preparation
def _filter(
    w: Array, *, stride_h: int, stride_w: int, dilation_h_factor: int, dilation_w_factor: int
) -> Filter:
    dilations = dilation_h_factor, dilation_w_factor
    return Filter(jnp.moveaxis(w, 0, -1), (stride_h, stride_w), dilations, 1)


@op("CONV_2D", product=True, prepare={"w": _filter})
def conv_2d(x: Array, w: Array, bias: Array | None = None, *, padding: str, **window: int) -> Array:
    return _forward(x, _filter(w, **window), bias, padding)


@preparation
def _depthwise_filter(
    w: Array,
    *,
    stride_h: int,
    stride_w: int,
    dilation_h_factor: int,
    dilation_w_factor: int,
    depth_multiplier: int,
) -> Filter:
    """A depthwise filter. If the multiplier is stale, `grouped` later corrects the groups."""
    channels, dilations = w.shape[-1], (dilation_h_factor, dilation_w_factor)
    is_possible = depth_multiplier > 0 and channels % depth_multiplier == 0
    groups = channels // depth_multiplier if is_possible else channels
    return Filter(jnp.moveaxis(w, 0, -2), (stride_h, stride_w), dilations, groups)


@op("DEPTHWISE_CONV_2D", product=True, prepare={"w": _depthwise_filter})
def depthwise(
    x: Array, w: Array, bias: Array | None = None, *, padding: str, **window: int
) -> Array:
    return _forward(x, _depthwise_filter(w, **window), bias, padding)


@preparation
def _transposed_filter(w: Array, *, stride_h: int, stride_w: int) -> Filter:
    return Filter(jnp.moveaxis(w, 0, -2), (stride_h, stride_w), (1, 1), 1, transposed=True)


@op("TRANSPOSE_CONV", static=["shape"], product=True, prepare={"w": _transposed_filter})
def transpose_conv(
    shape: Tensor, w: Array, x: Array, bias: Array | None = None, *, padding: str, **window: int
) -> Array:
    return _transposed(x, _transposed_filter(w, **window), bias, ints(shape)[1:-1], padding)


def _filter_3d(
    w: Array,
    transposed: bool,
    /,
    *,
    stride_d: int,
    stride_h: int,
    stride_w: int,
    dilation_d_factor: int,
    dilation_h_factor: int,
    dilation_w_factor: int,
) -> Filter:
    dilations = dilation_d_factor, dilation_h_factor, dilation_w_factor
    return Filter(w, (stride_d, stride_h, stride_w), dilations, 1, transposed)


@op("CONV_3D", product=True)
def conv_3d(x: Array, w: Array, bias: Array | None = None, *, padding: str, **window: int) -> Array:
    return _forward(x, _filter_3d(w, False, **window), bias, padding)


@op("CONV_3D_TRANSPOSE", static=["shape"], product=True)
def conv_3d_transpose(
    shape: Tensor, w: Array, x: Array, bias: Array | None = None, *, padding: str, **window: int
) -> Array:
    return _transposed(x, _filter_3d(w, True, **window), bias, ints(shape)[1:-1], padding)


def _mediapipe_options(options: bytes) -> tuple[bool, int, int]:
    """Whether the padding is SAME, and the two strides, from MediaPipe's C struct."""
    padding, stride_w, stride_h = struct.unpack_from("<3i", options)
    return padding == 1, stride_h, stride_w


@preparation
def _mediapipe_filter(w: Array, *, custom_options: bytes) -> Filter:
    _, stride_h, stride_w = _mediapipe_options(custom_options)
    return _transposed_filter(w, stride_h=stride_h, stride_w=stride_w)


@custom("Convolution2DTransposeBias", product=True, prepare={"w": _mediapipe_filter})
def transpose_conv_with_bias(x: Array, w: Array, bias: Array, *, custom_options: bytes) -> Array:
    """MediaPipe's transposed convolution, which crops what a plain one would pad to `x`."""
    filter = _mediapipe_filter(w, custom_options=custom_options)
    padding = "SAME" if _mediapipe_options(custom_options)[0] else "VALID"
    crops = named_padding(padding, x.shape[1:3], filter.weights.shape[:2], filter.strides, (1, 1))
    return with_bias(convolve(x, filter, crops), bias)
