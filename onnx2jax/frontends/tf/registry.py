"""The rules for TensorFlow's operators."""

from onnx2jax.core.registry import Registry

op = Registry()
