"""The scales inside an LSTM whose activations are integers."""

import numpy as np

from onnx2jax.errors import ModelError
from onnx2jax.frontends.tflite import quantized
from onnx2jax.frontends.tflite.ops.recurrent import GATE, Inner
from onnx2jax.frontends.tflite.schema import Operator, Quantization
from onnx2jax.frontends.tflite.scope import Scope

# Positions among the operator's inputs. The first three have one entry for each gate.
_WEIGHTS, _BIASES, _NORMS = 1, 12, 20
_PROJECTION, _PROJECTION_BIAS, _STATE = 16, 17, 18
_NORMALISED = Quantization(np.array([2**-10], np.float32), np.zeros(1, np.int64), 0)


def biases(scope: Scope, operator: Operator) -> dict[int, Quantization]:
    """The scale of each bias, by its position: that of its integer sum, whatever it declares."""
    found = {i: scope.quantization(index) for i, index in enumerate(operator.inputs)}
    if not found.get(0):
        return {}
    factors = {_PROJECTION_BIAS: (scope.quantization(_hidden(operator)), found[_PROJECTION])}
    for gate in range(4):
        norm = found.get(_NORMS + gate)
        factors[_BIASES + gate] = (
            (_NORMALISED, norm) if norm else (found[0], found[_WEIGHTS + gate])
        )
    return {at: quantized.of_bias(x, w) for at, (x, w) in factors.items() if x and w}


def inner_storage(scope: Scope, operator: Operator) -> Inner:
    if len(operator.intermediates) not in (0, 5):
        raise ModelError(
            "an integer LSTM with 8-bit gates is not supported. Quantise it with 16-bit gates, as "
            "TensorFlow's converter does"
        )
    is_normalised = any(index != -1 for index in operator.inputs[_NORMS:])
    sums = [GATE] * 4
    for gate, index in enumerate(operator.intermediates[:4] if is_normalised else ()):
        if found := scope.quantization(index):
            sums[gate] = GATE | {"scale": found.scale[0].item()}
    hidden, result = scope.storage(_hidden(operator)), scope.storage(operator.outputs[0])
    if not (hidden and result and scope.storage(operator.inputs[_STATE])):
        raise ValueError("its result has no scale")
    if operator.inputs[_PROJECTION] != -1:  # LiteRT then saturates with the zero point negated.
        hidden["zero_point"] *= -1
    return Inner(tuple(sums), hidden, result)


def _hidden(operator: Operator) -> int:
    """The tensor with the scale of the result before its projection."""
    return operator.intermediates[4] if operator.intermediates else operator.inputs[_STATE]
