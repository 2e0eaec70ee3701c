"""Helpers that store TensorFlow programs, and compare what they convert to with TensorFlow."""

from contextlib import contextmanager

import jax
import numpy as np

import onnx2jax
from tests.helpers.extras import import_or_skip

tf = import_or_skip("tensorflow")
v1 = tf.compat.v1


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def traced(function, *examples):
    """A concrete function for arguments like the examples, with a first axis of any size."""
    specs = [tf.TensorSpec([None, *x.shape[1:]][: x.ndim], x.dtype) for x in examples]
    return tf.function(function).get_concrete_function(*specs)


def frozen(function, lower_control_flow=True):
    """The GraphDef that TensorFlow's freezing writes for a concrete function, and its outputs."""
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    function = convert_variables_to_constants_v2(function, lower_control_flow=lower_control_flow)
    return function.graph.as_graph_def(), [x.name for x in function.outputs]


@contextmanager
def version_1_graph():
    """A default graph in which branches and loops are built from Switch and Merge."""
    v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default() as graph:
            yield graph
    finally:
        v1.enable_control_flow_v2()


def assert_close(got, wanted, tolerance=1e-5):
    got, wanted = jax.tree.leaves(got), tf.nest.flatten(wanted)
    assert [x.shape for x in got] == [np.shape(x) for x in wanted]
    for x, y in zip(got, wanted, strict=True):
        np.testing.assert_allclose(x, y, rtol=tolerance, atol=tolerance)


def assert_matches(model, function, *args, jit=True):
    """Compares the values, and the gradient of the first output for the first argument."""
    first = tf.constant(args[0])
    with tf.GradientTape() as tape:
        tape.watch(first)
        wanted = function(first, *map(tf.constant, args[1:]))
        loss = tf.reduce_sum(tf.sin(tf.nest.flatten(wanted)[0]))
    slope = tape.gradient(loss, first, unconnected_gradients="zero")

    def loss_and_outputs(*args):
        outputs = model(*args)
        return jax.numpy.sin(jax.tree.leaves(outputs)[0]).sum(), outputs

    gradient = jax.grad(loss_and_outputs, has_aux=True)
    assert_close(
        (jax.jit(gradient) if jit else gradient)(*args), (tf.convert_to_tensor(slope), wanted)
    )


def saved(folder, module, *examples):
    """Saves `module.__call__` as the default signature, and converts the folder."""
    tf.saved_model.save(module, str(folder), signatures=traced(module.__call__, *examples))
    return onnx2jax.convert(folder)


def save_version_1(session, folder, x, y, as_text=False, **options):
    builder = v1.saved_model.Builder(str(folder))
    signatures = {"serving_default": v1.saved_model.predict_signature_def({"x": x}, {"y": y})}
    builder.add_meta_graph_and_variables(session, ["serve"], signatures, **options)
    builder.save(as_text)
    return folder


def tuned(model):
    return model.with_params({name: x * 0.5 + 0.25 for name, x in model.params.items()})


def served(folder, *args, signature="serving_default", **kwargs):
    loaded = tf.saved_model.load(str(folder))
    inputs = {key: tf.constant(x) for key, x in kwargs.items()}
    return loaded.signatures[signature](*map(tf.constant, args), **inputs)


def in_session(graph, outputs, x):
    with tf.Graph().as_default(), v1.Session() as session:
        tf.import_graph_def(graph, name="")
        return session.run(outputs, {"x:0": x})


def operators(model):
    return {node.op for node in model._blueprint.graph.walk()}


def operators_in(graph_def):
    bodies = [function.node_def for function in graph_def.library.function]
    return {node.op for nodes in (graph_def.node, *bodies) for node in nodes}


class Affine(tf.Module):
    def __init__(self):
        self.kernel = tf.Variable(normal(3, 2), name="dense/kernel")
        self.shift = tf.Variable(normal(2, seed=1), name="dense/shift", trainable=False)

    def __call__(self, x):
        return tf.matmul(x, self.kernel) + self.shift
