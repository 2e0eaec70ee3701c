"""A chat with SmolLM2 that prints tokens as they come. Give a question, or type them one by one.

The first run downloads and exports the model.
"""

import sys

from smollm2 import exported, prompt, tokenizer
from tokenizers.decoders import DecodeStream

import onnx2jax

lm = onnx2jax.Decoder.load(exported())
ids = tokenizer.encode("<|im_start|>system\nYou are a helpful assistant.<|im_end|>").ids

print("Ask a question. The first answer waits for its programs to compile.", file=sys.stderr)
for question in sys.argv[1:] or sys.stdin:
    ids += tokenizer.encode("\n").ids + prompt(question.strip())
    text = DecodeStream(skip_special_tokens=True)
    for (token,) in lm.stream([ids], 128, repetition_penalty=1.1):
        ids.append(int(token))
        print(text.step(tokenizer, ids[-1]) or "", end="", flush=True)
    print()
