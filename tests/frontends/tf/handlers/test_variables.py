"""Graphs that assign their variables."""

import jax
import numpy as np
import pytest

import onnx2jax
from onnx2jax.errors import UnsupportedError
from onnx2jax.frontends.tf.handlers.variables import ASSIGNMENTS
from tests.helpers.tf_operator_cases import apply
from tests.helpers.tf_programs import (
    assert_close,
    assert_matches,
    normal,
    saved,
    tf,
    traced,
    v1,
    version_1_graph,
)


class Stateful(tf.Module):
    def __init__(self):
        self.total = tf.Variable(normal(3), name="total", trainable=False)
        self.calls = tf.Variable(0, name="calls", trainable=False)
        self.table = tf.Variable(normal(4, 3), name="table")

    @tf.function
    def count(self):
        self.calls.assign_add(1)

    def __call__(self, x):
        before = self.total * 1
        self.total.assign(self.total * 0.5)
        for row in x:
            if row[0] > 0:
                self.total.assign_sub(row)
            self.count()
        self.table.scatter_add(tf.IndexedSlices(x[:2], tf.constant([3, 3])))
        self.table.scatter_nd_update([[0, 1]], [7.0])
        rows = tf.gather(self.table, [3, 0]) + self.table.gather_nd([[1, 2]])
        return before + self.total * tf.cast(self.calls, tf.float32) + rows


@pytest.mark.parametrize("form", ["live", "saved"])
def test_step_follows_tensorflow(form, tmp_path):
    module, x = Stateful(), normal(5, 3)
    function = traced(module.__call__, x)
    first = model = onnx2jax.convert(function) if form == "live" else saved(tmp_path, module, x)
    assert (list(model.params), sorted(model.buffers)) == (["table"], ["calls", "total"])
    pure = model(x)
    for _ in range(2):
        y, model = jax.jit(onnx2jax.Model.step)(model, x)
        assert_close(y, function(x))
        wanted = {v.name.removesuffix(":0"): v.numpy() for v in module.variables}
        assert_close(model.params | model.buffers, wanted)
    np.testing.assert_array_equal(first(x), pure)


def test_gradients_reach_variables_through_loops_and_gathers():
    table, kernel = tf.Variable(normal(2, 5, 3), name="table"), tf.Variable(normal(3, 3), name="k")

    def loss(ids):
        h = tf.raw_ops.ResourceGather(
            resource=table.handle, indices=ids, dtype=tf.float32, batch_dims=1
        )
        for _ in tf.range(ids[0, 0]):
            h = tf.tanh(h @ kernel) + table[0, 0]
        return tf.reduce_sum(h)

    ids = np.array([[3, 1], [4, 4]], np.int32)
    function = traced(loss, ids)
    model = onnx2jax.convert(function)
    wanted = tf.function(lambda: function(ids))()
    got, slopes = jax.value_and_grad(model.apply)(model.params, ids)
    assert_close(got, wanted)
    for variable in (table, kernel):
        name = variable.name.removesuffix(":0")
        direction = normal(*variable.shape, seed=2) * 1e-3
        variable.assign_add(direction)
        difference = function(ids) - wanted
        variable.assign_sub(direction)
        np.testing.assert_allclose((slopes[name] * direction).sum(), difference, rtol=0.05)


def test_gradients_pass_through_assignments():
    """TensorFlow has no such gradient, so its oracle is the same arithmetic without a variable."""
    total = tf.Variable(normal(3), trainable=False)

    def assigning(x):
        total.assign(tf.sin(x[0]))
        total.assign_add(x[1] * x[1])
        return total.assign_sub(x[0]) * x

    def plain(x):
        return (tf.sin(x[0]) + x[1] * x[1] - x[0]) * x

    assert_matches(onnx2jax.convert(traced(assigning, normal(2, 3))), plain, normal(2, 3))


def test_every_assignment(tmp_path):
    with version_1_graph(), v1.Session() as session:
        x, outputs = v1.placeholder(tf.float32, [4, 3]), {}
        for name in ASSIGNMENTS:
            is_resource = name.startswith("Resource") or name.endswith("VariableOp")
            variable = v1.Variable(normal(4, 3), use_resource=is_resource)
            rows = [[3], [1]] if "Nd" in name else [3, 1]
            inputs = [rows, x[:2]] if "Scatter" in name else [x]
            update = apply(name, [variable.handle if is_resource else variable, *inputs], {})
            with tf.control_dependencies(update):
                outputs[name] = variable.read_value() + tf.cast(tf.shape(variable)[0], tf.float32)
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(tmp_path / "m"), {"x": x}, outputs)
        wanted = session.run(outputs, {x: normal(4, 3, seed=1)})
    assert_close(onnx2jax.convert(tmp_path / "m").run({"x": normal(4, 3, seed=1)}), wanted)


def test_an_unknown_update_is_not_dropped():
    weight = tf.Variable([1.0])

    def train(x):
        tf.raw_ops.ResourceApplyGradientDescent(var=weight.handle, alpha=0.1, delta=x)
        return x * weight

    with pytest.raises(UnsupportedError, match="ResourceApplyGradientDescent"):
        onnx2jax.convert(traced(train, normal(1)))
