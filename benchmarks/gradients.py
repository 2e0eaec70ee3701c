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
    ratios = []
    report.race_header(["PyTorch"], "First call, s")
    for name, work in GRADIENTS.items():
        if not args.selects(name):
            continue
        ours = partial(
            gradient, onnx2jax.convert(work.file()), jax.device_put(work.feeds["sample"])
        )
        first = timing.seconds(ours)

        network, x = networks.on_device(work, "cpu")
        weights = dict(network.named_parameters())
        theirs = partial(pytorch_gradient, network, list(weights.values()), x)
        found = ours()
        got = np.concatenate([np.ravel(found[key]) for key in weights])
        report.agree(name, got, np.concatenate([*map(np.ravel, theirs())]), work.tolerance)
        ratios.append(report.race(name, ours, {"PyTorch": theirs}, args.seconds, f"{first:.1f}"))
    report.summary(ratios)
