import itertools

import jax
import numpy as np
import pytest

import onnx2jax
from onnx2jax import Padded
from tests.helpers.onnx_cases import (
    Case,
    assert_case_gradients,
    assert_cases,
    assert_exports,
    run_case,
)
from tests.helpers.onnx_models import assert_close, assert_matches, normal, parse, run_onnxruntime

X = normal(2, 3, 8, 9)
ROIS = np.float32(
    [[0.3, 1.1, 12.2, 9.4], [-5.2, -3.3, 25.1, 6.2], [4.1, 4.2, 4.6, 4.9], [31, 2, 40, 5]]
)
IMAGES = np.array([1, 0, 1, 0])


def roi_align(mode, samples, **attributes):
    attributes |= {"mode": mode, "sampling_ratio": samples, "spatial_scale": 0.5}
    return Case(
        "RoiAlign", [X, ROIS, IMAGES], {"output_height": 2, "output_width": 3, **attributes}
    )


def max_roi_pool():
    rois = np.column_stack([IMAGES, ROIS]).astype(np.float32)
    return Case("MaxRoiPool", [X, rois], {"pooled_shape": [2, 3], "spatial_scale": 0.5}, fixed=(1,))


@pytest.mark.long
def test_region_pooling():
    assert_cases([*itertools.starmap(roi_align, itertools.product(["avg", "max"], [0, 2]))], 16)
    assert_cases([roi_align("avg", 0), max_roi_pool()], 10)


def test_no_regions():
    case = roi_align("avg", 0)
    assert run_case(case._replace(inputs=[X, ROIS[:0], IMAGES[:0]])).shape == (0, 3, 2, 3)


@pytest.mark.long
def test_gradients(x64):
    pool = max_roi_pool()
    assert_case_gradients([roi_align("avg", 0), roi_align("max", 2), pool])


def test_the_first_of_a_bin_s_equal_pixels_gets_the_gradient():
    x, rois = np.ones((1, 1, 3, 3), np.float32), np.float32([[0, 1, 0, 2, 2], [0, 0, 2, 1, 2]])
    case = Case("MaxRoiPool", [x, rois], {"pooled_shape": [1, 1]}, fixed=(1,))
    model = onnx2jax.convert(case.model(21)[0])
    assert jax.grad(lambda x: model(x).sum())(x).ravel().tolist() == [0, 1, 0, 0, 0, 0, 1, 0, 0]


def test_symbolic_sizes():
    assert_exports(roi_align("avg", 0), {0: "b, 3, h, w", 1: "r, 4", 2: "r"})


def suppression(limit, score_threshold, centred=0, boxes=300):
    rng = np.random.default_rng(limit)
    scores = rng.integers(0, 50, (2, 5, boxes)).astype(np.float32)  # With many ties.
    inputs = [rng.random((2, boxes, 4), np.float32), scores, np.array([limit]), np.float32([0.3])]
    inputs += [np.float32([score_threshold])] if score_threshold else []
    return Case("NonMaxSuppression", inputs, {"center_point_box": centred})


@pytest.mark.parametrize(
    ("case", "stored"),
    [
        (suppression(7, None), ()),
        (suppression(2**63 - 1, 40, centred=1), (2, 3, 4)),
        (suppression(5, 99), (2,)),
        (suppression(0, None), (2,)),
        (suppression(5, None, boxes=0), (2,)),
    ],
)
@pytest.mark.sampled(3)
def test_non_max_suppression(case, stored):
    assert_matches(*case.model(11, stored), jit=False)


@pytest.mark.long
def test_suppression_along_a_chain_of_boxes():
    """Each box overlaps only its neighbours, so its fate depends on all the better ones."""
    left = np.arange(333, dtype=np.float32)[None, :, None] * np.float32([1, 0, 1, 0])
    case = suppression(150, None)
    inputs = [left + np.float32([0, 0, 3, 1]), -left[None, ..., 0], *case.inputs[2:]]
    assert_matches(*case._replace(inputs=inputs).model(11, (2, 3)), jit=False)


@pytest.mark.long
def test_suppression_of_a_padded_number_of_boxes():
    proto, feeds = suppression(200, 9).model(11, (2, 3, 4))
    (want,) = run_onnxruntime(proto, feeds)
    model = onnx2jax.convert(proto, max_sizes={"y0": 2000}, input_shapes=dict.fromkeys(feeds))
    boxes, scores = feeds.values()
    boxes = Padded(np.pad(boxes, [(0, 0), (0, 9), (0, 0)], constant_values=np.nan), {1: 300})
    scores = Padded(np.pad(scores, [(0, 0), (0, 0), (0, 9)], constant_values=99), {2: 300})
    rows, size = model(boxes, scores)
    assert_close(rows[:size], want)


def test_a_bound_lets_suppression_into_jit():
    proto, feeds = suppression(3, 48).model(11, (2, 3, 4))
    (want,) = run_onnxruntime(proto, feeds)
    rows, size = jax.jit(onnx2jax.convert(proto, max_sizes={"y0": 40}))(feeds)
    assert_close(rows[:size], want)
    assert rows.shape == (40, 3)


def test_a_detector_has_gradients():
    text = """detect (float[1, 3, 4] boxes, float[1, 1, 3] scores) => (float[1, 1, ?] y)
        <int64[1] limit = {5}, float[1] overlap = {0.5}, int64 column = {2}> {
        rows = NonMaxSuppression(boxes, scores, limit, overlap)
        kept = Gather<axis = 1>(rows, column)
        y = Gather<axis = 2>(scores, kept)
    }"""
    model = onnx2jax.convert(parse(text))
    boxes, scores = (
        np.float32([[[0, 0, 1, 1], [0, 0, 1, 1], [2, 2, 3, 3]]]),
        np.float32([[[1, 3, 2]]]),
    )
    gradients = jax.grad(lambda *args: model(*args).sum(), (0, 1))(boxes, scores)
    assert_close(gradients, (0 * boxes, np.float32([[[0, 1, 1]]])))
