"""An Assert stops a call where it stops TensorFlow, and changes nothing else about a model."""

import pickle

import jax
import numpy as np
import pytest

import onnx2jax
from onnx2jax.errors import OperatorError
from tests.helpers.tf_programs import (
    assert_close,
    assert_matches,
    frozen,
    saved,
    tf,
    traced,
    v1,
    version_1_graph,
)

GOOD, BAD = np.float32([1, 2, 3]), np.float32([1, -2, 3])


def positive(x):
    return tf.debugging.assert_positive(x, message="keep {x} up")


def stateful(x):
    positive(x)
    return x * x


def in_a_call(x):
    tf.function(stateful)(x)
    return x * x


def in_a_branch(x):
    return tf.cond(x[0] > 0, lambda: stateful(x), lambda: stateful(-x))


def in_an_idle_branch(x):
    tf.cond(x[0] > 0, lambda: in_a_call(x), lambda: x)
    return 2 * x


def in_a_loop(x):
    def body(i, total):
        positive(x[i])
        return i + 1, total + x

    return tf.while_loop(lambda i, _: i < 3, body, [0, x])[1]


def in_a_condition(x):
    def proceeds(i, total):
        positive(x[i])
        return i < 2

    return tf.while_loop(proceeds, lambda i, total: (i + 1, total + x), [0, x])[1]


def unused_numerics(x):
    tf.debugging.check_numerics(tf.sqrt(x), "keep {x} up")
    return x * x


def assert_obeyed(model, function):
    assert_matches(model, function, GOOD)
    with pytest.raises(tf.errors.InvalidArgumentError):
        function(tf.constant(BAD))
    with pytest.raises(OperatorError, match=r"node .*(Assert|CheckNumerics).*keep \{x\} up"):
        model(BAD)
    good, bad = jax.jit(jax.vmap(model))(np.stack([GOOD, BAD]))
    assert_close(good, function(tf.constant(GOOD)))
    assert np.isnan(bad).all()


@pytest.mark.parametrize(
    "body",
    [
        stateful,
        in_a_call,
        in_a_branch,
        in_an_idle_branch,
        in_a_loop,
        in_a_condition,
        unused_numerics,
    ],
)
def test_an_assert_in_a_function(body):
    function = traced(body, GOOD)
    assert_obeyed(onnx2jax.convert(function), function)


@pytest.mark.parametrize("body", [stateful, in_a_loop])
def test_an_assert_in_a_frozen_graph(body):
    graph, outputs = frozen(function := traced(body, GOOD))
    assert_obeyed(onnx2jax.convert(graph, outputs=outputs), function)


def test_a_version_1_loop_waits_for_its_assert():
    def body(i, total):
        with tf.control_dependencies([positive(x[i])]):
            return i + 1, total + x

    with version_1_graph() as graph:
        x = v1.placeholder(tf.float32, [3], "x")
        y = tf.while_loop(lambda i, _: i < 3, body, [0, x])[1]
    assert_obeyed(onnx2jax.convert(graph, outputs=[y.name]), traced(in_a_loop, GOOD))


class Limited(tf.Module):
    def __init__(self):
        self.w, self.least = tf.Variable(GOOD, name="w"), tf.Variable(0 * GOOD, name="least")
        self.total = tf.Variable(0.0, trainable=False, name="total")

    def __call__(self, x):
        tf.debugging.assert_greater(x + tf.constant([0.1, 0.2, 0.3]), self.least, "keep {x} up")
        self.total.assign_add(x[0])
        return x * self.w


def test_an_assert_adds_no_weights_and_guards_the_state(tmp_path):
    model = pickle.loads(pickle.dumps(saved(tmp_path, module := Limited(), GOOD)))
    assert (list(model.params), list(model.buffers)) == (["w"], ["total"])
    assert_obeyed(model, module)
    with pytest.raises(OperatorError, match="assertion failed"):
        model.frozen()(BAD)
    assert np.isnan(jax.jit(lambda model: model.step(BAD)[1])(model).buffers["total"])


def test_only_what_waits_for_an_assert_obeys_it():
    with tf.Graph().as_default() as graph:
        x, limit = (v1.placeholder(tf.float32, [3], name) for name in ("x", "limit"))
        early = tf.negative(x, "early")
        with tf.control_dependencies([positive(x)]):
            late = tf.negative(early, "late")
        with tf.control_dependencies([tf.debugging.assert_less(x, limit)]):
            tf.square(late, "last")
    early, late = jax.jit(onnx2jax.convert(graph, outputs=["early", "late"]))(BAD)
    assert early.tolist() == [-1, 2, -3]
    assert np.isnan(late).all()
    assert_close(onnx2jax.convert(graph, outputs=["early"])(BAD), -BAD)
    assert_close(onnx2jax.convert(graph, outputs=["last"])(GOOD), GOOD**2)
    assert_close(onnx2jax.convert(graph, inputs=["late"], outputs=["last"])(BAD), BAD**2)


def test_an_assert_on_shapes_costs_nothing_and_its_data_is_not_computed():
    def function(x):
        tf.Assert(tf.size(x) < 4, ["too long", tf.strings.as_string(tf.image.rgb_to_hsv(x))])
        return x * x

    model = onnx2jax.convert(traced(function, GOOD))
    program = jax.jit(model).lower(GOOD).as_text()
    assert "select" not in program
    assert "case" not in program
    with pytest.raises(OperatorError, match="too long"):
        model(np.ones(4, np.float32))


def test_an_assert_keeps_no_model_from_converting_or_out_of_jit():
    def function(x):
        tf.Assert(tf.reduce_sum(x[x < 0]) == 0, ["negative"])
        tf.Assert(tf.image.rgb_to_hsv(x)[2] > 0, ["dark"])
        return x * x

    with pytest.warns(UserWarning, match="no rule for tensorflow.RGBToHSV"):
        model = onnx2jax.convert(traced(function, GOOD))
    with pytest.raises(OperatorError, match="negative"):
        model(BAD)
    with pytest.warns(UserWarning, match="inside jax.jit, the assertion"):
        assert_close(jax.jit(model)(GOOD), GOOD**2)


def test_a_strict_keras_lookup_refuses_an_unknown_token_inside_jit():
    import keras

    x = keras.Input([2], dtype="int64")
    lookup = keras.layers.IntegerLookup(vocabulary=[3, 5], num_oov_indices=0)
    model = jax.jit(onnx2jax.convert(keras.Model(x, lookup(x))))
    assert_close(model(np.int32([[5, 3]])), lookup(np.array([[5, 3]])))
    assert (model(np.int32([[5, 4]])) == np.iinfo(np.int32).min).all()


@pytest.mark.filterwarnings("error:.*exact size")
def test_padding_fails_no_assert():
    model = onnx2jax.convert(traced(stateful, GOOD), max_dims={("x", 0): 8})
    assert_close(model(GOOD), GOOD**2)
    with pytest.raises(OperatorError, match="assertion failed"):
        model(BAD)
