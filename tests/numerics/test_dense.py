"""Products with a matrix that is large enough to be kept in another layout."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import onnx2jax
from onnx2jax import Padded
from onnx2jax.model import preparer
from tests.helpers.onnx_models import assert_close, assert_matches, normal, parse

W = normal(512, 520) / 20
LAYERS = {"MatMul(x, w)": W, "Gemm<transB=0>(x, w)": W, "Gemm<transB=1>(x, w)": W.T.copy()}


def layer(call, shape="n, 512"):
    return parse(f"g (float[{shape}] x) => (y) {{ y = {call} }}", w=LAYERS[call])


@pytest.mark.parametrize("call", LAYERS)
@pytest.mark.parametrize("rows", [0, 1, 7, 40])
def test_values(call, rows):
    assert_matches(layer(call), {"x": normal(rows, 512)})


@pytest.mark.parametrize("shape", [(512,), (2, 3, 512)])
def test_inputs_of_other_ranks(shape):
    assert_matches(layer("MatMul(x, w)", ", ".join(map(str, shape))), {"x": normal(*shape)})


@pytest.mark.parametrize("call", LAYERS)
def test_gradients_and_batches(call):
    model, x, dy = onnx2jax.convert(layer(call)), normal(3, 512), normal(3, 520)
    assert_close(jax.vjp(model.frozen(), x)[1](dy)[0], dy @ W.T)
    (gradient,) = jax.vjp(lambda params: model.apply(params, x), model.params)[1](dy)
    assert_close(gradient["w"], dy.T @ x if "transB=1" in call else x.T @ dy)
    assert_close(jax.vmap(model)(x[:, None]), (x @ W)[:, None])


def test_padded_rows():
    model, x = onnx2jax.convert(layer("MatMul(x, w)")), normal(8, 512)
    x[3:] = np.nan
    y = jax.jit(lambda f, n: f(Padded(x, {0: n})))(model.frozen(), 3)
    assert_close(y.trim(), x[:3] @ W)


def test_narrow_factors_have_wide_sums():
    model, x = onnx2jax.convert(layer("Gemm<transB=1>(x, w)"), dtype="bfloat16"), normal(3, 512)
    a, b = (z.astype(jnp.bfloat16).astype(np.float32) for z in (x, W))
    assert_close([model(x), model.apply(model.params, x)], [a @ b] * 2)


def test_a_wrong_width_is_an_error():
    model = onnx2jax.convert(layer("MatMul(x, w)", "n, k"))
    with pytest.raises(onnx2jax.Onnx2JaxError, match="MatMul"):
        model(normal(2, 256))


@pytest.mark.parametrize(
    ("call", "limit", "is_copied"),
    [
        ("MatMul(x, w)", W.nbytes, True),
        ("MatMul(x, w)", W.nbytes - 1, False),
        ("Gemm<transB=1>(x, w)", W.nbytes, False),
    ],
)
def test_only_a_small_model_holds_a_second_layout(call, limit, is_copied, monkeypatch):
    monkeypatch.setattr(preparer, "MAX_COPIED", limit)
    jax.clear_caches()  # Models of one structure share their programs.
    model = onnx2jax.convert(layer(call))
    (kept,) = jax.tree.leaves(model.frozen())
    assert (kept is not model.params["w"]) == is_copied


def test_a_large_lstm():
    weights = {"w": normal(2, 1024, 256) / 20, "r": normal(2, 1024, 256, seed=1) / 20}
    node = 'y = LSTM<hidden_size=256, direction="bidirectional">(x, w, r)'
    proto = parse(f"g (float[12, 3, 256] x) => (y) {{ {node} }}", **weights)
    feeds = {"x": normal(12, 3, 256)}
    assert_matches(proto, feeds)
