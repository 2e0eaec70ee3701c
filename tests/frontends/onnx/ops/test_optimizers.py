import numpy as np

from tests.helpers.onnx_cases import Case, assert_cases, run_reference
from tests.helpers.onnx_models import normal


def step(op, count, kinds, **attributes):
    tensors = [normal(size, seed=kind) ** 2 for kind in range(kinds) for size in (2, 3)]
    inputs, attributes["norm_coefficient"] = [np.float32(0.1), np.array(count), *tensors], 0.01
    return Case(op, inputs, attributes, 2 * (kinds - 1), domain="ai.onnx.preview.training")


def test_first_and_later_steps_of_two_weights():
    cases = []
    for count, mode in (0, "standard"), (3, "nesterov"):
        cases += [
            step("Adagrad", count, 3, decay_factor=0.2),
            step("Adam", count, 4, norm_coefficient_post=0.1),
            step("Momentum", count, 3, alpha=0.9, beta=0.3, mode=mode),
        ]
    assert_cases(cases, 1, run_reference)
