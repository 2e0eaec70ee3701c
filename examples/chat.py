"""A chat with SmolLM2 that prints tokens as they come. Give a question, or type them one by one.

The first run downloads and exports the model.
"""

import sys

import jax
import numpy as np
from smollm2 import END, exported, tokenizer
from tokenizers.decoders import DecodeStream

import onnx2jax

MAX_LENGTH, MAX_ANSWER, CHUNK = 512, 128, 32

lm = onnx2jax.Decoder(onnx2jax.convert(exported()), MAX_LENGTH)


@jax.jit(donate_argnames="cache")  # The cache is then updated in place.
def feed(lm, cache, ids, mask):
    logits, cache = lm(cache, ids, attention_mask=mask)
    return logits[0, -1].argmax(), cache


def answer(cache, text):
    """Text goes in by chunks of one size and answers by single tokens: two programs in all."""
    ids, stream = tokenizer.encode(text).ids, DecodeStream(skip_special_tokens=True)
    if cache.length[0] + len(ids) + MAX_ANSWER > MAX_LENGTH:
        sys.exit(f"This chat does not fit in {MAX_LENGTH} tokens.")
    for chunk in np.pad(ids, (-len(ids) % CHUNK, 0), constant_values=-1).reshape(-1, 1, CHUNK):
        token, cache = feed(lm, cache, chunk, chunk >= 0)
    for _ in range(MAX_ANSWER):
        if token == END:
            break
        print(stream.step(tokenizer, int(token)) or "", end="", flush=True)
        token, cache = feed(lm, cache, token.reshape(1, 1), None)
    print()
    return cache


print("Ask a question. The first answer waits for two programs to compile.", file=sys.stderr)
cache, before = lm.cache(), "<|im_start|>system\nYou are a helpful assistant."
for question in sys.argv[1:] or sys.stdin:
    turn = f"<|im_end|>\n<|im_start|>user\n{question.strip()}<|im_end|>\n<|im_start|>assistant\n"
    cache, before = answer(cache, before + turn), ""
