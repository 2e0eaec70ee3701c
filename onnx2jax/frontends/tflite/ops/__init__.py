"""The rules for TFLite's operators, one file for each family. Importing a file registers them."""

from onnx2jax.frontends.tflite.ops import (  # noqa: F401
    activations,
    arithmetic,
    control,
    convolution,
    indexing,
    products,
    quantization,
    random,
    recurrent,
    reductions,
    shapes,
    spatial,
)
