"""Convolutions and their transposes."""

import math
from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array

from onnx2jax.core.static import Tensor, ints
from onnx2jax.frontends.tf.ops.windows import Layout, padding_pairs
from onnx2jax.frontends.tf.registry import op
from onnx2jax.numerics.conv import conv, conv_transpose

Ints = tuple[int, ...]


def _convolve(
    x: Array, w: Array, strides: Ints, padding: str, explicit: Ints, dilations: Ints, layout: Layout
) -> Array:
    x, steps, rates = layout.to_last(x), layout.spatial(strides), layout.spatial(dilations)
    widths = padding_pairs(padding, x.shape[1:-1], w.shape[:-2], steps, rates, explicit, layout)
    groups = _groups(x.shape[-1], w)
    return layout.from_last(
        conv(x, w, strides=steps, padding=widths, dilations=rates, groups=groups)
    )


def _convolve_transposed(
    shape: Ints,
    w: Array,
    x: Array,
    strides: Ints,
    padding: str,
    explicit: Ints,
    dilations: Ints,
    layout: Layout,
) -> Array:
    """The transpose of the convolution that takes an input of `shape` to the shape of `x`."""
    x, steps, rates = layout.to_last(x), layout.spatial(strides), layout.spatial(dilations)
    only_spatial = len(shape) == x.ndim - 2
    *sizes, channels = (*shape, w.shape[-2]) if only_spatial else layout.ordered(shape)[1:]
    widths = padding_pairs(padding, sizes, w.shape[:-2], steps, rates, explicit, layout)
    crops = []
    for axis, (low, high) in enumerate(widths):
        full = (x.shape[1 + axis] - 1) * steps[axis] + (w.shape[axis] - 1) * rates[axis] + 1
        unused = low + sizes[axis] + high - full
        if isinstance(unused, int) and not 0 <= unused < steps[axis]:
            raise ValueError(f"no convolution leads from the shape {list(shape)} to that input")
        crops.append((low, high - unused))
    groups = _groups(channels, w)
    y = conv_transpose(x, w, strides=steps, padding=crops, dilations=rates, groups=groups)
    return layout.from_last(y)


def _groups(channels: int, w: Array) -> int:
    if channels % w.shape[-2]:
        raise ValueError(f"a filter for {w.shape[-2]} channels does not fit {channels}")
    return channels // w.shape[-2]


def _as_grouped(w: Array) -> Array:
    """A depthwise filter [H, W, channels, multiplier], with one group for each channel."""
    return w.reshape(*w.shape[:2], 1, w.shape[2] * w.shape[3])


def _convolution(default_format: str, prepare: Callable[[Array], Array]) -> Callable[..., Array]:
    undilated = (1,) * len(default_format)

    def rule(
        x: Array,
        w: Array,
        *,
        strides: Ints,
        padding: str,
        explicit_paddings: Ints = (),
        data_format: str = default_format,
        dilations: Ints = undilated,
    ) -> Array:
        layout = Layout(data_format)
        return _convolve(x, prepare(w), strides, padding, explicit_paddings, dilations, layout)

    return rule


def _transposed(default_format: str, prepare: Callable[[Array], Array]) -> Callable[..., Array]:
    undilated = (1,) * len(default_format)

    def rule(
        shape: Tensor,
        w: Array,
        x: Array,
        *,
        strides: Ints,
        padding: str,
        explicit_paddings: Ints = (),
        data_format: str = default_format,
        dilations: Ints = undilated,
    ) -> Array:
        settings = strides, padding, explicit_paddings, dilations, Layout(data_format)
        return _convolve_transposed(ints(shape), prepare(w), x, *settings)

    return rule


op("Conv2D", product=True)(_convolution("NHWC", jnp.asarray))
op("Conv3D", product=True)(_convolution("NDHWC", jnp.asarray))
op("DepthwiseConv2dNative", product=True)(_convolution("NHWC", _as_grouped))

_backprop = partial(op, static=["shape"], product=True)
_backprop("Conv2DBackpropInput")(_transposed("NHWC", jnp.asarray))
_backprop("Conv3DBackpropInputV2")(_transposed("NDHWC", jnp.asarray))
_backprop("DepthwiseConv2dNativeBackpropInput")(_transposed("NHWC", _as_grouped))


@op("Conv", product=True)
def conv_any_rank(
    x: Array,
    w: Array,
    *,
    strides: Ints,
    padding: str,
    explicit_paddings: Ints = (),
    data_format: str = "CHANNELS_LAST",
    dilations: Ints = (),
    batch_dims: int = 1,
) -> Array:
    """The filter's shape tells the number of groups."""
    batch = x.shape[:batch_dims]
    x = x.reshape(math.prod(batch), *x.shape[batch_dims:])
    dilations = dilations or (1,) * x.ndim
    y = _convolve(x, w, strides, padding, explicit_paddings, dilations, Layout(data_format))
    return y.reshape(*batch, *y.shape[1:])


@op("BiasAdd", "BiasAddV1", learnt=["bias"])
def bias_add(x: Array, bias: Array, *, data_format: str = "NHWC") -> Array:
    if x.shape[Layout(data_format).channel_axis] != len(bias):
        raise ValueError("the bias must have one entry for each channel")
    return x + bias.reshape(-1, *[1] * (x.ndim - 2 if data_format == "NCHW" else 0))
