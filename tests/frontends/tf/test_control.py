"""Branches, loops and lists, both as functional operators and as frozen Switch and Merge nodes."""

import jax
import numpy as np
import pytest

import onnx2jax
from onnx2jax.errors import Onnx2JaxError
from tests.helpers.tf_programs import (
    assert_close,
    assert_matches,
    frozen,
    normal,
    operators,
    operators_in,
    tf,
    traced,
)

W = normal(3, 3, seed=1)


def branch(x, n):
    shared = tf.tanh(x)
    y, z = tf.cond(n > 2, lambda: (shared @ W, shared), lambda: (tf.exp(x), shared * 2))
    return tf.cond(n > 2, lambda: y + z, lambda: y - z), z


def nested_branches(x, n):
    def inner():
        return tf.cond(n > 3, lambda: tf.sqrt(x * x + 1), lambda: tf.ones_like(x))

    return tf.cond(n > 0, inner, lambda: -x)


def untaken_nan(x, n):
    return tf.cond(n > 100, lambda: tf.sqrt(-x * x - 1), lambda: x * x)


def case(x, n):
    return tf.switch_case(n - 1, [lambda: x * 2, lambda: x @ W, lambda: tf.sin(x)])


def open_loop(x, n):
    return tf.while_loop(lambda x, i: i < n, lambda x, i: (tf.tanh(x @ W), i + 1), (x, 0))


def loop_on_data(x, n):
    while tf.reduce_sum(x * x) < 1000:
        x, n = x * 1.5, n + 1
    return x, n


def nested_loops(x, n):
    for i in tf.range(n):
        for _ in tf.range(2):
            x = tf.tanh(x @ W) if i % 2 == 0 else x + 0.5
    return x


def loop_in_branch(x, n):
    if n > 1:
        for _ in tf.range(1, 8, 3):
            x = tf.sin(x) * 2
    return x


def scanned(x, n):
    return tf.scan(lambda state, row: tf.tanh(state + row), x), tf.map_fn(tf.reduce_sum, x)


def list_of_unknown_shape(x, n):
    rows = tf.TensorArray(tf.float32, 4)
    for i in tf.range(4):
        x = tf.tanh(x @ W)
        rows = rows.write(i, x)
    return rows.stack(), rows.read(n % 4), rows.gather([2, 0]), rows.concat(), rows.size()


def written_in_a_branch(x, n):
    rows = tf.TensorArray(tf.float32, 3, element_shape=[None, 3])
    for i in tf.range(3):
        if i != n:
            rows = rows.write(i, x * tf.cast(i + 1, tf.float32))
    return rows.stack()


def growing_list(x, n):
    rows = tf.TensorArray(tf.float32, 0, dynamic_size=True).write(0, x)
    for i in tf.range(n):
        rows = rows.write(i + 1, tf.sin(rows.read(i)))
    return rows.stack()


def ragged_list(x, n):
    rows = tf.TensorArray(tf.float32, 2, infer_shape=False)
    for i in tf.range(2):
        rows = rows.write(i, x[: i + 1])
    parts = tf.TensorArray(tf.float32, 2, infer_shape=False).split(rows.concat(), [2, 1])
    return parts.read(0), parts.read(1)


def growing_tensor(x, n):
    shapes = (tf.TensorShape([None, 3]), tf.TensorShape([]))
    return tf.while_loop(
        lambda y, i: i < 3, lambda y, i: (tf.concat([y, y * 2], 0), i + 1), (x, 0), shapes
    )


PROGRAMS = [
    *(branch, nested_branches, untaken_nan, case, open_loop, loop_on_data, nested_loops),
    *(loop_in_branch, scanned, list_of_unknown_shape, written_in_a_branch, growing_list),
    *(ragged_list, growing_tensor),
]


@pytest.mark.parametrize("lowered", [False, True], ids=["functional", "frames"])
@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.sampled(8)
def test_values_and_gradients(program, lowered):
    x = normal(2, 3)
    function = source = traced(program, x, np.int32(0))
    if lowered:
        source, _ = frozen(function)
        assert {node.op for node in source.node} & {"Merge"}
    model = onnx2jax.convert(source)
    for n in (0, 2, 4):
        assert_matches(model, function, x, np.int32(n), jit=program is not growing_list)


def test_frozen_outputs_leave_out_what_lies_inside_frames():
    graph, outputs = frozen(traced(nested_loops, normal(2, 3), np.int32(0)))
    assert [f"{x.name}:0" for x in onnx2jax.convert(graph).outputs] == outputs


@pytest.mark.parametrize("lowered", [False, True], ids=["functional", "frames"])
def test_a_counted_loop_is_a_scan_of_any_length(lowered):
    function = traced(lambda x: tf.scan(lambda a, row: tf.tanh(a + row), x, W[0]), normal(2, 3))
    model = onnx2jax.convert(frozen(function)[0] if lowered else function)
    program = str(jax.make_jaxpr(model)(normal(7, 3)))
    assert "scan[" in program and "while[" not in program

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("steps, 3"), np.float32)
    exported = jax.export.export(jax.jit(model))(spec)
    assert_close(exported.call(normal(5, 3)), function(normal(5, 3)))


def test_what_a_loop_leaves_alone_stays_static():
    def program(x, n):
        def body(x, shape, i):
            return tf.reshape(tf.reshape(x, [-1]) * 2, shape), shape, i + 1

        shapes = (tf.TensorShape(None), tf.TensorShape([2]), tf.TensorShape([]))
        return tf.while_loop(lambda x, _, i: i < n, body, (x, tf.shape(x), 0), shapes)[0]

    model = onnx2jax.convert(traced(program, normal(2, 3), np.int32(0)))
    got = jax.jit(jax.vmap(model, (None, 0)))(normal(2, 3), np.array([1, 3]))
    assert_close(got, np.stack([normal(2, 3) * 2, normal(2, 3) * 8]))


def test_what_tensorflow_keeps_for_its_gradients_is_dropped():
    def program(x, n):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = nested_loops(x, n)
        tape.gradient(y, x)
        return y

    function = traced(program, normal(2, 3), np.int32(0))
    assert "TensorListPushBack" in str(function.graph.as_graph_def())
    model = onnx2jax.convert(function)
    assert not operators(model) & {"TensorListPushBack", "OptionalFromValue"}
    assert_close(jax.jit(model)(normal(2, 3), 3), function(normal(2, 3), 3))


def test_a_condition_need_not_be_boolean():
    def program(x, n):
        yes, no = (traced(f, normal(2, 3)) for f in (lambda x: x + 1, lambda x: x - 1))
        return [
            tf.raw_ops.If(cond=c, input=[x], Tout=[tf.float32], then_branch=yes, else_branch=no)
            for c in (n, tf.zeros([2]), tf.zeros([0]))
        ]

    function = traced(program, normal(2, 3), np.int32(0))
    for n in (0, -2):
        assert_close(onnx2jax.convert(function)(normal(2, 3), n), function(normal(2, 3), n))


def test_calls_cases_and_copies():
    weight = tf.Variable(W)

    @tf.function
    def stateless(x):
        return tf.identity_n([tf.sin(x), x * 2])

    @tf.function
    def stateful(x, n):
        return tf.switch_case(n, [lambda: x @ weight, lambda: x * weight[0]])

    def program(x, n):
        with tf.control_dependencies([tf.raw_ops.Assert(condition=n >= 0, data=[n])]):
            return stateful(tf.multiply(*stateless(x)), n)

    function = traced(program, normal(2, 3), np.int32(0))
    wanted = {"PartitionedCall", "StatefulPartitionedCall", "Case", "IdentityN", "Assert", "NoOp"}
    assert wanted <= operators_in(function.graph.as_graph_def())
    model = onnx2jax.convert(function)
    for n in (0, 1, 5):
        assert_matches(model, function, normal(2, 3), np.int32(n))


def test_gradients_pass_through_pushes_and_pops():
    raw, known = tf.raw_ops, {"element_dtype": tf.float32, "element_shape": [2, 3]}

    def program(x):
        items = raw.EmptyTensorList(max_num_elements=-1, **known)
        for row in (x, tf.sin(x), x * 3):
            items = raw.TensorListPushBack(input_handle=items, tensor=row)
        items, last = raw.TensorListPopBack(input_handle=items, **known)
        return raw.TensorListStack(input_handle=items, **known) * last

    assert_matches(onnx2jax.convert(traced(program, normal(2, 3))), program, normal(2, 3))


def test_list_operators():
    raw, known = tf.raw_ops, {"element_dtype": tf.float32, "element_shape": -1}

    def program(x):
        items = raw.EmptyTensorList(max_num_elements=-1, **known)
        for row in (x, x * 2, x * 3):
            items = raw.TensorListPushBack(input_handle=items, tensor=row)
        items, last = raw.TensorListPopBack(input_handle=items, **known)
        items = raw.TensorListResize(input_handle=items, size=4)
        items = raw.TensorListScatterIntoExistingList(input_handle=items, tensor=[-x], indices=[3])
        scattered = raw.TensorListScatterV2(
            tensor=x, indices=[2, 0], element_shape=[3], num_elements=-1
        )
        return (
            raw.TensorListStack(input_handle=items, **known) * last,
            raw.TensorListStack(input_handle=scattered, **known),
            raw.TensorListLength(input_handle=items),
            raw.TensorListElementShape(input_handle=scattered, shape_type=tf.int32),
        )

    function = traced(program, normal(2, 3))
    assert_close(onnx2jax.convert(function)(normal(2, 3)), function(normal(2, 3)))


def test_reading_outside_a_list_is_nan_or_an_error():
    def program(x, n):
        return tf.TensorArray(tf.float32, 2).unstack(x).read(n)

    function = traced(program, normal(2, 3), np.int32(0))
    assert np.isnan(jax.vmap(onnx2jax.convert(function), (None, 0))(W, np.array([-1, 3]))).all()
    with pytest.raises(Onnx2JaxError, match="outside a list of 3"):
        onnx2jax.convert(function, constants={"n": 3})(W)
