"""Reading and writing TFLite files, and what users do with their models."""

import copy
import io
import pickle
import sys
import zipfile

import jax
import numpy as np
import optax
import pytest
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema

import onnx2jax
from benchmarks.tflite_files import converted, litert
from onnx2jax import Onnx2JaxError
from onnx2jax.tools.cli import main
from tests.frontends.tflite.test_handmade import LAYERS, sparse_layer
from tests.helpers.tflite_files import (
    PLAIN,
    Fed,
    Scaled,
    assert_close,
    assert_matches,
    converter_of,
    from_function,
    normal,
    one_operator,
    packed,
    unpacked,
)

X = normal(2, 4)


def dense():
    options = schema.FullyConnectedOptionsT(schema.ActivationFunctionType.RELU)
    return one_operator("FULLY_CONNECTED", [Fed(X), normal(3, 4), normal(3)], [X], options)[0]


def network(x):
    image = tf.reshape(tf.nn.relu6(x @ normal(4, 16) + normal(16)), [2, 2, 2, 4])
    image = tf.nn.conv2d(image, normal(3, 3, 4, 8) / 4, 1, "SAME")
    return tf.tanh(tf.reduce_mean(image, [1, 2]) @ normal(8, 3) / 4)


def test_a_path_bytes_and_a_pickle_give_one_model(tmp_path):
    data, path = packed(dense()), tmp_path / "model.bin"
    path.write_bytes(data)
    model = assert_matches(data, X)
    assert list(model.params) == ["x1", "x2"]
    assert jax.tree.structure(onnx2jax.convert(path)) == jax.tree.structure(model)
    tuned = jax.tree.map(lambda w: w + 1, model)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(tuned))(X), tuned(X))


def test_the_commands_take_it(tmp_path, capsys):
    (path := tmp_path / "model.tflite").write_bytes(packed(dense()))
    assert main(["inspect", str(path)]) == main(["check", str(path)]) == 0
    output = capsys.readouterr().out
    assert "tflite.FULLY_CONNECTED (1)" in output and "agrees with ai_edge_litert" in output


def test_the_error_says_which_extra_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "ai_edge_litert.schema_py_generated", None)
    with pytest.raises(Onnx2JaxError, match=r"pip install 'onnx2jax\[tflite\]'"):
        onnx2jax.convert(packed(dense()))


def test_unknown_operators_are_named_together_and_can_be_supplied():
    file, _ = one_operator("Scale", [Fed(X)], [X], custom_options=[3])
    graph = file.subgraphs[0]
    graph.tensors.append(schema.TensorT([2, 4], name="z"))
    graph.operators.append(schema.OperatorT(1, [1], [2]))
    graph.outputs = [2]
    file.operatorCodes.append(schema.OperatorCodeT(127, None, 1, 999))
    with pytest.raises(Onnx2JaxError, match=r"tflite.BuiltinOperator_999 \(1 node\), tflite.Scale"):
        onnx2jax.convert(packed(file))
    rules = {
        ("tflite", "Scale"): lambda x, custom_options: custom_options[0] * x,
        ("tflite", "BuiltinOperator_999"): lambda x: x + 1,
    }
    np.testing.assert_allclose(onnx2jax.convert(packed(file), rules=rules)(X), 3 * X + 1, 1e-6)


def test_every_truncation_is_refused():
    data = packed(dense()).rstrip(b"\0")
    for size in range(8, len(data)):
        with pytest.raises(Onnx2JaxError, match="truncated or corrupt"):
            onnx2jax.convert(data[:size])


def calls_itself(file):
    file.operatorCodes[0] = schema.OperatorCodeT(118, None, 1, schema.BuiltinOperator.IF)
    graph = file.subgraphs[0]
    graph.operators = [schema.OperatorT(0, [0, 0], [3], schema.BuiltinOptions.IfOptions)]
    graph.operators[0].builtinOptions = schema.IfOptionsT(0, 0)


def doubles_at_each_level(file):
    calls_itself(file)
    file.subgraphs = [copy.deepcopy(file.subgraphs[0]) for _ in range(30)]
    for level, graph in enumerate(file.subgraphs, 1):
        graph.operators[0].builtinOptions = schema.IfOptionsT(level, level)
    file.subgraphs[-1].operators = []


def tensor(index, **fields):
    return lambda file: vars(file.subgraphs[0].tensors[index]).update(fields)


AXES = schema.QuantizationParametersT(detailsType=3, details=schema.MultiAxisQuantizationT())
BLOCKS = schema.QuantizationParametersT(detailsType=2, details=schema.BlockwiseQuantizationT(9))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (tensor(1, shape=[3, 5]), r"48 bytes of the tensor 'x1' are no float32\[3, 5\]"),
        (tensor(1, buffer=9), "refers to buffer 9 of 3"),
        (tensor(1, buffer=0), "needs the tensor 'x1'"),
        (tensor(1, type=99), "'x1' has the unsupported type"),
        (tensor(1, type=schema.TensorType.INT32, quantization=AXES), "'x1' has MultiAxis"),
        (tensor(1, quantization=BLOCKS), "refers to tensor 9 of 4"),
        (tensor(1, buffer=0, externalBuffer=2**31), "'x1' is stored in another file"),
        (tensor(1, isVariable=True, buffer=0, shape=[2**30, 2**30]), "expand to over"),
        (calls_itself, "nested over 32 deep"),
        (doubles_at_each_level, "over 1,000,000 nodes"),
    ],
)
def test_a_wrong_file_is_refused(damage, message):
    damage(file := dense())
    with pytest.raises(Onnx2JaxError, match=message):
        onnx2jax.convert(packed(file))


def test_a_sparse_index_out_of_range_is_refused():
    file, _ = sparse_layer(blocked=False)
    file.subgraphs[0].tensors[1].sparsity.dimMetadata[1].arrayIndices.values[0] = 8
    with pytest.raises(Onnx2JaxError, match="sparse tensor 'x1' is corrupt"):
        onnx2jax.convert(packed(file))


def test_tables_that_share_a_long_vector_are_refused():
    class Shared(schema.OperatorT):
        def Pack(self, builder):
            self.place = getattr(self, "place", None) or super().Pack(builder)
            return self.place

    file = dense()
    file.subgraphs[0].operators = [Shared(0, np.zeros(10_000, np.int32), [3])] * 10_000
    with pytest.raises(Onnx2JaxError, match="hold more than its bytes can"):
        onnx2jax.convert(packed(file))


def with_contents_behind_the_tables(file, index):
    contents = file.buffers[index].data.tobytes()
    file.buffers[index] = schema.BufferT(None, 4096, len(contents))
    return packed(file).ljust(4096, b"\0") + contents


@pytest.mark.parametrize("outside", [False, True])
def test_weights_that_shared_a_buffer_are_saved_apart(outside, tmp_path):
    ones, path = np.ones((4, 1), np.float32), tmp_path / "tuned.tflite"
    file, (x,) = one_operator("FULLY_CONNECTED", [Fed(normal(2, 1)), ones, ones[:, 0]], [X])
    file.subgraphs[0].tensors[2].buffer, file.description = 1, "kept"
    stream = io.BytesIO(with_contents_behind_the_tables(file, 1) if outside else packed(file))
    with zipfile.ZipFile(stream, "a") as archive:
        archive.writestr("labels.txt", "cat")
    tuned = onnx2jax.convert(stream.getvalue()).with_params({"x1": 2 * ones, "x2": normal(4)})
    tuned.save(path)
    assert_close(tuned(x), litert(path.read_bytes())(x))
    np.testing.assert_array_equal(onnx2jax.convert(path)(x), tuned(x))
    assert unpacked(path.read_bytes()).description == b"kept"
    with zipfile.ZipFile(path) as archive:
        assert archive.read("labels.txt") == b"cat"


@pytest.mark.slow
def test_a_file_of_over_2_gib_is_read_and_saved(tmp_path):
    ones, path = np.ones((4, 1), np.float32), tmp_path / "large.tflite"
    file, (x,) = one_operator("FULLY_CONNECTED", [Fed(normal(2, 1)), ones, ones[:, 0]], [X])
    file.subgraphs[0].tensors[2].buffer, file.buffers[1] = 1, schema.BufferT(None, 2**31, 16)
    file.buffers[2] = schema.BufferT(None, 4096, 2**31 - 4096)  # It fills the gap, and is unused.
    with path.open("wb") as stream:
        stream.write(packed(file))
        stream.seek(2**31)
        stream.write(ones.tobytes())
    model = onnx2jax.convert(path)
    assert_close(model(x), [x @ ones.T + 1])
    model.with_params({"x1": 2 * ones, "x2": normal(4)}).save(path)
    assert_close(onnx2jax.convert(path)(x), [2 * x @ ones.T + normal(4)])


def test_a_float16_file_keeps_every_digit_of_a_tuned_weight(tmp_path):
    data, path = from_function(network, X, mode="float16"), tmp_path / "tuned.tflite"
    model = onnx2jax.convert(data)
    model.with_params({name: 2 * w for name, w in model.params.items()}).save(path)
    assert len(path.read_bytes()) == len(data)
    name = next(iter(model.params))
    for change in (1e-5, 1e5):
        tuned = model.with_params(model.params | {name: model.params[name] + change})
        tuned.save(path)
        np.testing.assert_equal(*jax.device_get((onnx2jax.convert(path).params, tuned.params)))
        for kernels in (PLAIN, {}):
            assert_close(tuned(X), litert(path.read_bytes(), **kernels)(X))


def test_a_weight_that_must_stay_float16_is_not_rounded_in_silence(tmp_path):
    inputs = [np.float16(normal(4, 2)), Fed(np.int32([3]))]
    model = onnx2jax.convert(packed(one_operator("GATHER", inputs, [np.float16([0])])[0]))
    with pytest.raises(Onnx2JaxError, match="GATHER reads the weight 'x0' from float16"):
        jax.tree.map(lambda w: w + 1e-5, model).save(tmp_path / "tuned.tflite")
    assert not list(tmp_path.iterdir())


def test_a_tuned_recurrent_layer_is_saved_without_its_state(tmp_path):
    file, (x,) = one_operator(*LAYERS["RNN"])
    model, path = onnx2jax.convert(packed(file)), tmp_path / "tuned.tflite"
    tuned = model.with_params({name: w / 2 for name, w in model.params.items()})
    tuned.save(path)
    assert_close(tuned(x), litert(path.read_bytes())(x))
    stepped = pickle.loads(pickle.dumps(tuned.step(x)[1]))
    np.testing.assert_array_equal(stepped(x), tuned.step(x)[1](x))
    with pytest.raises(Onnx2JaxError, match=r"cannot hold the state \['x4'\]"):
        stepped.save(tmp_path / "other.tflite")
    assert list(tmp_path.iterdir()) == [path]


def test_strings_are_read_and_written(tmp_path):
    file, args = one_operator(
        "GATHER", [np.array(["é", "bc"]), Fed(np.int32([1, 0]))], [np.array([""])]
    )
    file.buffers[1].data = np.frombuffer(np.int32([2, 16, 18, 20]).tobytes() + "ébc".encode(), "u1")
    model = onnx2jax.convert(packed(file))
    assert list(model(*args)) == [x.decode() for x in litert(packed(file))(*args)[0]] == ["bc", "é"]
    model.save(tmp_path / "saved.tflite")
    assert (tmp_path / "saved.tflite").read_bytes() == packed(file)


def test_bytes_that_are_no_text_are_not_called_corrupt():
    file, _ = one_operator("GATHER", [np.array(["a"]), Fed(np.int32([0]))], [np.array([""])])
    file.buffers[1].data = np.frombuffer(np.int32([1, 12, 13]).tobytes() + b"\xff", "u1")
    with pytest.raises(Onnx2JaxError, match="'x0' are not UTF-8"):
        onnx2jax.convert(packed(file))


def test_the_slope_of_rounding_is_one_until_it_saturates():
    x = np.float32([-3, -0.26, 0.31, 3])
    file, _ = one_operator("QUANTIZE", [Fed(x)], [Scaled(np.int8(x), 0.01, 5)])
    graph = file.subgraphs[0]
    graph.tensors.append(schema.TensorT([4], name="z"))
    graph.operators.append(schema.OperatorT(1, [1], [2]))
    graph.outputs = [2]
    file.operatorCodes.append(schema.OperatorCodeT(6, None, 1, schema.BuiltinOperator.DEQUANTIZE))
    model = assert_matches(packed(file), x)
    np.testing.assert_allclose(jax.grad(lambda x: model(x).sum())(x), [0, 1, 1, 0], 1e-6)


@pytest.mark.long
@pytest.mark.parametrize("mode", ["float32", "float16"])
def test_a_model_is_tuned_and_saved(mode, tmp_path):
    model, path = onnx2jax.convert(from_function(network, X, mode=mode)), tmp_path / "tuned.tflite"
    assert {w.dtype.name for w in model.params.values()} == {"float32"}
    loss, optimiser = jax.jit(jax.value_and_grad(lambda m: (m(X) ** 2).sum())), optax.adam(1e-2)
    first, state = loss(model)[0], optimiser.init(model)
    for _ in range(20):
        updates, state = optimiser.update(loss(model)[1], state)
        model = optax.apply_updates(model, updates)
    assert loss(model)[0] < first / 4
    model.save(path)
    assert_close(model(X), litert(path.read_bytes())(X))


@pytest.mark.long
def test_an_integer_model_has_the_float_ones_gradient_and_is_checked(tmp_path):
    data = converted(converter_of(network, X), "int8", [[X], [2 * X], [-2 * X]])
    model, x = onnx2jax.convert(data), X
    with tf.GradientTape() as tape:
        tape.watch(point := tf.constant(x))
        total = tf.reduce_sum(network(point))
    got, want = jax.jit(jax.grad(lambda x: model(x).sum()))(x), tape.gradient(total, point).numpy()
    assert np.linalg.norm(got - want) < 0.1 * np.linalg.norm(want)

    changed = jax.tree.map(lambda w: w // 2, model)
    changed.save(tmp_path / "changed.tflite")
    (want,) = litert((tmp_path / "changed.tflite").read_bytes(), **PLAIN)(x)
    np.testing.assert_allclose(changed(x), want, atol=1.01 / 128)

    assert onnx2jax.check(data)
    report = onnx2jax.check(data, rules={("tflite", "TANH"): jax.numpy.sin})
    assert not report and "TANH" in report.first_difference
