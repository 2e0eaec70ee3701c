"""The gradient of a loss with respect to all weights, beside PyTorch."""

from functools import partial

import jax
import numpy as np
import torch

import onnx2jax
from benchmarks import networks, report
from benchmarks.workloads import GRADIENTS
from onnx2jax.tools import timing


@jax.jit
def gradient(model, x):
    return jax.grad(lambda params: (model.apply(params, x) ** 2).mean())(model.params)


def pytorch_gradient(function, weights, x):
    return networks.finished(torch.autograd.grad((function(x) ** 2).mean(), weights))


def run(args):
    peers, ratios = ["PyTorch", "torch.compile"][: 1 + (args.device == "gpu")], []
    report.race_header(peers, "First call, s")
    for name, work in GRADIENTS.items():
        if not args.selects(name):
            continue
        ours = partial(
            gradient, onnx2jax.convert(work.file()), jax.device_put(work.feeds["sample"])
        )
        first = timing.seconds(ours)

        network, x = networks.on_device(work, args.device)
        weights = dict(network.named_parameters())
        functions = {p: network if p == "PyTorch" else torch.compile(network) for p in peers}
        others = {
            p: partial(pytorch_gradient, f, list(weights.values()), x) for p, f in functions.items()
        }
        found = ours()
        for other in others.values():
            got = np.concatenate([np.ravel(found[key]) for key in weights])
            want = np.concatenate([g.cpu().numpy().ravel() for g in other()])
            report.agree(name, got, want, work.tolerance)
        ratios.append(report.race(name, ours, others, args.seconds, f"{first:.1f}"))
    report.summary(ratios)
