"""Values that TensorFlow refuses are faults, and those that it takes give its results."""

import jax
import numpy as np
import pytest

import onnx2jax
from onnx2jax.errors import OperatorError
from tests.helpers.tf_programs import assert_close, normal, tf, traced

X = normal(3, 3)
BOX = [[0.0, 0, 1, 1]]


def ignoring(op, **inputs):
    return getattr(tf.raw_ops, op)(**inputs, bad_indices_policy="IGNORE")


def crop_slope(x, n):
    with tf.GradientTape() as tape:
        tape.watch(image := x[None, :, :, None])
        crop = tf.image.crop_and_resize(image, BOX, [n], [2, 2])
    return tape.gradient(crop, image)


# Each function of `X` and an integer, the integers that it takes, and those that it refuses.
FUNCTIONS = {
    "gather": (lambda x, n: tf.gather(x, [0, n, 1], batch_dims=1), [2], [3, -1]),
    "gather_nd": (lambda x, n: tf.gather_nd(x, [[0, n]]), [2], [3, -1]),
    "lenient_read": (lambda x, n: ignoring("GatherNd", params=x, indices=[[n]]), [2, 3, -1], []),
    "scatter": (lambda x, n: tf.tensor_scatter_nd_update(x, [[0, n]], [7.0]), [2], [3, -1]),
    "lenient_write": (
        lambda x, n: ignoring("TensorScatterAdd", tensor=x, indices=[[0, n]], updates=[7.0]),
        [2, 3, -1],
        [],
    ),
    "segments": (lambda x, n: tf.math.unsorted_segment_sum(x, [0, n, 1], 2), [1, -5], [2]),
    "bincount": (lambda x, n: tf.raw_ops.Bincount(arr=[n], size=2, weights=x[0, :1]), [1, 9], [-1]),
    "sparse": (
        lambda x, n: tf.raw_ops.SparseToDense(
            sparse_indices=[[1, 1], [1, n]],
            output_shape=[2, 3],
            sparse_values=x[0, :2],
            default_value=0.0,
        ),
        [2],
        [3, 1, 0],
    ),
    "item": (lambda x, n: x[:, n], [2, -3], [3, -4]),
    "slice": (lambda x, n: tf.slice(x, [0, n], [-1, 2]), [1], [2, -1]),
    "list": (
        lambda x, n: tf.TensorArray(tf.float32, 3).unstack(x).write(n, x[0]).stack(),
        [2],
        [3],
    ),
    "reverse": (lambda x, n: tf.reverse_sequence(x, [0, n, 1], 1, 0), [3], [4, -1]),
    "labels": (lambda x, n: tf.nn.sparse_softmax_cross_entropy_with_logits([0, n, 1], x), [2], [3]),
    "one_hot": (lambda x, n: tf.one_hot(n, 3) * x, [2, 3, -1], []),
    "crop": (crop_slope, [0], [1, -1]),
    "division": (lambda x, n: 7 // n + 7 % n, [-2], [0]),
    "power": (lambda x, n: 2**n, [3], [-1]),
    "unravel": (lambda x, n: tf.unravel_index([n], [2, 2]), [3], [4, -1]),
    "permutation": (lambda x, n: tf.math.invert_permutation([n, 0]), [1], [0, 2]),
    "inverse": (lambda x, n: tf.linalg.inv(x * tf.cast(n, x.dtype)), [1], [0]),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_fault_is_what_tensorflow_refuses(name):
    body, good, bad = FUNCTIONS[name]
    specs = tf.TensorSpec(X.shape), tf.TensorSpec([], tf.int32)
    function = tf.function(body, autograph=False).get_concrete_function(*specs)
    model = onnx2jax.convert(function)
    batch = np.asarray(jax.jit(jax.vmap(model, (None, 0)))(X, np.int32(good + bad)))
    for n, y in zip(good, batch, strict=False):
        assert_close([model(X, n), y], [function(X, tf.constant(n))] * 2)
    for n, y in zip(bad, batch[len(good) :], strict=True):
        with pytest.raises(tf.errors.OpError):
            function(X, tf.constant(n))
        with pytest.raises(OperatorError, match="node '"):
            model(X, n)
        assert (np.isnan(y) if y.dtype.kind == "f" else y == np.iinfo(y.dtype).min).all()


def test_segments_must_be_in_order():
    model = onnx2jax.convert(traced(tf.math.segment_sum, X, np.int32([0])))
    for ids in ([1, 0, 1], [-1, 0, 1]):
        with pytest.raises(tf.errors.OpError):
            tf.math.segment_sum(X, ids)
        with pytest.raises(OperatorError, match="negative or not in order"):
            model(X, ids)


@pytest.mark.parametrize("trips", [3, 4])
def test_a_loops_counter_is_checked_only_if_it_may_be_out_of_range(trips):
    def program(x):
        def body(i, rows):
            return i + 1, rows.write(i, 2 * x[i])

        return tf.while_loop(lambda i, _: i < trips, body, [0, tf.TensorArray(x.dtype, 3)])[
            1
        ].stack()

    model = onnx2jax.convert(traced(program, X))
    if trips > len(X):
        with pytest.raises(OperatorError, match="index 3 is out"):
            model(X)
    else:
        assert_close(model(X), 2 * X)
        assert "reduce_and" not in str(jax.make_jaxpr(model)(X))
