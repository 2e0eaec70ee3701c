"""Products with a vector that ask for the highest precision."""

import jax
import numpy as np
import pytest

import onnx2jax
from tests.helpers.onnx_models import assert_close, normal, parse
from tests.helpers.precisions import product_precisions

CASES = {
    "row": ("MatMul(x, w)", (1, 48), (48, 40), lambda x, w: x @ w),
    "large": ("MatMul(x, w)", (1, 300), (300, 280), lambda x, w: x @ w),
    "column": ("MatMul(w, x)", (48,), (40, 48), lambda x, w: w @ x),
    "batched": ("MatMul(x, w)", (3, 1, 48), (3, 48, 40), lambda x, w: x @ w),
}


def highest(function):
    return jax.default_matmul_precision("highest")(function)


def layer(call, shape, w):
    sizes = ",".join(map(str, shape))
    return onnx2jax.convert(parse(f"g (float[{sizes}] x) => (y) {{ y = {call} }}", w=w))


def asks_a_cpu(function, x):
    return "HIGHEST" in jax.jit(function).trace(x).lower(lowering_platforms=("cpu",)).as_text()


@pytest.mark.parametrize("case", CASES)
def test_only_a_cpu_is_spared_the_request(case):
    call, shape, weights, reference = CASES[case]
    x, w = normal(*shape), normal(*weights) / 8
    model = layer(call, shape, w)
    forward = highest(lambda x: model(x))
    gradient = highest(jax.grad(lambda x: (model(x) ** 2).sum()))

    for function in (forward, gradient):
        assert not asks_a_cpu(function, x)
        assert set(product_precisions(function, x)) == {True}
    for wrap in (jax.jit, lambda function: function):
        assert_close(wrap(forward)(x), reference(x, w))
        assert_close(wrap(gradient)(x), jax.grad(lambda x: (reference(x, w) ** 2).sum())(x))
        assert_close(wrap(jax.vmap(forward))(np.stack([x, -x]))[1], -reference(x, w))


def test_a_convolution_of_one_pixel():
    x, w = normal(1, 48, 1, 1), normal(40, 48, 1, 1) / 8
    model = layer("Conv(x, w)", x.shape, w)
    forward = highest(lambda x: model(x))

    assert not asks_a_cpu(forward, x)
    assert product_precisions(forward, x) == [True]
    assert_close(forward(x).ravel(), w.squeeze() @ x.ravel())
