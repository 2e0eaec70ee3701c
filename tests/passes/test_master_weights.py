"""With `dtype="float32"`, the params of a 16-bit file are float32."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest

from onnx2jax import Onnx2JaxError, convert
from tests.helpers.onnx_models import assert_close, normal, parse

SHAPES = {"w": (4, 2, 3), "s": (4,), "b": (4,), "mean": (4,), "var": (4,), "m": (3, 2)}
X = normal(5, 2, 5)


def network(dtype, weights=None):
    code = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    text = f"""g (float[n, 2, 5] x) => (float[n, 4, 2] y) {{ c = Cast<to = {code}>(x)
        h = Conv(c, w)
        z = BatchNormalization(h, s, b, mean, var)
        p = MatMul(z, m)  y = Cast<to = 1>(p) }}"""
    stored = {name: abs(normal(*shape)) for name, shape in SHAPES.items()} | (weights or {})
    return parse(text, **{name: np.asarray(x, dtype) for name, x in stored.items()})


@pytest.fixture(params=[np.float16, jnp.bfloat16], ids=["float16", "bfloat16"])
def half(request):
    return request.param


def test_small_steps_count_and_save_rounds_them(half, tmp_path):
    model = convert(network(half), dtype="float32")
    tuned = model.with_params({name: x * 1.0001 for name, x in model.params.items()})
    tuned = pickle.loads(pickle.dumps(tuned))
    wide = convert(network(np.float32, tuned.params | tuned.buffers))
    assert_close([tuned.params, tuned(X), jax.jit(tuned)(X)], [wide.params, wide(X), wide(X)])

    def slopes(model):
        return jax.grad(lambda p: 1e-9 * model.apply(p, X).sum())(model.params)

    assert_close(*(jax.tree.map(lambda g: g * 1e9, slopes(m)) for m in (tuned, wide)), 1e-4)
    tuned.save(tmp_path / "m.onnx")
    rounded = {name: x.astype(half) for name, x in tuned.params.items()}
    assert_close(convert(tmp_path / "m.onnx").params, rounded, 0)


def test_running_statistics_are_wide_in_training(half):
    model = convert(network(half), dtype="float32", training=True)
    wide = convert(network(np.float32, model.params | model.buffers), training=True)
    assert_close(model.step(X)[1].buffers, wide.step(X)[1].buffers)


def test_inputs_and_outputs_keep_their_types(half):
    code = np.dtype(half).name
    text = f"g ({code}[n, 4] x) => (y) {{ h = MatMul(x, w)  y = MatMul(h, again) }}"
    w = normal(4, 4).astype(half)
    model = convert(parse(text, w=w, again=w.T.copy()), dtype="float32", tie=True)
    assert model(normal(2, 4)).dtype == half and model.params["w"].dtype == np.float32


def test_a_weight_that_outgrew_float16_is_not_saved(tmp_path):
    model = convert(network(np.float16), dtype="float32")
    with pytest.raises(Onnx2JaxError, match="Nothing was written"):
        model.with_params(model.params | {"b": np.full(4, 1e5)}).save(tmp_path / "m.onnx")
