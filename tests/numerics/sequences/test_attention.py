"""The product of attention's weights and values, which has another order off a CPU."""

import jax
import numpy as np
import pytest

import onnx2jax
from onnx2jax import Padded
from tests.helpers.onnx_models import assert_close, assert_matches, normal, parse

MIXING = parse("g (float[a, b, q, k] w, float[c, d, k, 3] v) => (y) { y = MatMul(w, v) }")

in_both_orders = pytest.mark.parametrize("optimise", [True, False])


@in_both_orders
@pytest.mark.parametrize("heads", [(2, 4), (1, 4), (2, 1)])
@pytest.mark.parametrize("queries", [0, 1, 5])
def test_values(optimise, heads, queries):
    feeds = {"w": normal(2, 4, queries, 7), "v": normal(*heads, 7, 3)}
    assert_matches(MIXING, feeds, want=[feeds["w"] @ feeds["v"]], optimise=optimise)


@in_both_orders
def test_gradients(optimise):
    w, v, dy = normal(2, 4, 5, 7), normal(2, 4, 7, 3), normal(2, 4, 5, 3)
    dw, dv = jax.vjp(onnx2jax.convert(MIXING, optimise=optimise), w, v)[1](dy)
    assert_close(dw, dy @ v.swapaxes(2, 3))
    assert_close(dv, w.swapaxes(2, 3) @ dy)


@in_both_orders
def test_padded_keys(optimise):
    model, w, v = (
        onnx2jax.convert(MIXING, optimise=optimise),
        normal(2, 4, 5, 8),
        normal(2, 4, 8, 3),
    )
    w[..., 6:] = v[:, :, 6:] = np.nan
    y = jax.jit(lambda n: model(Padded(w, {3: n}), Padded(v, {2: n})))(6)
    assert_close(y, w[..., :6] @ v[:, :, :6])
