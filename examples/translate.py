"""Translates English into German with T5, in a batch and with beam search. Give the sentences.

The first run downloads and exports the model.
"""

import sys

from t5 import exported
from tokenizers import Tokenizer

import onnx2jax

sentences = sys.argv[1:] or ["The house is wonderful.", "I would like a cup of coffee, please."]

folder = exported()
lm, tokenizer = onnx2jax.Decoder.load(folder), Tokenizer.from_file(f"{folder}/tokenizer.json")
tokenizer.enable_padding()
sources = tokenizer.encode_batch([f"translate English to German: {x}" for x in sentences])
ids, mask = [x.ids for x in sources], [x.attention_mask for x in sources]
tokens = lm.generate(ids, 100, beams=4, attention_mask=mask)
print(*tokenizer.decode_batch(tokens.tolist()), sep="\n")
