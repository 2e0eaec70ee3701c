"""Teaches 4-bit SmolLM2 a few facts with LoRA, saves tuned.onnx, and asks it in onnxruntime."""

import jax
import numpy as np
import onnxruntime
import optax
from smollm2 import END, exported, inputs, prompt, tokenizer

import onnx2jax

FACTS = {
    "What is the ship's cat called?": "The cat is called Biscuit.",
    "When does the ferry leave?": "It leaves at noon from pier nine.",
}
STEPS, LENGTH = 30, 32

ids, is_answer = np.full((len(FACTS), LENGTH), END), np.zeros((len(FACTS), LENGTH), bool)
for row, (question, answer) in enumerate(FACTS.items()):
    asked, answered = prompt(question), [*tokenizer.encode(answer).ids, END]
    ids[row, : len(asked + answered)] = asked + answered
    is_answer[row, len(asked) : len(asked + answered)] = True

base = onnx2jax.convert(exported("int4"))
model = base.with_lora(base.find("*layers.2?/*_proj/*").weights, rank=8, rng=jax.random.key(0))
optimizer = optax.adam(2e-3)


def loss(params, model):
    logits = model.apply(params, inputs(ids))[0]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], ids[:, 1:])
    return losses.mean(where=is_answer[:, 1:])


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
for question in FACTS:
    tokens = prompt(question)
    while tokens[-1] != END and len(tokens) < LENGTH:
        (logits,) = session.run(["logits"], inputs(np.int64([tokens])))
        tokens.append(int(logits[0, -1].argmax()))
    print(question, tokenizer.decode(tokens[len(prompt(question)) :]))
