"""The operators that TensorFlow's converter writes, against LiteRT."""

import jax
import numpy as np
import pytest
import tensorflow as tf

import onnx2jax
from benchmarks.tflite_files import converted, litert
from tests.helpers.tflite_files import (
    PLAIN,
    assert_close,
    assert_matches,
    assert_nodes_match,
    converter_of,
    from_function,
    normal,
    operators_in,
)

nn, math, raw = tf.nn, tf.math, tf.raw_ops
IMAGE, MATRIX, ROWS = normal(2, 7, 6, 4), normal(4, 6), np.int32([3, 0, 3, 1])


def convolutions(x):
    b, volume = normal(6), x[:, None] * normal(3, 1, 1, 1)
    return (
        nn.relu6(nn.conv2d(x, normal(3, 2, 4, 6), [1, 2, 1, 1], "SAME") + b),
        nn.relu(nn.conv2d(x, normal(2, 3, 2, 6), 1, "VALID", dilations=[2, 1])),
        nn.depthwise_conv2d(x, normal(3, 3, 4, 2), [1, 2, 2, 1], "SAME"),
        nn.conv2d_transpose(x, normal(3, 4, 6, 4), [2, 13, 18, 6], [1, 2, 3, 1], "SAME") + b,
        nn.conv2d_transpose(x, normal(3, 2, 6, 4), [2, 16, 12, 6], 2, "VALID"),
        nn.conv3d(volume, normal(2, 3, 2, 4, 6), [1, 1, 2, 3, 1], "SAME") + b,
        nn.conv3d_transpose(
            volume, normal(2, 3, 2, 6, 4), [2, 6, 14, 6, 6], [1, 2, 2, 1, 1], "SAME"
        ),
    )


def images(x):
    return (
        nn.max_pool2d(x, [3, 2], [2, 1], "SAME"),
        nn.avg_pool2d(x, [2, 3], [1, 2], "SAME"),
        tf.image.resize(x, [10, 4]),
        tf.image.resize(x, [5, 13], "nearest"),
        raw.ResizeBilinear(images=x, size=[9, 11], align_corners=True),
        raw.ResizeNearestNeighbor(images=x, size=[9, 11], align_corners=True),
        nn.depth_to_space(x, 2),
        nn.space_to_depth(x[:, 1:], 2),
        tf.space_to_batch(x, [2, 3], [[1, 0], [2, 1]]),
        tf.batch_to_space(x, [2, 1], [[1, 0], [0, 2]]),
        tf.pad(x, [[0, 0], [1, 2], [0, 1], [0, 0]]),
        tf.pad(x, [[0, 0], [1, 2], [2, 1], [0, 0]], "REFLECT"),
        tf.pad(x, [[0, 0], [1, 2], [2, 1], [0, 0]], "SYMMETRIC"),
        tf.pad(x, [[0, 1], [1, 2], [2, 1], [0, 0]], constant_values=0.5),
        tf.reduce_mean(x, [1, 2]),
    )


def activations(x):
    return (
        *(f(3 * x) for f in (nn.relu, nn.relu6, nn.elu, nn.tanh, nn.sigmoid, nn.gelu)),
        nn.gelu(x, approximate=True),
        nn.leaky_relu(x, 0.3),
        x * nn.relu6(x + 3) * (1 / 6),
        tf.clip_by_value(x, -1, 1),
        nn.softmax(x),
        nn.log_softmax(x),
        nn.l2_normalize(x, -1),
        nn.local_response_normalization(x, 1, 2.0, 0.3, 0.6),
    )


def arithmetic(x, y):
    positive = tf.abs(x) + 0.5
    binary = tf.add, tf.subtract, tf.multiply, tf.divide, tf.maximum, tf.minimum, tf.atan2, tf.pow
    rounding = tf.floor, tf.math.ceil, tf.round, tf.sign
    return (
        *(f(positive, y) for f in (*binary, math.squared_difference, math.floordiv, math.floormod)),
        *(f(positive) for f in (tf.sqrt, math.rsqrt, math.log)),
        *(f(y) for f in (tf.exp, tf.sin, tf.cos, tf.square, tf.negative, *rounding)),
        tf.add_n([x, y, positive]),
    )


def logic(x, i):
    comparisons = tf.less, tf.less_equal, tf.greater, tf.greater_equal, tf.equal, tf.not_equal
    a, b = x > 0, x < 1
    return (
        *(f(i, i[::-1] - 1) for f in comparisons),
        tf.logical_not(a) | b,
        tf.reduce_all(a & b, 0),
        tf.reduce_any(a, 1),
        tf.where(a, x, x[0]),
        raw.Select(condition=i > 1, x=x, y=2 * x),
        tf.cast(3 * x, tf.int32) // 2 % 3,
        tf.bitwise.right_shift(tf.bitwise.bitwise_xor(tf.bitcast(x, tf.int32), 77), 3),
    )


def reductions(x):
    functions = tf.reduce_sum, tf.reduce_prod, tf.reduce_max, tf.reduce_min, tf.reduce_mean
    return (
        *(f(x, -1, keepdims=True) for f in functions),
        tf.argmax(x, 1),
        tf.argmin(x, 0, tf.int32),
        tf.cumsum(x, 1, exclusive=True, reverse=True),
        *math.top_k(x, 3),
        raw.Bucketize(input=x, boundaries=[-1.0, 0.0, 0.5]),
    )


def shapes(x):
    return (
        tf.transpose(x, [3, 0, 2, 1]),
        tf.concat([x, -x], -2),
        tf.stack([x, 2 * x], 2),
        *tf.unstack(x),
        *tf.split(x, 2, 3),
        *tf.split(x, [2, -1], 1),
        tf.tile(x, [1, 2, 1, 3]),
        tf.reverse(x, [1]),
        x[1, ::-2, None, ..., 1:3],
        tf.slice(x, [0, 1, 2, 0], [-1, 3, 2, -1]),
        raw.MatrixDiag(diagonal=x[0]),
        raw.MatrixSetDiag(input=x[0], diagonal=x[1, :, 0]),
    )


def indices(x, i):
    return (
        tf.gather(x, i, axis=1),
        tf.gather(x, i[:, None], batch_dims=1),
        tf.gather_nd(x, tf.stack([i, i + 1], 1)),
        tf.scatter_nd(i[:, None], x, [5, 6]),
        tf.one_hot(i, 5, 2.0, -1.0, axis=0),
        tf.reverse_sequence(x, i + 1, 1, 0),
        x[i[1]],
        tf.slice(x, i[1::2], [2, 3]),
        math.unsorted_segment_sum(x, i, 5),
        math.unsorted_segment_prod(x, i, 5),
        math.unsorted_segment_max(x, i, 5),
        math.unsorted_segment_min(x, i, 5),
        raw.SparseToDense(
            sparse_indices=i[1:3], output_shape=[5], sparse_values=x[0, :2], default_value=1.0
        ),
    )


def products(x):
    return (
        nn.relu(tf.reshape(x, [-1, 4]) @ normal(4, 5) + normal(5)),
        x @ normal(4, 3),
        tf.matmul(x, x[:1], adjoint_b=True),
        tf.matmul(x, x[:, :1], adjoint_a=True),
    )


def audio(x):
    spectrum = tf.signal.stft(tf.reshape(x, [2, -1]), 32, 8)
    return tf.abs(spectrum), math.real(spectrum), math.imag(spectrum)


def boxes(x):
    corners = tf.concat([x[0, :, 0, :2] / 4, x[0, :, 1, :2] / 4 + 2], 1)
    inputs = dict(boxes=corners, scores=tf.sigmoid(x[1, :, 0, 0]), max_output_size=6)
    inputs |= dict(iou_threshold=0.6, score_threshold=0.1, pad_to_max_output_size=True)
    return (
        *raw.NonMaxSuppressionV4(**inputs),
        *raw.NonMaxSuppressionV5(**inputs | {"iou_threshold": 1.0}, soft_nms_sigma=0.3),
    )


FAMILIES = {
    convolutions: ([IMAGE], "CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV CONV_3D CONV_3D_TRANSPOSE"),
    images: ([IMAGE], "MAX_POOL_2D AVERAGE_POOL_2D RESIZE_BILINEAR MIRROR_PAD BATCH_TO_SPACE_ND"),
    activations: ([IMAGE], "HARD_SWISH GELU RELU_N1_TO_1 L2_NORMALIZATION"),
    arithmetic: ([MATRIX, normal(4, 6, seed=1)], "ATAN2 FLOOR_MOD POW ADD_N SIGN ROUND"),
    logic: ([MATRIX, ROWS], "SELECT SELECT_V2 BITCAST RIGHT_SHIFT REDUCE_ALL FLOOR_DIV"),
    reductions: ([MATRIX], "ARG_MIN CUMSUM TOPK_V2 BUCKETIZE REDUCE_PROD"),
    shapes: ([IMAGE], "PACK UNPACK SPLIT SPLIT_V TILE STRIDED_SLICE MATRIX_DIAG MATRIX_SET_DIAG"),
    indices: ([MATRIX, ROWS], "GATHER_ND SCATTER_ND ONE_HOT SLICE SPARSE_TO_DENSE"),
    products: ([IMAGE], "FULLY_CONNECTED BATCH_MATMUL"),
    audio: ([IMAGE], "RFFT2D COMPLEX_ABS REAL IMAG"),
    boxes: ([IMAGE], "NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5"),
}


@pytest.mark.long
@pytest.mark.parametrize("function", FAMILIES)
def test_float_operators(function):
    args, operators = FAMILIES[function]
    data = from_function(function, *args)
    assert operators_in(data) >= set(operators.split())
    assert_matches(data, *args)


@pytest.mark.long
@pytest.mark.parametrize("function", [images, activations, products])
def test_input_gradients_are_tensorflows(function):
    def loss(outputs, total):
        return sum(total(y * normal(*y.shape)) for y in outputs)

    x = tf.constant(IMAGE)
    with tf.GradientTape() as tape:
        tape.watch(x)
        value = loss(function(x), tf.reduce_sum)
    model = onnx2jax.convert(from_function(function, IMAGE))
    got = jax.jit(jax.grad(lambda x: loss(model(x), jax.numpy.sum)))(IMAGE)
    assert_close(got, [tape.gradient(value, x).numpy()], 1e-4)


@pytest.mark.long
@pytest.mark.parametrize("function", [convolutions, images, activations, shapes, products])
def test_integer_operators_are_within_a_step(function):
    assert np.int8 in assert_nodes_match(from_function(function, IMAGE, mode="int8"), IMAGE)


@pytest.mark.long
def test_activations_of_16_bits_are_within_a_step():
    converter = converter_of(lambda x: products(nn.conv2d(x, normal(3, 3, 4, 4), 1, "SAME")), IMAGE)
    wide = tf.lite.OpsSet.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8
    converter.target_spec.supported_ops = [wide]
    assert np.int16 in assert_nodes_match(converted(converter, "int8", [[IMAGE]]), IMAGE)


@pytest.mark.long
@pytest.mark.parametrize("by_channel", [True, False])
def test_integer_weights_round_float_inputs_as_litert_does(by_channel):
    def others(x):
        """Given one scale, LiteRT's kernels for these read beyond it."""
        yield nn.depthwise_conv2d(x, normal(3, 3, 32, 4), [1] * 4, "SAME")
        yield nn.conv2d_transpose(x, normal(3, 3, 8, 32), [2, 6, 6, 8], 2)

    def function(x, ids):
        return (
            nn.conv2d(x, normal(3, 3, 32, 8), 1, "SAME") + normal(8),
            tf.reshape(x, [-1, 96]) @ normal(96, 16),
            x[0] @ normal(3, 32, 16),
            tf.gather(normal(40, 32), ids),
            *(others(x) if by_channel else ()),
        )

    converter = converter_of(function, x := normal(2, 3, 3, 32), ROWS)
    converter._experimental_disable_per_channel = not by_channel
    model = assert_matches(converted(converter, "dynamic"), x, ROWS, tolerance=1e-4)
    assert [w.dtype for w in model.buffers.values()] == [np.int8] * (4 + 2 * by_channel)


@pytest.mark.long
def test_sizes_that_depend_on_data():
    def function(x, i):
        return tf.where(x > 0), *tf.unique(i), math.segment_sum(x, tf.sort(i) // 2), tf.range(i[0])

    data = from_function(function, MATRIX, ROWS)
    assert_matches(data, MATRIX, ROWS, jit=False)


@pytest.mark.long
def test_free_dimensions_and_their_bounds():
    def function(x):
        n = tf.shape(x)[1]
        y = tf.reshape(x, [-1, n, 2, 3]) + tf.cast(tf.range(n), tf.float32)[:, None, None]
        mask = tf.fill([n, 1], 2.0) + tf.zeros_like(x) + tf.broadcast_to(x[:, :1], tf.shape(x))
        return nn.softmax(tf.reduce_sum(y, 2) @ normal(3, 4), 1), tf.expand_dims(mask, 1)

    data = from_function(function, tf.TensorSpec([None, None, 6]))
    model = assert_matches(data, normal(2, 5, 6))
    assert model.inputs[0].shape == (None, None, 6)
    bounded = onnx2jax.convert(data, max_dims={(model.inputs[0].name, 1): 16})
    for x in (normal(1, 3, 6), normal(1, 7, 6)):
        assert_close(bounded(x), litert(data, **PLAIN)(x))


@pytest.mark.long
def test_random_operators_have_their_distributions():
    def function(logits):
        shape = [tf.shape(logits)[0], 4000]
        return (
            tf.random.uniform(shape),
            tf.random.normal(shape),
            tf.random.categorical(logits, 4000),
        )

    logits = np.log(np.float32([[0.25, 0.75], [0.9, 0.1]]))
    data = from_function(function, logits)
    pairs = zip(
        onnx2jax.convert(data)(logits, rng=jax.random.key(0)), litert(data)(logits), strict=True
    )
    for got, want in pairs:
        for moment in (np.mean, np.std):
            np.testing.assert_allclose(moment(got, 1), moment(want, 1), atol=0.08)
