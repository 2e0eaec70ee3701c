"""The rules for TFLite's operators."""

from onnx2jax.graph.registry import Registry

DOMAIN = "tflite"

op = Registry()
custom = Registry()
