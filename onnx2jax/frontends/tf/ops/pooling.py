"""Pooling, and other operators on sliding windows."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from onnx2jax.frontends.shared.dtypes import INT64
from onnx2jax.frontends.shared.windows import named_padding
from onnx2jax.frontends.tf.ops.windows import Layout, padding_pairs, patches
from onnx2jax.frontends.tf.registry import op
from onnx2jax.graph.static import Tensor, ints
from onnx2jax.numerics.spatial.pool import argmax_pool, average_pool, lowest, max_pool

Ints = tuple[int, ...]
NHWC = Layout("NHWC")


def _pooling(pool: Callable[..., Array], default_format: str) -> Callable[..., Array]:
    def rule(
        x: Array,
        *,
        ksize: Ints,
        strides: Ints,
        padding: str,
        explicit_paddings: Ints = (),
        data_format: str = default_format,
    ) -> Array:
        layout = Layout(data_format)
        x = layout.to_last(x)
        if layout.ordered(ksize)[-1] != 1:  # Pooling over channels makes them a spatial axis.
            window, steps = (*layout.ordered(ksize), 1), (*layout.ordered(strides), 1)
            y = rule(x[..., None], ksize=window, strides=steps, padding=padding)
            return layout.from_last(y[..., 0])
        window, steps, ones = layout.spatial(ksize), layout.spatial(strides), (1,) * (x.ndim - 2)
        sizes = x.shape[1:-1]
        widths = padding_pairs(padding, sizes, window, steps, ones, explicit_paddings, layout)
        return layout.from_last(pool(x, window, strides=steps, padding=widths, dilations=ones))

    return rule


max_pool_2d = op("MaxPool")(_pooling(max_pool, "NHWC"))
op("MaxPool3D")(_pooling(max_pool, "NDHWC"))
op("AvgPool")(_pooling(average_pool, "NHWC"))
op("AvgPool3D")(_pooling(average_pool, "NDHWC"))


@op("MaxPoolV2", static=["ksize", "strides"])
def max_pool_v2(
    x: Array, ksize: Tensor, strides: Tensor, *, padding: str, data_format: str = "NHWC"
) -> Array:
    return max_pool_2d(
        x, ksize=ints(ksize), strides=ints(strides), padding=padding, data_format=data_format
    )


@op("MaxPoolWithArgmax")
def max_pool_with_argmax(
    x: Array,
    *,
    ksize: Ints,
    strides: Ints,
    padding: str,
    Targmax: np.dtype = INT64,
    include_batch_in_index: bool = False,
) -> tuple[Array, Array]:
    window, steps = NHWC.spatial(ksize), NHWC.spatial(strides)
    widths = named_padding(padding, x.shape[1:3], window, steps, (1, 1))
    shape = x.shape if include_batch_in_index else (1, *x.shape[1:])
    places = jnp.arange(math.prod(shape), dtype=Targmax).reshape(shape)
    places = jnp.broadcast_to(places, x.shape)
    best = argmax_pool(x, places, window, strides=steps, padding=widths, dilations=(1, 1))
    return max_pool_2d(x, ksize=ksize, strides=strides, padding=padding), best


@op("Dilation2D", learnt=["w"])
def dilation(x: Array, w: Array, *, strides: Ints, rates: Ints, padding: str) -> Array:
    window = w.shape[:2], NHWC.spatial(strides), NHWC.spatial(rates), padding
    inside = patches(jnp.ones_like(x[:1, :, :, :1], bool), *window, False)
    sums = jnp.where(inside, patches(x, *window, 0) + w.reshape(-1, w.shape[2]), lowest(x.dtype))
    # Unlike `max`, this gives the whole gradient to one entry of a tie, as TensorFlow does.
    return jnp.take_along_axis(sums, jnp.argmax(sums, 3, keepdims=True), 3)[:, :, :, 0]


@op("ExtractImagePatches")
def extract_image_patches(
    x: Array, *, ksizes: Ints, strides: Ints, rates: Ints, padding: str
) -> Array:
    y = patches(x, NHWC.spatial(ksizes), NHWC.spatial(strides), NHWC.spatial(rates), padding, 0)
    return y.reshape(*y.shape[:3], y.shape[3] * y.shape[4])
