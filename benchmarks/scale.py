"""Fixed costs and growth: call overhead, start-up, large graphs, large files and memory."""

import gc
import tempfile
import time
from functools import partial
from pathlib import Path

import jax
import numpy as np
import onnx
from onnx import TensorProto, helper

import onnx2jax
from benchmarks import report
from benchmarks.memory import megabytes, peak_megabytes
from benchmarks.workloads import CALLS
from onnx2jax.tools import timing


def overhead(args):
    work = CALLS["mlp"]
    model, x = onnx2jax.convert(work.file()), work.feeds["sample"]

    @jax.jit
    def by_hand(p, x):
        for layer in "02":
            x = jax.nn.relu(x @ p[f"{layer}.weight"].T + p[f"{layer}.bias"])
        return x @ p["4.weight"].T + p["4.bias"]

    functions = {"ours": partial(model, x), "by hand": partial(by_hand, model.params, x)}
    report.agree("mlp", functions["ours"](), functions["by hand"](), 1e-5)
    ratio = report.paired_ratio(*functions.values(), args.seconds)
    yield "MLP call, over the same in plain JAX", f"{ratio:.2f}"


def start(name, cache):
    hits, work = [], CALLS[name]
    jax.config.update("jax_compilation_cache_dir", cache)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.monitoring.register_event_listener(lambda event, **_: hits.append(event))
    path = work.file()
    seconds = timing.seconds(lambda: onnx2jax.convert(path)(work.feeds))
    return seconds, sum(event.endswith("/cache_misses") for event in hits)


def start_up(args):
    for name in ["resnet50_1"] + ["minilm_8x128"] * (not args.offline):
        with tempfile.TemporaryDirectory() as cache:
            for label in ("first process", "second process, same compilation cache"):
                (seconds, misses), peak = peak_megabytes(start, name, cache)
                yield (
                    f"Conversion and first call of {name}: {label}",
                    f"{seconds:.1f} s, {misses} compilations, peak {peak} MB",
                )


def chain(nodes, weights=(), width=4):
    """Adds the weights in turn, and negates for the remaining nodes."""
    steps = [("Add", [w.name]) for w in weights] + [("Neg", [])] * (nodes - len(weights))
    graph = helper.make_graph(
        [
            helper.make_node(op, [f"t{i}", *more], [f"t{i + 1}"])
            for i, (op, more) in enumerate(steps)
        ],
        "chain",
        [helper.make_tensor_value_info("t0", TensorProto.FLOAT, ["n", width])],
        [onnx.ValueInfoProto(name=f"t{nodes}")],
        weights,
    )
    return helper.make_model(graph)


def many_nodes(_):
    for nodes in (10_000, 100_000):
        data = chain(nodes).SerializeToString()
        begin = time.perf_counter()
        onnx2jax.convert(data)
        yield f"Conversion of {nodes:,} nodes", f"{time.perf_counter() - begin:.2f} s"


def load(path):
    jax.block_until_ready(onnx2jax.convert(path))


def large_file(_):
    count, width = 25, 25_000_000
    with tempfile.TemporaryDirectory() as folder, Path(folder, "data").open("wb") as data:
        weights = []
        for index in range(count):
            weight = TensorProto(name=f"w{index}", dims=[width], data_type=TensorProto.FLOAT)
            weight.data_location = TensorProto.EXTERNAL
            weight.external_data.add(key="location", value="data")
            weight.external_data.add(key="offset", value=str(data.tell()))
            data.write(np.full(width, index, np.float32).data)
            weights.append(weight)
        data.flush()
        onnx.save(chain(count, weights, width), Path(folder, "large.onnx"))
        peak = peak_megabytes(load, Path(folder, "large.onnx"))[1]
    yield "Loading 2,500 MB of external data", f"peak {peak} MB, {peak / 2500:.2f} times"


def churn():
    def settled():
        gc.collect()
        return megabytes()

    def conversions(count):
        for i in range(count):
            weight = onnx.numpy_helper.from_array(np.full(250_000, i, np.float32), f"w{i}")
            onnx2jax.convert(chain(2, [weight], 250_000))(np.ones((1, 250_000)))

    def sizes(first, last):
        model = onnx2jax.convert(chain(20))
        for size in range(first, last):
            model(np.ones((size, 4)))

    conversions(50)
    levels = [settled()]
    for work in (partial(conversions, 1000), partial(sizes, 1, 201), partial(sizes, 201, 401)):
        work()
        levels.append(settled())
    return levels


def growth(_):
    label = (
        "Memory at the start; after 1,000 conversions and calls; after 200 sizes; after 200 more"
    )
    yield label, "; ".join(f"{level} MB" for level in peak_megabytes(churn)[0])


def run(args):
    report.header("Measure", "Result")
    for measure in (overhead, start_up, many_nodes, large_file, growth):
        for cells in measure(args) if args.selects(measure.__name__) else ():
            report.row(*cells)
