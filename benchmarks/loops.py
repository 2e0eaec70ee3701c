"""The cost of a gradient through a Loop that ends at run time, in time and in memory."""

from functools import partial

import jax
import numpy as np
import onnx

import onnx2jax
from benchmarks import report
from benchmarks.memory import peak_megabytes
from onnx2jax.tools import timing

LOOP = """<ir_version: 10, opset_import: ["" : 21]>
g (float[B, N] x, float until) => (float[B, N] y)
<float zero = {0}, float one = {1}, float dt = {0.00001}> {
    y, end = Loop("", "", x, zero) <body = step (int64 i, bool c, float[B, N] v, float t)
    => (bool more, float[B, N] u, float later) {
        mixed = MatMul(v, w)
        slope = Tanh(mixed)
        change = Mul(slope, dt)
        u = Add(v, change)
        later = Add(t, one)
        more = Less(later, until)
    }>
}"""


def calls(shape, trips):
    rng, proto = np.random.default_rng(0), onnx.parser.parse_model(LOOP)
    w = rng.normal(size=(shape[1], shape[1])).astype(np.float32)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
    model, x = onnx2jax.convert(proto), rng.normal(size=shape).astype(np.float32)

    def loss(params, x, until):
        return model.apply(params, x, until).sum()

    functions = {"forward": jax.jit(loss), "gradient": jax.jit(jax.grad(loss, (0, 1)))}
    return {name: partial(f, model.params, x, np.float32(trips)) for name, f in functions.items()}


def differentiate(shape, trips):
    jax.block_until_ready(calls(shape, trips)["gradient"]())


def run(args):
    report.header("State", "Trips", "Forward, ms", "Gradient, ms", "Ratio", "Peak memory, MB")
    for shape in [(1, 4), (16, 64)]:
        for trips in (1000, 100_000):
            functions = calls(shape, trips)
            jax.block_until_ready([function() for function in functions.values()])
            forward, gradient = timing.medians(functions, args.seconds).values()
            peak = peak_megabytes(differentiate, shape, trips)[1]
            times = map(report.milliseconds, (forward, gradient))
            report.row("x".join(map(str, shape)), trips, *times, f"{gradient / forward:.1f}", peak)
