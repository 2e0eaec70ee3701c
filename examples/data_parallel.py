"""Teaches the digit classifier to read mirrored digits, with each batch split over all devices.

    JAX_NUM_CPU_DEVICES=4 python data_parallel.py

For several processes, give each the coordinator's address, their number and its own index:

    python data_parallel.py localhost:7531 2 0 &
    python data_parallel.py localhost:7531 2 1
"""

import sys
from pathlib import Path

import jax
import numpy as np
import optax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from sklearn.datasets import load_digits

import onnx2jax

if sys.argv[1:]:
    jax.distributed.initialize(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
mesh = jax.make_mesh((jax.device_count(),), ("data",))
whole, split = NamedSharding(mesh, P()), NamedSharding(mesh, P("data"))

digits = load_digits()
pixels, labels = np.float32(digits.images[:, None, :, ::-1] / 16), np.eye(10)[digits.target]
model = jax.device_put(onnx2jax.convert(Path(__file__).with_name("digits.onnx")), whole)
optimizer = optax.adam(1e-2)


@jax.jit
def update(model, state, x, y):
    def loss(params):
        return optax.softmax_cross_entropy(model.apply(params, x), y).mean()

    value, gradient = jax.value_and_grad(loss)(model.params)
    changes, state = optimizer.update(gradient, state)
    return model.with_params(optax.apply_updates(model.params, changes)), state, value


with jax.set_mesh(mesh):
    state = jax.jit(optimizer.init)(model.params)
    # Every process draws the same batches, and keeps the rows of its own devices.
    for rows in np.random.default_rng(0).choice(len(labels), (20, 64)):
        model, state, value = update(
            model, state, *jax.device_put((pixels[rows], labels[rows]), split)
        )
        print(f"loss: {value:.5f}")
