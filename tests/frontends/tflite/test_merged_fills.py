"""Fills that TensorFlow's converter merged are tuned and saved apart."""

import pickle

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tensorflow as tf

import onnx2jax
from benchmarks.tflite_files import converted, litert
from tests.helpers.tflite_files import PLAIN, assert_close, assert_matches, from_function, normal

X = normal(1, 2, 2, 4)
FIRST, SECOND = normal(1, 1, 4, 4), normal(1, 1, 4, 4, seed=1)
ZEROS = np.zeros(4, np.float32)


def layer(x, kernel, bias=ZEROS):
    return tf.tanh(tf.nn.conv2d(x, kernel, 1, "SAME") + bias)


def network(x, first=ZEROS, second=ZEROS):
    """The first layer is applied twice."""
    return layer(layer(layer(x, FIRST, first), FIRST, first), SECOND, second)


def biases(weights):
    return [name for name, x in weights.items() if x.shape == (4,)]


@pytest.fixture(scope="module")
def data():
    return from_function(lambda x: network(x), X)


def test_each_layers_bias_has_its_own_gradient(data):
    model, variables = assert_matches(data, X), [tf.Variable(ZEROS), tf.Variable(ZEROS)]
    with tf.GradientTape() as tape:
        total = tf.reduce_sum(network(X, *variables))
    want = [x.numpy() for x in tape.gradient(total, variables)]
    of_params, of_model = (
        jax.grad(lambda p: model.apply(p, X).sum()),
        jax.grad(lambda m: m(X).sum()),
    )
    for got in (of_params(model.params), of_model(model).params, jax.jit(of_model)(model).params):
        assert_close([got[name] for name in biases(model.params)], want, 1e-4)


@pytest.mark.parametrize(
    ("mode", "change"), [("float32", [0, 1]), ("float32", [1, 1]), ("float16", [1, 0])]
)
def test_they_are_saved_apart(mode, change, tmp_path):
    data, path = from_function(lambda x: network(x), X, mode=mode), tmp_path / "saved.tflite"
    model = onnx2jax.convert(data)
    model.save(path)
    assert path.read_bytes() == data
    values = {
        n: k * np.float32([1, 2, 0, -1]) for n, k in zip(biases(model.params), change, strict=True)
    }
    tuned = model.with_params(model.params | values)
    pickle.loads(pickle.dumps(tuned)).save(path)
    assert_close(tuned(X), litert(path.read_bytes(), **PLAIN)(X))
    assert_close(tuned(X), litert(path.read_bytes())(X))
    np.testing.assert_equal(*jax.device_get((onnx2jax.convert(path).params, tuned.params)))


def test_a_model_stays_an_ordinary_pytree(data, tmp_path):
    model = onnx2jax.convert(data)
    tuned = model.with_params(model.params | {biases(model.params)[1]: normal(4)})
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "tuned", tuned)
        checkpointer.wait_until_finished()
        np.testing.assert_array_equal(checkpointer.restore(tmp_path / "tuned", model)(X), tuned(X))
    both = jax.tree.map(lambda *leaves: np.stack(leaves), model, tuned)
    assert_close(jax.vmap(lambda m: m(X))(both), [np.stack([model(X), tuned(X)])])
    assert jax.eval_shape(lambda: model).params == jax.eval_shape(lambda: model.params)


def test_a_filling_is_parted_from_a_bias_and_other_equal_constants_stay_one():
    def masked(x):
        shared = layer(layer(x, FIRST, normal(4)), SECOND, normal(4))
        return tf.where(x > 0, ZEROS, tf.nn.conv2d(shared, FIRST + 1, 1, "SAME"))

    model = assert_matches(from_function(masked, X), X)
    assert (len(biases(model.params)), len(biases(model.buffers))) == (2, 1)
    tuned = model.with_params({name: x + 1 for name, x in model.params.items()})
    assert not np.asarray(tuned(X))[X > 0].any()


def test_signatures_keep_sharing_a_layer(tmp_path):
    module, spec = tf.Module(), [tf.TensorSpec(X.shape)]
    whole = tf.function(lambda x: layer(layer(x, FIRST), SECOND), spec, autograph=False)
    head = tf.function(lambda x: layer(x, SECOND), spec, autograph=False)
    tf.saved_model.save(module, str(tmp_path), {"whole": whole, "head": head})
    data = converted(tf.lite.TFLiteConverter.from_saved_model(str(tmp_path)), "float32", [])
    model, path = onnx2jax.convert(data, signature="head"), tmp_path / "tuned.tflite"
    model.with_params(model.params | dict.fromkeys(biases(model.params), normal(4))).save(path)
    want = layer(layer(X, FIRST), SECOND, normal(4)).numpy()
    assert_close(onnx2jax.convert(path, signature="whole")(X), [want])
