"""Gradients that a graph replaces are followed, or differentiating is refused."""

import pickle

import jax
import numpy as np
import pytest

import onnx2jax
from onnx2jax.errors import UnsupportedError
from tests.helpers.tf_programs import (
    assert_close,
    assert_matches,
    normal,
    operators,
    saved,
    tf,
    traced,
    v1,
)

X = normal(5, 3)


@tf.custom_gradient
def clipped(x):
    return tf.identity(x), lambda dy: tf.clip_by_norm(dy, 0.5)


@tf.custom_gradient
def skewed(x, count):
    grown = tf.exp(x)
    return (grown, 2 * x), lambda dy, dz: (dy * grown * [1.0, 2, 3] - dz * x, None)


class Network(tf.Module):
    def __init__(self, body):
        self.w, self.body = tf.Variable(normal(3, 3, seed=1), name="w"), body
        self.strength = tf.Variable(0.3, trainable=False, name="strength")
        self.mask = tf.constant([1.0, 0, 2])

    def __call__(self, x):
        return self.body(self, x)


def nonlinear(self, x):
    return 3 * clipped(x @ self.w)


def several_results(self, x):
    return tf.multiply(*skewed(x @ self.w / 4, tf.constant(2)))


def captures_from_outside(self, x):
    outer = tf.cos(x)
    reverse = tf.custom_gradient(lambda x: (x, lambda dy: -dy * self.strength * self.mask * outer))
    return tf.function(reverse)(x) @ self.w * self.mask


def in_a_loop(self, x):
    for _ in tf.range(3):
        x = tf.tanh(clipped(x @ self.w))
    return x


def with_variables(self, x):
    @tf.custom_gradient
    def layer(x):
        return x @ self.w, lambda dy, variables: (dy * 2, [tf.matmul(x, dy, True) + 1])

    return layer(x)


@pytest.mark.parametrize(
    "body", [nonlinear, several_results, captures_from_outside, in_a_loop, with_variables]
)
def test_a_stored_gradient_is_followed(body, tmp_path):
    network = Network(tf.autograph.to_graph(body) if body is in_a_loop else body)
    model = pickle.loads(pickle.dumps(saved(tmp_path, network, X)))
    assert list(model.params) == ["w"]
    with tf.GradientTape() as tape:
        tape.watch(x := tf.constant(X))
        loss = tf.reduce_sum(tf.sin(body(network, x)))
    slopes = jax.grad(lambda p, x: jax.numpy.sin(model.apply(p, x)).sum(), (0, 1))
    assert_close(jax.jit(slopes)(model.params, X), tape.gradient(loss, [network.w, x]))


@pytest.mark.long
def test_second_order_and_forward_mode(tmp_path):
    network = Network(several_results)
    model, x = saved(tmp_path, network, X), tf.constant(X)
    with tf.GradientTape() as outer:
        outer.watch(x)
        with tf.GradientTape() as inner:
            inner.watch(x)
            y = network(x)
        first = inner.gradient(y, x)
    slope = jax.grad(lambda x: model(x).sum())
    assert_close(jax.grad(lambda x: slope(x).sum())(X), outer.gradient(first, x), 1e-4)
    assert_close(jax.jvp(model, [X], [X])[1].sum(), np.vdot(first, X), 1e-4)
    assert_close(jax.vmap(slope)(X[None])[0], first)


@pytest.mark.long
@pytest.mark.filterwarnings("error:.*exact size")
def test_padding_stays_out_of_a_custom_gradient(tmp_path):
    saved(tmp_path, network := Network(nonlinear), X)
    assert_matches(onnx2jax.convert(tmp_path, max_dims={("x", 0): 16}), network, X, jit=False)


@pytest.mark.parametrize(
    ("op", "other"),
    [("Round", "Identity"), ("Sign", "Softsign"), ("Floor", "Relu"), ("Mul", "Add")],
)
def test_an_override_may_name_an_operator(op, other):
    with tf.Graph().as_default() as graph, v1.Session() as session:
        x = v1.placeholder(tf.float32, X.shape, "x")
        with graph.gradient_override_map({op: other}):
            y = getattr(tf.raw_ops, op)(x=x, **{"y": x[:1]} if op == "Mul" else {}, name="y")
        model = onnx2jax.convert(graph)
        wanted = session.run([y, *tf.gradients(y, x)], {x: X})
    assert list(model.run({"x": X})) == ["y"]
    assert_close([model(X), jax.grad(lambda x: model(x).sum())(X)], wanted)


def test_gradients_of_version_1_functions():
    from tensorflow.python.framework.function import Defun

    with tf.Graph().as_default() as graph, v1.Session() as session:
        backward = Defun(tf.float32, tf.float32, func_name="backward")(
            lambda x, dy: dy * tf.cos(3 * x)
        )
        custom = Defun(tf.float32, grad_func=backward, func_name="custom")(lambda x: tf.square(x))
        plain = Defun(tf.float32, tf.int32, func_name="plain")(
            lambda x, n: tf.tanh(x) * tf.cast(n, tf.float32)
        )
        x = v1.placeholder(tf.float32, X.shape)
        y = plain(custom(x), 3)
        (slope,) = tf.gradients(y, x)
        wanted = session.run(slope, {x: X})
    model = onnx2jax.convert(graph, outputs=[y.name, slope.name])
    assert_close([model(X)[1], jax.grad(lambda x: model(x)[0].sum())(X)], [wanted] * 2)


def test_a_gradient_that_is_not_stored_is_refused_when_it_is_needed():
    function = traced(lambda x, w: w * clipped(x), X, X)
    model = onnx2jax.convert(function)
    assert_close(jax.grad(lambda w: model(X, w).sum())(X), X)
    with pytest.raises(UnsupportedError, match="node 'IdentityN' has a custom gradient"):
        jax.grad(lambda x: model(x, X).sum())(X)
    plain = onnx2jax.convert(function, rules={("tensorflow", "IdentityN"): lambda *xs: xs})
    assert_close(jax.grad(lambda x: plain(x, X).sum())(X), X)
    assert_matches(onnx2jax.convert(traced(tf.nn.silu, X)), tf.nn.silu, X)


def test_a_gradient_that_tensorflow_prevents_is_refused():
    model = onnx2jax.convert(traced(lambda x: tf.raw_ops.PreventGradient(input=x, message="no"), X))
    assert_close(model(X), X)
    with pytest.raises(UnsupportedError, match=r"PreventGradient.*forbids a gradient. no"):
        jax.grad(lambda x: model(x).sum())(X)


def test_a_fault_in_a_gradient_makes_it_nan(tmp_path):
    def body(self, x):
        rows = tf.cast(x[:, 0], tf.int32)
        return tf.custom_gradient(lambda x: (x * 2, lambda dy: tf.gather(dy, rows)))(x)

    slope = jax.grad(lambda x: model(x).sum())
    model = saved(tmp_path, Network(body), X)
    assert_close(slope(0 * X + 4), np.ones_like(X))
    assert np.isnan(slope(0 * X + 5)).all()


def test_a_gradient_without_rules_does_not_block_the_model(tmp_path):
    odd = tf.custom_gradient(lambda x: (x * 2, lambda dy: tf.image.rgb_to_hsv(dy)))
    model = saved(tmp_path, Network(lambda self, x: odd(x)), X)
    with pytest.raises(UnsupportedError, match=r"no rule for tensorflow\.RGBToHSV"):
        jax.grad(lambda x: model(x).sum())(X)


def test_a_stored_swish_stays_plain_arithmetic(tmp_path):
    model = saved(tmp_path, network := Network(lambda self, x: tf.nn.silu(x @ self.w)), X)
    assert "CustomGradient" not in operators(model)
    assert_matches(model, network, X)
