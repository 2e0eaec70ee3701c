"""Graphs that hold their own derivatives, windows at a loop's counter, and uneven lists."""

import jax
import numpy as np
import pytest

import onnx2jax
from tests.helpers.tf_programs import (
    assert_close,
    assert_matches,
    frozen,
    normal,
    tf,
    traced,
    v1,
    version_1_graph,
)

X, W = normal(6, 3) / 2, normal(3, 3, seed=1)


def pairs(x):
    distances = tf.sqrt(tf.reduce_sum((x[1:] - x[:-1]) ** 2, 1, keepdims=True))
    return tf.nn.softplus(tf.concat([tf.tanh(x[1:] @ W), 1 / distances], 1))


def gathered(x):
    return tf.reduce_mean(tf.sigmoid(tf.gather(x, [0, 2, 2]) * x[0]), 0)


def branch(x):
    return tf.cond(tf.reduce_sum(x) > -9, lambda: tf.tanh(x @ W) * x, lambda: tf.exp(x[:, :1]) + x)


def counted_loop(x):
    return tf.while_loop(lambda i, h: i < 3, lambda i, h: (i + 1, tf.tanh(h @ W + x)), (0, x))[1]


def scan(x):
    return tf.scan(lambda h, row: tf.sin(h * row + 1), x)


def branch_in_loop(x):
    def step(i, h):
        return i + 1, tf.cond(tf.reduce_sum(h) > 0, lambda: tf.sin(h - 1), lambda: h * h)

    return tf.while_loop(lambda i, h: i < 2, step, (0, x))[1]


def open_loop(x):
    return tf.while_loop(lambda h: tf.reduce_sum(h * h) < 9, lambda h: (h + tf.sin(h),), (x,))[0]


def derivative(energy):
    return lambda x: tf.convert_to_tensor(tf.gradients(tf.reduce_sum(energy(x) ** 2), x)[0])


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.mark.parametrize(
    ("energy", "jit"),
    [
        (pairs, True),
        slow(gathered, True),
        slow(branch, True),
        slow(counted_loop, True),
        slow(scan, True),
        slow(branch_in_loop, True),
        slow(open_loop, False),
        slow(derivative(pairs), True),
        slow(derivative(branch), True),
        slow(derivative(counted_loop), True),
    ],
)
def test_derivatives_inside_the_graph(energy, jit):
    model, oracle = onnx2jax.convert(traced(derivative(energy), X)), tf.function(derivative(energy))
    with tf.GradientTape() as tape:
        tape.watch(x := tf.constant(X))
        y = oracle(x)
    run = jax.jit if jit else lambda function: function
    got = run(lambda x: (lambda y, pull: (y, *pull(X)))(*jax.vjp(model, x)))(X)
    assert_close(got, [y, tf.convert_to_tensor(tape.gradient(y, x, tf.constant(X)))], 1e-3)


@pytest.mark.long
def test_the_gradient_of_a_branch_in_a_frozen_graph():
    function = traced(derivative(branch), X)
    graph, outputs = frozen(function)
    assert_close(jax.jit(onnx2jax.convert(graph, outputs=outputs))(X), function(X), 1e-4)


@pytest.mark.parametrize("energy", [branch, branch_in_loop, slow(scan)])
def test_version_1_beside_its_gradient_nodes(energy):
    with version_1_graph() as graph, v1.Session() as session:
        x, labels = v1.placeholder(tf.float32, X.shape), v1.placeholder(tf.float32, X.shape)
        y = tf.identity(energy(x))
        (slope,) = tf.gradients(y * labels, x)
        wanted = session.run([y, slope], {x: X, labels: -X})
    assert_close(onnx2jax.convert(graph, outputs=y.name)(X), wanted[0])
    if energy is branch:
        assert_close(onnx2jax.convert(graph, outputs=slope.name)(X, -X), wanted[1])
    else:
        with pytest.raises(onnx2jax.Onnx2JaxError, match="StackPopV2"):
            onnx2jax.convert(graph, outputs=slope.name)


def sliding(window, trips):
    def program(x):
        def step(t, h):
            return t + 1, tf.ensure_shape(tf.sin(h + tf.reduce_sum(window(x, t), 0)), [3])

        def proceeds(t, h):
            return (t < trips) & (tf.reduce_max(h) < 2)

        return tf.while_loop(proceeds, step, (0, tf.zeros(3)))[1]

    return program


@pytest.mark.parametrize(
    "window",
    [
        lambda x, t: x[t : t + 2],
        slow(lambda x, t: x[t * (n := tf.shape(x)[0] // 3) : (t + 1) * n] * [[1.0], [2]]),
        slow(lambda x, t: x[None, ..., -t - 1 : -t - 4 : -2, :][0] * [[1.0], [2]]),
        slow(lambda x, t: tf.slice(x, [t, 0], [2, -1])),
    ],
)
def test_a_window_at_the_counter_fits_inside_jit(window):
    program = sliding(window, 3)
    assert_matches(onnx2jax.convert(traced(program, X)), program, X)


@pytest.mark.long
def test_a_window_over_the_edge_is_exact_or_nan():
    program = sliding(lambda x, t: x[t : t + 5], 3)
    model = onnx2jax.convert(traced(program, X))
    assert_close(model(X), program(X))
    assert np.isnan(jax.jit(model)(X)).all()


def prefixes(x):
    rows = tf.TensorArray(tf.float32, tf.shape(x)[0], infer_shape=False, element_shape=[None, 3])
    for i in tf.range(tf.shape(x)[0]):
        rows = rows.write(i, x[: i + 1] * 2)
    return rows.concat()


def positives(x):
    rows = tf.TensorArray(tf.float32, 0, dynamic_size=True, infer_shape=False)
    for row in x:
        rows = rows.write(rows.size(), row[row > 0])
    return tf.concat([rows.concat(), rows.read(1)], 0)


def sparsely_written(x):
    rows = tf.TensorArray(tf.float32, 3, infer_shape=False, element_shape=[None, 3])
    return rows.write(2, x[:2]).write(0, x).write(1, x[:0]).concat()


def split_and_joined(x):
    rows = tf.TensorArray(tf.float32, 3, infer_shape=False).split(x, [1, 3, 2])
    total = tf.zeros(3)
    for i in tf.range(3):
        total += tf.ensure_shape(tf.reduce_prod(rows.read(i), 0), [3])
    return total


@pytest.mark.parametrize(
    ("program", "jit"),
    [
        (prefixes, True),
        slow(positives, False),
        (sparsely_written, True),
        slow(split_and_joined, True),
    ],
)
def test_lists_whose_elements_differ_in_length(program, jit):
    function = traced(program, X)
    model = onnx2jax.convert(function)
    assert_close(model(X), function(X))
    assert_matches(model, program, X, jit=jit)
