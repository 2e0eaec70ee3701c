"""The registries of rules for TFLite's builtin and custom operators."""

from onnx2jax.frontends.shared.registry import TFLITE
from onnx2jax.graph.registry import Registry

DOMAIN = "tflite"

op = TFLITE
custom = Registry()
