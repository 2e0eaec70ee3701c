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
    run_reference,
)
from tests.helpers.onnx_models import normal

TRANSFORMS = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
SCALES = [0.3, 0.5, 0.7, 1, 1.5, 1.7, 2, 2, 3, 4]


def resize(x, roi=None, scales=None, sizes=None, **attributes):
    scales = None if scales is None else np.float32(scales)
    inputs = [x, roi, scales, None if sizes is None else np.array(sizes)]
    return Case("Resize", inputs, attributes, fixed=(2, 3))


def random_resize(rng, mode, opset):
    rank = {"nearest": pick(rng, 1, 2, 3), "linear": pick(rng, 2, 3), "cubic": 2}[mode]
    x = floats(rng, pick(rng, 1, 2), 2, *draw(rng, 4, 7, rank))
    extra = {11: ["tf_half_pixel_for_nn"] * (mode == "nearest"), 19: ["half_pixel_symmetric"]}
    transform = pick(rng, *TRANSFORMS, *extra.get(opset, []))
    attributes = {"mode": mode, "coordinate_transformation_mode": transform}
    if mode == "nearest":
        attributes["nearest_mode"] = pick(rng, *ROUNDINGS)
    if mode == "cubic":
        attributes |= {"cubic_coeff_a": pick(rng, -0.5, -0.75), "exclude_outside": pick(rng, 0, 1)}
    empty = np.float32([]) if opset == 11 else None
    if rng.random() < 0.5:
        return resize(x, empty, [1, 1, *rng.choice(SCALES, rank)], **attributes)
    return resize(x, empty, empty, [*x.shape[:2], *draw(rng, 1, 12, rank)], **attributes)


@pytest.mark.parametrize("opset", [11, 19])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.sampled(2)
def test_random_resizes(mode, opset):
    rng = np.random.default_rng(opset)
    assert_cases([random_resize(rng, mode, opset) for _ in range(12)], opset)


@pytest.mark.parametrize(("op", "opset"), [("Upsample", 7), ("Upsample", 9), ("Resize", 10)])
def test_before_opset_11(op, opset):
    rng, cases = np.random.default_rng(opset), []
    for mode in ["nearest", "linear"] * 3:
        x, scales = floats(rng, 1, 2, 5, 4), [1.0, 1.0, *rng.choice(SCALES[3 * (opset < 10) :], 2)]
        by_input = Case(op, [x, np.float32(scales)], {"mode": mode}, fixed=(1,))
        cases.append(by_input if opset > 7 else Case(op, [x], {"mode": mode, "scales": scales}))
    assert_cases(cases, opset)


def crop(mode, **attributes):
    attributes |= {"coordinate_transformation_mode": "tf_crop_and_resize", "axes": [3, 2]}
    roi = np.float32([0.13, -0.22, 1.21, 0.83])
    return resize(normal(1, 2, 5, 6), roi, sizes=[4, 7], mode=mode, **attributes)


def test_crops_antialiasing_policies_and_empty_tensors():
    x = normal(1, 2, 9, 12)
    cases = [crop(mode, extrapolation_value=7.0) for mode in ("nearest", "linear", "cubic")]
    for mode, policy in ("linear", "not_larger"), ("cubic", "not_smaller"):
        shared = {"mode": mode, "antialias": 1}
        cases += [
            resize(x, scales=[1, 1, 0.4, 1.5], exclude_outside=1, **shared),
            resize(x, sizes=[4, 4], axes=[-2, -1], keep_aspect_ratio_policy=policy, **shared),
            resize(x[:0], scales=[1, 1, 2, 0.5], mode=mode),
            resize(x, scales=[1, 1, 0.01, 2], mode=mode),
        ]
    assert_cases(cases, oracle=run_reference)


def test_integers_are_rounded_and_saturate():
    x = np.uint8([[0, 255, 255, 0, 7]])
    modes = ("nearest", "linear", "cubic")
    assert_cases([resize(x, scales=[1, 2], mode=mode) for mode in modes], oracle=run_reference)


def test_sizes_are_computed_in_the_precision_of_the_scales():
    assert_cases([resize(normal(10, 9), scales=[0.7, 1 / 3], nearest_mode="floor")])


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_whole_factors_need_no_gather(mode):
    proto, feeds = resize(normal(1, 2, 5, 4), scales=[1, 1, 2, 3], mode=mode).model(19)
    assert "gather" not in jax.jit(onnx2jax.convert(proto)).lower(feeds).as_text()


def test_gradients(x64):
    x = normal(1, 2, 5, 4)
    cases = [resize(x, scales=[1, 1, 2, 0.6], mode=m) for m in ("nearest", "linear", "cubic")]
    assert_case_gradients(
        [*cases, crop("linear"), resize(x, sizes=[1, 2, 2, 2], antialias=1, mode="linear")]
    )


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_symbolic_sizes(mode):
    case = resize(normal(3, 2, 5, 4), scales=[1, 1, 1.5, 2], mode=mode)
    assert_exports(case, {0: "b, 2, h, 4"})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scales": [1, 2], "mode": "area"}, "mode must be one of"),
        ({"scales": [1, 2], "sizes": [2, 2]}, "either scales or sizes"),
        ({"scales": [1, -2]}, "must be positive"),
        ({"scales": [1, 1e9]}, "cannot be resized"),
        ({"scales": [2], "axes": [2]}, "out of bounds"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(onnx2jax.Onnx2JaxError, match=message):
        run_case(resize(normal(2, 3), **options))


def test_antialiasing_spreads_a_nan_no_further_than_its_kernel():
    x = np.ones((1, 1, 12, 12), np.float32)
    x[0, 0, 5, 6] = np.nan
    inputs = [x, None, None, np.int64([1, 1, 12, 5])]
    assert_cases([Case("Resize", inputs, {"mode": "linear", "antialias": 1}, fixed=(3,))], 21)
