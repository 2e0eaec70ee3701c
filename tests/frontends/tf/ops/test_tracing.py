"""What the rules promise beyond values: sizes inside jit, roles of weights, and refusals."""

import jax
import numpy as np
import pytest

import onnx2jax
from onnx2jax import Onnx2JaxError
from tests.helpers.tf_operator_cases import (
    as_list,
    assert_same,
    case,
    check,
    convert,
    each,
    i32,
    normal,
    tf,
)

CUBE, IMAGE = normal(3, 4, 5), normal(1, 4, 4, 2)


def shape_arithmetic(x):
    shape = tf.shape(x)
    batch, steps = tf.unstack(shape[:2])
    flat = tf.reshape(x, tf.concat([[tf.reduce_prod(shape[:-1])], shape[-1:]], 0))
    return [
        flat,
        tf.fill([tf.maximum(batch, 2), steps // 2 + 1], 1.0),
        tf.tile(x[:, -1, None], [1, tf.gather(shape, 1), 1]),
        tf.range(steps),
        tf.where(tf.equal(batch, 1), 5, tf.size(x)),
        tf.not_equal(shape, 3),
        tf.cast(steps, tf.float32) * tf.ones_like(x),
        tf.pad(x, [[0, 0], [1, steps], [0, 0]])[:, 1:, ::-1],
        tf.slice(x, [0, 1, 0], [batch, -1, 2]),
        tf.linalg.band_part(tf.ones([steps, steps]), -1, 0),
        tf.one_hot(tf.argmax(x, 1), steps),
        tf.reduce_mean(tf.broadcast_to(x[:1], shape), [0, 1]),
        tf.reduce_max(x, 1),
        tf.split(x, [1, -1], 1)[1],
        tf.cumsum(x, 1, exclusive=True),
        tf.tensordot(x, normal(5, 2), 1),
    ]


def image_layers(x):
    x = tf.nn.bias_add(tf.nn.conv2d(x[..., None], normal(3, 3, 1, 4), 2, "SAME"), normal(4))
    size = tf.shape(x)[1:3]
    return [
        tf.compat.v1.nn.fused_batch_norm(x, normal(4), normal(4))[:3],
        tf.nn.avg_pool2d(tf.nn.max_pool2d(x, 2, 1, "SAME"), 3, 2, "SAME"),
        tf.nn.conv2d_transpose(x, normal(3, 3, 2, 4), [tf.shape(x)[0], size[0] * 2, 6, 2], 2),
        tf.image.resize(x, size * 2),
        tf.image.resize(x, [3, 7], "nearest"),
        tf.nn.depth_to_space(x, 2),
    ]


@pytest.mark.parametrize("function", [shape_arithmetic, image_layers])
@pytest.mark.long
def test_symbolic_sizes(function):
    model = convert(function, ([None, None, 5], tf.float32))
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, steps + 1, 5"), np.float32)
    exported = jax.export.export(jax.jit(model))(spec)
    for x in (CUBE, normal(1, 3, 5)):
        expected = tf.nest.flatten(function(tf.constant(x)))
        assert_same(as_list(exported.call(x)), expected)
    assert_same(as_list(model(x)), expected)


def test_a_traced_index_beside_known_bounds_fits_inside_jit():
    def function(x, i):
        return [x[1:3, i], x[i, ..., ::2], tf.slice(x, [0, i, 1], [-1, 1, -1])]

    model = convert(function, (CUBE.shape, tf.float32), ([], tf.int32))
    results = jax.jit(jax.vmap(model, (None, 0)))(CUBE, i32([2, 4]))
    assert_same([y[0] for y in results], function(tf.constant(CUBE), 2))
    assert all(np.isnan(y[1]).all() for y in results)


@pytest.mark.parametrize("axis", [-1, 0])
def test_one_hot_under_jit_vmap_and_grad(axis):
    def function(i, on, off):
        return tf.one_hot(i, 3, on, off, axis)

    def loss(on, off, i):
        y = model(i, on, off)
        return (y * weights).sum(), y

    model = convert(function, ([3], tf.int32), ([], tf.float32), ([], tf.float32))
    indices, weights = i32([[0, 2, 3], [-1, 1, 1]]), normal(3, 3)
    batched = jax.vmap(jax.grad(loss, (0, 1), has_aux=True), (None, None, 0))
    slopes, y = jax.jit(batched)(2.0, -1.0, indices)
    assert_same(y, [function(i, 2.0, -1.0) for i in indices])
    # The result is linear in both values, so a step of one is an exact difference.
    for slope, step in zip(slopes, [(1.0, 0.0), (0.0, 1.0)], strict=True):
        assert_same(slope, [np.sum(function(i, *step) * weights) for i in indices])


def test_one_hot_of_strings():
    def function(i):
        return tf.one_hot(i, 3, "on", "off", axis=0)

    got, wanted = convert(function, ([2], tf.int32))(i32([2, -1])), function([2, -1])
    assert got.tolist() == wanted.numpy().astype(str).tolist()


def test_one_hot_builds_no_table():
    model = convert(lambda i: tf.one_hot(i, 10**6), ([2], tf.int32))
    assert model(i32([999_999, -1])).sum(1).tolist() == [1, 0]


def test_data_dependent_sizes_can_be_padded():
    def function(x):
        return [tf.raw_ops.Where(condition=x > 1, name="found"), tf.unique(x, name="distinct")[0]]

    model = convert(function, ([4], tf.int32), max_sizes={"found:0": 3, "distinct:0": 4})
    found, distinct, *sizes = jax.jit(model)(i32([5, 1, 5, 0]))
    assert (found.tolist(), distinct.tolist()) == ([[0], [2], [0]], [5, 1, 0, 0])
    assert sorted(map(int, sizes)) == [2, 3]


def test_weights_are_sorted_by_their_use():
    def function(x):
        names = ["scale", "offset", "mean", "variance", "bias"]
        *statistics, bias = (tf.constant([1.0], name=name) for name in names)
        x = tf.compat.v1.nn.fused_batch_norm(x, *statistics, is_training=False)[0]
        token = tf.constant(normal(1, 1, 2, 1), name="token")
        return tf.concat([token, tf.nn.bias_add(x, bias) ** 2.0], 1)

    model = convert(function, ([1, 2, 2, 1], tf.float32))
    assert {name.split(":")[0] for name in model.params} == {"scale", "offset", "bias", "token"}
    assert {name.split(":")[0] for name in model.buffers} == {"mean", "variance"}


def test_strings_are_moved_and_compared():
    def function(words):
        both = tf.concat([words, ["c"]], 0)
        return [tf.equal(tf.gather(both, [2, 0]), "c"), tf.not_equal(both[::-1], words[0])]

    results = convert(function, ([2], tf.string))(np.array(["a", "b"]))
    assert [y.tolist() for y in results] == [[True, False], [True, True, False]]


WIDE = np.array([2**40 + 5, -(2**33)], np.int64)


@each(
    [
        case("FloorMod", WIDE, np.int64(1000)),
        case("Bitcast", WIDE, type=tf.uint32),
        case("Sum", WIDE, 0),
        case("OneHot", WIDE, 6, 1, 0),
        case("GatherV2", CUBE.astype(float), np.array([1, 0]), 1),
        case("ArgMax", CUBE, 0),
        case("Where", WIDE).but(jit=False),
        case("Softmax", CUBE.astype(float)).but(tolerance=1e-12),
        case("ResizeBilinear", IMAGE.astype(float), [3, 5]).but(gradient="differences"),
        case("ResizeArea", IMAGE, [3, 5]),
        case("CropAndResize", IMAGE, [[0.1, 0.2, 0.8, 0.9]], [0], [2, 2]),
        case("SparseSoftmaxCrossEntropyWithLogits", CUBE[0], i32([1, 0, 4, 2])),
        case("FusedBatchNormV3", IMAGE, *normal(2, 2), [], []).but(outputs=3),
    ]
)
@pytest.mark.sampled(3)
def test_64_bit_types(x64, case):
    check(case)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x[5], "index 5 is out of range"),
        (lambda x: x[..., None, -6], "index -6 is out of range for axis 2"),
        (lambda x: tf.slice(x, [2, 0, 0], [2, 1, 1]), "do not fit"),
        (lambda x: tf.split(x, 2), "do not add up"),
        (lambda x: tf.unstack(x, 2), "must have the size 2"),
        (lambda x: tf.reduce_sum(x, 3), "out of bounds"),
        (lambda x: tf.ensure_shape(x, [None, 4, 4]), "requires the shape"),
        (lambda x: tf.pad(x, [[3, 0], [0, 0], [0, 0]], "REFLECT"), "too short"),
        (lambda x: tf.nn.bias_add(x, [1.0]), "one entry for each channel"),
        (lambda x: tf.nn.conv2d(x[None], normal(1, 1, 2, 2), 1, "SAME"), "does not fit 5"),
        (lambda x: tf.nn.conv2d_transpose(x[None], normal(1, 1, 2, 5), [1, 9, 4, 2], 1), "no conv"),
        (
            lambda x: tf.image.resize(tf.reshape(x, [1, 3, 4, 5]), [2, 2], "gaussian"),
            "kernel 'gaussian'",
        ),
        (lambda x: tf.range(tf.size(x), 0, 1), "never lead"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(Onnx2JaxError, match=message):
        convert(function, (None, tf.float32))(CUBE)


def test_a_slice_with_one_bound_from_data():
    specs = tf.TensorSpec([6, 4]), tf.TensorSpec([], tf.int32)
    model = onnx2jax.convert(tf.function(lambda x, n: x[:n, :3], specs, autograph=False))
    x = np.arange(24, dtype=np.float32).reshape(6, 4)
    np.testing.assert_array_equal(model(x, 2), x[:2, :3])
    assert jax.grad(lambda x: model(x, 2).sum())(x).sum() == 6


@pytest.mark.parametrize("shape", [[None], [None, 3]])
def test_a_list_with_no_rows_is_concatenated(shape):
    def function():
        return tf.TensorArray(tf.float32, 0, element_shape=shape).concat()

    function = tf.function(function, (), autograph=False)
    assert onnx2jax.convert(function)().shape == function().shape
