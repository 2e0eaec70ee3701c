import jax
import numpy as np
import pytest

import onnx2jax
from tests.helpers.onnx_cases import (
    Case,
    assert_case_gradients,
    assert_cases,
    assert_exports,
    draw,
    floats,
    pick,
    run_case,
)
from tests.helpers.onnx_models import normal, run_onnxruntime

DILATIONS_SINCE = {"MaxPool": 10, "AveragePool": 19, "LpPool": 18}


def random_pool(rng, op, opset):
    rank = pick(rng, 1, 2, 2, 3)
    kernel, strides = draw(rng, 1, 3, rank), draw(rng, 1, 3, rank)
    attributes = {"kernel_shape": kernel, "strides": strides}
    padding = pick(rng, "pads", "pads", "pads", "VALID", "SAME_UPPER", "SAME_LOWER")
    if padding == "pads":
        attributes["pads"] = rng.integers(kernel * 2).tolist()
    else:
        attributes["auto_pad"] = padding
    if "SAME" in padding:  # onnxruntime crops for a longer stride, and ignores dilations.
        attributes["strides"] = np.minimum(strides, kernel).tolist()
    elif opset >= 18:
        attributes["ceil_mode"] = pick(rng, 0, 1)
        if opset >= DILATIONS_SINCE[op]:
            attributes["dilations"] = draw(rng, 1, 2, rank)
    option = {"MaxPool": "storage_order", "AveragePool": "count_include_pad", "LpPool": "p"}[op]
    attributes[option] = pick(rng, 1, 2, 3) if op == "LpPool" else pick(rng, 0, 1)
    x = floats(rng, pick(rng, 0, 1, 1, 2, 2, 2), 2, *draw(rng, 5, 8, rank))
    return Case(op, [x], attributes, outputs=pick(rng, 1, 2) if op == "MaxPool" else 1)


@pytest.mark.parametrize("opset", [8, 18, 22])
@pytest.mark.parametrize("op", DILATIONS_SINCE)
@pytest.mark.sampled(2)
def test_random_pools(op, opset):
    rng = np.random.default_rng(opset)
    assert_cases([random_pool(rng, op, opset) for _ in range(10)], opset)


def large_pools():
    x = np.random.default_rng(0).integers(0, 40, (1, 2, 45, 30)).astype(np.float32)  # With ties.
    windows = [
        {"kernel_shape": [39, 9], "pads": [3, 4, 20, 0], "strides": [1, 3]},
        {"kernel_shape": [13, 10], "dilations": [3, 2], "strides": [2, 6], "ceil_mode": 1},
        {"kernel_shape": [11, 10], "strides": [11, 10]},
    ]
    return [Case(op, [x], w, n) for w in windows for op, n in [("MaxPool", 2), ("AveragePool", 1)]]


@pytest.mark.long
def test_large_windows():
    assert_cases(large_pools())


@pytest.mark.parametrize("case", large_pools()[:4:2])
@pytest.mark.sampled(2)
def test_the_gradient_of_a_large_window_goes_to_its_index(case):
    proto, feeds = case.model(22)
    model, (x,) = onnx2jax.convert(proto), feeds.values()
    want = np.bincount(run_onnxruntime(proto, feeds)[1].ravel(), minlength=x.size)
    np.testing.assert_array_equal(jax.jit(jax.grad(lambda x: model(x)[0].sum()))(x).ravel(), want)


def global_pools():
    ops = ["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"]
    return [Case(op, [normal(2, 3, *sizes)], {}) for op in ops for sizes in [(5,), (2, 3, 4)]]


def unpools():
    indices = np.random.default_rng(0).permutation(32)[:8].reshape(1, 2, 2, 2)
    attributes = {"kernel_shape": [2, 2], "strides": [2, 2]}
    return [
        Case("MaxUnpool", [normal(1, 2, 2, 2), indices, *shape], attributes, fixed=(2,))
        for shape in ([], [np.array([1, 2, 5, 5])])
    ]


def test_global_pools_and_unpooling():
    assert_cases(global_pools() + unpools(), 21)


def test_padding_and_later_ties_never_give_the_index():
    x = np.random.default_rng(0).integers(0, 2, (1, 2, 4, 4)).astype(np.uint8)
    attributes = {"kernel_shape": [2, 2], "pads": [1, 1, 1, 1]}
    values, indices = run_case(Case("MaxPool", [x], attributes, 2))
    want = run_case(Case("MaxPool", [x.astype(np.float32)], attributes, 2))[1]
    np.testing.assert_array_equal(indices, want)
    np.testing.assert_array_equal(x.ravel()[indices], values)
    assert_cases([Case("MaxPool", [x.astype(np.float32)], attributes, 2)])


def test_a_window_that_only_fits_with_ceil_mode():
    attributes = {"kernel_shape": [3], "strides": [2], "ceil_mode": 1, "count_include_pad": 1}
    assert run_case(Case("AveragePool", [np.float32([[[1, 3]]])], attributes)).tolist() == [[[2]]]


def test_half_precision_sums_do_not_overflow():
    x = np.full((1, 1, 64), 2048, np.float16)
    for case in (
        Case("AveragePool", [x], {"kernel_shape": [64]}),
        Case("GlobalAveragePool", [x], {}),
    ):
        y = run_case(case)
        assert (y.dtype, y.item()) == (np.float16, 2048)


def test_gradients(x64):
    rng = np.random.default_rng(1)
    dilated = {"kernel_shape": [2, 3], "dilations": [2, 2], "pads": [1, 0, 1, 2], "strides": [1, 2]}
    cases = [Case(op, [normal(1, 2, 6, 7)], dilated) for op in DILATIONS_SINCE]
    cases += [random_pool(rng, op, 8) for op in DILATIONS_SINCE]
    assert_case_gradients(cases + global_pools()[:6:2] + unpools()[:1])


@pytest.mark.parametrize(
    ("op", "dilation", "want"),
    [("MaxPool", 1, [1, 1, 0]), ("MaxPool", 2, [1, 0, 0]), ("LpPool", 1, [0, 0, 0])],
)
def test_gradients_at_ties_and_zeros(op, dilation, want):
    x = np.zeros((1, 1, 3), np.float32)
    proto, _ = Case(op, [x], {"kernel_shape": [2], "dilations": [dilation]}).model(22)
    model = onnx2jax.convert(proto)
    assert jax.grad(lambda x: model(x).sum())(x).ravel().tolist() == want


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
def test_symbolic_sizes(op):
    attributes = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4, "ceil_mode": 1}
    case = Case(op, [normal(3, 2, 8, 6)], attributes, outputs=2 if op == "MaxPool" else 1)
    assert_exports(case, {0: "b, 2, h, 6"})
