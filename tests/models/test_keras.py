"""Keras models match TensorFlow in values and gradients, in a process that cannot import it."""

import pickle

import numpy as np
import pytest

import onnx2jax
from tests.frontends.tf.programs import assert_close, frozen, normal, tf
from tests.processes import run_python

keras = pytest.importorskip("keras")
layers = keras.layers

WITHOUT_TENSORFLOW = """
    import pickle, sys
    from pathlib import Path

    sys.modules.update(tensorflow=None, keras=None)
    import jax, jax.numpy as jnp, onnx2jax

    def loss(params, model, x):
        y = model.apply(params, x)
        return jnp.sin(y).sum(), y

    folder, results = Path(sys.argv[1]), []
    for name in ("saved", "frozen.pb"):
        model = onnx2jax.convert(folder / name)
        for x in pickle.loads((folder / "inputs").read_bytes()):
            slopes, y = jax.jit(jax.grad(loss, has_aux=True))(model.params, model, x)
            results.append((model.params, y, slopes))
        plain = model(x)
        assert jnp.linalg.norm(plain - y) < 1e-3 * jnp.linalg.norm(y)
    (folder / "results").write_bytes(pickle.dumps(jax.device_get(results)))
"""


def images(batch):
    return normal(batch, 64, 64, 3, seed=batch) * 60 + 128


def tokens(batch):
    """Sequences of another length for each batch size, padded with zeros."""
    ids = np.random.default_rng(batch).integers(1, 50, (batch, 6 + batch), np.int32)
    return ids * (np.arange(6 + batch) < 4 + 2 * np.arange(batch)[:, None])


def application(name):
    build = getattr(keras.applications, name)
    model = build(weights=None, input_shape=(64, 64, 3), classifier_activation=None)
    # Without statistics that fit, random weights make the activations vanish.
    for layer in model.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.0
    return model


def text_model(block):
    ids = keras.Input([None], dtype="int32", name="ids")
    return keras.Model(ids, layers.Dense(3)(block(layers.Embedding(50, 16, mask_zero=True)(ids))))


def transformer(x):
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 8)(x, x, use_causal_mask=True))
    hidden = layers.Dropout(0.1)(layers.Dense(32, "gelu")(x))
    return layers.LayerNormalization()(x + layers.Dense(16)(hidden))


MODELS = {
    "ResNet50": lambda: application("ResNet50"),
    "MobileNetV2": lambda: application("MobileNetV2"),
    "EfficientNetB0": lambda: application("EfficientNetB0"),
    "LSTM": lambda: text_model(layers.Bidirectional(layers.LSTM(8, return_sequences=True))),
    "GRU": lambda: text_model(layers.GRU(8)),
    "transformer": lambda: text_model(transformer),
}


def build(name):
    """The model, with weights that all differ, and the function that makes its inputs."""
    keras.utils.set_random_seed(0)
    model = MODELS[name]()
    for seed, variable in enumerate(model.trainable_variables):
        if variable.ndim == 1:
            variable.assign(variable.numpy() + 0.1 * normal(*variable.shape, seed=seed))
    if model.inputs[0].dtype == "int32":
        return model, tokens
    model(images(16), training=True)
    return model, images


def relative_error(got, wanted):
    got, wanted = (np.concatenate([np.ravel(x) for x in xs]) for xs in (got, wanted))
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


@pytest.mark.parametrize("name", MODELS)
def test_saved_and_frozen(name, tmp_path):
    model, make = build(name)
    inputs, variables = [make(1), make(3)], model.trainable_variables
    model.export(str(tmp_path / "saved"), verbose=False)
    spec = tf.TensorSpec(model.inputs[0].shape, model.inputs[0].dtype)
    graph, _ = frozen(tf.function(model, autograph=False).get_concrete_function(spec))
    (tmp_path / "frozen.pb").write_bytes(graph.SerializeToString())
    (tmp_path / "inputs").write_bytes(pickle.dumps(inputs))
    run_python(WITHOUT_TENSORFLOW, tmp_path)
    results = pickle.loads((tmp_path / "results").read_bytes())
    assert set(results[0][0]) == {variable.path for variable in variables}

    def reference(x):
        with tf.GradientTape() as tape:
            y = model(x)
            loss = tf.reduce_sum(tf.sin(y))
        return y, list(map(tf.convert_to_tensor, tape.gradient(loss, variables)))

    for (params, y, slopes), wanted in zip(results, [*map(reference, inputs)] * 2, strict=True):
        # A frozen graph renames its weights, so they are told apart by their values.
        names = {x.tobytes(): key for key, x in params.items()}
        ours = [slopes[names.pop(variable.numpy().tobytes())] for variable in variables]
        errors = relative_error([y], [wanted[0]]), relative_error(ours, wanted[1])
        print(name, errors, {key: params[key].shape for key in names.values()})
        assert not names
        assert y.shape == wanted[0].shape and errors[0] < 1e-3 and errors[1] < 1e-3


def test_a_live_model():
    inputs = {"b": keras.Input([3], name="b"), "a": keras.Input([3], name="a")}
    hidden = layers.Dense(4, name="fixed", trainable=False)(inputs["a"] - inputs["b"])
    source = keras.Model(inputs, {"y": layers.BatchNormalization(name="norm")(hidden)})
    model = onnx2jax.convert(source)
    assert sorted(model.params) == ["norm/beta", "norm/gamma"]
    feeds = {"a": normal(2, 3), "b": normal(2, 3, seed=1)}
    assert_close(model.run(feeds)["y"], source(feeds)["y"])

    source = keras.Sequential([keras.Input([None, 3]), layers.SimpleRNN(2)])
    assert_close(onnx2jax.convert(source)(normal(2, 5, 3)), source(normal(2, 5, 3)))
