"""Frozen graphs and live sources: their forms, names and weights, and what is refused."""

import importlib
import pickle

import jax
import numpy as np
import pytest

import onnx2jax
from onnx2jax.errors import InputError, ModelError, UnsupportedError
from onnx2jax.frontends.tf import protos
from onnx2jax.frontends.tf.inliner import HANDLERS
from onnx2jax.frontends.tf.parsing.operator_outputs import OUTPUT_NAMES
from onnx2jax.frontends.tf.registry import op
from tests.helpers.tf_graph_texts import attribute, calls, constant, node
from tests.helpers.tf_programs import (
    Affine,
    assert_close,
    assert_matches,
    frozen,
    normal,
    tf,
    traced,
    v1,
)

X = normal(4, 3)


def graph_def(build):
    with tf.Graph().as_default() as graph:
        build(v1.placeholder(tf.float32, [None, 3], "x"))
    return graph.as_graph_def()


def test_every_form_of_a_frozen_graph(tmp_path):
    module = Affine()
    graph, _ = frozen(traced(module.__call__, X))
    for name, as_text in (("g.pb", False), ("g.PBTXT", True)):
        tf.io.write_graph(graph, str(tmp_path), name, as_text)
    for source in (graph, graph.SerializeToString(), tmp_path / "g.pb", tmp_path / "g.PBTXT"):
        model = onnx2jax.convert(source)
        assert len(model.params) == 2
        assert_close(pickle.loads(pickle.dumps(model))(X), Affine()(X))


def test_names_outputs_and_cuts():
    def build(x):
        tf.unstack(tf.sin(x, "hidden"), axis=1, name="columns")
        tf.negative(tf.math.top_k(x, 2, name="top").values, "y")
        tf.constant(1.0, name="unused")

    graph = graph_def(build)
    graph.node.reverse()
    names = {x.name for x in onnx2jax.convert(graph).outputs}
    assert names == {"columns", "columns:1", "columns:2", "y"}
    model = onnx2jax.convert(graph, outputs=["hidden:0", "top:1"])
    assert_close(model({"x:0": X}), [np.sin(X), np.argsort(-X)[:, :2]])
    model = onnx2jax.convert(graph, inputs=["hidden:0"], outputs=["columns:2"])
    assert_close(model(hidden=X), X[:, 2])


def test_a_placeholder_with_a_default_is_optional():
    def build(x):
        tf.multiply(x, v1.placeholder_with_default([1.0, 2.0, 3.0], [3], "scale"))

    model = onnx2jax.convert(graph_def(build))
    assert not model.params
    assert_close([model(X), model(X, scale=X[0])], [X * [1, 2, 3], X * X[0]])


def test_other_spellings_of_inputs_and_constants():
    graph = graph_def(lambda x: tf.multiply(x, tf.constant(X[0]), "y"))
    placeholder, factor, _ = graph.node
    factor.op = "HostConst"
    function = v1.wrap_function(lambda: tf.import_graph_def(graph, name=""), []).prune("x:0", "y:0")
    placeholder.op = "PlaceholderV2"  # TensorFlow itself no longer imports it.
    assert_matches(onnx2jax.convert(graph), function, X)


def test_constants_in_every_encoding():
    dtypes = [
        "bool",
        "int8",
        "uint8",
        "int16",
        "uint32",
        "int64",
        "float16",
        "bfloat16",
        "float32",
        "complex64",
    ]
    arrays = [np.abs(X[0] * 9).astype(dtype)[:size] for dtype in dtypes for size in (1, 3)]
    arrays.append(np.array([1, 2, 2, 2], np.int32))

    def build(x):
        for array in arrays[:-1]:
            tf.identity(tf.constant(array))
        tf.identity(v1.constant([1, 2], shape=[4]))

    for got, wanted in zip(onnx2jax.convert(graph_def(build))(X), arrays, strict=True):
        assert got.dtype == jax.dtypes.canonicalize_dtype(wanted.dtype)
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("form", ["folded", "no offset", "centred"])
def test_spelt_out_statistics_are_buffers(form, scaled):
    def build(x):
        mean, variance = (tf.constant(X[0] ** 2, name=name) for name in ("mean", "variance"))
        scale = tf.constant(X[1], name="scale") if scaled else None
        offset = None if form == "no offset" else tf.constant(X[2], name="offset")
        if form == "centred":
            y = (x - mean) / tf.sqrt(variance + 1e-3)
            return (y * scale if scaled else y) + offset
        return tf.nn.batch_normalization(x, mean, variance, offset, scale, 1e-3)

    model = onnx2jax.convert(graph_def(build))
    assert sorted(model.buffers) == ["mean", "variance"]
    assert len(model.params) == scaled + (form != "no offset")


def test_live_functions_keep_their_order():
    module, offset = Affine(), tf.constant(normal(200, 2))
    specs = [tf.TensorSpec([None, 3]), tf.TensorSpec([])]
    function = tf.function(lambda z, a: (module(z) * a, a + offset), input_signature=specs)
    model = onnx2jax.convert(function)
    assert [x.name for x in model.inputs] == ["z", "a"]
    assert list(model.params) == ["dense/kernel"]
    wanted = function(X, 2.0)
    module.kernel.assign(module.kernel * 0)
    assert_close(pickle.loads(pickle.dumps(model))(X, 2.0), wanted)

    named = onnx2jax.convert(traced(lambda x: {"up": x + 1, "down": x - 1}, X))
    assert_close(named.run({"x": X})["up"], X + 1)
    with pytest.raises(InputError, match="input_signature"):
        onnx2jax.convert(tf.function(lambda x: x))


def test_a_function_that_was_differentiated_keeps_its_outputs():
    function = traced(lambda x: {"y": tf.sin(x) * tf.cos(x), "z": None}, X)
    assert_matches(onnx2jax.convert(function), lambda x: function(x)["y"], X)
    assert len(function.outputs) > 1
    assert_close(onnx2jax.convert(function)(X), np.sin(X) * np.cos(X))


def test_tables_of_a_live_function():
    start = tf.lookup.KeyValueTensorInitializer
    words = tf.lookup.StaticHashTable(start(["fig", "äpfel"], np.array([4, 2])), -1)
    counted = tf.lookup.StaticHashTable(start([1, 2, 3], [0.0, 0.0, 0.0]), 0.0)
    rows = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, [0.0, 9])
    rows.insert(np.array([4, 2]), normal(2, 2))

    def find(ids):
        found = tf.cond(ids[0] > 0, lambda: rows.lookup(ids), lambda: -rows.lookup(ids))
        return found * tf.cast(counted.size(), tf.float32)

    ids, text = np.array([2, 3, 4]), np.array(["äpfel", "", "fig"])
    assert_close(jax.jit(onnx2jax.convert(traced(find, ids)))(ids), find(ids))
    function = traced(lambda text: tf.function(find)(words.lookup(text)), tf.constant(text))
    assert_close(onnx2jax.convert(function)(text), function(tf.constant(text)))
    with pytest.raises(UnsupportedError, match="changes a table"):
        onnx2jax.convert(traced(lambda x: (rows.insert(x[:1], [[1.0, 2]]), find(x))[1], ids))


def test_own_rules_get_the_attributes_that_they_name():
    graph = graph_def(lambda x: tf.nn.leaky_relu(x, 0.5))
    for rule in (lambda x, alpha: x * alpha, lambda x, **given: x * given["alpha"]):
        assert_close(onnx2jax.convert(graph, rules={("tensorflow", "LeakyRelu"): rule})(X), X / 2)


def test_files_and_python_are_never_touched(tmp_path):
    calls, file = [], str(tmp_path / "written")

    def build(x):
        effects = [tf.io.write_file(file, "text"), tf.print(x), tf.Assert(True, [x])]
        with tf.control_dependencies(effects):
            tf.identity(x, "y")
        tf.identity(tf.io.read_file(file), "read")
        tf.identity(tf.numpy_function(calls.append, [x], tf.float32), "python")
        tf.identity(tf.py_function(calls.append, [x], tf.float32), "eager")
        tf.identity(tf.constant(b"\xff"), "binary")

    graph = graph_def(build)
    assert_close(onnx2jax.convert(graph, outputs="y")(X), X)
    with pytest.raises(UnsupportedError, match=r"EagerPyFunc.*PyFunc.*ReadFile"):
        onnx2jax.convert(graph, outputs=["read", "python", "eager"])
    with pytest.raises(ModelError, match=r"^the outputs need 'Const.*', which is .* UTF-8 text$"):
        onnx2jax.convert(graph, outputs="binary")
    assert not calls and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (node("y", "Sin", "nowhere"), "nowhere"),
        (node("y", "Sin", "x:3"), "x:3"),
        (node("a", "Sin", "b") + node("b", "Sin", "a"), "cycle"),
        (node("x", "Sin", "x"), "used twice"),
        (node("y", "Sin", "x", "x"), "wrong inputs"),
        (node("y", "Unpack", "x", extra=attribute("num", "i: 999999999")), "outputs"),
        (node("y", "Unpack", "x", extra=attribute("num", "f: inf")), "malformed"),
        (node("y", "Sin", "x:" + "9" * 5000), "nothing produces"),
        (node("y", "While", "x"), "should name a function"),
        (node("y", "Switch", "x"), "too few inputs"),
        (node("e", "Enter", "x") + node("y", "Exit", "e"), "loop .* is malformed"),
        (constant(0, 2**60), "no valid shape"),
        (constant(-1), "no valid shape"),
        (constant(3, values='tensor_content: "abcd"'), "does not match"),
        (calls([[1], [0]]), "calls itself"),
        ("node { name: ", "no GraphDef in text format"),
    ],
    ids=lambda value: value[:20] if "{" not in value else "",
)
def test_bad_graphs_are_explained(text, cause):
    with pytest.raises(ModelError, match=cause):
        onnx2jax.convert((node("x", "Placeholder") + text).encode())


def test_output_names_are_tensorflows():
    from tensorflow.python.framework import op_def_registry

    for name in {*OUTPUT_NAMES, *HANDLERS, *(name for name, _ in op)}:
        outputs = [x.name for x in op_def_registry.get(name).output_arg]
        assert OUTPUT_NAMES.get(name) == (outputs if len(outputs) > 1 else None), name


def test_declared_fields_are_tensorflows():
    modules = "protobuf.saved_model protobuf.tensor_bundle protobuf.trackable_object_graph"
    stack, theirs = [], {}
    for name in (*modules.split(), "framework.variable"):
        module = importlib.import_module(f"tensorflow.core.{name}_pb2")
        stack += module.DESCRIPTOR.message_types_by_name.values()
    while stack:
        message = stack.pop()
        if message.full_name not in theirs:
            theirs[message.full_name] = message
            stack += [field.message_type for field in message.fields if field.message_type]

    def fields(message):
        return {
            (f.name, f.number, f.is_repeated, f.cpp_type == f.CPPTYPE_MESSAGE)
            for f in message.fields
        }

    for name in protos.MESSAGES:
        ours = fields(protos.parse(name).DESCRIPTOR)
        assert any(ours <= fields(m) for m in theirs.values() if m.name == name), name

    # A graph that is read or written as text keeps only the declared fields.
    stack, seen, left_out = [protos.parse("GraphDef").DESCRIPTOR], set(), set()
    while stack:
        if (message := stack.pop()) not in seen:
            seen.add(message)
            stack += [field.message_type for field in message.fields if field.message_type]
            if not message.GetOptions().map_entry:
                alike = (fields(m) for m in theirs.values() if m.name == message.name)
                left_out |= next(x - fields(message) for x in alike if x >= fields(message))
    hints = {"experimental_type", "experimental_full_type"}
    assert {name for name, *_ in left_out} == {"debug_info", "experimental_debug_info", *hints}
