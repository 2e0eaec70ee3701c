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
from tests.helpers.onnx_models import normal


def random_conv(rng, op):
    rank, group, batch = pick(rng, 1, 2, 2, 3), pick(rng, 1, 1, 2, 3), pick(rng, 0, 1, 1, 2, 2, 3)
    kernel, strides, (inputs, outputs) = (
        draw(rng, 1, 3, rank),
        draw(rng, 1, 3, rank),
        draw(rng, 1, 3, 2),
    )
    sizes = draw(rng, 5, 7, rank)
    attributes = {"group": group, "strides": strides}
    padding = pick(rng, "pads", "pads", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    attributes |= (
        {"pads": draw(rng, 0, 2, 2 * rank)} if padding == "pads" else {"auto_pad": padding}
    )
    if op == "ConvTranspose" or "SAME" not in padding:  # onnxruntime refuses the others.
        attributes["dilations"] = draw(rng, 1, 2, rank)
    shape = (outputs * group, inputs, *kernel)
    if op == "ConvTranspose":
        shape = (inputs * group, outputs, *kernel)
        spans = (np.array(kernel) - 1) * attributes["dilations"] + 1
        if "SAME" in padding:
            attributes["strides"] = np.minimum(strides, spans).tolist()
        elif rng.random() < 0.5:
            attributes["output_padding"] = rng.integers(strides).tolist()
        if padding != "VALID" and rng.random() < 0.4:
            full = (np.array(sizes) - 1) * attributes["strides"] + spans
            attributes["output_shape"] = (full - draw(rng, 0, 3, rank)).tolist()
    x, bias = floats(rng, batch, inputs * group, *sizes), floats(rng, outputs * group)
    return Case(op, [x, floats(rng, *shape), pick(rng, bias, None)], attributes)


@pytest.mark.parametrize("opset", [10, 11, 22])
@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
@pytest.mark.sampled(2)
def test_random_convolutions(op, opset):
    rng = np.random.default_rng(opset)
    assert_cases([random_conv(rng, op) for _ in range(12)], opset)


@pytest.mark.long
def test_gradients(x64):
    rng = np.random.default_rng(0)
    assert_case_gradients([random_conv(rng, op) for op in ["Conv", "ConvTranspose"] * 3])


def test_same_padding_allows_for_dilation():
    inputs = [normal(1, 2, 8), normal(3, 2, 2)]
    got = run_case(Case("Conv", inputs, {"auto_pad": "SAME_LOWER", "dilations": [3]}))
    want = run_case(Case("Conv", inputs, {"pads": [2, 1], "dilations": [3]}))
    np.testing.assert_allclose(got, want, atol=1e-6)


def test_a_transposed_result_that_is_too_short_grows_at_its_end():
    ones = np.ones((1, 1, 2), np.float32)
    case = Case("ConvTranspose", [ones, ones[..., :1]], {"auto_pad": "SAME_UPPER", "strides": [3]})
    assert run_case(case).ravel().tolist() == [1, 0, 0, 1, 0, 0]


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
def test_symbolic_sizes(op):
    attributes = {"auto_pad": "SAME_UPPER", "strides": [2, 2]}
    case = Case(op, [normal(3, 2, 7, 6), normal(2, 2, 3, 3)], attributes)
    assert_exports(case, {0: "b, 2, h, 6"})


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"auto_pad": "SAME"}, "auto_pad must be one of"),
        ({"strides": [0]}, "strides must be"),
        ({"pads": [1]}, "pads must be 2 numbers"),
        ({"kernel_shape": [2]}, "kernel_shape is"),
        ({"dilations": [4]}, "covers 9 entries"),
        ({"group": 2}, "has 2 channels"),
    ],
)
def test_bad_attributes(attributes, message):
    with pytest.raises(onnx2jax.Onnx2JaxError, match=message):
        run_case(Case("Conv", [normal(1, 2, 5), normal(2, 2, 3)], attributes))
