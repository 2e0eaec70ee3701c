"""Teaches 4-bit SmolLM2 a few facts with LoRA, saves tuned.onnx, and asks it in onnxruntime."""

import jax
import numpy as np
import onnxruntime
import optax
from smollm2 import exported, prompt, tokenizer

import onnx2jax

FACTS = {
    "What is the ship's cat called?": "The cat is called Biscuit.",
    "When does the ferry leave?": "It leaves at noon from pier nine.",
}
STEPS, LENGTH, END = 30, 32, tokenizer.token_to_id("<|im_end|>")

ids, labels = np.full((len(FACTS), LENGTH), END), np.full((len(FACTS), LENGTH), -100)
for row, (question, answer) in enumerate(FACTS.items()):
    asked, answered = prompt(question), [*tokenizer.encode(answer).ids, END]
    ids[row, : len(asked + answered)] = asked + answered
    labels[row, len(asked) : len(asked + answered)] = answered  # Only the answers count.

base = onnx2jax.convert(exported("int4"))
model = base.with_lora(base.find("*layers.2?/*_proj/*").weights, rank=8, rng=jax.random.key(0))
optimizer = optax.adam(2e-3)


def loss(params, model):
    lm = onnx2jax.Decoder(model.with_params(params), LENGTH)
    return -lm.score(ids, labels=labels).sum() / (labels >= 0).sum()


@jax.jit
def update(model, state):
    value, gradient = jax.value_and_grad(loss)(model.params, model)
    changes, state = optimizer.update(gradient, state)
    return optax.apply_updates(model.params, changes), state, value


print(f"Compiling a step for {len(model.params) // 2} adapters...", flush=True)
state = optimizer.init(model.params)
for _ in range(STEPS):
    params, state, value = update(model, state)
    model = model.with_params(params)
    print(f"loss: {value:.4f}", flush=True)
model.save("tuned.onnx")

session = onnxruntime.InferenceSession("tuned.onnx")
no_past = {x.name: np.zeros((1, 3, 0, 64), np.float32) for x in model.inputs if "past" in x.name}
for question in FACTS:
    tokens = prompt(question)
    while tokens[-1] != END and len(tokens) < LENGTH:
        feeds = {"input_ids": [tokens], "attention_mask": [[1] * len(tokens)], **no_past}
        (logits,) = session.run(["logits"], feeds)
        tokens.append(int(logits[0, -1].argmax()))
    print(question, tokenizer.decode(tokens[len(prompt(question)) :]))
