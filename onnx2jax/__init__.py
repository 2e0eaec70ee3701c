"""ONNX and TensorFlow models as ordinary JAX functions."""

from onnx2jax.conversion import convert
from onnx2jax.errors import Onnx2JaxError
from onnx2jax.model import Model
from onnx2jax.tools.checking import check

__all__ = ["Model", "Onnx2JaxError", "check", "convert"]
