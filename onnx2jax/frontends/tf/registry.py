"""The registry of rules for TensorFlow's operators."""

from onnx2jax.graph.registry import Registry

op = Registry()
