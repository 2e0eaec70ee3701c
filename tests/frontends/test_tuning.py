"""Adapters, taps, `remat=` and float64 on the formats that TensorFlow writes."""

import pickle

import jax
import numpy as np
import pytest
import tensorflow as tf

import onnx2jax
from benchmarks.tflite_files import litert
from tests.helpers.onnx_models import assert_close, normal
from tests.helpers.tflite_files import from_function

X, W1, W2 = normal(2, 3, 40), normal(40, 32) / 6, normal(36, 32) / 6


def network(x, w1=W1, w2=W2):
    return tf.matmul(tf.nn.relu(tf.matmul(x, w1)), w2, transpose_b=True)


def source_of(kind):
    if kind == "function":
        return tf.function(lambda x: network(x)).get_concrete_function(tf.TensorSpec(X.shape))
    return from_function(lambda x: network(x), X, mode=kind)


def tuned(model):
    """The adapted model, and what its adapters add to each matrix as [inputs, outputs]."""
    adapted = model.with_lora(model.find("*").weights, rank=2)
    params = {name: normal(*x.shape) / 4 for name, x in adapted.params.items()}
    a1, b1, a2, b2 = params.values()
    return adapted.with_params(params), (b1 @ a1).T, (b2 @ a2).T


@pytest.mark.parametrize("kind", ["float32", "function", "float16", "dynamic"])
@pytest.mark.sampled(4)
def test_adapters_act_like_changed_weights(kind, tmp_path):
    adapted, first, second = tuned(onnx2jax.convert(source_of(kind), remat=True))
    want = network(X, W1 + first, W2 + second.T).numpy()
    tolerance = {"dynamic": 0.1, "float16": 1e-2}.get(kind, 1e-4)
    assert_close(jax.jit(lambda m: m(X))(adapted), want, tolerance)
    assert_close(pickle.loads(pickle.dumps(adapted))(X), adapted(X), 0)
    gradient = jax.grad(lambda p: adapted.apply(p, X).sum())(adapted.params)
    assert all(np.any(g) for g in gradient.values())
    if kind == "dynamic":
        with pytest.raises(onnx2jax.Onnx2JaxError, match="no place for adapters"):
            adapted.save(tmp_path / "saved")
    elif kind == "function":
        adapted.save(tmp_path / "saved")
        assert_close(onnx2jax.convert(tmp_path / "saved")(X), want, tolerance)
    else:
        adapted.save(tmp_path / "m.tflite")
        assert_close(litert((tmp_path / "m.tflite").read_bytes())(X), want, tolerance)


def test_an_adapter_that_a_float16_file_would_round_away_is_kept(tmp_path):
    adapted = tuned(onnx2jax.convert(source_of("float16")))[0]
    small = adapted.with_params(jax.tree.map(lambda x: x / 30, adapted.params))
    small.save(tmp_path / "m.tflite")
    assert_close(litert((tmp_path / "m.tflite").read_bytes())(X), small(X), 1e-5)


@pytest.mark.parametrize("kind", ["float32", "function"])
@pytest.mark.sampled(2)
def test_float64_and_patches(kind, x64):
    model = onnx2jax.convert(source_of(kind), dtype="float64")
    x, (given,), (result,) = np.float64(X) / 3, model.inputs, model.outputs
    want = np.maximum(x @ W1, 0) @ W2.T
    assert_close(model(x), want, 1e-13)
    patched = model.run({given.name: 2 * x}, patches={given.name: lambda h: h / 2})
    assert_close(patched[result.name], want, 1e-13)
