"""`model(x)` beside onnxruntime on a CPU, and beside PyTorch on a GPU."""

import time
from functools import partial

import jax
import onnxruntime

import onnx2jax
from benchmarks import report
from benchmarks.workloads import CALLS, Workload
from onnx2jax.errors import DynamicShapeError
from onnx2jax.tools import timing
from onnx2jax.tools.distance import relative_error


def run(args):
    on_gpu, ratios = args.device == "gpu", []
    peers = ["PyTorch", "torch.compile"] if on_gpu else ["onnxruntime"]
    report.race_header(peers, "Frozen in jit, over plain", "Conversion, s", "First call, s")
    for name, work in CALLS.items():
        if not args.selects(name) or (work.is_published and (args.offline or on_gpu)):
            continue
        path, feeds = work.file(), jax.device_put(work.feeds) if on_gpu else work.feeds
        start = time.perf_counter()
        model = onnx2jax.convert(path)
        converted = time.perf_counter() - start
        rng = jax.random.key(0) if work.is_random else None
        ours = partial(model, feeds, rng=rng)
        first = timing.seconds(ours)

        others = _pytorch(work) if on_gpu else _onnxruntime(work)
        for other in others.values():
            want = [x.cpu().numpy() if on_gpu else x for x in other()]
            _compare(name, work, jax.tree.leaves(ours()), want)
        label = name if work.in_mean else f"{name} (not in the mean)"
        extra = (
            _frozen_over_plain(model, feeds, rng, args.seconds),
            f"{converted:.2f}",
            f"{first:.2f}",
        )
        ratio = report.race(label, ours, others, args.seconds, *extra)
        ratios += [ratio] * work.in_mean
    report.summary(ratios)


def _frozen_over_plain(model, feeds, rng, seconds):
    inside_jit = partial(jax.jit(lambda f, feeds: f(feeds, rng=rng)), model.frozen(), feeds)
    try:
        inside_jit()
    except DynamicShapeError:
        return "does not fit"
    return f"{report.paired_ratio(inside_jit, partial(model, feeds, rng=rng), seconds):.2f}"


def _compare(name, work, got, want):
    if work.original is None:
        return report.agree(name, got, want, work.tolerance)
    exact = _onnxruntime(Workload(work.original, work.feeds))["onnxruntime"]()
    return report.agree(name, got, exact, 1.05 * relative_error(want, exact))


def _onnxruntime(work):
    onnxruntime.set_default_logger_severity(3)
    session = onnxruntime.InferenceSession(work.file(), providers=["CPUExecutionProvider"])
    return {"onnxruntime": partial(session.run, None, work.feeds)}


def _pytorch(work):
    import torch

    from benchmarks import networks

    network, x = networks.on_device(work, "gpu")

    @torch.no_grad()
    def call(function):
        return networks.finished([function(x)])

    return {
        "PyTorch": partial(call, network),
        "torch.compile": partial(call, torch.compile(network)),
    }
