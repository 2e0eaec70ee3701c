"""The registry of rules for TensorFlow's operators."""

from onnx2jax.frontends.shared.registry import TENSORFLOW

op = TENSORFLOW
