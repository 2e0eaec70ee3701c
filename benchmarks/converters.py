"""The same models through the other converters to JAX. It needs jaxonnxruntime and tf2jax."""

from functools import partial

import jax
import onnx

import onnx2jax
from benchmarks import keras, report
from benchmarks.workloads import CALLS
from onnx2jax.errors import summary
from onnx2jax.tools.distance import relative_error


def jaxonnxruntime(path, feeds):
    from jaxonnxruntime import backend, call_onnx, config  # noqa: F401 (backend registers rules)

    # Its most permissive setting: shapes are frozen from the sample input.
    config.update("jaxort_only_allow_initializers_as_static_args", False)
    function, params = call_onnx.call_onnx_model(onnx.load(path), feeds)
    return partial(jax.jit(function), params, feeds)


def tf2jax(network, x):
    import tensorflow as tf
    import tf2jax

    function, params = tf2jax.convert(tf.function(network), x)
    return partial(jax.jit(lambda params, x: function(params, x)[0]), params, x)


def compare(name, ours, convert, tolerance, seconds):
    try:
        theirs = convert()
        error = relative_error(jax.tree.leaves(theirs())[0], jax.tree.leaves(ours())[0])
    except Exception as failure:
        report.row(name, "", f"fails: {summary(failure)[:80]}", "")
    else:
        if error <= tolerance:
            return [report.race(name, ours, {"theirs": theirs}, seconds)]
        report.row(name, "", f"differs by {error:.0e}", "")
    return []


def run(args):
    report.race_header(["jaxonnxruntime"])
    ratios = []
    for name, work in CALLS.items():
        if args.selects(name) and not (work.is_published and args.offline):
            rng = jax.random.key(0) if work.is_random else None
            ours = partial(onnx2jax.convert(work.file()), work.feeds, rng=rng)
            convert = partial(jaxonnxruntime, work.file(), work.feeds)
            tolerance = 0.2 if work.original else work.tolerance
            ratios += compare(name, ours, convert, tolerance, args.seconds)
    report.summary(ratios)

    print()
    report.race_header(["tf2jax"])
    ratios = []
    for name, network, model, x in keras.exported(args):
        convert = partial(tf2jax, network, x)
        ratios += compare(name, partial(model, x), convert, 1e-3, args.seconds)
    report.summary(ratios)
