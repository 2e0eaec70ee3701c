"""What the quantisation of its tensors means for an operator."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnx2jax.errors import ModelError
from onnx2jax.frontends.tflite.schema import Operator, Quantization, Tensor
from onnx2jax.frontends.tflite.tensors import BITS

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

MAX_UNPACKED = 2**18
"""An 8-bit matrix with no more entries than this is held as floats, which multiply sooner."""


def parameters(tensor: Tensor) -> Quantization | None:
    """An integer tensor's checked quantisation. What a float tensor declares is ignored."""
    found = tensor.quantization
    if found is None or not ("INT" in tensor.type or "FLOAT8" in tensor.type):
        return None
    if found.unsupported or "FLOAT8" in tensor.type:
        raise ModelError(
            f"the tensor '{tensor.name}' has {found.unsupported or 'scales for 8-bit floats'}, "
            f"which is not supported. Quantise the model to integers, by channel or by block"
        )
    if not found.blocks and len(found.zero_point) not in (1, len(found.scale)):
        raise ModelError(f"the tensor '{tensor.name}' lacks a zero point for each of its scales")
    return found


def attributes(found: Quantization) -> dict[str, Any]:
    """A quantisation as the attributes of QUANTIZE and DEQUANTIZE nodes."""
    if found.blocks:
        raise ModelError("a computed tensor has scales by block, which only weights may have")

    def compact(x: np.ndarray) -> Any:
        return x[0].item() if (x == x[0]).all() else x

    scale, zero_point = compact(found.scale), compact(found.zero_point)
    return {"scale": scale, "zero_point": zero_point, "quantized_dimension": found.axis}


def of_bias(x: Quantization, weights: Quantization) -> Quantization:
    """The quantisation of a bias: that of the integer sums, whatever the bias declares."""
    with np.errstate(all="ignore"):
        return Quantization(x.scale[0] * weights.scale, np.zeros(1, np.int64), 0)


def of_codes(found: Quantization, tensor: Tensor, is_hybrid: bool) -> dict[str, Any]:
    """A DEQUANTIZE's attributes. Beside float activations, weights are signed and symmetric."""
    if found.blocks:
        ones = (1,) * (len(tensor.shape) - len(found.blocks.shape))
        return {"block_shape": ones + found.blocks.shape}
    signed = {"signed": True} if tensor.type == "UINT8" else {}
    return attributes(found) | ({"zero_point": 0, **signed} if is_hybrid else {})


def packing(tensor: Tensor, how: Mapping[str, Any]) -> dict[str, Any] | None:
    """The further attributes with which a constant stays packed, or `None` to hold it as floats."""
    size, rank, block = math.prod(tensor.shape), len(tensor.shape), how.get("block_shape")
    is_large_matrix = tensor.type in ("INT8", "UINT8") and rank == 2 and size > MAX_UNPACKED
    if not (is_large_matrix or (tensor.type in BITS and rank > 1)) or tensor.sparsity:
        return None
    scales, zero_points = (np.size(how.get(name, 0)) for name in ("scale", "zero_point"))
    axis = how["quantized_dimension"] if scales > 1 else 0
    if not (size and 0 <= axis < rank) or zero_points > scales:
        return None
    if block and (set(block[:-1]) != {1} or block[-1] < 1 or tensor.shape[-1] % block[-1]):
        return None
    length = block[-1] if block else size // tensor.shape[axis]
    return {"shape": tensor.shape, "axis": axis, "block_size": length}


def input_rounding(operator: Operator, tensors: Sequence[Tensor]) -> dict[str, Any]:
    """How LiteRT quantises, at each call, the float input of a product with integer weights."""
    weights, options = tensors[operator.inputs[1]], operator.options
    assert weights.quantization
    is_symmetric = not options.get("asymmetric_quantize_inputs")
    if operator.op == "FULLY_CONNECTED":
        outputs, depth = weights.shape
        # Two kernels ignore the option: for a mere block size, and for larger 4-bit matrices.
        if blocks := weights.quantization.blocks:
            is_symmetric &= len(blocks.shape) > 1
        else:
            is_symmetric |= weights.type == "INT4" and outputs >= 4 and depth >= 32
        return {"symmetric": is_symmetric, "axes": (-1,), "depth": depth}
    if operator.op == "BATCH_MATMUL":
        return {"symmetric": is_symmetric, "axes": (-2 if options.get("adj_x") else -1,)}
    if operator.op == "CONV_2D" and len(set(weights.quantization.scale.tolist())) == 1:
        return {"symmetric": True, "axes": (1, 2, 3), "group": weights.shape[-1]}
    return {"symmetric": False, "axes": (1, 2, 3)}
