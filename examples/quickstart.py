"""Converts a small digit classifier, shows its layers, calls it, jits it and takes gradients."""

from pathlib import Path

import jax
import numpy as np

import onnx2jax

SEVEN = """
..#####.
.....##.
.....#..
..#####.
....#...
...##...
...#....
..##....
"""
pixels = np.float32([[c == "#" for c in row] for row in SEVEN.split()]).reshape(1, 1, 8, 8)

model = onnx2jax.convert(Path(__file__).with_name("digits.onnx"))
print(model.summary())
print("digit:", model(pixels).argmax())


@jax.jit
def probabilities(model, pixels):  # A model is a pytree, so it can be an argument.
    return jax.nn.softmax(model(pixels))


print(f"probability: {probabilities(model, pixels).max():.3f}")

by_pixel = jax.grad(lambda x: model(x)[0, 7])(pixels)
print("gradient for the pixels:", by_pixel.shape)

by_weight = jax.grad(lambda params: model.apply(params, pixels)[0, 7])(model.params)
print("gradient for the weights:", {name: x.shape for name, x in by_weight.items()})
