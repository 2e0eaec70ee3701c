import jax
import numpy as np
import pytest

import onnx2jax
from tests.onnx_models import assert_close, assert_matches, normal, parse

BIG, INT64_MAX = 2**40 + 5, np.iinfo(np.int64).max
ADD = "g (int64[N] x) => (int64[N] y) { y = Add(x, k) }"


@pytest.mark.parametrize(("x", "k"), [([BIG], 1), ([BIG] * 1000, 1), ([1], BIG), ([1], INT64_MAX)])
def test_value_that_does_not_fit_names_x64(x, k):
    with pytest.raises(onnx2jax.Onnx2JaxError, match="x64"):
        onnx2jax.convert(parse(ADD, k=np.int64(k)))(np.int64(x))


def test_x64_keeps_the_models_types(x64):
    assert_matches(parse(ADD, k=np.int64(BIG)), {"x": np.int64([BIG])})


def test_static_values_stay_64_bits_wide():
    proto = parse(
        "g (float[N] x) => (int64[1] y) { n = Shape(x)  wide = Mul(n, k)  y = Div(wide, k) }",
        k=np.int64(BIG),
    )
    assert_matches(proto, {"x": normal(3)})


def test_sentinel_as_an_input_keeps_its_meaning():
    proto = parse("g (float[N] x, int64[1] a, int64[1] b) => (float[?] y) { y = Slice(x, a, b) }")
    assert_matches(proto, {"x": normal(4), "a": np.int64([1]), "b": np.int64([INT64_MAX])})


def test_float64_model_warns_once():
    proto = parse("g (double[2] x) => (double[2] y) { y = Mul(x, w) }", w=np.array([0.1, 3.0]))
    with pytest.warns(UserWarning, match="x64") as caught:
        result = onnx2jax.convert(proto)(np.ones(2))
    assert len(caught) == 1
    assert_close(result, np.array([0.1, 3.0]))
    assert not jax.config.jax_enable_x64
