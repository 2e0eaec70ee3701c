"""ONNX, TensorFlow and TFLite models as ordinary JAX functions."""

from onnx2jax import conversion  # noqa: F401  (It makes a `Model` picklable.)
from onnx2jax.decoding.decoder import Decoder
from onnx2jax.errors import Onnx2JaxError
from onnx2jax.model.convert import convert
from onnx2jax.model.model import Model
from onnx2jax.sizes.padded import Padded
from onnx2jax.tools.comparison import check

__all__ = ["Decoder", "Model", "Onnx2JaxError", "Padded", "check", "convert"]
