"""Pooling, and the operators that trade space for depth."""

from collections.abc import Callable
from typing import Any

from jax import Array

from onnx2jax.frontends.shared.windows import named_padding
from onnx2jax.frontends.tflite.registry import op
from onnx2jax.numerics.normalization import root
from onnx2jax.numerics.spatial import blocks
from onnx2jax.numerics.spatial.pool import average_pool, max_pool


def _pooling(pool: Callable[..., Array]) -> Callable[..., Array]:
    def rule(
        x: Array,
        *,
        padding: str,
        filter_height: int,
        filter_width: int,
        stride_h: int,
        stride_w: int,
    ) -> Array:
        window, strides = (filter_height, filter_width), (stride_h, stride_w)
        widths = named_padding(padding, x.shape[1:3], window, strides, (1, 1))
        return pool(x, window, strides=strides, padding=widths, dilations=(1, 1))

    return rule


def _l2_pool(x: Array, *window: Any, **how: Any) -> Array:
    return root(average_pool(x * x, *window, **how), 2)


op("MAX_POOL_2D")(_pooling(max_pool))
op("AVERAGE_POOL_2D")(_pooling(average_pool))
op("L2_POOL_2D")(_pooling(_l2_pool))
op("SPACE_TO_DEPTH")(lambda x, *, block_size: blocks.space_to_depth(x, block_size))
op("DEPTH_TO_SPACE")(lambda x, *, block_size: blocks.depth_to_space(x, block_size))
