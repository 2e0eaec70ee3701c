"""Keras models in each of their forms, in training, and on their way back."""

import pickle
import sys

import jax
import numpy as np
import optax
import pytest

import onnx2jax
from onnx2jax.errors import InputError, ModelError
from onnx2jax.tools import cli
from tests.frontends.test_formats import archive
from tests.helpers.extras import import_or_skip
from tests.helpers.processes import run_python
from tests.helpers.tf_programs import (
    assert_close,
    frozen,
    in_session,
    normal,
    served,
    tf,
    traced,
    tuned,
)

X, Y = normal(8, 3), normal(8, 2, seed=1)


@pytest.fixture(params=["keras", pytest.param("tf_keras", marks=pytest.mark.long)])
def any_keras(request):
    return import_or_skip(request.param)


@pytest.fixture
def keras():
    return import_or_skip("keras")


def normalised(keras, *more):
    layers = keras.layers
    hidden = [layers.Dense(5, "tanh"), layers.BatchNormalization(momentum=0.5), *more]
    return keras.Sequential([keras.Input([3], name="x"), *hidden, layers.Dense(2)])


def test_three_steps_of_training_are_those_of_keras(any_keras):
    network = normalised(any_keras)
    model, optimiser = onnx2jax.convert(network, training=True), optax.sgd(0.1)

    def loss_of(params, model, x):
        y, model = model.with_params(params).step(x)
        return ((y - Y) ** 2).mean(), model

    def train(model, x):
        (loss, model), slopes = jax.value_and_grad(loss_of, has_aux=True)(model.params, model, x)
        updates, _ = optimiser.update(slopes, optimiser.init(model.params))
        return model.with_params(optax.apply_updates(model.params, updates)), loss

    network.compile(any_keras.optimizers.SGD(0.1), "mse", run_eagerly=True)
    for seed, step in enumerate([train, jax.jit(train), jax.jit(train)]):
        model, loss = step(model, normal(8, 3, seed=seed))
        network.reset_metrics()
        assert_close(loss, network.train_on_batch(normal(8, 3, seed=seed), Y))
    inference = onnx2jax.convert(network)
    assert_close([model.params, model.buffers], [inference.params, inference.buffers])
    assert len(model.buffers) == 2


@pytest.mark.long
def test_dropout_in_training_follows_rng(any_keras):
    x = any_keras.Input([400])
    network = any_keras.Model(x, [any_keras.layers.Dropout(0.25)(x) for _ in range(2)])
    model, ones = onnx2jax.convert(network, training=True), np.ones((2, 400), np.float32)
    first, other = (np.array(model(ones, rng=jax.random.key(seed))) for seed in (0, 1))
    assert_close(jax.jit(model)(ones, rng=jax.random.key(0)), list(first))
    assert_close(np.unique(first), np.array([0, 4 / 3]))
    for a, b in ((first, other), first):  # Independent masks agree on 1/16 + 9/16 of the entries.
        assert abs((a == b).mean() - 0.625) < 0.07
    assert_close(onnx2jax.convert(network)(ones), [ones, ones])


def test_only_keras_models_have_a_training_mode():
    function = traced(tf.sin, X)
    for source in (function, function.graph.as_graph_def().SerializeToString()):
        with pytest.raises(InputError, match="needs a Keras model"):
            onnx2jax.convert(source, training=True)


@pytest.mark.parametrize("suffix", ["keras", pytest.param("h5", marks=pytest.mark.long)])
def test_keras_files(keras, tmp_path, suffix):
    network, path = normalised(keras), tmp_path / f"model.{suffix}"
    network.save(path)
    assert_close(onnx2jax.convert(path.read_bytes())(X), network(X))
    assert_close(onnx2jax.convert(path, training=True)(X), network(X, training=True))


def test_an_unzipped_keras_file(keras, tmp_path):
    network = normalised(keras)
    network.save(tmp_path / "model", zipped=False)
    assert_close(onnx2jax.convert(tmp_path / "model")(X), network(X))
    assert onnx2jax.check(tmp_path / "model")


def test_a_dict_of_inputs_keeps_its_keys(any_keras):
    inputs = {"x": any_keras.Input([3], name="first"), "more/y": any_keras.Input([3], name="last")}
    model = onnx2jax.convert(any_keras.Model(inputs, inputs["x"] - 2 * inputs["more/y"]))
    assert [spec.name for spec in model.inputs] == ["more/y", "x"]
    for first, last in (("x", "more/y"), ("first", "last")):
        assert_close(model({first: X[:, :3], last: 2 * X[:, :3]}), -3 * X[:, :3])


@pytest.mark.parametrize("suffix", ["keras", "h5"])
def test_python_in_a_keras_file_is_not_run(keras, tmp_path, suffix):
    path = tmp_path / f"model.{suffix}"
    keras.Sequential([keras.Input([3]), keras.layers.Lambda(lambda x: x + 1)]).save(path)
    with pytest.raises(ModelError, match=r"safe mode.*[Ll]ambda"):
        onnx2jax.convert(path)


@pytest.mark.parametrize(
    "data", [archive("metadata.json"), b"\x89HDF\r\n\x1a\n"], ids=["zip", "h5"]
)
def test_a_keras_file_that_cannot_be_read(keras, data, monkeypatch):
    with pytest.raises(ModelError, match="Keras cannot load this file"):
        onnx2jax.convert(data)
    monkeypatch.setitem(sys.modules, "keras", None)
    with pytest.raises(ModelError, match=r"pip install 'onnx2jax\[keras\]'"):
        onnx2jax.convert(data)


@pytest.mark.long
@pytest.mark.parametrize("form", ["live", "export", "saved_model"])
def test_a_tuned_network_is_served_by_tensorflow(any_keras, tmp_path, form):
    network = source = normalised(any_keras, any_keras.layers.Dropout(0.5))
    network(X, training=True)
    if form != "live":
        source = str(tmp_path / "source")
        network.export(source) if form == "export" else tf.saved_model.save(network, source)
    model = onnx2jax.convert(source)
    assert_close(jax.jit(model)(X), network(X))
    assert (len(model.params), len(model.buffers)) == (6, 2)
    model = jax.tree.map(lambda x: x * 0.5 + 0.25, model)
    model.save(tmp_path / "tuned")
    assert_close(model(X), served(tmp_path / "tuned", X))
    assert_close(onnx2jax.convert(tmp_path / "tuned").params, model.params)


@pytest.mark.long
def test_saving_needs_no_tensorflow(keras, tmp_path):
    network = normalised(keras)
    graph, outputs = frozen(traced(lambda x: network(x), X))
    models = [tuned(onnx2jax.convert(source)) for source in (network, graph)]
    (tmp_path / "models").write_bytes(pickle.dumps(models))
    script = """
        import os, pickle, sys
        sys.modules.update(tensorflow=None, keras=None)
        os.chdir(sys.argv[1])
        for model, name in zip(pickle.load(open("models", "rb")), ["folder", "graph.pb"]):
            model.save(name)
    """
    run_python(script, tmp_path)
    graph.ParseFromString((tmp_path / "graph.pb").read_bytes())
    assert_close(models[0](X), served(tmp_path / "folder", X))
    assert_close(models[1](X), in_session(graph, outputs, X))


@pytest.mark.parametrize("form", ["live", pytest.param("export", marks=pytest.mark.long)])
def test_weights_return_to_keras_although_their_paths_are_equal(keras, tmp_path, form):
    layers, x = keras.layers, keras.Input([3])
    towers = [keras.Sequential([layers.Dense(3, "tanh", name="d")], name="t") for _ in range(2)]
    for tower, name in zip(towers, "ab", strict=True):
        tower.build([None, 3])
        tower.name = name
    network = source = keras.Model(x, layers.Dropout(0.5)(towers[1](towers[0](x))))
    assert len({variable.path for variable in network.weights}) == 2
    if form == "export":
        network.export(source := str(tmp_path / "source"))
    model = tuned(onnx2jax.convert(source))
    model.save(tmp_path / "tuned")
    values = tf.saved_model.load(tmp_path / "tuned").variables
    for variable, value in zip(network.variables, values, strict=True):
        variable.assign(value)
    assert_close(model(X), network(X))


@pytest.mark.long
def test_a_variable_that_keras_stores_twice_is_saved_twice(keras, tmp_path):
    module, dense = tf.Module(), keras.layers.Dense(2, use_bias=False)
    dense.build([None, 3])
    module.layer, module.kernel = dense, dense.kernel.value
    tf.saved_model.save(module, tmp_path, traced(lambda x: dense(x), X))
    model = tuned(onnx2jax.convert(tmp_path))
    model.save(tmp_path)
    stored = tf.train.load_checkpoint(str(tmp_path / "variables/variables"))
    kernels = [stored.get_tensor(k) for k in stored.get_variable_to_shape_map() if "kernel" in k]
    assert_close([*model.params.values()] * 2, kernels)


@pytest.mark.long
def test_text_layers_of_a_live_model(any_keras, tmp_path):
    layers, text = any_keras.layers, np.array([["a fig, a plum"], ["Plum pear"]])
    words = layers.TextVectorization(vocabulary=["fig", "plum"], output_sequence_length=4)
    x = any_keras.Input([1], dtype="string")
    network = any_keras.Model(x, layers.Embedding(4, 2)(words(x)))
    assert_close(onnx2jax.convert(network)(text), network(tf.constant(text)))
    model = tuned(onnx2jax.convert(network))
    model.save(tmp_path)
    assert_close(model(text), served(tmp_path, text))


@pytest.mark.long
def test_the_command_line_checks_a_keras_file_against_keras(keras, tmp_path):
    x, t = keras.Input([3], name="x"), keras.Input([3], name="t")
    keras.Model([x, t], [normalised(keras)(x - t), t]).save(tmp_path / "model.keras")
    assert cli.main(["check", str(tmp_path / "model.keras")]) == 0
