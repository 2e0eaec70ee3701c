"""`weights=` and `save(path, cut=True)` for TFLite files, and what TensorFlow sources refuse."""

import io
import pickle
import zipfile

import jax
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

from onnx2jax import Onnx2JaxError, convert
from tests.helpers.tflite_files import assert_close, from_function, normal

X = normal(2, 6, 6, 3)
KERNEL, HEAD, BIAS = normal(3, 3, 3, 8), normal(128, 10) / 8, normal(10)


def network(x, kernel=KERNEL, head=HEAD, bias=BIAS):
    features = tf.reshape(tf.nn.relu(tf.nn.conv2d(x, kernel, 1, "VALID")), [-1, 128])
    return tf.nn.softmax(features @ head / 4 + bias)


def named(model, *shape):
    return next(name for name, x in (model.params | model.buffers).items() if x.shape == shape)


def in_litert(model, path, *inputs, cut=False):
    model.save(path, cut=cut)
    interpreter = Interpreter(model_content=path.read_bytes())
    interpreter.allocate_tensors()
    for details, x in zip(interpreter.get_input_details(), inputs, strict=True):
        interpreter.set_tensor(details["index"], np.asarray(x))
    interpreter.invoke()
    return [interpreter.get_tensor(x["index"]) for x in interpreter.get_output_details()]


@pytest.fixture(scope="module")
def data():
    return from_function(lambda x: network(x), X)


@pytest.mark.parametrize("mode", ["float32", "float16", "dynamic"])
def test_a_new_head(mode, tmp_path):
    data = from_function(lambda x: network(x), X, mode=mode)
    old, head, bias = convert(data), normal(3, 128) / 32, normal(3)
    model = convert(data, weights={named(old, 10, 128): head, named(old, 10): bias})
    model = pickle.loads(pickle.dumps(model))
    want = network(X, head=4 * head.T, bias=bias).numpy()
    assert_close([model(X), jax.jit(model)(X)], [want] * 2, 2e-3)
    adapted = model.with_lora([named(model, 3, 128)], rank=2)
    tuned = adapted.with_params(jax.tree.map(lambda x: x + 0.05, adapted.params))
    assert_close(in_litert(tuned, tmp_path / "m.tflite", X), [tuned(X)], 1e-4)
    assert model.outputs[0].shape == convert(tmp_path / "m.tflite").outputs[0].shape == (2, 3)


def test_other_input_channels_and_attached_files(data, tmp_path):
    stream, kernel = io.BytesIO(data), normal(3, 3, 1, 8)
    with zipfile.ZipFile(stream, "a") as archive:
        archive.writestr("labels.txt", "cat")
    weights = {named(convert(data), 8, 3, 3, 3): kernel.transpose(3, 0, 1, 2)}
    model, path = convert(stream.getvalue(), weights=weights), tmp_path / "m.tflite"
    assert_close(in_litert(model, path, X[..., :1]), [network(X[..., :1], kernel).numpy()])
    with zipfile.ZipFile(path) as archive:
        assert archive.read("labels.txt") == b"cat"


def test_what_does_not_fit(data):
    with pytest.raises(Onnx2JaxError, match=r"do not fit.*FULLY_CONNECTED"):
        convert(data, weights={named(convert(data), 10, 128): normal(3, 128)})
    integers = from_function(lambda x: network(x), X, mode="int8")
    with pytest.raises(Onnx2JaxError, match="calibrated"):
        convert(integers, weights={named(convert(integers), 10, 128): normal(3, 128)})


def test_a_cut(data, tmp_path):
    whole, path = convert(data), tmp_path / "m.tflite"
    inner = whole.find("*Reshape*").tensors[-1:]
    body = convert(data, outputs=inner, input_shapes={"x": [5, 6, 6, 3]})
    x = normal(5, 6, 6, 3)
    assert_close(in_litert(body, path, x, cut=True), [body(x)])
    assert convert(path).outputs[0].shape == (5, 128) and path.stat().st_size < HEAD.nbytes
    features = body(x)[:2]
    assert_close(in_litert(convert(data, inputs=inner), path, features, cut=True), [whole(x[:2])])
    assert_close(convert(path)(features), [whole(x[:2])])


def test_a_cut_for_fixed_inputs_declares_its_outputs_sizes(data, tmp_path):
    inner, path = convert(data).find("*Relu*").tensors[1:2], tmp_path / "m.tflite"
    convert(data, outputs=inner, input_shapes={"x": [5, 8, 8, 3]}).save(path, cut=True)
    (output,) = Interpreter(model_content=path.read_bytes()).get_output_details()
    assert tuple(output["shape_signature"]) == convert(path).outputs[0].shape == (5, 6, 6, 8)


def test_a_cut_with_a_constant_and_a_loop(tmp_path):
    def repeated(x, count):
        return tf.while_loop(lambda i, _: i < count, lambda i, y: (i + 1, y * BIAS), (0, x))[1]

    model = convert(from_function(repeated, BIAS, np.array(1, np.int32)), constants={"count": 2})
    assert_close(in_litert(model, tmp_path / "m.tflite", BIAS, cut=True), [BIAS**3])


def test_a_tensorflow_source_takes_new_shapes_but_cannot_write_them(tmp_path):
    w = tf.Variable(HEAD, name="head")
    function = tf.function(lambda x: x @ w).get_concrete_function(tf.TensorSpec([None, 128]))
    model = pickle.loads(pickle.dumps(convert(function, weights={"head": HEAD[:, :3]})))
    assert model.outputs[0].shape == (None, 3)
    assert_close(model(HEAD.T), [HEAD.T @ HEAD[:, :3]], 1e-4)
    with pytest.raises(Onnx2JaxError, match=r"only ONNX and TFLite.*new shapes"):
        model.save(tmp_path / "saved")
    with pytest.raises(Onnx2JaxError, match=r"only ONNX and TFLite.*cut"):
        convert(function).save(tmp_path / "saved", cut=True)
