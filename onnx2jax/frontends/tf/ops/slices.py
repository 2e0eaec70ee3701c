"""Slices and padding."""

from onnx2jax.frontends.shared.shapes import mirror_pad, pad
from onnx2jax.frontends.shared.slices import slice_
from onnx2jax.frontends.tf.registry import op

op("Slice", static=["size"], maybe_static=["begin"], folds=True)(slice_)
op("Pad", "PadV2", static=["paddings"], folds=True)(pad)
op("MirrorPad", static=["paddings"])(mirror_pad)
