import sys

import jax.numpy as jnp
import numpy as np
import pytest

import onnx2jax
from onnx2jax import Onnx2JaxError
from onnx2jax.tools.checking import relative_error
from tests.onnx_models import normal, parse, small_network

NOISY = """g (float[N, 3] x) => (float[N, 3] y) {
    noise = RandomNormalLike(x)
    [mix] noisy = Add(x, noise)
    y = Tanh(noisy)
}"""


def test_symbolic_sizes_need_no_inputs():
    report = onnx2jax.check(small_network())
    assert report and report.first_difference is None
    assert report.inputs == {"x": "float32[1, 3]"}
    assert 0 <= report.errors["y"] < 1e-5
    assert str(report).endswith("agrees with onnxruntime")


@pytest.mark.parametrize(
    ("op", "broken", "node"),
    [("Tanh", jnp.sin, "activation"), ("Gemm", lambda x, w, b: x @ w, "first")],
)
def test_broken_rule_is_named(op, broken, node):
    report = onnx2jax.check(small_network(), {"x": normal(4, 3)}, rules={("", op): broken})
    assert not report
    assert report.first_difference == f"node '{node}' ({op}, opset 21)"


def test_sizes_are_tried_until_one_fits():
    proto = parse("g (float[N, K] x) => (float[N, 2] y) { y = MatMul(x, w) }", w=normal(224, 2))
    assert onnx2jax.check(proto).inputs == {"x": "float32[1, 224]"}
    proto = parse("g (float[N, K] x) => (float[N, 2] y) { y = MatMul(x, w) }", w=normal(7, 2))
    with pytest.raises(Onnx2JaxError, match=r"\['x'\] were made up; give real inputs"):
        onnx2jax.check(proto)


def test_cut_and_fixed_inputs():
    proto = parse("""g (float[6] x, int64[2] dims, float[2] other) => (float[?, ?] y, float[2] z) {
        rows = Reshape(x, dims)
        y = Neg(rows)
        z = Abs(other)
    }""")
    report = onnx2jax.check(proto, outputs=["rows"], constants={"dims": [2, 3]})
    assert report and list(report.errors) == ["rows"]


def test_strings_and_sequences():
    proto = parse("""g (string[N] s, seq(float[2]) xs) => (string[N] t, seq(float[2]) ys) {
        t = StringConcat(s, s)
        ys = Identity(xs)
    }""")
    assert onnx2jax.check(proto).errors == {"t": 0, "ys": 0}


def test_both_runtimes_use_the_same_random_draws():
    assert onnx2jax.check(parse(NOISY))
    report = onnx2jax.check(parse(NOISY), rules={("", "Add"): jnp.subtract})
    assert "'mix'" in report.first_difference


def test_draws_that_cannot_be_shared_are_no_difference():
    proto = parse("""g (float[99] x) => (float[99] y) <float half = {0.5}, bool on = {1}> {
        y = Dropout(x, half, on)
    }""")
    with pytest.raises(Onnx2JaxError, match=r"other results on each run.*outputs="):
        onnx2jax.check(proto)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"feeds": {"z": normal(1, 3)}}, r"cannot name 'z'"),
        ({"feeds": {"x": normal(3)}}, r"expected x: float32\[batch, 3\]"),
        ({"feeds": normal(1, 3)}, "maps input names"),
        ({"inputs": ["active"]}, "cannot take inputs="),
    ],
)
def test_wrong_arguments(arguments, message):
    with pytest.raises(Onnx2JaxError, match=message):
        onnx2jax.check(small_network(), **arguments)


def test_missing_runtime_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(Onnx2JaxError, match=r"\[onnxruntime\] extra"):
        onnx2jax.check(small_network())


@pytest.mark.parametrize(
    ("got", "want", "error"),
    [
        ([3.0, 4.5], [3.0, 4.0], 0.1),
        ([np.nan, np.inf, 1], [np.nan, np.inf, 1], 0),
        ([np.nan, 1], [1, 1], np.inf),
        ([1, 1], [np.inf, 1], np.inf),
        ([1, 1], [1], np.inf),
        (["a"], [b"a"], 0),
        (["a"], ["b"], np.inf),
    ],
)
def test_relative_error(got, want, error):
    assert relative_error(np.array(got), np.array(want)) == pytest.approx(error)


@pytest.mark.parametrize("name", ["saved", "frozen.pb"])
def test_tensorflow_files(tmp_path, name):
    tf = pytest.importorskip("tensorflow")
    module = tf.Module()
    module.w = tf.Variable(normal(3, 4)) if name == "saved" else normal(3, 4)
    module.call = tf.function(
        lambda x: tf.nn.softmax(tf.tanh(x @ module.w, "act")), autograph=False
    )
    function = module.call.get_concrete_function(tf.TensorSpec([None, 3], name="x"))
    if name == "saved":
        tf.saved_model.save(module, str(tmp_path / name), function)
    else:
        (tmp_path / name).write_bytes(function.graph.as_graph_def().SerializeToString())

    assert str(onnx2jax.check(tmp_path / name)).endswith("agrees with tensorflow")
    report = onnx2jax.check(tmp_path / name, rules={("tensorflow", "Tanh"): lambda x, **_: -x})
    assert "act' (tensorflow.Tanh)" in report.first_difference
    with pytest.raises(Onnx2JaxError, match="write a SavedModel"):
        onnx2jax.check(function)
