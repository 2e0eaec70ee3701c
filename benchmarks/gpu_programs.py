"""What XLA compiles for an H100, beside the same networks written directly in JAX.

It needs `jax[cuda13]`, and without a GPU `JAX_PLATFORMS=cpu`.
`--models` names exports of SmolLM2-135M.
"""

from functools import partial

import jax

import onnx2jax
from benchmarks import h100, handwritten, report
from benchmarks.workloads import CALLS, prompts


def run(args):
    report.header("Program", "Scratch, MB", "By hand, MB", "Ratio", "Copies", "By hand")
    resnet, minilm = CALLS["resnet50_8"], CALLS["minilm_8x128"]
    networks = [
        ("resnet50_8", resnet.file(), resnet.feeds["sample"], handwritten.resnet50),
        ("minilm_8x128", minilm.file(), minilm.feeds, handwritten.minilm),
        *((f"{p.parent.name}_4x512", p, None, handwritten.smollm2) for p in args.models),
    ]
    for name, path, x, network in networks:
        if args.selects(name):
            model = onnx2jax.convert(path)
            x = prompts(model, 4, 512) if x is None else x
            theirs, weights = handwritten.with_weights(network, x)
            frozen = jax.eval_shape(onnx2jax.Model.frozen, model)
            compare(name, (lambda f, x: f(x), frozen, x), (theirs, weights, x))
            ours = partial(gradient, model.apply), model.params, x
            compare(f"{name}, gradient", ours, (partial(gradient, theirs), weights, x))


def gradient(function, weights, x):
    return jax.grad(lambda w: (jax.tree.leaves(function(w, x))[0] ** 2).mean())(weights)


def compare(name, *calls):
    programs = [h100.compiled(*call) for call in calls]
    ours, theirs = (p.memory_analysis().temp_size_in_bytes / 1e6 for p in programs)
    copies = map(h100.copies, programs)
    report.row(name, f"{ours:.0f}", f"{theirs:.0f}", f"{ours / theirs:.2f}", *copies)
