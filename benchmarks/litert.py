"""TFLite files, beside LiteRT with XNNPACK on 2 threads."""

from functools import partial

import jax

import onnx2jax
from benchmarks import published, report
from benchmarks.tflite_files import NETWORKS, keras_file, litert, samples


def float_files(args):
    for name in () if args.offline else filter(args.selects, published.MEDIAPIPE):
        data = published.download(name).read_bytes()
        yield name, data, samples(onnx2jax.convert(data).inputs[0].shape)[0]
    yield from keras_files(args, ["float32", "float16"])


def keras_files(args, modes):
    for network in NETWORKS:
        for mode in modes:
            if args.selects(name := f"{network}, {mode}"):
                yield name, *keras_file(network, mode)


def table(files, tolerance, seconds):
    report.race_header(["LiteRT"])
    ratios = []
    for name, data, x in files:
        ours, theirs = partial(onnx2jax.convert(data), x), partial(litert(data, num_threads=2), x)
        report.agree(name, jax.tree.leaves(ours()), theirs(), tolerance)
        ratios.append(report.race(name, ours, {"LiteRT": theirs}, seconds))
    report.summary(ratios)


def run(args):
    table(float_files(args), 1e-3, args.seconds)
    print()
    # Layer after layer, one step of difference in a few codes spreads to many.
    table(keras_files(args, ["dynamic", "int8"]), 0.5, args.seconds)
