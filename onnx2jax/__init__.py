"""ONNX, TensorFlow and TFLite models as ordinary JAX functions."""

from onnx2jax.conversion import convert
from onnx2jax.core.padded import Padded
from onnx2jax.decoder import Decoder
from onnx2jax.errors import Onnx2JaxError
from onnx2jax.model import Model
from onnx2jax.tools.checking import check

__all__ = ["Decoder", "Model", "Onnx2JaxError", "Padded", "check", "convert"]
