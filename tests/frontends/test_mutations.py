"""A damaged file converts or raises `Onnx2JaxError`: no other exception, no crash and no hang."""

import shutil
import tempfile
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from onnx2jax.frontends.tf.checkpoints.checkpoint import read_checkpoint
from onnx2jax.frontends.tf.checkpoints.sorted_table import read_table
from tests.frontends.onnx.test_builder import FUNCTIONS
from tests.frontends.tf import test_control
from tests.frontends.tf.handlers.test_variables import Stateful
from tests.frontends.tf.parsing import test_frames
from tests.frontends.tflite import test_control as tflite_control
from tests.frontends.tflite import test_custom, test_handmade, test_packed_weights, test_stablehlo
from tests.helpers.mutations import table_bytes
from tests.helpers.onnx_models import normal, parse, small_network
from tests.helpers.processes import ROOT, start_python
from tests.helpers.tf_programs import Affine, frozen, tf, traced, v1, version_1_graph
from tests.helpers.tflite_files import from_function, one_operator, packed

CONVOLUTIONS = """g (float[n, 2, 8, 8] x) => (float[n, ?] y) <int64[2] dims = {0, -1}> {
    a = Conv<pads = [1, 1, 1, 1], strides = [2, 2], kernel_shape = [3, 3]>(x, w, b)
    c = BatchNormalization<epsilon = 0.01>(a, b, b, b, v)
    d = Relu(c)
    e = Conv<group = 4, auto_pad = "SAME_UPPER">(d, depthwise)
    f = MaxPool<kernel_shape = [2, 2]>(e)
    h = Transpose<perm = [0, 2, 3, 1]>(f)
    y = Reshape(h, dims)
}"""
CONTROL_FLOW = """g (float[3] x, int64 n, bool go) => (float[3] y, float[?, 3] rows) {
    y, rows = Loop(n, go, x) <body = b (int64 i, bool c, float[3] s) => (bool c, t, row) {
        t = If(c) <
            then_branch = yes () => (float[3] u) { u = Add(s, sparse) },
            else_branch = no () => (float[3] v) {
                k = Constant<value_floats = [1.0, 2.0, 3.0]>()
                v = Mul(s, k)
            }
        >
        row = Softmax<axis = 0>(t)
    }>
}"""
QUANTISED = """g (float[n, 4] x) => (float[n, 4] y) <float s = {0.1}, int8 z = {1}> {
    a = QuantizeLinear(x, s, z)
    b = Transpose(a)
    c = QLinearMatMul(q, s, z, b, s, z, s, z)
    d = MatMulInteger(q, c)
    e = Cast<to = 1>(d)
    f = Mul(e, s)
    y = com.microsoft.MatMulNBits<K = 16, N = 4, block_size = 16>(f, packed, scales)
}"""
CLASSIFIER = """g (float[n, 2] x) => (string[n] y, seq(map(string, float)) z) {
    a = ai.onnx.ml.Scaler<offset = [1.0, 2.0], scale = [2.0, 3.0]>(x)
    y, b = ai.onnx.ml.LinearClassifier<
        coefficients = [1.0, 2.0, 3.0, 4.0], classlabels_strings = ["no", "yes"]
    >(a)
    z = ai.onnx.ml.ZipMap<classlabels_strings = ["no", "yes"]>(b)
}"""


def write_onnx_models(place):
    control = parse(CONTROL_FLOW)
    values, indices = (numpy_helper.from_array(x, "sparse") for x in (normal(1), np.int64([2])))
    control.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [3]))
    shapes = {"w": (4, 2, 3, 3), "b": (4,), "v": (4,), "depthwise": (4, 1, 3, 3)}
    codes = {"q": np.ones((4, 4), np.int8), "packed": np.ones((4, 1, 8), np.uint8)}
    models = {
        "convolutions": parse(CONVOLUTIONS, **{k: normal(*s) ** 2 for k, s in shapes.items()}),
        "control": control,
        "functions": parse(FUNCTIONS),
        "quantised": parse(QUANTISED, **codes, scales=normal(4)),
        "classifier": parse(CLASSIFIER),
    }
    for name, model in models.items():
        onnx.save(model, place(name) / "model.onnx")
    for suffix in ("onnxtxt", "json", "textproto"):
        onnx.save(models["functions"], place(suffix) / f"model.{suffix}")
    options = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
    onnx.save(small_network(), place("external") / "model.onnx", **options)
    shutil.copy(ROOT / "examples/digits.onnx", place("digits") / "model.onnx")


def write_tensorflow_models(place):
    def layers(x):
        x = tf.nn.bias_add(tf.nn.conv2d(x, normal(3, 3, 2, 4), 2, "SAME"), normal(4))
        x = v1.nn.fused_batch_norm(x, *normal(4, 4) ** 2, is_training=False)[0]
        x = tf.nn.depthwise_conv2d(tf.nn.relu6(x), normal(3, 3, 4, 1), [1] * 4, "SAME")
        left, right = tf.split(tf.nn.max_pool2d(x, 2, 1, "VALID"), 2, -1)
        return tf.reshape(left * right, [tf.shape(x)[0], -1]) @ normal(2, 2)

    def program(x, n):
        return test_control.branch(test_control.scanned(x, n)[0], n)

    x, image, affine = normal(2, 3), normal(1, 4, 4, 2), Affine()
    for name, graph, file in [
        ("layers", frozen(traced(layers, image))[0], "model.pb"),
        ("pbtxt", frozen(traced(affine.__call__, x))[0], "model.pbtxt"),
        ("functional", traced(program, x, np.int32(0)).graph.as_graph_def(), "model.pb"),
        ("frames", frozen(traced(program, x, np.int32(0)))[0], "model.pb"),
    ]:
        tf.io.write_graph(graph, str(place(name)), file, as_text=name == "pbtxt")

    policy = tf.train.experimental.MaxShardSizePolicy(40)
    sharded = tf.saved_model.SaveOptions(experimental_sharding_callback=policy)
    for name, module, options in [("stateful", Stateful(), None), ("sharded", affine, sharded)]:
        tf.saved_model.save(module, place(name), traced(module.__call__, x), options)

    with version_1_graph(), v1.Session() as session:
        x, n = v1.placeholder(tf.float32, [None, 3]), v1.placeholder(tf.int32, [])
        options = {"partitioner": v1.fixed_size_partitioner(2), "use_resource": False}
        w = v1.get_variable("w", [2, 3], initializer=v1.ones_initializer(), **options)
        y = test_frames.loops(x * w, n)
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(place("version1")), {"x": x, "n": n}, {"y": y})


def write_tflite_models(place):
    def layers(x):
        x = tf.nn.relu6(tf.nn.conv2d(x, normal(3, 3, 2, 4), 2, "SAME") + normal(4))
        return tf.nn.softmax(tf.reshape(tf.nn.max_pool2d(x, 2, 1, "VALID"), [1, -1]) @ normal(4, 3))

    x, image, counter = normal(4, 3), normal(1, 4, 4, 2), tflite_control.Counter()
    with tempfile.TemporaryDirectory() as saved_model:
        table = test_custom.table_file(["a"], np.int64([1]), 0, saved_model)
    for name, data in {
        "int8": from_function(layers, image, mode="int8"),
        "loops": from_function(tflite_control.nested, x, np.int32(2), mode="float16"),
        "variables": from_function(counter, x[0], owner=counter),
        "sparse": packed(test_handmade.sparse_layer(blocked=True)[0]),
        "lstm": packed(one_operator(*test_handmade.LAYERS["hybrid LSTM"])[0]),
        "blocks": packed(test_packed_weights.FILES["a block shape, asymmetric"]()[0]),
        "composite": packed(test_stablehlo.composite()[0]),
        "scatter": packed(test_stablehlo.scatter("ADD")[0]),
        "sort": packed(test_stablehlo.sort(x, direction=5, axis=0)[0]),
        "detector": packed(test_custom.detector()[0]),
        "flex": test_custom.with_flex(test_custom.scanned, tf.TensorSpec([None, 3])),
        "table": table,
    }.items():
        (place(f"tflite_{name}") / "model.tflite").write_bytes(data)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    def place(name):
        (folder / "originals" / name).mkdir(parents=True)
        return folder / "originals" / name

    folder = tmp_path_factory.mktemp("mutations")
    write_onnx_models(place)
    write_tensorflow_models(place)
    write_tflite_models(place)
    return folder


@pytest.mark.parametrize("count", [1_000, pytest.param(20_000, marks=pytest.mark.slow)])
@pytest.mark.long
def test_mutants_convert_or_are_refused(folder, count):
    process = start_python("-m", "tests.helpers.mutations", folder, 0, count)
    output, errors = process.communicate()
    lines = output.splitlines()
    assert process.returncode == 0, (lines[-1:], errors[-2000:])
    assert not [line for line in lines if "FAULT" in line]
    outcomes = Counter(tuple(line.split()[2:]) for line in lines)
    print(outcomes)
    # Each kind of damage both gets through the loaders and is caught by them.
    assert outcomes.total() == count and len(outcomes) == 6


def test_a_rewritten_index_passes_the_checksums(folder, tmp_path):
    model = shutil.copytree(folder / "originals/version1", tmp_path / "copy") / "saved_model.pb"
    index = model.parent / "variables/variables.index"
    index.write_bytes(table_bytes(read_table(index.read_bytes())))
    np.testing.assert_array_equal(read_checkpoint(model).arrays["w"], np.ones((2, 3)))
