import jax
import numpy as np
import pytest

import onnx2jax
from tests.helpers.onnx_cases import (
    Case,
    assert_case_gradients,
    assert_cases,
    assert_exports,
    run_case,
    run_reference,
)
from tests.helpers.onnx_models import assert_close, normal

X = normal(2, 4, 3, 5)


def parameters(count, *shape):
    return [1 + normal(*shape, seed=seed) ** 2 for seed in range(count)]


def cases():
    return [
        Case("BatchNormalization", [X, *parameters(4, 4)], {"epsilon": 0.1}),
        Case("BatchNormalization", [X, *parameters(4, 4)], {"training_mode": 1}, outputs=3),
        Case("InstanceNormalization", [X, *parameters(2, 4)], {}),
        Case("GroupNormalization", [X, *parameters(2, 4)], {"num_groups": 2}),
        Case("LayerNormalization", [X, *parameters(2, 3, 5)], {"axis": -2}, outputs=3),
        Case("RMSNormalization", [X, *parameters(1, 5)], {}),
        Case("LpNormalization", [X], {"p": 1, "axis": 0}),
        Case("LpNormalization", [X], {}),
        Case("MeanVarianceNormalization", [X], {"axes": [0, 3]}),
        Case("LRN", [X], {"size": 3, "alpha": 0.5, "beta": 0.6, "bias": 2.0}),
    ]


def test_against_onnxruntime():
    assert_cases([case for case in cases() if case.op != "LRN"], 23)


def test_even_windows_and_half_precision_against_the_reference():
    large = (300 * X).astype(np.float16)
    lrn = [Case("LRN", [x], {"size": size, "alpha": 0.5}) for x, size in [(X, 4), (large, 3)]]
    assert_cases(
        [*lrn, Case("LpNormalization", [1e30 * X], {})], oracle=run_reference, tolerance=1e-3
    )


@pytest.mark.long
def test_gradients(x64):
    assert_case_gradients([c._replace(outputs=1) if "Layer" in c.op else c for c in cases()], 23)


def test_older_opsets():
    inputs = [X, *parameters(4, 4)]
    by_element = Case("BatchNormalization", [X, *parameters(4, 4, 3, 5)], {"spatial": 0})
    assert_cases([Case("BatchNormalization", inputs, {"momentum": 0.5}), by_element], 7)
    y, *_, mean, variance = run_case(Case("BatchNormalization", inputs, {}, outputs=5), 9)
    assert_close([mean, variance], [X.mean((0, 2, 3)), X.var((0, 2, 3))])
    assert_close(y, run_case(cases()[1])[0])


def test_group_parameters_are_by_group_in_opset_18():
    by_group = parameters(2, 2)
    got = run_case(Case("GroupNormalization", [X, *by_group], {"num_groups": 2}), 18)
    by_channel = [p.repeat(2) for p in by_group]
    assert_close(got, run_case(Case("GroupNormalization", [X, *by_channel], {"num_groups": 2})))


def test_statistics_are_buffers():
    proto, _ = Case("BatchNormalization", [X[:, :1], *parameters(4, 1)], {}).model(15, range(1, 5))
    model = onnx2jax.convert(proto)
    assert (sorted(model.params), sorted(model.buffers)) == (["x1", "x2"], ["x3", "x4"])


def test_a_large_mean_does_not_cancel():
    x = np.float32([[1e4, 1e4 + 1]])
    y = run_case(Case("LayerNormalization", [x, np.ones(2, np.float32)], {"epsilon": 0.0}))
    assert_close(y, np.float32([[-1, 1]]))


@pytest.mark.parametrize("op", ["LpNormalization", "MeanVarianceNormalization"])
def test_zeros_give_zeros_and_finite_gradients(op):
    model = onnx2jax.convert(Case(op, [X], {}).model(22)[0])
    total, gradient = jax.value_and_grad(lambda x: (model(x) ** 2).sum())(0 * X)
    assert total == 0
    assert np.isfinite(gradient).all()


def test_symbolic_sizes():
    assert_exports(cases()[3], {0: "b, 4, h, 5"})
