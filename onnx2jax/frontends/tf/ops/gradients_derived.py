"""The gradient kernels that JAX derives from the rules of their operators."""

import inspect
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from onnx2jax.frontends.shared.shapes import mirror_pad, pairs
from onnx2jax.frontends.tf.ops import (  # noqa: F401  Importing the rules registers them.
    convolution,
    images,
    normalization,
    pooling,
    quantization,
)
from onnx2jax.frontends.tf.ops.windows import Layout
from onnx2jax.frontends.tf.registry import op
from onnx2jax.graph.static import Tensor, from_dims, ints
from onnx2jax.jax_support.faults import report, watched
from onnx2jax.numerics.normalization import batch_norm, moments

Forward = Callable[..., Any]


def _derived(*names: str, **facts: Any) -> Callable[[Callable[..., Any]], Any]:
    """Registers `kernel(forward, *inputs)`. For MaxPoolGradV2, `forward` is MaxPoolV2's rule."""

    def register(kernel: Callable[..., Any], name: str, forward: Forward) -> None:
        def rule(*inputs: Any, **attributes: Any) -> Any:
            return kernel(partial(forward, **attributes), *inputs)

        _, *inputs = inspect.signature(kernel).parameters.values()
        named = inspect.signature(forward).parameters.values()
        # The type of the places that a kernel takes follows from that input.
        attributes = (p for p in named if p.kind is p.KEYWORD_ONLY and p.name != "Targmax")
        rule.__signature__ = inspect.Signature([*inputs, *attributes])  # type: ignore[attr-defined]
        op(name, **facts)(rule)

    def decorate(kernel: Callable[..., Any]) -> Callable[..., Any]:
        for name in names:
            rule = op.find(re.sub("Gradient|Grad|Backprop.*", "", name))
            assert rule is not None
            register(kernel, name, rule.function)
        return kernel

    return decorate


def _pulled(function: Forward, dy: Array, *xs: Array) -> Any:
    """The gradient for the one argument, or a tuple of them for several."""
    y, pull, found = jax.vjp(watched(function), *xs, has_aux=True)
    report(found)
    dxs = pull(dy.astype(y.dtype))
    return dxs if len(xs) > 1 else dxs[0]


def _transposed(linear: Forward, dy: Array, shape: Any, dtype: Any = None) -> Array:
    return _pulled(linear, dy, jnp.zeros(ints(shape), dtype or dy.dtype))


@_derived(
    "Conv2DBackpropFilter",
    "Conv3DBackpropFilterV2",
    "DepthwiseConv2dNativeBackpropFilter",
    static=["shape"],
    product=True,
)
def filter_grad(convolve: Forward, x: Array, shape: Tensor, dy: Array) -> Array:
    return _transposed(partial(convolve, x), dy, shape)


@_derived("Dilation2DBackpropInput")
def dilation_input_grad(dilate: Forward, x: Array, w: Array, dy: Array) -> Array:
    return _pulled(dilate, dy, x, w)[0]


@_derived("Dilation2DBackpropFilter")
def dilation_filter_grad(dilate: Forward, x: Array, w: Array, dy: Array) -> Array:
    return _pulled(dilate, dy, x, w)[1]


@_derived("AvgPoolGrad", "AvgPool3DGrad", static=["shape"])
def average_pool_grad(pool: Forward, shape: Tensor, dy: Array) -> Array:
    return _transposed(pool, dy, shape)


@_derived("MaxPoolGrad", "MaxPool3DGrad", "MaxPoolGradV2", static=["window"])
def max_pool_grad(pool: Forward, x: Array, y: Array, dy: Array, *window: Tensor) -> Array:
    return _pulled(lambda x: pool(x, *window), dy, x)


@_derived("MaxPoolGradGrad", "MaxPool3DGradGrad", "MaxPoolGradGradV2", static=["window"])
def max_pool_tangent(pool: Forward, x: Array, y: Array, dx: Array, *window: Tensor) -> Array:
    return jax.jvp(lambda x: pool(x, *window), [x], [dx])[1]


@_derived("MaxPoolGradWithArgmax")
def argmax_pool_grad(pool: Forward, x: Array, dy: Array, places: Array) -> Array:
    return _pulled(lambda x: pool(x)[0], dy, x)


@_derived("MaxPoolGradGradWithArgmax")
def argmax_pool_tangent(pool: Forward, x: Array, dx: Array, places: Array) -> Array:
    return jax.jvp(lambda x: pool(x)[0], [x], [dx])[1]


@_derived("LRNGrad")
def lrn_grad(normalise: Forward, dy: Array, x: Array, y: Array) -> Array:
    return _pulled(normalise, dy, x)


@op("FusedBatchNormGrad", "FusedBatchNormGradV2", "FusedBatchNormGradV3", buffers=["statistics"])
def batch_norm_grad(
    dy: Array,
    x: Array,
    scale: Array,
    *statistics: Array,
    epsilon: float = 1e-4,
    data_format: str = "NHWC",
    is_training: bool = True,
) -> tuple[Array, ...]:
    """A batch norm's gradients. In training it finds the statistics anew, for their slopes."""
    layout, spare = Layout(data_format), jnp.zeros(0, scale.dtype)

    def normalise(x: Array, scale: Array, offset: Array) -> Array:
        x = layout.to_last(x)
        fixed = jax.lax.stop_gradient(statistics[:2])
        mean, variance = moments(x, range(x.ndim - 1)) if is_training else fixed
        return layout.from_last(batch_norm(x, scale, offset, mean, variance, epsilon))

    return *_pulled(normalise, dy, x, scale, jnp.zeros_like(scale)), spare, spare


@_derived("ResizeBilinearGrad", "ResizeBicubicGrad", "ScaleAndTranslateGrad", buffers=["warp"])
def resize_grad(resize: Forward, dy: Array, x: Array, *warp: Array) -> Array:
    return _transposed(lambda x: resize(x, from_dims(dy.shape[1:3]), *warp), dy, x.shape, x.dtype)


@_derived("ResizeNearestNeighborGrad", static=["size"])
def nearest_grad(resize: Forward, dy: Array, size: Tensor) -> Array:
    return resize_grad(resize, dy, jnp.zeros((dy.shape[0], *ints(size), dy.shape[3]), dy.dtype))


@op("CropAndResizeGradImage", static=["shape"])
def crop_image_grad(
    dy: Array, boxes: Array, sources: Array, shape: Tensor, *, T: np.dtype, method: str = "bilinear"
) -> Array:
    crop = partial(images.crop_and_resize, size=from_dims(dy.shape[1:3]), method=method)
    return _transposed(lambda x: crop(x, boxes, sources), dy, shape).astype(T)


@op("CropAndResizeGradBoxes")
def crop_boxes_grad(
    dy: Array, x: Array, boxes: Array, sources: Array, *, method: str = "bilinear"
) -> Array:
    crop = partial(images.crop_and_resize, size=from_dims(dy.shape[1:3]), method=method)
    return _pulled(lambda boxes: crop(x, boxes, sources), dy, boxes)


@op("MirrorPadGrad", static=["paddings"])
def mirror_pad_grad(dy: Array, paddings: Tensor, *, mode: str) -> Array:
    shape = [n - low - high for n, (low, high) in zip(dy.shape, pairs(paddings), strict=True)]
    return _transposed(partial(mirror_pad, paddings=paddings, mode=mode), dy, shape)


@_derived(
    "FakeQuantWithMinMaxArgsGradient",
    "FakeQuantWithMinMaxVarsGradient",
    "FakeQuantWithMinMaxVarsPerChannelGradient",
    buffers=["ends"],
)
def fake_quantize_grad(quantize: Forward, dy: Array, x: Array, *ends: Array) -> Any:
    return _pulled(quantize, dy, x, *ends)
