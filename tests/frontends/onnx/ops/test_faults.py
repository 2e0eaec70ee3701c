"""Values that onnxruntime refuses are faults, and those that it takes give its results."""

import jax
import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

import onnx2jax
from onnx2jax.errors import OperatorError
from tests.helpers.onnx_cases import Case
from tests.helpers.onnx_models import assert_close, normal, parse, run_onnxruntime

MICROSOFT, ML = "com.microsoft", "ai.onnx.ml"
TABLE, STEP, CACHE = normal(3, 8), normal(1, 1, 16), normal(1, 1, 4, 16)
HEADS = {"num_heads": 1, "kv_num_heads": 1}


def node(op, inputs, good, bad, outputs=1, domain="", opset=24, **attributes):
    """`inputs(n)` are the node's inputs with the integer `n` in the place that is tested."""

    def model(n, stored=()):
        case = Case(op, inputs(np.array(n)), attributes, outputs, domain=domain)
        return case.model(3 if domain == ML else opset, stored)

    return pytest.param(model, good, bad, id=f"{op}-{bad[0]}")


def short(n):
    return np.int32([n])


NODES = [
    node("Gather", lambda n: [TABLE, n], [-3, 2], [3, -4]),
    node("GatherElements", lambda n: [TABLE[0], n[None]], [-8, 7], [8, -9]),
    node("GatherND", lambda n: [TABLE, np.array([[1, n]])], [-8], [8, -9]),
    node("ScatterElements", lambda n: [TABLE[0], n[None], normal(1)], [-8, 7], [8, -9]),
    node("ScatterND", lambda n: [TABLE, np.array([[0, n]]), normal(1)], [-8], [8], reduction="add"),
    node("TensorScatter", lambda n: [CACHE, normal(1, 1, 2, 16), n[None]], [0, 2], [3, -1]),
    node("TensorScatter", lambda n: [CACHE, 2 * CACHE, n[None]], [9], [-1], mode="circular"),
    node("ReverseSequence", lambda n: [normal(3, 1), n[None]], [0, 3], [4, -1]),
    node("Div", lambda n: [np.int32([7, -7]), short(n)], [-2], [0]),
    node("Mod", lambda n: [np.int32([7, -7]), short(n)], [-2], [0]),
    node("NegativeLogLikelihoodLoss", lambda n: [TABLE[:1], n[None]], [-1, 7], [8], opset=13),
    node(
        "SoftmaxCrossEntropyLoss",
        lambda n: [TABLE, np.array([0, n, 1])],
        [-100],
        [-99],
        opset=13,
        ignore_index=-100,
    ),
    node(
        "MaxUnpool",
        lambda n: [normal(1, 1, 1), n.reshape(1, 1, 1)],
        [1],
        [2, -1],
        opset=11,
        kernel_shape=[2],
    ),
    node(
        "RoiAlign", lambda n: [CACHE, np.float32([[0, 0, 2, 2]]), n[None]], [0], [1, -1], opset=16
    ),
    node(
        "GRU",
        lambda n: [normal(3, 1, 1), normal(1, 3, 1), normal(1, 3, 1), None, short(n)],
        [0, 3],
        [4, -1],
        hidden_size=1,
    ),
    node("Attention", lambda n: [CACHE, CACHE, CACHE, None, None, None, n[None]], [4], [5, -1]),
    node("RotaryEmbedding", lambda n: [STEP[None], TABLE, TABLE, n.reshape(1, 1)], [2], [3, -1]),
    node(
        "RotaryEmbedding",
        lambda n: [CACHE[:, :, :2], n[None], TABLE, TABLE],
        [1],
        [2, -1],
        domain=MICROSOFT,
    ),
    node(
        "GroupQueryAttention",
        lambda n: [STEP, STEP, STEP, CACHE, CACHE, short(n), np.int32(4)],
        [3],
        [4, -1],
        3,
        MICROSOFT,
        **HEADS,
    ),
    node(
        "EmbedLayerNormalization",
        lambda n: [short(n)[None], None, TABLE, TABLE, None, normal(8), normal(8)],
        [2],
        [3, -1],
        2,
        MICROSOFT,
    ),
    node("ArrayFeatureExtractor", lambda n: [TABLE, n[None]], [7], [8, -1], domain=ML),
    node("OneHotEncoder", lambda n: [n[None]], [5], [6], domain=ML, cats_int64s=[1, 5], zeros=0),
]


@pytest.mark.parametrize(("build", "good", "bad"), NODES)
def test_a_fault_is_what_onnxruntime_refuses(build, good, bad):
    proto, feeds = build(good[0])
    model = onnx2jax.convert(proto)
    jitted = jax.jit(lambda feeds: model.run(feeds)["y0"])
    for n in good:
        feeds = build(n)[1]
        assert_close(model(feeds), want := run_onnxruntime(proto, feeds))
        assert_close(jitted(feeds), want[0])
    for n in bad:
        feeds = build(n)[1]
        with pytest.raises((Fail, InvalidArgument, RuntimeException)):
            run_onnxruntime(proto, feeds)
        with pytest.raises(OperatorError, match=f"node 'y0' .*{proto.graph.node[0].op_type}"):
            model(feeds)
        y = np.asarray(jitted(feeds))
        assert (np.isnan(y) if y.dtype.kind == "f" else y == np.iinfo(y.dtype).min).all()


@pytest.mark.parametrize("index", [3, -4, 2**32 + 1])
@pytest.mark.parametrize("size", [0, 3])
def test_the_message_shows_the_index(index, size):
    model = onnx2jax.convert(parse("g (float[n] x, int64[2] at) => (y) { y = Gather(x, at) }"))
    shown = "2147483647 or beyond" if index > 2**31 else index
    with pytest.raises(OperatorError, match=f"index {shown} is out of range .* size {size}"):
        model(normal(size), np.array([index, index]))


def test_constant_indices_and_divisors_make_no_fault_and_need_no_64_bits():
    text = """g (float[3, 8] x, int32[2] n) => (y, z) {
        rows = Gather(x, at)  picked = GatherND(x, pairs)  y = ScatterND(rows, pairs, picked)
        third = Div(n, three)  z = Mod(third, three) }"""
    constants = {"at": np.array([2, 0, 0]), "pairs": np.array([[1, -1], [0, 3]])}
    model = onnx2jax.convert(parse(text, three=np.int32(3), **constants))
    program = str(jax.make_jaxpr(model)(TABLE, np.int32([4, 9])))
    assert "reduce_and" not in program
    assert "with_x64" not in program


def test_a_fault_in_a_batched_scan_is_reported():
    text = """g (float[1, 3] x, int64[1, 2] at) => (last, y) {
        last, y = Scan<num_scan_inputs = 1, body = b (row, i) => (same, item) {
            same = Identity(row)  item = Gather(row, i) }>("", x, at) }"""
    model = onnx2jax.convert(parse(text, opset=8))
    assert model([[5, 6, 7]], [[2, 0]])[1].tolist() == [[7, 5]]
    with pytest.raises(OperatorError, match="index 3 is out of range"):
        model([[5, 6, 7]], [[2, 3]])
