import numpy as np

from tests.helpers.onnx_cases import Case, assert_case_gradients, assert_cases, assert_exports
from tests.helpers.onnx_models import normal


def losses():
    x, weight, labels = normal(2, 4, 3), normal(4) ** 2, np.array([[0, -100, 3], [2, 2, 1]])
    ignoring = {"ignore_index": -100}
    return [
        Case("SoftmaxCrossEntropyLoss", [x, labels, weight], ignoring, outputs=2),
        Case("SoftmaxCrossEntropyLoss", [x[..., 0], labels[:, 0]], {"reduction": "sum"}),
        Case("NegativeLogLikelihoodLoss", [x, labels], ignoring),
        Case("NegativeLogLikelihoodLoss", [x, labels, weight], ignoring | {"reduction": "none"}),
    ]


def test_against_onnxruntime():
    assert_cases(losses(), 13)


def test_gradients(x64):
    assert_case_gradients(losses())


def test_symbolic_sizes():
    assert_exports(losses()[0], {0: "b, 4, t", 1: "b, t"})
