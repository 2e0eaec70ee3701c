"""Keras models match TensorFlow in values and gradients, in a process that cannot import it."""

import pickle
from functools import partial

import numpy as np
import pytest

import onnx2jax
from tests.helpers.extras import import_or_skip
from tests.helpers.processes import ROOT, output_of, run_python, start_python
from tests.helpers.tf_programs import assert_close, frozen, normal, tf

keras = import_or_skip("keras")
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


def application(name, last_layer=None):
    """A whole network, or its first blocks, which have every kind of layer that it has."""
    build = getattr(keras.applications, name)
    model = build(weights=None, input_shape=(64, 64, 3), classifier_activation=None)
    if last_layer:
        pooled = layers.GlobalAveragePooling2D()(model.get_layer(last_layer).output)
        whole, model = model, keras.Model(model.input, layers.Dense(10)(pooled))
        assert set(map(type, model.layers)) == set(map(type, whole.layers))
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


APPLICATIONS = {
    "ResNet50": "conv3_block1_out",
    "MobileNetV2": "block_2_add",
    "EfficientNetB0": "block2b_add",
}
MODELS = {
    **{name: partial(application, name) for name in APPLICATIONS},
    **{f"small {name}": partial(application, name, last) for name, last in APPLICATIONS.items()},
    "LSTM": lambda: text_model(layers.Bidirectional(layers.LSTM(8, return_sequences=True))),
    "GRU": lambda: text_model(layers.GRU(8)),
    "transformer": lambda: text_model(transformer),
}


def build(name, dtype):
    """The model, with weights that all differ, and the function that makes its inputs."""
    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy(dtype)
    keras.config.set_floatx(dtype)
    try:
        model = MODELS[name]()
    finally:
        keras.config.set_dtype_policy("float32")
        keras.config.set_floatx("float32")
    for seed, variable in enumerate(model.trainable_variables):
        if len(np.unique(variable.numpy())) <= 2:  # Biases and scales start as zeros and ones.
            variable.assign(variable.numpy() + 0.1 * normal(*variable.shape, seed=seed))
    if model.inputs[0].dtype == "int32":
        return model, tokens
    model(images(16), training=True)
    return model, lambda batch: images(batch).astype(dtype)


def relative_error(got, wanted):
    got, wanted = (np.concatenate([np.ravel(x) for x in xs]) for xs in (got, wanted))
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


def values_and_gradients(model, x):
    with tf.GradientTape() as tape:
        y = model(x)
        loss = tf.reduce_sum(tf.sin(y))
    return y, list(map(tf.convert_to_tensor, tape.gradient(loss, model.trainable_variables)))


def quick(*values):
    return pytest.param(*values, marks=pytest.mark.optimised(worthwhile=False))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


# Among a million ReLUs, some input lies so near zero that float32's rounding decides its slope.
# Only float64 can hold the gradients of such networks to a tight bound.
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *(quick(n, "float32") for n in ["LSTM", "GRU", "transformer", "small EfficientNetB0"]),
        *(quick(name, "float64") for name in ["small ResNet50", "small MobileNetV2"]),
        *(slow(name, "float32") for name in APPLICATIONS),
        *(slow(name, "float64") for name in ["ResNet50", "MobileNetV2"]),
    ],
)
@pytest.mark.long
@pytest.mark.thinned(2)
def test_saved_and_frozen(name, dtype, tmp_path):
    model, make = build(name, dtype)
    inputs, variables = [make(1), make(3)], model.trainable_variables
    model.export(str(tmp_path / "saved"), verbose=False)
    spec = tf.TensorSpec(model.inputs[0].shape, model.inputs[0].dtype)
    graph, _ = frozen(tf.function(model, autograph=False).get_concrete_function(spec))
    (tmp_path / "frozen.pb").write_bytes(graph.SerializeToString())
    (tmp_path / "inputs").write_bytes(pickle.dumps(inputs))
    run_python(WITHOUT_TENSORFLOW, tmp_path, timeout=None, JAX_ENABLE_X64=str(dtype == "float64"))
    results = pickle.loads((tmp_path / "results").read_bytes())
    assert set(results[0][0]) == {variable.path for variable in variables}

    references = [values_and_gradients(model, x) for x in inputs]
    tolerance, slacks = {"float32": 1e-3, "float64": 1e-9}[dtype], [0] * len(variables)
    if dtype == "float32" and name in ("ResNet50", "MobileNetV2"):
        # How far TensorFlow's own gradients move when the pixels change in their last bits.
        _, moved = values_and_gradients(model, inputs[1] * (1 + 1e-6 * normal(*inputs[1].shape)))
        slacks = [
            3 * relative_error([a], [b]) for a, b in zip(moved, references[1][1], strict=True)
        ]

    for (params, y, slopes), wanted in zip(results, references * 2, strict=True):
        # A frozen graph renames its weights, so they are told apart by their values.
        names = {x.tobytes(): key for key, x in params.items()}
        ours = [slopes[names.pop(variable.numpy().tobytes())] for variable in variables]
        assert not names and y.shape == wanted[0].shape
        assert relative_error([y], [wanted[0]]) < tolerance
        # A gradient that is zero in theory, as for the bias of attention's keys, is only noise.
        noise = np.finfo(dtype).eps * max(map(np.linalg.norm, wanted[1]))
        for variable, got, want, slack in zip(variables, ours, wanted[1], slacks, strict=True):
            limit = (tolerance + slack) * np.linalg.norm(want) + noise
            assert np.linalg.norm(got - want) <= limit, variable.path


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


@pytest.mark.long
def test_the_example_fine_tunes_a_saved_model(tmp_path):
    output = output_of(start_python(ROOT / "examples/finetune_saved_model.py", cwd=tmp_path), None)
    old, before, after = (float(line.split()[-1]) for line in output.splitlines()[-3:])
    assert before < 0.5 and min(old, after) > 0.95
