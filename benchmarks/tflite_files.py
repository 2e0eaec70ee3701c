"""Keras networks as TensorFlow's converter writes them, and LiteRT to run them."""

import contextlib
import functools
import io

import keras
import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

MODES = ["float32", "float16", "dynamic", "int8"]


def mobilenet():
    network = keras.applications.MobileNetV2(weights=None, classifier_activation=None)
    # With the statistics that it starts with, an untrained network's signal dies out.
    for layer in network.layers:
        layer.momentum = 0.0
    network(samples((4, 224, 224, 3))[0], training=True)
    return network, (1, 224, 224, 3)


def lstm():
    x = keras.Input((100, 64))
    y = keras.layers.LSTM(128, return_sequences=True)(x)
    return keras.Model(x, keras.layers.Dense(10)(y)), (1, 100, 64)


def transformer_block():
    layers, x = keras.layers, keras.Input((128, 256))
    h = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 64)(x, x))
    y = layers.Dense(256)(layers.Dense(1024, "gelu")(h))
    return keras.Model(x, layers.LayerNormalization()(h + y)), (1, 128, 256)


NETWORKS = {"MobileNetV2": mobilenet, "LSTM": lstm, "transformer block": transformer_block}


def samples(shape, count=1, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, (count, *shape)).astype(np.float32)


@functools.cache
def network(name):
    """The network with a fixed batch size, and with biases that differ as trained ones do."""
    keras.utils.set_random_seed(0)
    model, shape = NETWORKS[name]()
    for seed, weight in enumerate(model.trainable_weights):
        if weight.name in ("bias", "beta", "gamma"):
            weight.assign_add(samples(weight.shape, seed=seed)[0] / 10)
    x = keras.Input(batch_shape=shape)
    return keras.Model(x, model(x)), shape


def converted(converter, mode, examples=()):
    """`examples` are lists of inputs, from which the ranges of integer tensors are taken."""
    if mode != "float32":
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if mode == "float16":
        converter.target_spec.supported_types = [tf.float16]
    if mode == "int8":
        converter.representative_dataset = lambda: iter(examples)
    with contextlib.redirect_stdout(io.StringIO()):
        return converter.convert()


def keras_file(name, mode):
    """The file's bytes, and an input."""
    model, shape = network(name)
    examples = [[x] for x in samples(shape, 4)]
    return converted(tf.lite.TFLiteConverter.from_keras_model(model), mode, examples), examples[0][
        0
    ]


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
