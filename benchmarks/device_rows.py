"""The rows of `benchmarks.device`: calls, gradients and generation, beside PyTorch.

A row is a context that makes PyTorch's side ready, and gives a function that measures both sides.
"""

import contextlib
import tempfile
from functools import partial

import jax
import numpy as np
import torch

import onnx2jax
from benchmarks import gradients, llama, llama_in_pytorch, networks, report
from benchmarks.workloads import CALLS, GRADIENTS, integers
from onnx2jax.tools import timing
from onnx2jax.tools.distance import relative_error

COLUMNS = "onnx2jax, ms", "PyTorch, ms", "Ratio", "torch.compile, ms", "Ratio", "First, s", "Error"
SECONDS, NEW_TOKENS = 0.5, 64


def compiled(network, device):
    """On a CPU only this script is tried out, which needs no compiler for C++."""
    return torch.compile(network, backend="inductor" if device == "cuda" else "eager")


def flat(tensors):
    return np.concatenate([np.ravel(x.cpu() if torch.is_tensor(x) else x) for x in tensors])


def with_tf32(is_allowed, function):
    flags = torch.backends.cuda.matmul, torch.backends.cudnn
    before = [flag.allow_tf32 for flag in flags]
    for flag in flags:
        flag.allow_tf32 = is_allowed
    result = flat(function())
    for flag, value in zip(flags, before, strict=True):
        flag.allow_tf32 = value
    return result


def cells(ours, peers, first, error):
    times = timing.medians({"ours": ours, **dict(enumerate(peers))}, SECONDS)
    mine, *others = times.values()
    pairs = (cell for x in others for cell in (report.milliseconds(x), f"{mine / x:.2f}"))
    return report.milliseconds(mine), *pairs, f"{first:.1f}", f"{error:.0e}"


@contextlib.contextmanager
def beside(work, device, theirs, ours):
    """Races `ours(model, x, network)` with `theirs(function, x, network)`, which give lists."""
    path, (network, x) = work.file(), networks.on_device(work, device)
    peers = [partial(theirs, f, x, network) for f in (network, compiled(network, device))]
    exact, rounded = (with_tf32(is_allowed, peers[0]) for is_allowed in (False, True))
    peers[1]()

    def measure():
        call = ours(onnx2jax.convert(path), jax.device_put(work.feeds["sample"]), network)
        first, got = timing.seconds(call), flat(call())
        # JAX multiplies in TF32 by default, so it may be about as far off as PyTorch is with that.
        report.agree(work.model, got, exact, work.tolerance + 2 * relative_error(rounded, exact))
        return cells(call, peers, first, relative_error(got, exact))

    yield measure


def call(work, device):
    @torch.no_grad()
    def theirs(function, x, _):
        return networks.finished([function(x)])

    return beside(work, device, theirs, lambda model, x, _: lambda: [model(x)])


def gradient(work, device):
    def theirs(function, x, network):
        return gradients.pytorch_gradient(function, list(network.parameters()), x)

    def ours(model, x, network):
        names = [name for name, _ in network.named_parameters()]
        return lambda: list(map(gradients.gradient(model, x).get, names))

    return beside(work, device, theirs, ours)


@contextlib.contextmanager
def generation(shape, quantized, batch, device):
    """Greedy tokens from a float16 Llama. PyTorch has the same weights, but always as floats."""
    prompt = integers(shape.words, batch, 17)
    ids = torch.tensor(prompt, device=device)
    with tempfile.TemporaryDirectory() as folder:
        path = llama.write(folder, shape, "float16", quantized)
        network = llama_in_pytorch.load(path, shape, device)

        def theirs(**how):
            tokens = network.generate(ids, max_new_tokens=NEW_TOKENS, do_sample=False, **how)
            return networks.finished([tokens])

        # With a static cache, transformers compiles its step on a GPU.
        peers = theirs, partial(theirs, cache_implementation="static")
        for peer in peers * 2:
            peer()

        def measure():
            lm = onnx2jax.Decoder(onnx2jax.convert(path), 1024)
            ours = partial(lm.generate, prompt, NEW_TOKENS)
            first, tokens = timing.seconds(ours), torch.tensor(np.asarray(ours()), device=device)
            # Rounding decides between near ties, so each token need only be almost PyTorch's best.
            with torch.no_grad():
                logits = network(torch.cat([ids, tokens], 1)).logits[:, -NEW_TOKENS - 1 : -1]
            got, want = logits.gather(2, tokens[..., None].long()), logits.amax(2)
            got, want = flat([got.float()]), flat([want.float()])
            report.agree("Llama", got, want, 1e-2)
            return cells(ours, peers, first, relative_error(got, want))

        yield measure


ROWS = {
    **{name: partial(call, work) for name, work in CALLS.items() if not work.is_published},
    **{f"gradient of {name}": partial(gradient, work) for name, work in GRADIENTS.items()},
    "Llama 8B, int4": partial(generation, llama.LLAMA_3_8B, True, 1),
    "Llama 8B, int4, 8 rows": partial(generation, llama.LLAMA_3_8B, True, 8),
    "Llama 8B, float16": partial(generation, llama.LLAMA_3_8B, False, 1),
}
_TINY = llama.Shape(layers=1, width=64, inner=128, heads=4, kv_heads=2, words=256)
SMALL = {
    "mlp": ROWS["mlp"],
    "gradient of mlp": partial(gradient, CALLS["mlp"]),
    "Llama, int4": partial(generation, _TINY, True, 2),
}
