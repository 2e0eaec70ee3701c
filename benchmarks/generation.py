"""64 greedy tokens from the language models that `--models` names, beside onnxruntime."""

import time
from functools import partial

import jax
import numpy as np
import onnxruntime

import onnx2jax
from benchmarks import report
from benchmarks.workloads import integers

PROMPT, COUNT = integers(5000, 1, 17), 64


def in_onnxruntime(session, head_size=64):
    """The plain loop, which hands each step's cache to the next."""
    inputs, names = session.get_inputs(), [output.name for output in session.get_outputs()]
    empty = {x.name: (1, x.shape[1], 0, head_size) for x in inputs if x.name.startswith("past")}
    past = {name: np.zeros(shape, np.float32) for name, shape in empty.items()}
    ids, tokens = PROMPT, []
    for length in range(PROMPT.size, PROMPT.size + COUNT):
        mask, positions = np.ones((1, length), np.int64), np.arange(length)[None, -ids.size :]
        feeds = {"input_ids": ids, "attention_mask": mask, "position_ids": positions, **past}
        results = session.run(None, {x.name: feeds[x.name] for x in inputs})
        results = dict(zip(names, results, strict=True))
        past = {name: results[name.replace("past_key_values", "present")] for name in past}
        ids = results["logits"][:, -1:].argmax(-1)
        tokens.append(ids)
    return np.concatenate(tokens, 1)


def run(args):
    report.race_header(["onnxruntime"], "Cold, s", "Arrays over file")
    for path in args.models:
        race(path, args.seconds)


def race(path, seconds):
    start = time.perf_counter()
    model = onnx2jax.convert(path)
    ours = partial(onnx2jax.Decoder(model, max_length=1024).generate, PROMPT, COUNT)
    tokens = np.asarray(ours())
    cold = time.perf_counter() - start
    held = sum({x.unsafe_buffer_pointer(): x.nbytes for x in jax.live_arrays()}.values())
    size = sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*"))
    theirs = partial(in_onnxruntime, onnxruntime.InferenceSession(path))
    report.agree(path, tokens, theirs(), 0)
    extra = f"{cold:.1f}", f"{held / size:.2f}"
    report.race(path.parent.name, ours, {"onnxruntime": theirs}, seconds, *extra)
