"""Keras models from their SavedModel, beside `tf.function`."""

import tempfile
from functools import partial

import keras
import tensorflow as tf

import onnx2jax
from benchmarks import report
from benchmarks.workloads import floats


def lstm(weights):
    x = keras.Input((100, 64))
    layer = keras.layers.Bidirectional(keras.layers.LSTM(128, return_sequences=True))
    return keras.Model(x, layer(keras.layers.Masking()(x)))


MODELS = {
    "ResNet50": (keras.applications.ResNet50, (1, 224, 224, 3)),
    "MobileNetV2": (keras.applications.MobileNetV2, (1, 224, 224, 3)),
    "EfficientNetB0": (keras.applications.EfficientNetB0, (1, 224, 224, 3)),
    "bidirectional LSTM": (lstm, (8, 100, 64)),
}


def as_numpy(function, x):
    return function(x).numpy()


def exported(args):
    """Each selected network's name, the network, its converted SavedModel, and an input."""
    for name, (build, shape) in MODELS.items():
        if args.selects(name):
            network = build(weights=None)
            with tempfile.TemporaryDirectory() as folder:
                network.export(folder, verbose=False)
                model = onnx2jax.convert(folder)
            yield name, network, model, floats(*shape)


def run(args):
    report.race_header(["tf.function"])
    ratios = []
    for name, network, model, x in exported(args):
        ours, theirs = partial(model, x), partial(as_numpy, tf.function(network), tf.constant(x))
        report.agree(name, ours(), theirs(), 1e-3)
        ratios.append(report.race(name, ours, {"tf.function": theirs}, args.seconds))
    report.summary(ratios)
