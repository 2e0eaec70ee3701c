"""Files of Keras 2 mean what they meant there, or are refused."""

import jax
import numpy as np
import pytest

import onnx2jax
from onnx2jax.errors import ModelError
from tests.helpers.extras import import_or_skip
from tests.helpers.onnx_models import assert_close, normal

tf_keras = import_or_skip("tf_keras")
layers = tf_keras.layers
pytestmark = pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5 file")

X = 3 * normal(2, 5, 4) * np.float32([1, 1, 1, 0, 0])[:, None]


def saved(build, path):
    x = tf_keras.Input(X.shape[1:])
    network = tf_keras.Model(x, build(x))
    network.save(path / "old.h5")
    return network, path / "old.h5"


def masked_lstm(x):
    return layers.LSTM(4, return_sequences=True)(layers.Masking()(x))


def test_a_mask_outlives_recurrent_layers(tmp_path):
    def build(x):
        x = layers.Dense(3, bias_initializer="ones")(layers.SpatialDropout1D(0.5)(masked_lstm(x)))
        x = layers.Bidirectional(layers.GRU(2, return_sequences=True))(x)
        return layers.Concatenate()([layers.GlobalAveragePooling1D()(x), layers.SimpleRNN(2)(x)])

    network, path = saved(build, tmp_path)
    model = onnx2jax.convert(path)
    for call in (model, jax.jit(model)):
        assert_close(call(X), network(X).numpy())


def test_hard_sigmoid_keeps_its_slope(tmp_path):
    def build(x):
        x = layers.TimeDistributed(layers.Dense(3, "hard_sigmoid"))(x)
        x = layers.LSTM(3, recurrent_activation="hard_sigmoid")(x)
        return layers.Activation("hard_sigmoid")(x)

    network, path = saved(build, tmp_path)
    model = onnx2jax.convert(path)
    for call in (model, jax.jit(model)):
        assert_close(call(X), network(X).numpy())


@pytest.mark.long
def test_settings_that_keras_3_rejects_and_that_do_nothing_are_dropped(tmp_path):
    def build(x):
        x = layers.Bidirectional(layers.GRU(2, return_sequences=True))(x)
        x = layers.SeparableConv2D(2, 2)(layers.DepthwiseConv2D(2)(layers.Reshape((5, 4, 1))(x)))
        return layers.Conv2DTranspose(2, 2)(x)

    network, path = saved(build, tmp_path)
    before = path.read_bytes()
    assert_close(onnx2jax.convert(path)(X), network(X).numpy())
    assert path.read_bytes() == before


def test_a_keras_file_of_keras_2_names_the_package_that_loads_it(tmp_path):
    x = tf_keras.Input([4])
    tf_keras.Model(x, layers.Dense(2)(x)).save(tmp_path / "old.keras")
    with pytest.raises(ModelError, match=r"from Keras 2.*tf_keras\.models\.load_model"):
        onnx2jax.convert(tmp_path / "old.keras")


def test_a_file_of_keras_3_keeps_the_new_slope(tmp_path):
    keras = import_or_skip("keras")
    network = keras.Sequential([keras.Input(X.shape[1:]), keras.layers.Activation("hard_sigmoid")])
    network.save(tmp_path / "new.h5")
    assert_close(onnx2jax.convert(tmp_path / "new.h5")(X), np.clip(X / 6 + 0.5, 0, 1))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: layers.Softmax([1, 2])(x), r"axes \[1, 2\]"),
        (lambda x: layers.Softmax((1, 2))(x), r"axes \[1, 2\]"),
        (lambda x: layers.Multiply()([layers.Masking()(x), x]), "mask at its layer 'multiply"),
        (lambda x: layers.Add()([masked_lstm(x), x]), "mask at its layer 'add"),
        (lambda x: layers.TimeDistributed(layers.Masking())(x), "mask at its layer 'time"),
        (lambda x: layers.Dropout(0.5)(x, training=True), "called with training="),
        (lambda x: layers.Attention()([x, x]), r"\(Attention\) is not known"),
        (lambda x: 2 * x + 1, r"\(TFOpLambda\) is not known"),
        (lambda x: layers.LSTM(3, time_major=True)(x), "from Keras 2.*time_major"),
    ],
)
def test_what_keras_3_would_compute_otherwise_is_refused(build, message, tmp_path):
    with pytest.raises(ModelError, match=f"{message}.*tf_keras"):
        onnx2jax.convert(saved(build, tmp_path)[1])


def test_a_mask_that_ends_before_a_merge_is_no_obstacle(tmp_path):
    def build(x):
        pooled = layers.GlobalAveragePooling1D()(layers.Masking()(x))
        return layers.Concatenate()([pooled, layers.Flatten()(x)])

    network, path = saved(build, tmp_path)
    assert_close(onnx2jax.convert(path)(X), network(X).numpy())
