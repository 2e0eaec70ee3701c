"""ONNX and TensorFlow models as ordinary JAX functions."""

from onnx2jax.conversion import convert
from onnx2jax.errors import Onnx2JaxError
from onnx2jax.model import Model

__all__ = ["Model", "Onnx2JaxError", "convert"]
