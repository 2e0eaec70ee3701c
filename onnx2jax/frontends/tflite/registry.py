"""The rules for TFLite's operators."""

from onnx2jax.core.registry import Registry

DOMAIN = "tflite"

op = Registry()
custom = Registry()
