"""Stores what users store with the installed release: `python write.py FOLDER`.

`version_1` is from commit 979fc56 and `version_2` from d1c0905. A folder is never written again; a
new format gets a new one.
"""

import pickle
import sys
from pathlib import Path

import jax
import keras
import numpy as np
import onnx
import orbax.checkpoint as ocp
import tensorflow as tf

import onnx2jax

RNG = np.random.default_rng(0)

NETWORK = """<ir_version: 10, opset_import: ["" : 21]>
g (float[n, 2, 5] x, int64[1, 1, 5] at, int64[n, 4, 5] slots) => (float[n, 4, 5] y) {
    mixed = Conv<pads = [1, 1]>(x, "conv/kernel", "conv.bias")
    normed = BatchNormalization(mixed, scale, shift, mean, variance)
    positions = Cast<to = 1>(at)
    angles = MatMul(frequencies, positions)
    cos = Cos(angles)
    turned = Mul(normed, cos)
    table = DequantizeLinear(codes, step)
    projected = MatMul(turned, table)
    y = ScatterElements<axis = 2, reduction = "add">(zeros, slots, projected)
}"""

# The statistics and the bias have other roles today than in version 2.
SPELLED_OUT = """<ir_version: 10, opset_import: ["" : 21]>
g (float[n, 3] x) => (float[n, 2] y) <float epsilon = {0.001}, float unit = {25000}> {
    padded = Add(variance, epsilon)
    deviation = Sqrt(padded)
    centred = Sub(x, mean)
    normed = Div(centred, deviation)
    product = MatMul(normed, kernel)
    price = Add(product, bias)
    y = Div(price, unit)
}"""

HALF = """<ir_version: 10, opset_import: ["" : 21]>
g (float16[n, 3] x) => (float16[n, 2] y) {
    product = MatMul(x, kernel)
    y = Add(product, bias)
}"""

# Only the dense layer was a weight in version 2.
CLASSICAL = """<ir_version: 10, opset_import: ["" : 21, "ai.onnx.ml" : 3]>
g (float[n, 3] x) => (float[n, 1] y) {
    [scaler] scaled = ai.onnx.ml.Scaler<offset = [1.0, 2.0, 3.0], scale = [0.5, 2.0, 1.0]>(x)
    product = MatMul(scaled, kernel)
    hidden = Add(product, bias)
    [last] y = ai.onnx.ml.LinearRegressor<coefficients = [2.0, -1.0], intercepts = [0.5]>(hidden)
}"""

# Its only weight in version 2 has another type than the coefficients.
HALF_CLASSICAL = """<ir_version: 10, opset_import: ["" : 21, "ai.onnx.ml" : 3]>
g (float16[n, 3] x) => (float[n, 1] y) {
    product = MatMul(x, kernel)
    hidden = Cast<to = 1>(product)
    [last] y = ai.onnx.ml.LinearRegressor<coefficients = [2.1, -1.1], intercepts = [0.3]>(hidden)
}"""

# It had no weight in version 2.
LINEAR = """<ir_version: 10, opset_import: ["" : 21, "ai.onnx.ml" : 3]>
g (float[n, 2] x) => (float[n, 1] y) {
    [last] y = ai.onnx.ml.LinearRegressor<coefficients = [2.0, -1.0], intercepts = [0.5]>(x)
}"""


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def save_onnx(path, text, weights):
    proto = onnx.parser.parse_model(text)
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(x, n) for n, x in weights.items())
    onnx.save(proto, path)


def write_onnx(path):
    weights = {
        "conv/kernel": normal(4, 2, 3),
        **{name: normal(4) for name in ("conv.bias", "scale", "shift", "mean")},
        "variance": np.exp(normal(4)),
        "frequencies": np.float32(100 ** -(np.arange(4) / 4)).reshape(1, 4, 1),
        "codes": RNG.integers(-9, 9, (5, 5), np.int8),
        "step": np.float32(0.1),
        "zeros": np.zeros((3, 4, 5), np.float32),
    }
    save_onnx(path, NETWORK, weights)
    slots = RNG.integers(0, 5, (3, 4, 5))
    return {"x": normal(3, 2, 5), "at": np.arange(5).reshape(1, 1, 5), "slots": slots}


def write_spelled_out(path):
    statistics = {"mean": normal(3), "variance": np.exp(normal(3))}
    layer = {"kernel": 9000 * normal(3, 2), "bias": np.float32([-25000, 18000])}
    save_onnx(path, SPELLED_OUT, statistics | layer)
    return {"x": normal(4, 3)}


def write_half(path):
    save_onnx(path, HALF, {"kernel": np.float16(normal(3, 2)), "bias": np.float16(normal(2))})
    return {"x": np.float16(normal(4, 3))}


def write_classical(path):
    save_onnx(path, CLASSICAL, {"kernel": normal(3, 2), "bias": normal(2)})
    return {"x": normal(4, 3)}


def write_half_classical(path):
    save_onnx(path, HALF_CLASSICAL, {"kernel": np.float16(normal(3, 2))})
    return {"x": np.eye(3, dtype=np.float16)}


def write_tflite(path):
    """Both biases are zero, so the converter stores one."""
    layers = [keras.layers.Conv2D(3, 2, activation="tanh"), keras.layers.Conv2D(3, 2)]
    network = keras.Sequential([keras.Input([4, 4, 2], name="x"), *layers])
    path.write_bytes(tf.lite.TFLiteConverter.from_keras_model(network).convert())
    return {"x": normal(1, 4, 4, 2)}


def write_saved_model(path):
    module = tf.Module()
    module.kernel = tf.Variable(normal(3, 2), name="dense/kernel")
    module.bias = tf.Variable(normal(2), name="dense/bias")
    module.mean = tf.Variable(normal(3), name="mean", trainable=False)
    serve = tf.function(
        lambda x: {"y": tf.tanh((x - module.mean) @ module.kernel + module.bias)},
        input_signature=[tf.TensorSpec([None, 3], name="x")],
    )
    tf.saved_model.save(module, str(path), signatures=serve)
    return {"x": normal(4, 3)}


def store(folder, source, write, adapted=(), **options):
    """Every leaf is changed, so that a result shows whether each one was restored."""
    folder.mkdir(parents=True)
    feeds = write(folder / source)
    model = onnx2jax.convert(folder / source, **options)
    model = model.with_lora(adapted, rank=2) if adapted else model
    tuned = jax.tree.map(lambda w: w + abs(normal(*w.shape) / 4).astype(w.dtype), model)
    (folder / "model.pickle").write_bytes(pickle.dumps(tuned))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "orbax_model", tuned)
        checkpointer.save(folder / "orbax_params", tuned.params)
    for marker in folder.glob("*/commit_success.txt"):
        marker.write_text("")  # It names a path on this machine.
    np.savez(folder / "params.npz", **tuned.params)
    np.savez(folder / "buffers.npz", **tuned.buffers)
    np.savez(folder / "feeds.npz", **feeds)
    np.savez(folder / "results.npz", whole=tuned(feeds), params=model.apply(tuned.params, feeds))


def store_state(folder):
    """A model with no weights, in a tree with something that has."""
    folder.mkdir(parents=True)
    save_onnx(folder / "source.onnx", LINEAR, {})
    state = {"model": onnx2jax.convert(folder / "source.onnx"), "gain": np.float32([3])}
    (folder / "state.pickle").write_bytes(pickle.dumps(state))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "orbax_state", state)
    (folder / "orbax_state/commit_success.txt").write_text("")


if __name__ == "__main__":
    root = Path(sys.argv[1]).absolute()
    store(root / "onnx", "source.onnx", write_onnx)
    store(root / "tensorflow", "source", write_saved_model)
    store(root / "adapted", "source.onnx", write_onnx, ["conv/kernel", "codes"])
    store(root / "float16", "source.onnx", write_half)
    store(root / "spelled_out", "source.onnx", write_spelled_out)
    store(root / "tflite", "source.tflite", write_tflite)
    store(root / "classical", "source.onnx", write_classical)
    store(root / "in_float32", "source.onnx", write_half, dtype="float32")
    store(root / "half_classical", "source.onnx", write_half_classical)
    store_state(root / "state")
