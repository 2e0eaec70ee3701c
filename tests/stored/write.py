"""Stores what users store with the installed release: `python write.py FOLDER`.

`version_1` is from commit 979fc56, with the paths in Orbax's `commit_success.txt` removed. A folder
is never written again; a new format gets a new one.
"""

import pickle
import sys
from pathlib import Path

import jax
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


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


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
    proto = onnx.parser.parse_model(NETWORK)
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(x, n) for n, x in weights.items())
    onnx.save(proto, path)
    slots = RNG.integers(0, 5, (3, 4, 5))
    return {"x": normal(3, 2, 5), "at": np.arange(5).reshape(1, 1, 5), "slots": slots}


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


def store(folder, source, write):
    """Every leaf is changed, so that a result shows whether each one was restored."""
    folder.mkdir(parents=True)
    feeds = write(folder / source)
    model = onnx2jax.convert(folder / source)
    tuned = jax.tree.map(lambda w: w + abs(normal(*w.shape) / 4).astype(w.dtype), model)
    (folder / "model.pickle").write_bytes(pickle.dumps(tuned))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "orbax_model", tuned)
        checkpointer.save(folder / "orbax_params", tuned.params)
    np.savez(folder / "params.npz", **tuned.params)
    np.savez(folder / "feeds.npz", **feeds)
    np.savez(folder / "results.npz", whole=tuned(feeds), params=model.apply(tuned.params, feeds))


if __name__ == "__main__":
    store(Path(sys.argv[1], "onnx").absolute(), "source.onnx", write_onnx)
    store(Path(sys.argv[1], "tensorflow").absolute(), "source", write_saved_model)
