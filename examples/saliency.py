"""Draws saliency.png: digits, the pixels that decide their class, and adversarial changes."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image, ImageDraw
from sklearn.datasets import load_digits

import onnx2jax

BUDGET = 0.15  # The most that the attack may change a pixel by.

model = onnx2jax.convert(Path(__file__).with_name("digits.onnx"))
images = np.float32(load_digits().images[[3, 5, 7, 9], None] / 16)
labels = model(images).argmax(1)


def margin(images):
    """How far each image's class is ahead of the runner-up, summed."""
    logits, own = model(images), jax.nn.one_hot(labels, 10, dtype=bool)
    return jnp.sum(jnp.where(own, logits, 0).sum(1) - jnp.where(own, -jnp.inf, logits).max(1))


slope = jax.jit(jax.grad(margin))
saliency, attacked = np.asarray(slope(images)), images
for _ in range(40):
    attacked = attacked - BUDGET / 10 * np.sign(slope(attacked))
    attacked = attacked.clip(images - BUDGET, images + BUDGET).clip(0, 1)
fooled = model(attacked).argmax(1)
print(f"classes: {labels}\nafter the attack: {fooled}")


def grey(x):
    return np.stack([1 - x] * 3, -1)


def red_and_blue(x):
    x = x / abs(x).max()
    return 1 - np.stack([-x, abs(x), x], -1).clip(0)


picture = Image.new("RGB", (4 * 144 + 16, 3 * 160 + 8), "white")
for i in range(len(images)):
    tiles = {
        f"read as {labels[i]}": grey(images[i, 0]),
        "red helps, blue hurts": red_and_blue(saliency[i, 0]),
        f"attacked: read as {fooled[i]}": grey(attacked[i, 0]),
    }
    for row, (caption, tile) in enumerate(tiles.items()):
        left, top = 16 + 144 * i, 8 + 160 * row
        ImageDraw.Draw(picture).text((left, top), caption, "black", font_size=12)
        large = np.kron(tile, np.full((16, 16, 1), 255)).astype(np.uint8)
        picture.paste(Image.fromarray(large), (left, top + 20))
picture.save("saliency.png")
