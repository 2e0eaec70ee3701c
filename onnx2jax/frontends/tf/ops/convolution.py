"""Convolutions and their transposes."""

import math
from collections.abc import Callable
from typing import Any

from jax import Array

from onnx2jax.frontends.shared.registry import with_attributes_of
from onnx2jax.frontends.shared.windows import grouped
from onnx2jax.frontends.tf.ops.windows import Layout, padding_pairs
from onnx2jax.frontends.tf.registry import op
from onnx2jax.graph.static import Tensor, ints
from onnx2jax.numerics.preparation import preparation
from onnx2jax.numerics.spatial.conv import Filter, convolve

Ints = tuple[int, ...]


def _convolve(x: Array, filter: Filter, padding: str, explicit: Ints, layout: Layout) -> Array:
    x, (w, steps, rates) = layout.to_last(x), (filter.weights, filter.strides, filter.dilations)
    widths = padding_pairs(padding, x.shape[1:-1], w.shape[:-2], steps, rates, explicit, layout)
    return layout.from_last(convolve(x, grouped(filter, x.shape[-1]), widths))


def _convolve_transposed(
    shape: Ints, filter: Filter, x: Array, padding: str, explicit: Ints, layout: Layout
) -> Array:
    """The transpose of the convolution that takes an input of `shape` to the shape of `x`."""
    x, (w, steps, rates) = layout.to_last(x), (filter.weights, filter.strides, filter.dilations)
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
    return layout.from_last(convolve(x, grouped(filter, channels), crops))


def _register(name: str, transposed_name: str, default_format: str, depthwise: bool) -> None:
    undilated = (1,) * len(default_format)

    def filter_maker(transposed: bool) -> Callable[..., Filter]:
        @preparation
        def make(
            w: Array,
            *,
            strides: Ints,
            data_format: str = default_format,
            dilations: Ints = undilated,
        ) -> Filter:
            layout, groups = Layout(data_format), w.shape[2] if depthwise else 1
            # A depthwise filter is [H, W, channels, multiplier], with one group for each channel.
            w = w.reshape(*w.shape[:2], 1, w.shape[2] * w.shape[3]) if depthwise else w
            rates = layout.spatial(dilations)
            return Filter(w, layout.spatial(strides), rates, groups, transposed)

        return make

    as_filter, as_transposed = filter_maker(False), filter_maker(True)

    @op(name, product=True, prepare={"w": as_filter})
    @with_attributes_of(as_filter)
    def forward(
        x: Array, w: Array, *, padding: str, explicit_paddings: Ints = (), **how: Any
    ) -> Array:
        layout = Layout(how.get("data_format", default_format))
        return _convolve(x, as_filter(w, **how), padding, explicit_paddings, layout)

    @op(transposed_name, static=["shape"], product=True, prepare={"w": as_transposed})
    @with_attributes_of(as_transposed)
    def backward(
        shape: Tensor, w: Array, x: Array, *, padding: str, explicit_paddings: Ints = (), **how: Any
    ) -> Array:
        filter, layout = as_transposed(w, **how), Layout(how.get("data_format", default_format))
        return _convolve_transposed(ints(shape), filter, x, padding, explicit_paddings, layout)


_register("Conv2D", "Conv2DBackpropInput", "NHWC", depthwise=False)
_register("Conv3D", "Conv3DBackpropInputV2", "NDHWC", depthwise=False)
_register("DepthwiseConv2dNative", "DepthwiseConv2dNativeBackpropInput", "NHWC", depthwise=True)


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
    """A convolution of any rank. The filter's shape tells the number of groups."""
    batch = x.shape[:batch_dims]
    x = x.reshape(math.prod(batch), *x.shape[batch_dims:])
    layout = Layout(data_format)
    filter = Filter(w, layout.spatial(strides), layout.spatial(dilations or (1,) * x.ndim), 1)
    y = _convolve(x, filter, padding, explicit_paddings, layout)
    return y.reshape(*batch, *y.shape[1:])


@op("BiasAdd", "BiasAddV1", learnt=["bias"])
def bias_add(x: Array, bias: Array, *, data_format: str = "NHWC") -> Array:
    if x.shape[Layout(data_format).channel_axis] != len(bias):
        raise ValueError("the bias must have one entry for each channel")
    return x + bias.reshape(-1, *[1] * (x.ndim - 2 if data_format == "NCHW" else 0))
