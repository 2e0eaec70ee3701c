"""Streams of 12 sizes through a model with `max_dims=`, beside onnxruntime."""

import time
from functools import partial

import jax
import numpy as np
import onnxruntime

import onnx2jax
from benchmarks import published, report
from benchmarks.compiling import compilations
from benchmarks.workloads import floats, integers, tokens


def phonemes(n):
    scales = np.float32([0, 1, 0])  # Without noise, so that the results can be compared.
    return {"input": integers(100, 1, n), "input_lengths": np.array([n]), "scales": scales}


LENGTHS = [9, 41, 17, 128, 23, 12, 77, 33, 56, 20, 101, 28]
WIDTHS = [320, 96, 217, 480, 152, 640, 275, 131, 386, 188, 553, 240]
STREAMS = {
    "minilm": ({"sequence_length": 512}, [tokens(1, n) for n in LENGTHS], 1e-3),
    "ocr_rec": ({("x", 3): 1280}, [{"x": floats(1, 3, 48, n)} for n in WIDTHS], 1e-3),
    "piper": ({("input", 1): 512}, [phonemes(n) for n in LENGTHS], 5e-3),
}


def stream(call, inputs):
    return [jax.block_until_ready(call(feeds)) for feeds in inputs]


def run(args):
    report.race_header(["onnxruntime"], "Cold, s", "Compilations")
    for name, (max_dims, inputs, tolerance) in STREAMS.items():
        if not args.selects(name) or args.offline:
            continue
        path, key = published.download(name), jax.random.key(0)
        session = partial(onnxruntime.InferenceSession(path).run, None)
        start = time.perf_counter()
        model = partial(onnx2jax.convert(path, max_dims=max_dims), rng=key)
        with compilations() as seen:
            stream(model, inputs)
        cold = time.perf_counter() - start
        ours, theirs = (partial(stream, call, inputs) for call in (model, session))
        report.agree(name, jax.tree.leaves(ours()), jax.tree.leaves(theirs()), tolerance)
        report.race(name, ours, {"onnxruntime": theirs}, args.seconds, f"{cold:.1f}", len(seen))
