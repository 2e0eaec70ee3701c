"""Keras networks in each form that TensorFlow's converter gives them."""

import jax
import numpy as np
import pytest

import onnx2jax
from benchmarks.tflite_files import MODES, NETWORKS, keras_file, litert
from onnx2jax.tools.distance import relative_error
from tests.helpers.tflite_files import assert_nodes_match


def speed(name, mode):
    is_large = name == "MobileNetV2" or (name, mode) == ("LSTM", "int8")
    return pytest.mark.slow if is_large else pytest.mark.long


@pytest.mark.optimised(worthwhile=False)
@pytest.mark.parametrize(
    ("name", "mode"), [pytest.param(n, m, marks=speed(n, m)) for n in NETWORKS for m in MODES]
)
def test_matches_litert(name, mode):
    data, x = keras_file(name, mode)
    model = onnx2jax.convert(data)
    if mode.startswith("float"):
        got = jax.jit(lambda model, x: model(x))(model, x)
        assert relative_error([got], litert(data)(x)) < 1e-4
    else:
        assert any(w.dtype == np.int8 for w in model.buffers.values())
        assert (np.int8 in assert_nodes_match(data, x)) == (mode == "int8")
