"""The first token from a model of Llama-3-8B's shape with 4-bit weights, beside onnxruntime.

Each side loads the file in a process of its own. It needs 7 GB of disk and 10 GB of memory.
"""

import tempfile
import time

import numpy as np
import onnxruntime

import onnx2jax
from benchmarks import llama, report
from benchmarks.memory import peak_megabytes

PROMPT = np.random.default_rng(0).integers(5000, size=(1, 17))


def ours(path):
    decoder = onnx2jax.Decoder(onnx2jax.convert(path), max_length=1024)
    return lambda: decoder.generate(PROMPT, 1).item()


def theirs(path):
    session, shape = onnxruntime.InferenceSession(path), llama.LLAMA_3_8B
    empty = np.zeros((1, shape.kv_heads, 0, shape.head_size), np.float32)
    feeds = {x.name: empty for x in session.get_inputs()}
    feeds |= {"input_ids": PROMPT, "attention_mask": np.ones_like(PROMPT)}
    return lambda: session.run(["logits"], feeds)[0][0, -1]


def timed(load, path):
    """The prompt's result, and the seconds to load, to give it, and to give it again."""
    times = [time.perf_counter()]
    answer = load(path)
    for _ in range(2):
        times.append(time.perf_counter())
        result = answer()
    return result, np.diff([*times, time.perf_counter()])


def race(path):
    size = sum(file.stat().st_size for file in path.parent.iterdir()) / 1e6
    (logits, their_times), their_peak = peak_megabytes(timed, theirs, path)
    (token, times), peak = peak_megabytes(timed, ours, path)
    # onnxruntime rounds the activations to 8 bits, so a close second may come first.
    report.agree("our token's logit", logits[token], logits.max(), 0.05)
    report.header(f"A file of {size:,.0f} MB", "onnx2jax", "onnxruntime", "Ratio")
    for label, a, b in [
        ("Loading, s", times[0], their_times[0]),
        ("Loading and the first token, s", times[:2].sum(), their_times[:2].sum()),
        ("The same prompt again, s", times[2], their_times[2]),
        ("Peak memory over the file", peak / size, their_peak / size),
    ]:
        report.row(label, f"{a:.2f}", f"{b:.2f}", f"{a / b:.2f}")


def run(_):
    with tempfile.TemporaryDirectory() as folder:
        race(llama.write(folder))
