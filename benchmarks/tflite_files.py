"""Keras networks as TensorFlow's converter writes them, and LiteRT to run them."""

import contextlib
import io
import warnings

import keras
import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

MODES = ["float32", "float16", "dynamic", "int8"]


def mobilenet(mode):
    network = keras.applications.MobileNetV2(weights=None, classifier_activation=None)
    # With the statistics that it starts with, an untrained network's signal dies out.
    for layer in network.layers:
        layer.momentum = 0.0
    network(samples((4, 224, 224, 3))[0], training=True)
    return network


def lstm(mode):
    # TensorFlow's calibrator crashes on a loop that hands a tensor on unchanged.
    x, layer = keras.Input((100, 64)), keras.layers.LSTM
    y = layer(128, return_sequences=True, unroll=mode == "int8")(x)
    return keras.Model(x, keras.layers.Dense(10)(y))


def transformer_block(mode):
    layers, x = keras.layers, keras.Input((128, 256))
    h = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 64)(x, x))
    y = layers.Dense(256)(layers.Dense(1024, "gelu")(h))
    return keras.Model(x, layers.LayerNormalization()(h + y))


NETWORKS = {"MobileNetV2": mobilenet, "LSTM": lstm, "transformer block": transformer_block}


def samples(shape, count=1, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, (count, *shape)).astype(np.float32)


def converted(converter, mode, examples=()):
    """`examples` are lists of inputs, from which the ranges of integer tensors are taken."""
    if mode != "float32":
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if mode == "float16":
        converter.target_spec.supported_types = [tf.float16]
    if mode == "int8":
        converter.representative_dataset = lambda: map(list, examples)
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        return converter.convert()


def keras_file(name, mode):
    """The file's bytes for a batch of 1, and an input."""
    keras.utils.set_random_seed(0)
    network = NETWORKS[name](mode)
    # The converter would drop or merge the biases, which all start as zeros.
    for seed, weight in enumerate(network.trainable_weights):
        if weight.name in ("bias", "beta", "gamma"):
            weight.assign_add(samples(weight.shape, seed=seed)[0] / 10)
    x = keras.Input(network.input_shape[1:], batch_size=1)
    converter = tf.lite.TFLiteConverter.from_keras_model(keras.Model(x, network(x)))
    examples = samples(x.shape, 4)
    return converted(converter, mode, examples[:, None]), examples[0]


def litert(data, **options):
    """The file as a function. By default it runs with XNNPACK."""
    interpreter = Interpreter(model_content=data, **options)
    interpreter.allocate_tensors()
    inputs, outputs = interpreter.get_input_details(), interpreter.get_output_details()

    def run(*args):
        for details, x in zip(inputs, args, strict=True):
            if tuple(details["shape"]) != x.shape:
                interpreter.resize_tensor_input(details["index"], x.shape)
                interpreter.allocate_tensors()
                details["shape"] = x.shape
        for details, x in zip(inputs, args, strict=True):
            interpreter.set_tensor(details["index"], x)
        interpreter.invoke()
        return [interpreter.get_tensor(details["index"]) for details in outputs]

    return run
