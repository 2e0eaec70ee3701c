"""Custom operators: detection, MediaPipe's, the quantiser's, TensorFlow's, and hash tables."""

import struct

import jax
import numpy as np
import pytest
import tensorflow as tf
from flatbuffers import flexbuffers

import onnx2jax
from benchmarks.tflite_files import converted, litert
from tests.helpers.tflite_files import (
    PLAIN,
    Fed,
    Scaled,
    assert_close,
    assert_matches,
    converter_of,
    followed_by,
    normal,
    one_operator,
    packed,
)

X = normal(5, 3)


def detector(quantised=False, **changes):
    options = {"max_detections": 6, "max_classes_per_detection": 1, "num_classes": 3}
    options |= {"nms_score_threshold": 0.5, "nms_iou_threshold": 0.3}
    options |= {"y_scale": 10.0, "x_scale": 8.0, "h_scale": 5.0, "w_scale": 4.0} | changes
    # Each box has other scores for its classes, and boxes share scores.
    scores = np.argsort(normal(1, 40, 16))[..., :4] / np.float32(16)
    inputs = [normal(1, 40, 4), np.float32(scores), np.abs(normal(40, 4)) + 0.2]
    if quantised:
        inputs = [Scaled(np.uint8(np.round(32 * x) + 128), 1 / 32, 128) for x in inputs]
    inputs[:2] = map(Fed, inputs[:2])
    stored = flexbuffers.Dumps(options)
    return one_operator("TFLite_Detection_PostProcess", inputs, [X] * 4, None, list(stored))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"quantised": True},
        {"max_classes_per_detection": 2, "num_classes": 4},
        {"max_detections": 50, "nms_score_threshold": 0.875},
        {"use_regular_nms": True, "max_detections": 20, "nms_score_threshold": 0.0},
        {"use_regular_nms": True, "detections_per_class": 2, "max_detections": 8},
    ],
    ids=str,
)
def test_detections_match_and_are_padded_with_zeros(options):
    file, args = detector(**options)
    *columns, count = litert(packed(file), **PLAIN)(*args)
    for x in columns:  # LiteRT leaves the rest as it finds it.
        x[:, int(count[0]) * options.get("max_classes_per_detection", 1) :] = 0
    model = onnx2jax.convert(packed(file))
    assert count > 2 and not model.params
    for call in (model, jax.jit(model)):
        assert_close(call(*args), [*columns, count])


@pytest.mark.long
@pytest.mark.parametrize("regular", [False, True])
def test_the_gradient_reaches_the_scores_of_the_detections(regular):
    file, (offsets, scores) = detector(use_regular_nms=regular)
    model = onnx2jax.convert(packed(file))
    grads = jax.grad(lambda s: (model(offsets, s)[2] ** 2).sum() / 2)(scores)
    np.testing.assert_array_equal(np.sort(grads[grads != 0])[::-1], model(offsets, scores)[2][0])


def test_corrupt_options_are_refused():
    file, args = detector()
    file.subgraphs[0].operators[0].customOptions = [255] * 5
    with pytest.raises(onnx2jax.Onnx2JaxError, match="options are corrupt"):
        onnx2jax.convert(packed(file))(*args)


def pooling(x, padding, window, strides):
    options = list(struct.pack("10i", padding, *strides[::-1], *window[::-1], *[0] * 5))
    return one_operator("MaxPoolingWithArgmax2D", [Fed(x)], [x, x], None, options)[0], options


@pytest.mark.parametrize(
    ("padding", "window", "strides"), [(1, (3, 2), (2, 1)), (2, (2, 3), (1, 2))]
)
def test_pooling_tells_the_place_of_the_first_maximum(padding, window, strides):
    x = np.round(normal(2, 5, 6, 2))
    model = onnx2jax.convert(packed(pooling(x, padding, window, strides)[0]))
    patches = tf.image.extract_patches(
        x + 9, [1, *window, 1], [1, *strides, 1], [1] * 4, ["SAME", "VALID"][padding - 1]
    ).numpy()
    patches = patches.reshape(*patches.shape[:3], -1, 2)
    for call in (model, jax.jit(model)):
        assert_close(call(x), [patches.max(3) - 9, np.float32(patches.argmax(3) + 0.1)])


def test_unpooling_matches_xnnpack_and_passes_the_gradient():
    x = normal(1, 4, 6, 2)
    file, options = pooling(x, 2, (2, 3), (2, 3))
    for tensor in file.subgraphs[0].tensors[1:]:
        tensor.shape = [1, 2, 2, 2]
    followed_by(file, "MaxUnpooling2D", [1, 2], x).subgraphs[0].operators[1].customOptions = options
    model, (want,) = onnx2jax.convert(packed(file)), litert(packed(file))(x)
    assert_close(model(x), [want])
    assert_close(jax.jit(jax.grad(lambda x: model(x).sum()))(x), [np.float32(want != 0)])


def test_a_hadamard_rotation():
    options = flexbuffers.Dumps({"hadamard_size": 8, "random_binary_vector": [1] * 8})
    x = normal(2, 3, 16)
    file, _ = one_operator("aeq.hadamard_rotation", [Fed(x)], [x], None, list(options))
    assert_matches(packed(file), x)


def with_flex(function, *examples, owner=None):
    converter = converter_of(function, *examples, owner=owner)
    converter.target_spec.supported_ops = [
        tf.lite.OpsSet.TFLITE_BUILTINS,
        tf.lite.OpsSet.SELECT_TF_OPS,
    ]
    converter._experimental_lower_tensor_list_ops = False
    return converted(converter, "float32")


def scanned(x):
    return tf.scan(lambda h, row: tf.math.erf(h + row), x, tf.zeros(3))


def rolled(x):
    return tf.linalg.band_part(tf.roll(x, 2, 0), 1, 0) * tf.math.cumprod(x, 1, reverse=True)


@pytest.mark.long
@pytest.mark.parametrize(("function", "op"), [(rolled, "Cumprod"), (scanned, "TensorListSetItem")])
def test_flex_operators_match_tensorflow(function, op, tmp_path):
    data = with_flex(function, tf.TensorSpec([None, 3]))
    assert f"Flex{op}".encode() in data
    with tf.GradientTape() as tape:
        tape.watch(x := tf.constant(X))
        want = function(x)
    model = onnx2jax.convert(data)
    for call in (model, jax.jit(model)):
        assert_close(call(X), [want.numpy()])
    assert_close(jax.grad(lambda x: model(x).sum())(X), [tape.gradient(want, x).numpy()])
    model.save(tmp_path / "saved.tflite")
    assert (tmp_path / "saved.tflite").read_bytes() == data


def test_a_flex_operator_is_replaced_or_named():
    data = with_flex(lambda x: tf.image.rgb_to_hsv(tf.math.erf(x)), X)
    with pytest.raises(onnx2jax.Onnx2JaxError, match=r"tflite\.FlexRGBToHSV"):
        onnx2jax.convert(data)
    rules = {("tflite", op): lambda x, custom_options: 2 * x for op in ("FlexErf", "FlexRGBToHSV")}
    assert_close(onnx2jax.convert(data, rules=rules)(X), [4 * X])


def test_check_says_that_litert_cannot_run_flex_operators():
    with pytest.raises(onnx2jax.Onnx2JaxError, match=r"LiteRT cannot run Flex operators.*FlexErf"):
        onnx2jax.check(with_flex(lambda x: tf.math.erf(x), X))


def table_file(keys, values, default, folder):
    module = tf.Module()
    table = module.table = tf.lookup.StaticHashTable(
        tf.lookup.KeyValueTensorInitializer(keys, values), default
    )
    spec = tf.TensorSpec([None], table.key_dtype)
    module.f = tf.function(lambda k: {"a": table.lookup(k), "b": table.size()}, [spec])
    tf.saved_model.save(module, folder, signatures=module.f)
    converter = tf.lite.TFLiteConverter.from_saved_model(str(folder))
    converter.target_spec.supported_ops.add(tf.lite.OpsSet.SELECT_TF_OPS)
    return converted(converter, "float32")


@pytest.mark.parametrize(
    ("keys", "values", "default", "unknown"),
    [
        (["ash", "elm"], np.int64([4, 9]), -1, "oak"),
        (np.int64([4, 9]), ["ash", "elm"], "?", 5),
        (np.int64([4, 9]), np.float32([0.5, 2]), -1, 5),
    ],
)
def test_a_hash_table(keys, values, default, unknown, tmp_path):
    model = onnx2jax.convert(table_file(keys, values, default, tmp_path), outputs=["a", "b"])
    found, size = model([keys[1], unknown, keys[0]])
    assert (found.tolist(), size.item()) == ([values[1], default, values[0]], 2)


def test_a_lookup_among_sorted_keys():
    inputs = [Fed(np.int32([7, 3, -1, 99, 20])), np.int32([-1, 2, 7, 11, 20]), X]
    file, args = one_operator("HASHTABLE_LOOKUP", inputs, [X, np.zeros(5, np.uint8)])
    model = assert_matches(packed(file), *args)
    assert model(*args)[1].tolist() == [1, 0, 1, 0, 1]
