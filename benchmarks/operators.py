"""Single heavy operators at realistic sizes, beside onnxruntime or TensorFlow on a CPU."""

import importlib.util
from functools import partial

import jax
import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import onnx2jax
from benchmarks import memory, report
from benchmarks.workloads import floats, integers


def uniform(*shape):
    return np.random.default_rng(1).random(shape, np.float32)


def boxes(count, largest, field):
    corners, sizes = np.split(uniform(count, 4), 2, 1)
    return np.hstack([corners * field, corners * field + 2 + sizes * largest])


def node(op, fed, *stored, outputs=1, **attributes):
    """Our call and onnxruntime's, for the `fed` inputs and then those that the file stores."""
    feeds = {f"x{i}": x for i, x in enumerate(fed)}
    weights = [(f"w{i}" * (w is not None), w) for i, w in enumerate(stored)]
    results = [f"y{i}" for i in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op, [*feeds, *(name for name, _ in weights)], results, **attributes)],
        op,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in results],
        [numpy_helper.from_array(np.asarray(w), name) for name, w in weights if name],
    )
    proto = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    ours = partial(onnx2jax.convert(proto), jax.device_put(feeds))
    return ours, partial(session.run, None, feeds)


def traced(function, *inputs):
    """Our call and TensorFlow's, for `function(tf, *inputs)`."""
    import tensorflow as tf

    tensors = list(map(tf.constant, inputs))
    theirs = tf.function(lambda *xs: function(tf, *xs)).get_concrete_function(*tensors)
    ours = partial(onnx2jax.convert(theirs), *jax.device_put(inputs))
    return ours, partial(theirs, *tensors)


def conv(x, w, op="Conv", dtype=np.float32, **attributes):
    inputs = [(floats(*shape) * 9).astype(dtype) for shape in (x, w)]
    attributes = {"pads": [n // 2 for n in w[2:]] * 2, **attributes}
    return node(op, inputs[:1], inputs[1], **attributes)


def pool(op, x, window, stride=1, **attributes):
    attributes = {"pads": [(n - stride) // 2 for n in window] * 2, **attributes}
    return node(op, [floats(*x)], kernel_shape=window, strides=[stride] * len(window), **attributes)


def suppression(count, classes, skew, limit, least):
    fed = [boxes(count, 100, 600)[None], uniform(1, classes, count) ** skew]
    return node("NonMaxSuppression", fed, [limit], np.float32([0.5]), np.float32([least]))


def top_k(x, k, **attributes):
    return node("TopK", [x], [k], outputs=2, **attributes)


def resize(x, size, **attributes):
    return node("Resize", [floats(*x)], None, None, [*x[:2], *size], **attributes)


def roi_align(largest, **attributes):
    regions = np.vstack([np.float32([[1, 1, 160, 160]]), boxes(399, largest, 130)])
    fed = [floats(1, 256, 168, 168), regions, np.zeros(400, np.int64)]
    return node("RoiAlign", fed, output_height=7, output_width=7, **attributes)


def scatter_elements(**attributes):
    fed = [floats(20000, 64), integers(20000, 50000, 1).repeat(64, 1), floats(50000, 64)]
    return node("ScatterElements", fed, **attributes)


ONNX = {
    "Conv depthwise 9x9": lambda: conv((1, 256, 32, 32), (256, 1, 9, 9), group=256),
    "Conv depthwise 31x31": lambda: conv((1, 128, 56, 56), (128, 1, 31, 31), group=128),
    "Conv depthwise 5x5x5": lambda: conv((1, 32, 32, 32, 32), (32, 1, 5, 5, 5), group=32),
    "Conv depthwise 127": lambda: conv((2, 256, 1000), (256, 1, 127), group=256, strides=[2]),
    "Conv depthwise blur": lambda: conv((1, 3, 512, 512), (3, 1, 21, 21), group=3),
    "Conv one channel": lambda: conv((1, 1, 160000), (1, 1, 255)),
    "Conv grouped 128": lambda: conv((1, 768, 250), (768, 48, 128), group=16),
    "Conv grouped 3x3": lambda: conv((8, 256, 112, 112), (256, 8, 3, 3), group=32, strides=[2, 2]),
    "Conv 3-D": lambda: conv((2, 64, 32, 64, 20), (64, 64, 3, 3, 3)),
    "Conv 3-D wide": lambda: conv((1, 32, 64, 64, 64), (32, 32, 3, 3, 3)),
    "Conv 3-D stem": lambda: conv((1, 3, 16, 112, 112), (64, 3, 3, 7, 7), strides=[1, 2, 2]),
    "Conv float16": lambda: conv((1, 64, 512, 512), (64, 64, 3, 3), dtype=np.float16),
    "Conv 9x9": lambda: conv((1, 64, 256, 256), (3, 64, 9, 9)),
    "ConvInteger 3x3": lambda: conv((1, 64, 256, 256), (64, 64, 3, 3), "ConvInteger", np.int8),
    "ConvInteger 9x9": lambda: conv((1, 16, 128, 128), (32, 16, 9, 9), "ConvInteger", np.int8),
    "ConvTranspose inverse STFT": lambda: conv(
        (1, 1026, 200), (1026, 1, 1024), "ConvTranspose", strides=[256]
    ),
    "ConvTranspose vocoder": lambda: conv(
        (1, 512, 200), (512, 256, 16), "ConvTranspose", strides=[8]
    ),
    "ConvTranspose stride 32": lambda: conv(
        (1, 512, 500), (512, 1, 64), "ConvTranspose", strides=[32]
    ),
    "ConvTranspose 16x": lambda: conv(
        (1, 21, 32, 32), (21, 21, 32, 32), "ConvTranspose", strides=[16, 16]
    ),
    "ConvTranspose depthwise": lambda: conv(
        (1, 21, 32, 32), (21, 1, 32, 32), "ConvTranspose", strides=[16, 16], group=21
    ),
    "MaxPool 3x3": lambda: pool("MaxPool", (8, 64, 112, 112), [3, 3], 2),
    "MaxPool 5x5": lambda: pool("MaxPool", (1, 512, 40, 40), [5, 5]),
    "MaxPool 13x13": lambda: pool("MaxPool", (1, 512, 40, 40), [13, 13]),
    "MaxPool heat map": lambda: pool("MaxPool", (1, 1, 1024, 1024), [9, 9]),
    "MaxPool 301": lambda: pool("MaxPool", (4, 64, 8000), [301]),
    "MaxPool tiles": lambda: pool("MaxPool", (4, 64, 128, 128), [32, 32], 32),
    "MaxPool with indices": lambda: pool("MaxPool", (4, 64, 112, 112), [2, 2], 2, outputs=2),
    "MaxPool 9x9 with indices": lambda: pool("MaxPool", (1, 256, 40, 40), [9, 9], outputs=2),
    "AveragePool 3x3": lambda: pool("AveragePool", (8, 256, 35, 35), [3, 3]),
    "AveragePool 31x31": lambda: pool("AveragePool", (1, 32, 128, 128), [31, 31]),
    "AveragePool tiles": lambda: pool("AveragePool", (1, 2048, 60, 60), [20, 20], 20),
    "LpPool 7x7x7": lambda: pool("LpPool", (1, 16, 32, 32, 32), [7, 7, 7]),
    "NonMaxSuppression sparse": lambda: suppression(25000, 80, 300, 100, 0.25),
    "NonMaxSuppression dense": lambda: suppression(20000, 1, 1, 2000, 0),
    "NonMaxSuppression few": lambda: suppression(2000, 90, 2000, 100, 0.3),
    "TopK float32": lambda: top_k(floats(16, 128000), 50),
    "TopK float16": lambda: top_k(floats(16, 128000).astype(np.float16), 10),
    "TopK int32": lambda: top_k(integers(10**9, 16, 128000, dtype=np.int32), 10),
    "TopK smallest": lambda: top_k(floats(2048, 2048), 20, largest=0),
    "TopK first axis": lambda: top_k(floats(50000, 64), 5, axis=0),
    "TopK all": lambda: top_k(floats(4, 50000), 50000),
    "ArgMax": lambda: node("ArgMax", [floats(128, 128000)], axis=1),
    "ArgMax channels": lambda: node("ArgMax", [floats(1, 21, 512, 512)], axis=1),
    "ArgMax short rows": lambda: node("ArgMax", [floats(100000, 80)], axis=1),
    "ArgMin last": lambda: node("ArgMin", [floats(8192, 1024)], axis=1, select_last_index=1),
    "ArgMin first axis": lambda: node("ArgMin", [floats(8192, 1024)]),
    "Resize antialiased": lambda: resize((1, 3, 3000, 4000), (224, 224), mode="cubic", antialias=1),
    "Resize antialiased features": lambda: resize(
        (1, 64, 256, 256), (100, 100), mode="linear", antialias=1
    ),
    "Resize linear": lambda: resize((1, 21, 65, 65), (513, 513), mode="linear"),
    "Resize linear photo": lambda: resize((1, 3, 1080, 1920), (640, 640), mode="linear"),
    "Resize cubic": lambda: resize((1, 3, 256, 256), (1000, 1000), mode="cubic"),
    "Resize nearest": lambda: resize((1, 256, 50, 50), (99, 99)),
    "RoiAlign adaptive": lambda: roi_align(24),
    "RoiAlign maximum": lambda: roi_align(24, mode="max"),
    "RoiAlign 2x2": lambda: roi_align(24, sampling_ratio=2),
    "MaxRoiPool": lambda: node(
        "MaxRoiPool",
        [floats(1, 512, 38, 50), np.pad(boxes(300, 12, 24), [(0, 0), (1, 0)])],
        pooled_shape=[7, 7],
    ),
    "GridSample": lambda: node("GridSample", [floats(2, 64, 128, 128), floats(2, 128, 128, 2) / 2]),
    "GridSample photo": lambda: node(
        "GridSample", [floats(1, 3, 720, 1280), floats(1, 720, 1280, 2) / 2]
    ),
    "DeformConv": lambda: node(
        "DeformConv",
        [floats(1, 128, 64, 64), floats(128, 128, 3, 3), floats(1, 18, 64, 64)],
        pads=[1] * 4,
    ),
    "Col2Im": lambda: node("Col2Im", [floats(1, 64 * 9, 128 * 128)], [130, 130], [3, 3]),
    "MaxUnpool": lambda: node(
        "MaxUnpool",
        [floats(4, 64, 56, 56), np.arange(4 * 64 * 56 * 56).reshape(4, 64, 56, 56) * 4],
        kernel_shape=[2, 2],
        strides=[2, 2],
    ),
    "CumSum": lambda: node("CumSum", [floats(64, 50000)], 1),
    "CumSum first axis": lambda: node("CumSum", [floats(4096, 1024)], 0),
    "Gather": lambda: node("Gather", [floats(30000, 768), integers(30000, 8, 512)]),
    "Gather last axis": lambda: node("Gather", [floats(1024, 4096), integers(4096, 2048)], axis=1),
    "GatherElements": lambda: node(
        "GatherElements", [floats(2048, 2048), integers(2048, 2048, 1024)], axis=1
    ),
    "GatherND": lambda: node("GatherND", [floats(512, 512, 32), integers(512, 100000, 2)]),
    "ScatterElements": scatter_elements,
    "ScatterElements add": lambda: scatter_elements(reduction="add"),
    "ScatterND": lambda: node(
        "ScatterND", [floats(200000, 64), np.arange(0, 200000, 7)[:, None], floats(28572, 64)]
    ),
    "Pad reflect": lambda: node("Pad", [floats(1, 64, 256, 256)], [0, 0, 3, 3] * 2, mode="reflect"),
    "LRN": lambda: node("LRN", [floats(8, 96, 55, 55)], size=5),
    "Softmax": lambda: node("Softmax", [floats(64, 128000)]),
    "Softmax channels": lambda: node("Softmax", [floats(1, 21, 512, 512)], axis=1),
    "LogSoftmax": lambda: node("LogSoftmax", [floats(64, 128000)]),
    "ReduceMax": lambda: node("ReduceMax", [floats(64, 1024, 256)], [1]),
    "ReduceMean": lambda: node("ReduceMean", [floats(8, 256, 64, 64)], [2, 3]),
    "ReduceLogSumExp": lambda: node("ReduceLogSumExp", [floats(256, 32000)], [1]),
    "GlobalMaxPool": lambda: node("GlobalMaxPool", [floats(8, 1024, 2048)]),
    "InstanceNormalization": lambda: node(
        "InstanceNormalization", [floats(1, 64, 256, 256)], floats(64), floats(64)
    ),
    "Einsum": lambda: node(
        "Einsum", [floats(1, 100, 256), floats(1, 256, 128, 128)], equation="bqc,bchw->bqhw"
    ),
    "DFT": lambda: node("DFT", [floats(512, 2048, 1)]),
    "STFT": lambda: node("STFT", [floats(1, 480000, 1)], 128, uniform(512)),
    "Unique": lambda: node("Unique", [integers(5000, 500000)], outputs=4),
    "NonZero": lambda: node("NonZero", [floats(2000, 2000) > 1]),
    "Compress": lambda: node("Compress", [floats(200000, 64), floats(200000) > 1], axis=0),
}

TENSORFLOW = {
    "tf depthwise 9x9": lambda: traced(
        lambda tf, x, w: tf.nn.depthwise_conv2d(x, w, [1] * 4, "SAME"),
        floats(1, 32, 32, 256),
        floats(9, 9, 256, 1),
    ),
    "tf MaxPool": lambda: traced(
        lambda tf, x: tf.nn.max_pool2d(x, 13, 1, "SAME"), floats(1, 40, 40, 512)
    ),
    "tf Dilation2D": lambda: traced(
        lambda tf, x, w: tf.nn.dilation2d(x, w, [1] * 4, "SAME", "NHWC", [1] * 4),
        floats(1, 256, 256, 16),
        floats(7, 7, 16),
    ),
    "tf ExtractImagePatches": lambda: traced(
        lambda tf, x: tf.image.extract_patches(x, [1, 3, 3, 1], [1] * 4, [1] * 4, "SAME"),
        floats(1, 128, 128, 64),
    ),
    "tf ArgMax": lambda: traced(lambda tf, x: tf.argmax(x, -1), floats(1, 512, 512, 21)),
    "tf TopK": lambda: traced(lambda tf, x: list(tf.math.top_k(x, 100)), floats(8, 200000)),
    "tf NonMaxSuppression": lambda: traced(
        lambda tf, b, s: tf.image.non_max_suppression(b, s, 300),
        boxes(50000, 100, 600),
        floats(50000),
    ),
    "tf CropAndResize": lambda: traced(
        lambda tf, x, b: tf.image.crop_and_resize(x, b, [0] * 300, [14, 14]),
        floats(1, 64, 64, 256),
        boxes(300, 30, 60) / 100,
    ),
    **{
        f"tf resize {method}{' antialiased' * antialias}": partial(
            lambda **how: traced(
                lambda tf, x: tf.image.resize(x, [300, 300], **how), uniform(1, 2000, 3000, 3)
            ),
            method=method,
            antialias=antialias,
        )
        for method, antialias in [("bilinear", False), ("bicubic", True), ("area", False)]
    },
    "tf UnsortedSegmentSum": lambda: traced(
        lambda tf, x, ids: tf.math.unsorted_segment_sum(x, ids, 10000),
        floats(200000, 64),
        integers(10000, 200000, dtype=np.int32),
    ),
    "tf SegmentMax": lambda: traced(
        lambda tf, x, ids: tf.math.segment_max(x, ids),
        floats(200000, 64),
        np.sort(integers(10000, 200000, dtype=np.int32)),
    ),
    "tf Unique": lambda: traced(
        lambda tf, x: list(tf.unique(x)), integers(5000, 500000, dtype=np.int32)
    ),
}


def run(args):
    onnxruntime.set_default_logger_severity(3)
    report.race_header(["Original runtime"], "Scratch, MB")
    rows, ratios = ONNX | (TENSORFLOW if importlib.util.find_spec("tensorflow") else {}), []
    for name, make in rows.items():
        if args.selects(name):
            ours, theirs = make()
            report.agree(name, jax.tree.leaves(ours()), jax.tree.leaves(theirs()), 1e-3)
            scratch = memory.growth(lambda ours=ours: jax.block_until_ready(ours()))
            ratios.append(report.race(name, ours, {"theirs": theirs}, args.seconds, scratch))
    report.summary(ratios)
