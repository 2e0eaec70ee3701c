"""Graphs that TensorFlow 1 wrote, with its own control flow, TensorArray and variables."""

import jax
import numpy as np
import pytest

import onnx2jax
from onnx2jax.errors import ModelError
from tests.helpers.tf_programs import assert_close, normal, operators, tf, v1, version_1_graph

W = normal(3, 3, seed=1)


@pytest.fixture
def graph():
    with version_1_graph() as graph:
        yield graph


def branches(x, n):
    def inner():
        return v1.cond(n > 3, lambda: (tf.tanh(x), x), lambda: (x @ W, tf.ones_like(x)))

    y, z = v1.cond(n > 1, inner, lambda: (-x, x * x))
    return y * z


def chained_on_one_predicate(x, n):
    flag = n > 1
    for _ in range(3):
        x = v1.cond(flag, lambda x=x: tf.sin(x), lambda x=x: x * 2)
    return v1.cond(flag, lambda: v1.cond(flag, lambda: x + 1, lambda: x - 1), lambda: x)


def loops(x, n):
    def body(i, x):
        x = v1.while_loop(lambda j, y: j < i, lambda j, y: (j + 1, tf.tanh(y @ W)), (0, x))[1]
        return i + 1, v1.cond(i > 1, lambda: x + 1, lambda: x * 2)

    return v1.cond(n > 0, lambda: v1.while_loop(lambda i, x: i < n, body, (0, x))[1], lambda: x)


def arrays(x, n):
    return v1.scan(lambda state, row: tf.tanh(state + row), v1.map_fn(tf.sin, x))


def growing_array(x, n):
    rows = tf.TensorArray(tf.float32, 0, dynamic_size=True).write(0, x)
    _, rows = v1.while_loop(
        lambda i, _: i < n, lambda i, a: (i + 1, a.write(i + 1, tf.sin(x))), (0, rows)
    )
    return rows.stack() * tf.cast(rows.size(), tf.float32)


def split_array(x, n):
    parts = tf.TensorArray(tf.float32, 2, infer_shape=False).split(tf.tile(x, [2, 1]), [1, 3])
    other = tf.TensorArray(tf.float32, 2, infer_shape=False)
    return other.write(0, parts.read(1)).write(1, parts.read(0) * 2).concat()


def raw_primitives(x, n):
    no, yes = tf.raw_ops.Switch(data=x, pred=n > 1)
    y, index = tf.raw_ops.Merge(inputs=[tf.sin(yes), no * 3])
    return y + tf.cast(index, tf.float32)


@pytest.mark.parametrize(
    "program",
    [branches, chained_on_one_predicate, loops, arrays, growing_array, split_array, raw_primitives],
)
@pytest.mark.sampled(2)
def test_values_and_gradients(graph, program):
    x, n = v1.placeholder(tf.float32, [None, 3], "x"), v1.placeholder(tf.int32, [], "n")
    y = tf.identity(program(x, n), "y")
    model = onnx2jax.convert(graph.as_graph_def(), outputs=["y", "n"])
    assert not operators(model) & {"Switch", "Merge", "Enter", "Exit"}
    slope = tf.convert_to_tensor(tf.gradients(y, x)[0])
    with v1.Session() as session:
        for count in (0, 2, 4):
            got, pull = jax.vjp(lambda x, n=count: model(x, n)[0], normal(2, 3))
            wanted = session.run([y, slope], {x: normal(2, 3), n: count})
            assert_close([got, *pull(np.ones_like(got))], wanted)


def test_a_branch_draws_its_random_numbers_once(graph):
    def noisy():
        noise = tf.random.normal([4])
        return noise, -noise

    flag = v1.placeholder(tf.bool, [], "flag")
    tf.add(*v1.cond(flag, noisy, lambda: (tf.ones(4), tf.ones(4))), name="y")
    model = onnx2jax.convert(graph)
    assert [x.name for x in model.outputs] == ["y"]
    assert_close(model(True, rng=jax.random.key(0)), np.zeros(4))


@pytest.mark.parametrize("resource", [False, True], ids=["reference", "resource"])
def test_saved_model_with_variables(graph, tmp_path, resource):
    x = v1.placeholder(tf.float32, [None, 3], "input")
    options = {"use_resource": resource, "initializer": v1.random_normal_initializer(seed=0)}
    kernel = v1.get_variable("kernel", [3, 3], **options)
    table = v1.get_variable("table", [200, 3], partitioner=v1.fixed_size_partitioner(2), **options)
    calls = v1.get_variable("calls", initializer=0.0, trainable=False, use_resource=resource)

    def body(i, h):
        with tf.control_dependencies(
            [v1.cond(i > 0, lambda: calls.assign_add(1.0) * 1, lambda: 0.0)]
        ):
            return i + 1, tf.tanh(h @ kernel)

    hidden = v1.while_loop(lambda i, _: i < 3, body, (0, x))[1]
    y = hidden + tf.convert_to_tensor(table)[150]
    v1.train.AdamOptimizer().minimize(tf.reduce_sum(y))
    with v1.Session() as session:
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(tmp_path / "m"), {"x": x}, {"y": y})
        wanted, count = session.run(y, {x: W}), session.run(calls)

    model = onnx2jax.convert(tmp_path / "m")
    assert sorted(model.params) == ["kernel", "table/part_0", "table/part_1"]
    assert list(model.buffers) == ["calls"]
    got, after = model.step({"input:0": W})
    assert_close([got, after.buffers["calls"]], [wanted, count])


def test_a_graph_without_its_variables_values_is_refused(graph):
    tf.multiply(v1.placeholder(tf.float32, [2]), v1.Variable([1.0, 2.0], name="w"), name="y")
    with pytest.raises(ModelError, match="value is not stored; freeze the graph"):
        onnx2jax.convert(graph, outputs="y")
