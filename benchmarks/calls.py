"""`model(x)` beside onnxruntime."""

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
    ratios = []
    report.race_header(["onnxruntime"], "Frozen over plain", "Conversion, s", "First call, s")
    for name, work in CALLS.items():
        if not args.selects(name) or (work.is_published and args.offline):
            continue
        path, feeds = work.file(), work.feeds
        start = time.perf_counter()
        model = onnx2jax.convert(path)
        converted = time.perf_counter() - start
        rng = jax.random.key(0) if work.is_random else None
        ours = partial(model, feeds, rng=rng)
        first = timing.seconds(ours)

        theirs = _onnxruntime(work)
        _compare(name, work, jax.tree.leaves(ours()), theirs())
        label = name if work.in_mean else f"{name} (not in the mean)"
        extra = (
            _frozen_over_plain(model, feeds, rng, args.seconds),
            f"{converted:.2f}",
            f"{first:.2f}",
        )
        ratio = report.race(label, ours, {"onnxruntime": theirs}, args.seconds, *extra)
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
    exact = _onnxruntime(Workload(work.original, work.feeds))()
    return report.agree(name, got, exact, 1.05 * relative_error(want, exact))


def _onnxruntime(work):
    onnxruntime.set_default_logger_severity(3)
    session = onnxruntime.InferenceSession(work.file(), providers=["CPUExecutionProvider"])
    return partial(session.run, None, work.feeds)
