"""Slice and Pad over random attributes, opsets, ranks and empty tensors."""

import jax
import numpy as np
import pytest

import onnx2jax
from tests.helpers.onnx_models import assert_matches, normal, single_node
from tests.helpers.random_nodes import assert_nodes_match, random_array, random_axes, random_shape

INT64 = np.iinfo(np.int64)


def random_slice(rng, opset):
    x = random_array(rng, random_shape(rng))
    axes = random_axes(rng, x.ndim, negative=opset >= 11)
    steps = rng.choice([1, 1, 2, 3, -1, -2, 2**40, -(2**40)] if opset >= 10 else [1], axes.size)
    starts = rng.choice([*range(-6, 7), 0, 0, -1, INT64.max, INT64.min], axes.size)
    ends = rng.choice([*range(-6, 7), *[INT64.max, INT64.min] * 3], axes.size)
    # onnxruntime reads this end as "to the front", where the standard gives nothing.
    ends[(ends == INT64.max) & (steps < 0)] = INT64.min
    if opset < 10:
        return "Slice", [x], {"starts": starts, "ends": ends, "axes": axes}
    return "Slice", [x, starts, ends, None if rng.random() < 0.2 else axes, steps], {}


@pytest.mark.parametrize("opset", [9, 10, 13])
def test_slice(opset):
    rng = np.random.default_rng(opset)
    assert_nodes_match([random_slice(rng, opset) for _ in range(60)], opset)


def random_pad(rng, opset):
    mode = rng.choice(["constant", "reflect", "edge", "wrap"][: 4 if opset >= 19 else 3])
    shape = random_shape(rng, empty=0.2 if mode == "constant" else 0)
    x = random_array(rng, shape, [np.float32] if opset < 11 else [np.float32, np.int64])
    axes = random_axes(rng, x.ndim) if opset >= 18 else np.arange(x.ndim)
    pads = rng.integers(-1, 4, (2, axes.size))
    sizes = np.array(shape)[axes]
    pads = np.where(sizes > 2, pads, np.abs(pads))
    if mode in ("reflect", "wrap"):  # onnxruntime refuses to go round twice.
        pads = np.minimum(pads, sizes + np.minimum(pads, 0).sum(0) - 1)
    if opset < 11:
        return "Pad", [x], {"pads": pads.ravel(), "mode": mode, "value": 1.5}
    value = random_array(rng, (), [x.dtype]) if rng.random() < 0.7 else None
    return "Pad", [x, pads.ravel(), value, axes][: 4 if opset >= 18 else 3], {"mode": mode}


@pytest.mark.parametrize("opset", [10, 13, 19])
@pytest.mark.sampled(3)
def test_pad(opset):
    rng = np.random.default_rng(opset)
    assert_nodes_match([random_pad(rng, opset) for _ in range(40)], opset)


def test_pads_wider_than_the_tensor_repeat_it():
    nodes = [
        ("Pad", [normal(size), np.array([7, 9])], {"mode": mode})
        for mode in ("reflect", "edge", "wrap")
        for size in (1, 2, 3)
    ]
    assert_nodes_match(nodes, 19, lambda _, inputs, a: np.pad(*inputs, a["mode"]))


def test_a_crop_may_reach_into_the_padding():
    nodes = [("Pad", [np.float32([1, 2]), np.array(pads)], {}) for pads in ([3, -4], [-4, 3])]
    assert_nodes_match(nodes, 19, lambda *_: np.float32([0]))


def test_strings_are_padded_with_empty_ones():
    model, feeds = single_node("Pad", [np.array(["a"], object), np.array([1, 0])])
    assert_matches(model, feeds, want=[np.array(["", "a"])], jit=False)


def test_a_huge_end_needs_no_x64_and_no_stage():
    inputs = [normal(5), np.array([1]), np.array([INT64.max])]
    model = onnx2jax.convert(single_node("Slice", inputs, stored=[1, 2])[0])
    np.testing.assert_array_equal(jax.jit(model)(inputs[0]), inputs[0][1:])


@pytest.mark.parametrize(
    ("op", "operands", "attributes", "message"),
    [
        ("Slice", [[0], [1], [0], [0]], {}, "a step is 0"),
        ("Slice", [[0], [1], [2]], {}, "axis 2 is out of bounds"),
        ("Slice", [[0, 0], [1]], {}, "differ in length"),
        ("Pad", [[1, 1]], {}, "2 pads for 2 axes"),
        ("Pad", [[-3, 0, 0, 0]], {}, "negative size"),
        ("Pad", [[-2, 0, 1, 0]], {"mode": "edge"}, "nothing to repeat"),
        ("Pad", [[0, 0, 0, 0]], {"mode": "mirror"}, "mode must be one of"),
    ],
)
def test_bad_operands_are_refused(op, operands, attributes, message):
    model, feeds = single_node(op, [normal(2, 2), *map(np.array, operands)], **attributes)
    with pytest.raises(onnx2jax.Onnx2JaxError, match=message):
        onnx2jax.convert(model)(feeds)
