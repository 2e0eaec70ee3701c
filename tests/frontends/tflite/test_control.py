"""Loops, branches, variables and signatures."""

import jax
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

import onnx2jax
from benchmarks.tflite_files import MODES, converted, litert
from tests.helpers.tflite_files import (
    PLAIN,
    Fed,
    assert_close,
    assert_matches,
    from_function,
    normal,
    one_operator,
    operators_in,
    packed,
)

X = normal(4, 3)
pytestmark = pytest.mark.long


def scanned(x):
    return tf.scan(lambda h, row: tf.tanh(h @ normal(3, 3) + row), x[:, None], tf.zeros([1, 3]))


def nested(x, n):
    def body(i, y):
        return i + 1, tf.cond(i % 2 == 0, lambda: scanned(y)[:, 0], lambda: tf.sin(y) * x)

    return tf.while_loop(lambda i, _: i < n, body, (0, x))[1]


@pytest.mark.parametrize("trips", [0, 3])
def test_loops_and_branches_inside_one_another(trips):
    n, x = np.array(trips, np.int32), tf.constant(X)
    data = from_function(nested, X, n)
    assert operators_in(data) >= {"WHILE", "IF"}
    model = assert_matches(data, X, n)
    with tf.GradientTape() as tape:
        tape.watch(x)
        total = tf.reduce_sum(nested(x, n) ** 2)
    got = jax.jit(jax.grad(lambda x, n: (model(x, n) ** 2).sum()))(X, n)
    assert_close(got, [tape.gradient(total, x).numpy()])


def test_a_loop_that_collects_rows_is_one_scan_and_learns_only_its_weights():
    x = normal(50, 3)
    model = assert_matches(from_function(scanned, x), x)
    program = str(jax.make_jaxpr(model)(x))
    assert program.count("tanh") == 1 and "length=50" in program
    assert [w.shape for w in model.params.values()] == [(3, 3)]


def test_check_names_a_wrong_loop():
    report = onnx2jax.check(from_function(scanned, X), rules={("tflite", "TANH"): jax.numpy.sin})
    assert not report and "tflite.WHILE" in report.first_difference


def fused_lstm(x):
    """The converter knows this function by its attribute, as it knew Keras 2's."""
    marks = {"api_implements": "lstm_0", "time_major": False, "go_backwards": False}

    @tf.function(experimental_attributes=marks, autograph=False)
    def layer(x, h, c, w, r, bias):
        rows = []
        for row in tf.unstack(x, axis=1):
            i, f, new, o = tf.split(row @ w + h @ r + bias, 4, 1)
            c = tf.sigmoid(f) * c + tf.sigmoid(i) * tf.tanh(new)
            rows.append(h := tf.sigmoid(o) * tf.tanh(c))
        return h, tf.stack(rows, 1), h, c, tf.constant(0.0)

    weights = normal(32, 128) / 6, normal(32, 128, seed=1) / 6, normal(128) / 6
    return layer(x, tf.zeros([2, 32]), tf.zeros([2, 32]), *map(tf.constant, weights))[1]


@pytest.mark.parametrize("mode", MODES)
def test_the_converters_fused_lstm(mode):
    x = normal(2, 6, 32)
    data = from_function(fused_lstm, x, mode=mode, owner=tf.Module())
    assert "UNIDIRECTIONAL_SEQUENCE_LSTM" in operators_in(data)
    model, (want,) = onnx2jax.convert(data), litert(data, **PLAIN)(x)
    step = np.diff(np.unique(want)).min() if mode == "int8" else 0
    np.testing.assert_allclose(model(x), want, rtol=0, atol=step + 1e-5)

    with tf.GradientTape() as tape:
        tape.watch(point := tf.constant(x))
        total = tf.reduce_sum(fused_lstm(point))
    got, want = jax.grad(lambda x: model(x).sum())(x), tape.gradient(total, point)
    assert np.linalg.norm(got - want.numpy()) < 0.05 * np.linalg.norm(want)


class Counter(tf.Module):
    def __init__(self):
        self.total, self.calls = tf.Variable(tf.zeros(3)), tf.Variable(tf.zeros(3))
        self.weight = tf.Variable(normal(3))

    def __call__(self, x):
        def body(i):
            self.total.assign_add(x * self.weight)
            return (i + 1,)

        tf.while_loop(lambda i: i < 3, body, [0])
        tf.cond(x[0] > 0, lambda: self.calls.assign_add(tf.ones(3)), lambda: x)
        return self.total + 10 * self.calls


def test_variables_change_with_step_and_are_not_saved_changed(tmp_path):
    counter, path = Counter(), tmp_path / "counter.tflite"
    data = from_function(counter, X[0], owner=counter)
    assert "ASSIGN_VARIABLE" in operators_in(data)
    model, theirs = assert_matches(data, X[0]), litert(data, **PLAIN)
    assert len(model.buffers) == 2
    model.save(path)
    for x in (X[0], -X[0], X[1]):
        y, model = model.step(x)
        assert_close(y, theirs(x))
    with pytest.raises(onnx2jax.Onnx2JaxError, match="cannot hold the state"):
        model.save(path)
    assert path.read_bytes() == data


def test_signatures_name_their_ends_and_share_their_weights(tmp_path):
    module, spec = tf.Module(), tf.TensorSpec([None, 3])
    module.w = tf.Variable(normal(3, 3))
    encode = tf.function(lambda x, shift: {"z": x @ module.w + shift, "same": x})
    decode = tf.function(lambda z: {"x": tf.tanh(z @ module.w)})
    signatures = {
        "encode": encode.get_concrete_function(spec, spec),
        "decode": decode.get_concrete_function(spec),
    }
    tf.saved_model.save(module, tmp_path / "saved", signatures)
    data = converted(tf.lite.TFLiteConverter.from_saved_model(str(tmp_path / "saved")), "float32")
    with pytest.raises(onnx2jax.Onnx2JaxError, match=r"one of \['decode', 'encode'\]"):
        onnx2jax.convert(data)

    encoder = jax.tree.map(lambda w: 2 * w, onnx2jax.convert(data, signature="encode"))
    encoder.save(tmp_path / "tuned.tflite")
    runner = Interpreter(str(tmp_path / "tuned.tflite")).get_signature_runner
    assert_close(
        encoder.run({"x": X, "shift": -X}), jax.tree.leaves(runner("encode")(x=X, shift=-X))
    )
    np.testing.assert_allclose(runner("decode")(z=X)["x"], np.tanh(2 * X @ normal(3, 3)), atol=1e-5)
    assert onnx2jax.check(data, signature="encode") and onnx2jax.check(data, signature="decode")


def test_a_composite_is_its_decomposition():
    file, _ = one_operator("STABLEHLO_COMPOSITE", [Fed(X)], [X])
    inner, _ = one_operator("EXP", [Fed(X)], [X])
    inner.subgraphs[0].operators[0].opcodeIndex = 1
    (operator,) = file.subgraphs[0].operators
    operator.builtinOptions2Type = schema.BuiltinOptions2.StableHLOCompositeOptions
    operator.builtinOptions2 = schema.StableHLOCompositeOptionsT("my.exp", 1, [0], 0, 1)
    file.subgraphs += inner.subgraphs
    file.operatorCodes += inner.operatorCodes
    assert_matches(packed(file), X)


@pytest.mark.parametrize(
    "window", [lambda x, t: x[t : t + 2], lambda x, t: x[1:3, t + 1 : t + 3]], ids=["1", "2"]
)
def test_a_window_of_fixed_width_fits_inside_jit(window):
    x = normal(5, 4)
    assert_matches(from_function(window, x, np.int32(1)), x, np.array(1, np.int32))


def test_a_slice_with_one_bound_from_data():
    data = from_function(lambda x, n: x[:n, :2], X, np.int32(1))
    assert_matches(data, X, np.array(2, np.int32), jit=False)
