"""Finds by gradients a vector that turns SmolLM2's mind to the sea, and generates with it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial
from smollm2 import exported, prompt, tokenizer

import onnx2jax

WORDS = " sea ocean waves ship sailor beach"
TEXT = "Yesterday I went to the market with my sister. We talked about her work, and about the"
STEPS = 12

lm = onnx2jax.Decoder.load(exported(), max_length=64)
(place,) = lm.model.find("/model/layers.14/mlp/down_proj/MatMul").tensors
ids, wanted = np.int64([tokenizer.encode(TEXT).ids]), np.int32(tokenizer.encode(WORDS).ids)


def adding(vector):
    return {place: Partial(jnp.add, vector)}  # All vectors then share one compiled program.


@jax.jit
@jax.value_and_grad
def loss(vector, lm, usual):
    """It makes the words likelier, and leaves the rest as it was."""
    logits, _ = lm(lm.cache(), ids, patches=adding(vector))
    target = jax.nn.softmax(usual.at[..., wanted].add(7))
    return optax.softmax_cross_entropy(logits, target).mean()


print("Compiling the gradient...", flush=True)
usual, optimizer, vector = lm(lm.cache(), ids)[0], optax.adam(0.3), jnp.zeros(576)
state = optimizer.init(vector)
for _ in range(STEPS):
    value, gradient = loss(vector, lm, usual)
    change, state = optimizer.update(gradient, state)
    vector += change
    print(f"loss: {value:.4f}", flush=True)

print("Compiling the generation...", flush=True)
for label, strength in [("plain", 0), ("steered", 1)]:
    tokens = lm.generate([prompt("Describe a nice day.")], 40, patches=adding(strength * vector))
    print(f"{label}: {tokenizer.decode(tokens[0].tolist())!r}")
