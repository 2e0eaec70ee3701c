"""A chat with SmolLM2 that prints tokens as they come. Give a question, or type them one by one.

The first run downloads the model, and has onnxruntime-genai export it to the folder `smollm2`.
"""

import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import onnx2jax

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
MAX_LENGTH, MAX_ANSWER, CHUNK = 512, 128, 32

source = snapshot_download(
    REPOSITORY, revision=REVISION, allow_patterns=["*.json", "*.safetensors"]
)
if not Path("smollm2/model.onnx").exists():
    print("Exporting the model...", file=sys.stderr)
    builder = [
        sys.executable,
        "-m",
        "onnxruntime_genai.models.builder",
        "-i",
        source,
        "-o",
        "smollm2",
    ]
    options = ["-p", "fp32", "-e", "cpu", "--extra_options", "hf_token=false"]
    quiet = {**os.environ, "ORT_DISABLE_TELEMETRY": "1"}
    subprocess.run([*builder, *options], check=True, stdout=subprocess.DEVNULL, env=quiet)

tokenizer = Tokenizer.from_file(f"{source}/tokenizer.json")
lm = onnx2jax.Decoder(onnx2jax.convert("smollm2/model.onnx"), MAX_LENGTH)


@jax.jit(donate_argnames="cache")  # The cache is then updated in place.
def feed(lm, cache, ids, mask):
    logits, cache = lm(cache, ids, attention_mask=mask)
    return logits[0, -1].argmax(), cache


def answer(cache, text):
    """Text goes in by chunks of one size and answers by single tokens: two programs in all."""
    ids, stream = tokenizer.encode(text).ids, DecodeStream(skip_special_tokens=True)
    if cache.length[0] + len(ids) + CHUNK + MAX_ANSWER > MAX_LENGTH:
        sys.exit(f"This chat does not fit in {MAX_LENGTH} tokens.")
    for chunk in np.pad(ids, (-len(ids) % CHUNK, 0), constant_values=-1).reshape(-1, 1, CHUNK):
        token, cache = feed(lm, cache, chunk, chunk >= 0)
    for _ in range(MAX_ANSWER):
        if token == tokenizer.token_to_id("<|im_end|>"):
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
