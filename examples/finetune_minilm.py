"""Fine-tunes MiniLM under a head in JAX, saves encoder.onnx, and runs that in onnxruntime."""

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import optax
from tokenizers import Tokenizer

import onnx2jax

REPOSITORY, REVISION = "Xenova/all-MiniLM-L6-v2", "751bff37182d3f1213fa05d7196b954e230abad9"
TRAIN = {  # 0 is praise, and 1 a complaint.
    "The parcel came early and works well.": 0,
    "Lovely staff, I will be back.": 0,
    "Easy to set up and a joy to use.": 0,
    "Worth every penny.": 0,
    "The parcel came late and broken.": 1,
    "Rude staff, never again.": 1,
    "Hard to set up and it keeps crashing.": 1,
    "A waste of money.": 1,
}
UNSEEN = ["An excellent product, I love it.", "Terrible, it broke after a day."]

tokenizer = Tokenizer.from_pretrained(REPOSITORY, REVISION)
tokenizer.enable_padding()
encoder = onnx2jax.convert(f"hf://{REPOSITORY}@{REVISION}/onnx/model.onnx")


def tokenize(texts):
    encodings = tokenizer.encode_batch(list(texts))
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {
        name: np.int64([getattr(e, field) for e in encodings]) for name, field in fields.items()
    }


def classify(head, states, tokens):
    return jnp.mean(states, 1, where=tokens["attention_mask"][..., None] > 0) @ head


def loss(params, encoder, tokens, labels):
    logits = classify(params["head"], encoder.apply(params["encoder"], tokens), tokens)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


optimizer = optax.partition(
    {"encoder": optax.adamw(2e-5), "head": optax.adam(1e-2)}, {"encoder": "encoder", "head": "head"}
)


@jax.jit
def update(params, state, *arguments):
    value, gradient = jax.value_and_grad(loss)(params, *arguments)
    changes, state = optimizer.update(gradient, state, params)
    return optax.apply_updates(params, changes), state, value


params = {"encoder": encoder.params, "head": jnp.zeros((384, 2))}
state, labels = jax.jit(optimizer.init)(params), np.int32(list(TRAIN.values()))
for _ in range(6):
    params, state, value = update(params, state, encoder, tokenize(TRAIN), labels)
    print(f"loss: {value:.4f}")

tuned = encoder.with_params(params["encoder"])
tuned.save("encoder.onnx")
np.save("head.npy", params["head"])

tokens = tokenize(UNSEEN)
(states,) = onnxruntime.InferenceSession("encoder.onnx").run(None, tokens)
print("classes in onnxruntime:", classify(params["head"], states, tokens).argmax(1))
print(f"largest difference from JAX: {abs(states - tuned(tokens)).max():.1e}")
print(f"largest change by tuning: {abs(states - encoder(tokens)).max():.1e}")
