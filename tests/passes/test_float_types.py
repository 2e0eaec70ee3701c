"""`dtype="float64"`: a float32 model that computes wholly in float64."""

import pickle

import jax
import numpy as np
import pytest

import onnx2jax
from onnx2jax import Onnx2JaxError
from tests.helpers.extras import import_or_skip
from tests.helpers.onnx_models import assert_close, normal, parse, run_onnxruntime, small_network

X = normal(4, 3, dtype=np.float64)


def test_casts_constants_and_branches_are_wide(x64):
    proto = parse(
        """g (float[n, 3] x, int64[3] i, bool c) => (float[n, 2] y) {
            half = Cast<to = 10>(x)
            back = Cast<to = 1>(half)
            count = Cast<to = 1>(i)
            third = Constant<value_float = 3.0>()
            part = Div(count, third)
            shape = Shape(x)
            ones = ConstantOfShape<value = float[1] {1.0}>(shape)
            bias = If(c) <then_branch = a () => (float t) { t = Constant<value_float = 2.0>() },
                          else_branch = b () => (float e) { e = Sqrt(third) }>
            sum = Sum(back, part, ones, bias)
            scaled = ai.onnx.ml.Scaler<offset = [0.5], scale = [3.0]>(sum)
            y = MatMul(scaled, w)
        }""",
        w=normal(3, 2),
    )
    model, i = onnx2jax.convert(proto, dtype="float64"), np.int64([1, 2**25 + 1, 5])
    want = (X + i / 3 + 1 + np.sqrt(3) - 0.5) * 3 @ np.float64(normal(3, 2))
    assert {x.dtype for x in (*model.params.values(), model.inputs[0], *model.outputs)} == {X.dtype}
    assert_close(model(X, i, False), want, 1e-14)
    assert_close(jax.jit(lambda m, c: m(X, i, c))(model, False), want, 1e-14)


def test_sizes_are_still_rounded_as_in_float32(x64):
    text = """g (float[n] x) => (float[m] y) {
        n = Shape(x) f = Cast<to = 1>(n) part = Mul(f, share) end = Cast<to = 7>(part)
        y = Slice(x, start, end)
    }"""
    proto, x = parse(text, share=np.float32(0.7), start=np.int64([0])), normal(10)
    (want,) = run_onnxruntime(proto, {"x": x})
    assert_close(onnx2jax.convert(proto, dtype="float64")(x), np.float64(want), 0)


def test_a_float_that_decides_a_size_is_wide_where_it_is_data(x64):
    text = """g (float[n] x) => (float[n] y, float[m] z) {
        n = Shape(x) f = Cast<to = 1>(n) root = Sqrt(f) k = Cast<to = 7>(root)
        z = Expand(one, k) y = Div(x, root)
    }"""
    model = onnx2jax.convert(parse(text, one=np.float32(1)), dtype="float64")
    assert_close(model(np.ones(7)), [np.full(7, 7**-0.5), np.ones(2)], 1e-15)


def test_a_pickle_keeps_all_digits_and_a_file_keeps_its_type(x64, tmp_path):
    model = onnx2jax.convert(small_network(), dtype=np.float64)
    model = model.with_params({name: x / 3 for name, x in model.params.items()})
    again = pickle.loads(pickle.dumps(model))
    assert_close(again.params, model.params, 0)
    again.save(tmp_path / "m.onnx")
    want = run_onnxruntime(tmp_path / "m.onnx", {"x": np.float32(X)})
    assert_close(np.float32(model(X)), want)
    with pytest.raises(Onnx2JaxError, match="cannot be saved"):
        model.with_params(model.params | {"b2": np.full(2, 1e300)}).save(tmp_path / "m.onnx")


def test_it_needs_x64():
    with pytest.raises(Onnx2JaxError, match="needs JAX's 64-bit types"):
        onnx2jax.convert(small_network(), dtype="float64")
    with jax.enable_x64(True):
        model = onnx2jax.convert(small_network(), dtype="float64")
    with pytest.raises(Onnx2JaxError, match="needs JAX's 64-bit types"):
        model(X)


@pytest.mark.long
def test_a_network_matches_pytorch_in_double(x64, tmp_path):
    torch = import_or_skip("torch")
    from tests.helpers import torch_models

    def build(nn=torch.nn):
        # A file holds epsilon as a float32, so this one is exact in both.
        return nn.Sequential(
            nn.Conv2d(3, 16, 3, padding=1),
            nn.BatchNorm2d(16, eps=2**-17),
            nn.SiLU(),
            nn.Upsample(size=(11, 13), mode="bilinear"),
            nn.AvgPool2d(2),
            nn.Flatten(2),
            nn.LayerNorm(30, eps=2**-17),
            nn.Linear(30, 5),
            nn.Softmax(-1),
        )

    network, x = torch_models.randomised(build), normal(2, 3, 8, 8)
    path = torch_models.export(network, {"input": x}, tmp_path, dynamo=False, keep_weights=True)
    want = network.double()(torch.from_numpy(np.float64(x))).detach().numpy()
    assert_close(onnx2jax.convert(path, dtype="float64")(np.float64(x)), want, 1e-12)
