"""Elementwise functions and activations: values, batching, gradients and kinks."""

import jax
import numpy as np
import pytest
from scipy import special

import onnx2jax
from tests.helpers.onnx_models import (
    assert_close,
    assert_gradient,
    assert_matches,
    normal,
    parse,
    run_onnxruntime,
    single_node,
)

ANYWHERE = 3 * normal(3, 20)
POSITIVE, IN_UNIT = np.abs(ANYWHERE) + 0.1, 0.95 * np.tanh(ANYWHERE)

STANDARD = [
    *[(op, ANYWHERE, {}) for op in ("Abs", "Asinh", "Atan", "Ceil", "Cos", "Cosh", "Erf", "Exp")],
    *[(op, ANYWHERE, {}) for op in ("Floor", "Neg", "Round", "Sign", "Sin", "Sinh", "Tanh")],
    *[(op, ANYWHERE, {}) for op in ("Gelu", "HardSigmoid", "HardSwish")],
    *[(op, IN_UNIT, {}) for op in ("Acos", "Asin", "Atanh", "Tan")],
    *[(op, POSITIVE, {}) for op in ("Log", "Reciprocal", "Sqrt")],
    ("Acosh", POSITIVE + 1, {}),
    ("Gelu", ANYWHERE, {"approximate": "tanh"}),
    ("HardSigmoid", ANYWHERE, {"alpha": -0.4, "beta": 0.1}),
]
ONLY_IN_SCIPY = [
    ("ATan", ANYWHERE, np.arctan),
    ("Erfc", ANYWHERE, special.erfc),
    ("Erfinv", IN_UNIT, special.erfinv),
    ("Expm1", ANYWHERE, special.expm1),
    ("Log1p", IN_UNIT, special.log1p),
]


def assert_transforms(op, x, want, **options):
    rows = onnx2jax.convert(single_node(op, [x[0]], **options)[0])
    assert_close(rows(x[0]), want[0])
    assert_close(jax.jit(jax.vmap(rows))(x), want)
    with jax.enable_x64(True):
        wide = x[0].astype(np.float64)
        assert_gradient(onnx2jax.convert(single_node(op, [wide], **options)[0]), wide)


@pytest.mark.parametrize(("op", "x", "attributes"), STANDARD, ids=[c[0] for c in STANDARD])
@pytest.mark.sampled(2)
def test_matches_onnxruntime_under_jit_vmap_and_grad(op, x, attributes):
    (want,) = run_onnxruntime(*single_node(op, [x], **attributes))
    assert_transforms(op, x, want, **attributes)


@pytest.mark.parametrize(("op", "x", "oracle"), ONLY_IN_SCIPY, ids=[c[0] for c in ONLY_IN_SCIPY])
@pytest.mark.sampled(3)
def test_names_from_exporters_work_at_any_opset(op, x, oracle):
    assert_transforms(op, x, oracle(x), opset=9)
    assert_matches(*single_node(op, [x], opset=29), want=[oracle(x)], jit=False)


def test_round_goes_to_even_on_the_host_and_the_device():
    halves = np.float32([-2.5, -1.5, -0.5, 0.5, 1.5, 2.5])
    assert_matches(*single_node("Round", [halves]))
    want = run_onnxruntime(*single_node("Round", [halves]))
    assert_close(
        onnx2jax.convert(single_node("Round", [halves])[0], constants={"x0": halves})(), want
    )


@pytest.mark.parametrize(
    ("node", "points", "slopes"),
    [
        ("Relu(x)", [0], [0]),
        ("Abs(x)", [0], [0]),
        ("LeakyRelu<alpha=0.25>(x)", [0], [0.25]),
        ("PRelu(x, low)", [0], [-1]),
        ("Elu<alpha=0.5>(x)", [0, 200], [0.5, 1]),
        ("Celu<alpha=0.5>(x)", [0, 200], [1, 1]),
        ("Selu<alpha=2.0, gamma=3.0>(x)", [0, 200], [6, 3]),
        ("Clip(x, low, high)", [-2, -1, 1, 2], [0, 1, 1, 0]),
        ("Max(x, high)", [1], [0.5]),
        ("HardSigmoid<alpha=0.25>(x)", [-2, 0, 2], [0, 0.25, 0]),
        ("HardSwish(x)", [-3, 0, 3], [0, 0.5, 1]),
        ("ThresholdedRelu(x)", [1], [0]),
        ("Softsign(x)", [0], [1]),
        ("Softplus(x)", [-200, 0, 200], [0, 0.5, 1]),
        ("Mish(x)", [-200, 200], [0, 1]),
        ("Sigmoid(x)", [-200, 200], [0, 0]),
        ('Gelu<approximate="tanh">(x)', [-200, 0, 200], [0, 0.5, 1]),
        ("Mod(x, low)", [0, 2], [1, 1]),
        ("ReduceL1(x)", [0, 0], [0, 0]),
        ("ReduceL2(x)", [0, 0], [0, 0]),
        ("LogSoftmax(x)", [1, 1], [0, 0]),
    ],
)
def test_slopes_at_kinks_and_far_out(node, points, slopes):
    text = (
        f"g (float[n] x) => (float[m] y) <float low = {{-1}}, float high = {{1}}> {{ y = {node} }}"
    )
    model = onnx2jax.convert(parse(text))
    gradient = jax.jit(jax.grad(lambda x: model(x).sum()))(np.float32(points))
    np.testing.assert_allclose(gradient, slopes, atol=1e-6)


def test_nan_passes_through_activations():
    ops = ["Relu", "LeakyRelu", "Elu", "Selu", "Celu", "HardSigmoid", "HardSwish", "Clip", "Abs"]
    outputs = ", ".join(f"float[1] y{op}" for op in ops)
    body = " ".join(f"y{op} = {op}(x)" for op in ops)
    model = onnx2jax.convert(parse(f"g (float[1] x) => ({outputs}) {{ {body} }}"))
    assert np.isnan(model(np.float32([np.nan]))).all()


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize(("opset", "attributes"), [(11, {}), (11, {"axis": -2}), (13, {"axis": 1})])
def test_softmax_family_spans_trailing_axes_before_opset_13(op, opset, attributes):
    assert_matches(*single_node(op, [normal(2, 3, 4, 2)], opset=opset, **attributes), jit=False)


def test_old_prelu_has_a_slope_for_each_channel():
    x, slope = normal(2, 3, 3), np.float32([1, 2, 3])
    want = np.where(x > 0, x, x * slope[:, None])
    assert_matches(*single_node("PRelu", [x, slope], opset=6), want=[want])


def test_an_unknown_approximation_is_refused():
    model, feeds = single_node("Gelu", [normal(2)], approximate="fast")
    with pytest.raises(onnx2jax.Onnx2JaxError, match="approximate must be one of"):
        onnx2jax.convert(model)(feeds)
