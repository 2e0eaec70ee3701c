"""Fine-tunes a TensorFlow SavedModel with optax: a classifier of spirals learns turned ones.

    python examples/finetune_saved_model.py [FOLDER]

TensorFlow is needed only to make the SavedModel, and only if FOLDER does not hold it yet.
"""

import sys
from pathlib import Path

import jax
import numpy as np
import optax

import onnx2jax


def spirals(count, turn, seed):
    """Points on three arms, and the number of each point's arm."""
    rng = np.random.default_rng(seed)
    arms, radii = rng.integers(3, size=count), rng.uniform(0.2, 1, count)
    angles = 2 * np.pi * arms / 3 + 3 * radii + turn + rng.normal(0, 0.1, count)
    return np.float32([radii * np.cos(angles), radii * np.sin(angles)]).T, arms


def train_with_keras(folder):
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
    hidden = [layers.Dense(32), layers.BatchNormalization(momentum=0.9), layers.ReLU()]
    network = keras.Sequential(
        [keras.Input([2], name="points"), *hidden, layers.Dense(32, "relu"), layers.Dense(3)]
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    network.compile(keras.optimizers.Adam(1e-2), loss)
    network.fit(*spirals(4096, turn=0, seed=0), verbose=0)
    network.export(folder, verbose=False)


def accuracy(model, turn):
    points, arms = spirals(1000, turn, seed=1)
    return (model(points).argmax(1) == arms).mean()


folder = Path(sys.argv[1] if len(sys.argv) > 1 else "spirals")
if not (folder / "saved_model.pb").exists():
    train_with_keras(folder)

model = onnx2jax.convert(folder)
print(model)
print(f"accuracy on the old spirals: {accuracy(model, turn=0):.3f}")
print(f"accuracy on the new spirals, before: {accuracy(model, turn=1.5):.3f}")

# The moving statistics are buffers, not params, so the weight decay leaves them alone.
optimizer = optax.adamw(1e-2)


@jax.jit
def train_step(model, state, points, arms):
    def loss(params):
        logits = model.apply(params, points)
        return optax.softmax_cross_entropy_with_integer_labels(logits, arms).mean()

    updates, state = optimizer.update(jax.grad(loss)(model.params), state, model.params)
    return model.with_params(optax.apply_updates(model.params, updates)), state


state = optimizer.init(model.params)
for step in range(200):
    model, state = train_step(model, state, *spirals(64, turn=1.5, seed=2 + step))
print(f"accuracy on the new spirals, after: {accuracy(model, turn=1.5):.3f}")
