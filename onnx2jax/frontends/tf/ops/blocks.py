"""Operators that trade space for depth or for batch entries."""

from jax import Array

from onnx2jax.frontends.shared.shapes import pairs
from onnx2jax.frontends.tf.ops.windows import Layout
from onnx2jax.frontends.tf.registry import op
from onnx2jax.graph.static import Tensor, ints
from onnx2jax.numerics.spatial import blocks


@op("SpaceToDepth")
def space_to_depth(x: Array, *, block_size: int, data_format: str = "NHWC") -> Array:
    layout = Layout(data_format)
    return layout.from_last(blocks.space_to_depth(layout.to_last(x), block_size))


@op("DepthToSpace")
def depth_to_space(x: Array, *, block_size: int, data_format: str = "NHWC") -> Array:
    layout = Layout(data_format)
    return layout.from_last(blocks.depth_to_space(layout.to_last(x), block_size))


@op("SpaceToBatchND", static=["block_shape", "paddings"])
def space_to_batch(x: Array, block_shape: Tensor, paddings: Tensor) -> Array:
    return blocks.space_to_batch(x, ints(block_shape), pairs(paddings))


@op("BatchToSpaceND", static=["block_shape", "crops"])
def batch_to_space(x: Array, block_shape: Tensor, crops: Tensor) -> Array:
    return blocks.batch_to_space(x, ints(block_shape), pairs(crops))
