"""Random operators: their distributions, and where their keys come from."""

import jax
import numpy as np
import pytest
from scipy import stats

import onnx2jax
from tests.helpers.onnx_models import assert_matches, parse, single_node

KEY, ONES = jax.random.key(0), np.ones(4000, np.float32)


def draw(op, inputs, rng=KEY, **options):
    model, feeds = single_node(op, inputs, **options)
    return onnx2jax.convert(model)(feeds, rng=rng)


@pytest.mark.parametrize("like", [False, True])
@pytest.mark.parametrize(
    ("op", "attributes", "law"),
    [
        ("RandomNormal", {"mean": 2.0, "scale": 3.0}, stats.norm(2, 3)),
        ("RandomUniform", {"low": 2.0, "high": 5.0}, stats.uniform(2, 3)),
    ],
)
def test_continuous_distributions(op, attributes, law, like):
    if like:
        got = draw(f"{op}Like", [ONES.astype(np.float16)], **attributes)
    else:
        got = draw(op, [], shape=[4000], **attributes)
    assert (got.shape, got.dtype) == ((4000,), np.float16 if like else np.float32)
    assert stats.kstest(np.asarray(got, float), law.cdf).pvalue > 1e-3


def test_discrete_distributions():
    assert abs(np.mean(draw("Bernoulli", [0.2 * ONES])) - 0.2) < 0.03
    chances = np.float32([[0.1, 0.2, 0.7], [0.6, 0.3, 0.1]])
    samples = draw("Multinomial", [np.log(chances) + 5], sample_size=4000)
    assert samples.dtype == np.int32
    np.testing.assert_allclose([np.bincount(row) / 4000 for row in samples], chances, atol=0.03)


def test_the_key_comes_from_rng_or_else_the_seed():
    def noise(rng, **seed):
        return draw("RandomNormal", [], rng, shape=[3], **seed).tolist()

    assert noise(None, seed=1.0) == noise(None, seed=1.0) != noise(None, seed=2.0)
    assert noise(KEY, seed=1.0) == noise(KEY) != noise(jax.random.key(1))
    with pytest.raises(onnx2jax.Onnx2JaxError, match="pass rng="):
        noise(None)


def test_nodes_draw_independently():
    text = """g (float[n] x) => (float[n] a, float[n] b) {
        a = RandomNormalLike(x)
        b = RandomNormalLike(x)
    }"""
    assert abs(np.corrcoef(onnx2jax.convert(parse(text))(ONES, rng=KEY))[0, 1]) < 0.06


def test_dropout_in_training_scales_what_it_keeps():
    proto, _ = single_node("Dropout", [ONES, np.float32(0.75), np.array(True)], outputs=2)
    model = jax.jit(onnx2jax.convert(proto))
    y, mask = model(ONES, 0.75, True, rng=KEY)
    np.testing.assert_array_equal(y, 4 * mask)
    assert abs(np.mean(mask) - 0.25) < 0.03
    assert (model(ONES, 0.75, False, rng=KEY)[0] == 1).all()


def test_dropout_in_inference_needs_no_key():
    inputs = [ONES, np.float32(0.5), np.array(False)]
    assert_matches(*single_node("Dropout", inputs, outputs=2), jit=False)
    assert_matches(*single_node("Dropout", inputs, outputs=2, stored=[1, 2]))
    assert_matches(*single_node("Dropout", [ONES], opset=6, is_test=1), want=[ONES])
