"""Makes digits.onnx: writes a small CNN with random weights, trains it through onnx2jax, saves it.

The images are scikit-learn's copy of "Optical Recognition of Handwritten Digits" by E. Alpaydin
and C. Kaynak (UCI Machine Learning Repository, CC BY 4.0).

    python train_digits.py [digits.onnx]
"""

import sys

import jax
import numpy as np
import onnx
import optax
from sklearn.datasets import load_digits

import onnx2jax

NETWORK = """
<ir_version: 10, opset_import: ["" : 21], producer_name: "train_digits.py">
digits (float[n, 1, 8, 8] pixels) => (float[n, 10] logits) {
    [conv1] strokes = Conv<pads = [1, 1, 1, 1]>(pixels, "conv1.weight", "conv1.bias")
    [relu1] active = Relu(strokes)
    [conv2] shapes = Conv<pads = [1, 1, 1, 1]>(active, "conv2.weight", "conv2.bias")
    [relu2] found = Relu(shapes)
    [pool] pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(found)
    [flatten] features = Flatten(pooled)
    [head] logits = Gemm<transB = 1>(features, "head.weight", "head.bias")
}"""
LAYERS = {"conv1": (8, 1, 3, 3), "conv2": (16, 8, 3, 3), "head": (10, 256)}

rng = np.random.default_rng(0)
proto = onnx.parser.parse_model(NETWORK)
proto.doc_string = "Trained on the digits of E. Alpaydin and C. Kaynak (UCI, CC BY 4.0)."
for layer, shape in LAYERS.items():
    weight = rng.normal(0, np.sqrt(2 / np.prod(shape[1:])), shape)
    for name, x in {f"{layer}.weight": weight, f"{layer}.bias": np.zeros(shape[0])}.items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(x), name))

digits = load_digits()
pixels, labels = np.float32(digits.images[:, None] / 16), digits.target
train, test = np.split(rng.permutation(len(labels)), [1500])

model, optimizer = onnx2jax.convert(proto), optax.adamw(optax.cosine_decay_schedule(1e-2, 600))


@jax.jit
def update(params, state, x, y):
    def loss(params):
        return optax.softmax_cross_entropy_with_integer_labels(model.apply(params, x), y).mean()

    updates, state = optimizer.update(jax.grad(loss)(params), state, params)
    return optax.apply_updates(params, updates), state


params, state = model.params, optimizer.init(model.params)
for batch in rng.choice(train, (600, 64)):
    params, state = update(params, state, pixels[batch], labels[batch])

trained = model.with_params(params)
trained.save(sys.argv[1] if sys.argv[1:] else "digits.onnx")
print(f"held-out accuracy: {np.mean(trained(pixels[test]).argmax(1) == labels[test]):.3f}")
