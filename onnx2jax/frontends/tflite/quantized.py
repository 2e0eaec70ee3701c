"""What the quantisation of its tensors means for an operator."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx2jax.errors import ModelError
from onnx2jax.frontends.tflite.schema import Operator, Quantization, Tensor

PRODUCTS = {
    "BATCH_MATMUL": (0, 1, None),
    "CONV_2D": (0, 1, 2),
    "DEPTHWISE_CONV_2D": (0, 1, 2),
    "FULLY_CONNECTED": (0, 1, 2),
    "TRANSPOSE_CONV": (2, 1, 3),
}
"""For each product, the positions of its input, its weights and its bias."""

LSTMS = ("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM")
HYBRIDS = (*PRODUCTS, *LSTMS, "EMBEDDING_LOOKUP", "RNN", "SVDF", "UNIDIRECTIONAL_SEQUENCE_RNN")
"""The operators that may have integer weights beside float activations."""


def parameters(tensor: Tensor) -> Quantization | None:
    """An integer tensor's checked quantisation. What a float tensor declares is ignored."""
    found = tensor.quantization
    if found is None or "INT" not in tensor.type:
        return None
    if found.has_details:
        raise ModelError(
            f"the tensor '{tensor.name}' is quantised in blocks or in a custom way, which is not "
            f"supported. Quantise the model by channel"
        )
    if len(found.zero_point) not in (1, len(found.scale)):
        raise ModelError(f"the tensor '{tensor.name}' lacks a zero point for each of its scales")
    return found


def attributes(found: Quantization) -> dict[str, Any]:
    """A quantisation as the attributes of QUANTIZE and DEQUANTIZE nodes."""

    def compact(x: np.ndarray) -> Any:
        return x[0].item() if (x == x[0]).all() else x

    scale, zero_point = compact(found.scale), compact(found.zero_point)
    return {"scale": scale, "zero_point": zero_point, "quantized_dimension": found.axis}


def of_bias(x: Quantization, weights: Quantization) -> Quantization:
    """The quantisation of a bias: that of the integer sums, whatever the bias declares."""
    with np.errstate(all="ignore"):
        return Quantization(x.scale[0] * weights.scale, np.zeros(1, np.int64), 0, False)


def of_hybrid(weights: Quantization, tensor: Tensor) -> dict[str, Any]:
    """The attributes that dequantise weights beside float activations: signed, and symmetric."""
    return (
        attributes(weights)
        | {"zero_point": 0}
        | ({"signed": True} if tensor.type == "UINT8" else {})
    )


def input_rounding(operator: Operator, tensors: Sequence[Tensor]) -> dict[str, Any]:
    """How LiteRT quantises, at each call, the float input of a product with integer weights."""
    weights, options = tensors[operator.inputs[1]], operator.options
    is_symmetric = not options.get("asymmetric_quantize_inputs")
    if operator.op == "FULLY_CONNECTED":
        outputs, depth = weights.shape
        # The kernel for 4-bit matrices of this size and more ignores the option.
        is_symmetric |= weights.type == "INT4" and outputs >= 4 and depth >= 32
        return {"symmetric": is_symmetric, "axes": (-1,), "depth": depth}
    if operator.op == "BATCH_MATMUL":
        return {"symmetric": is_symmetric, "axes": (-2 if options.get("adj_x") else -1,)}
    assert weights.quantization
    if operator.op == "CONV_2D" and len(set(weights.quantization.scale.tolist())) == 1:
        return {"symmetric": True, "axes": (1, 2, 3), "group": weights.shape[-1]}
    return {"symmetric": False, "axes": (1, 2, 3)}
