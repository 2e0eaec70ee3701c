"""Stateless random operators give TensorFlow's numbers, and the others its distributions."""

import jax
import numpy as np
import pytest
from scipy import stats

import onnx2jax
from onnx2jax import Onnx2JaxError
from onnx2jax.graph.dtypes import canonical
from tests.helpers.tf_operator_cases import Comparison, case, convert, each, i32, tf

pytestmark = pytest.mark.filterwarnings("ignore:from its seed", "ignore:.*advances its seed")

SHAPE, SEED, SEEDS = [2, 1500], i32([1, 2]), {"seed": 3, "seed2": 4}
COUNTED = np.array([5], np.uint64), np.array([6, 7], np.uint64), 1
LOGITS = np.array([[0, 1, -np.inf, 2], [3, 0, 0, 0]], np.float32)
DECK = np.arange(3000, dtype=np.float32)

CASES = [
    *(
        case(name, SHAPE, dtype=tf.float32, **SEEDS)
        for name in ("RandomUniform", "RandomStandardNormal", "TruncatedNormal")
    ),
    *(
        case(f"Stateless{name}{version}", SHAPE, *seeds)
        for name in ("RandomUniform", "RandomNormal", "TruncatedNormal")
        for version, seeds in [("", [SEED]), ("V2", COUNTED)]
    ),
    case("RandomUniformInt", SHAPE, -2, 3, **SEEDS),
    case("StatelessRandomUniformInt", SHAPE, SEED, -2, 3),
    case("StatelessRandomUniformIntV2", SHAPE, *COUNTED, i32(-2), i32(3)),
    case("StatelessRandomUniformFullInt", SHAPE, SEED, dtype=tf.uint32),
    case("StatelessRandomUniformFullIntV2", SHAPE, *COUNTED, dtype=tf.int32),
    case("Multinomial", LOGITS, 1500, **SEEDS),
    case("StatelessMultinomial", LOGITS, 1500, SEED, output_dtype=tf.int32),
    case("RandomShuffle", DECK, **SEEDS),
    case("StatelessShuffle", DECK, *COUNTED),
]
KEY_OPERATORS = ["StatelessRandomGetAlg", "StatelessRandomGetKeyCounter"]


@each(CASES)
@pytest.mark.sampled(3)
def test_matches_in_distribution(case):
    comparison = Comparison(case)
    with comparison.session:
        (theirs,) = comparison.theirs(*comparison.floats.values())
    feeds = {placeholder.name: x for placeholder, x in comparison.feeds.items()}
    (ours,) = comparison.ours(feeds)
    assert (ours.shape, ours.dtype) == (theirs.shape, canonical(theirs.dtype))
    np.testing.assert_array_equal(jax.jit(comparison.ours)(feeds)[0], ours)
    if case.op.startswith("Stateless") and "Multinomial" not in case.op:
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5)
    for our_half, their_half in zip(np.reshape(ours, SHAPE), theirs.reshape(SHAPE), strict=True):
        assert stats.ks_2samp(np.asarray(our_half), their_half, method="asymp").pvalue > 1e-3


def test_stateless_numbers_follow_the_seed_alone():
    def draw(seed):
        key, counter = tf.raw_ops.StatelessRandomGetKeyCounter(seed=seed)
        alg = tf.raw_ops.StatelessRandomGetAlg()
        return tf.raw_ops.StatelessRandomUniformV2(shape=[8], key=key, counter=counter, alg=alg)

    model = convert(draw, ([2], tf.int64))
    for seed in np.array([[-1, 2], [2**40 - 1, 2]]):
        np.testing.assert_array_equal(model(seed, rng=jax.random.key(1)), draw(seed))


def test_stateless_numbers_of_every_type_are_tensorflows(x64):
    def draw(seed):
        floats = tf.float16, tf.bfloat16, tf.float32, tf.float64
        return [
            *(tf.random.stateless_uniform([3, 5], seed, dtype=t) for t in floats),
            tf.random.stateless_normal([3, 5], seed, dtype=tf.float64),
            *(tf.random.stateless_truncated_normal([9, 7], seed, dtype=t) for t in floats[2:]),
            tf.random.stateless_uniform([5], seed, -3, 2**40, tf.int64),
            tf.random.experimental.stateless_shuffle(tf.range(9), seed),
        ]

    results = jax.jit(convert(draw, ([2], tf.int32)))(i32([-7, 2]))
    for ours, theirs in zip(results, draw(i32([-7, 2])), strict=True):
        np.testing.assert_allclose(np.float64(ours), np.float64(theirs), rtol=0, atol=1e-5)


def test_unseeded_nodes_need_a_key_and_differ():
    model = convert(lambda: [tf.random.uniform([8]), tf.random.uniform([8])])
    first, second = model(rng=jax.random.key(0))
    assert not np.array_equal(first, second)
    assert not np.array_equal(first, model(rng=jax.random.key(1))[0])
    with pytest.raises(Onnx2JaxError, match="rng="):
        model()


def test_a_seed_warns_that_the_numbers_differ():
    for draw in (
        lambda: tf.random.stateless_categorical(LOGITS, 2, [1, 2]),
        lambda: tf.random.normal([2], seed=1),
    ):
        with pytest.warns(UserWarning, match="other numbers than TensorFlow"):
            convert(draw)()


def test_a_seed_that_is_state_follows_rng():
    import keras

    x = keras.Input([2, 64])
    layers = keras.layers.Dropout(0.5), keras.layers.Dropout(0.5)
    model = onnx2jax.convert(keras.Model(x, [layer(x, training=True) for layer in layers]))
    ones, run = np.ones((1, 2, 64), np.float32), jax.jit(lambda m, x, k: m(x, rng=k))
    (a, b), (c, _), (again, _) = (run(model, ones, jax.random.key(k)) for k in (0, 1, 0))
    np.testing.assert_array_equal(a, again)
    assert set(np.unique(a)) == {0, 2} and 40 < (a != b).sum() < 88 and 40 < (a != c).sum() < 88
    (first, _), stepped = model.step(ones)
    assert (first != stepped(ones)[0]).any()
