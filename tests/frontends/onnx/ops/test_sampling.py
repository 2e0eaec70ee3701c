import itertools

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

X, GRID = normal(2, 4, 4, 5), 1.5 * normal(2, 3, 6, 2)


def grid_sample(mode, padding, aligned, x=X, grid=GRID):
    attributes = {"mode": mode, "padding_mode": padding, "align_corners": aligned}
    return Case("GridSample", [x, grid], attributes)


def deform_conv():
    inputs = [X, normal(6, 2, 2, 3), normal(2, 24, 3, 3), normal(6), normal(2, 12, 3, 3)]
    window = {"pads": [1, 0, 0, 2], "strides": [1, 2], "dilations": [2, 1]}
    return Case("DeformConv", inputs, {"group": 2, "offset_group": 2, **window})


def others():
    window = {"pads": [1, 0, 0, 2], "strides": [1, 2], "dilations": [2, 1]}
    blocks = [normal(2, 12, 9), np.array([4, 5]), np.array([2, 3])]
    return [
        Case("Col2Im", blocks, window, fixed=(1, 2)),
        Case("AffineGrid", [normal(2, 2, 3), np.array([2, 1, 3, 4])], {}, fixed=(1,)),
        Case(
            "AffineGrid",
            [normal(1, 3, 4), np.array([1, 1, 2, 3, 4])],
            {"align_corners": 1},
            fixed=(1,),
        ),
    ]


@pytest.mark.long
def test_grid_sample():
    paddings = ["zeros", "border", "reflection"]
    settings = itertools.product(["nearest", "linear", "cubic"], paddings, [0, 1])
    volume = grid_sample("linear", "zeros", 0, normal(1, 2, 3, 4, 2), normal(1, 2, 2, 3, 3))
    assert_cases([*itertools.starmap(grid_sample, settings), volume], 20, tolerance=1e-4)


def test_grid_sample_at_infinity_and_on_one_pixel():
    grid, x = np.float32([[[np.inf], [-np.inf], [0]]]), np.float32([[[3]]])
    assert run_case(grid_sample("linear", "zeros", 0, x, grid)).tolist() == [[[0, 0, 3]]]
    assert run_case(grid_sample("linear", "reflection", 1, x, grid[:, 2:])).item() == 3


def test_against_the_reference():
    assert_cases([deform_conv(), *others()], oracle=run_reference)


def test_zero_offsets_give_a_convolution_and_the_slope_to_the_right():
    x, w, offset = np.float32([[[1, 4, 9]]]), np.float32([[[2]]]), np.zeros((1, 1, 3), np.float32)
    model = onnx2jax.convert(Case("DeformConv", [x, w, offset], {}).model(19)[0])
    assert_close(model(x, w, offset), 2 * x)
    assert jax.grad(lambda o: model(x, w, o).sum())(offset).tolist() == [[[6, 10, -18]]]


@pytest.mark.long
def test_gradients(x64):
    samplers = [grid_sample("linear", "zeros", 0), grid_sample("cubic", "reflection", 1)]
    assert_case_gradients([*samplers, deform_conv(), *others()[:2]])


def test_symbolic_sizes():
    assert_exports(grid_sample("linear", "border", 0), {0: "b, 4, h, w", 1: "b, 3, n, 2"})
    assert_exports(deform_conv(), {0: "b, ...", 2: "b, ...", 4: "b, ..."})
    assert_exports(others()[0], {0: "b, ..."})


def test_blocks_that_do_not_cover_the_image_are_refused():
    with pytest.raises(onnx2jax.Onnx2JaxError, match="must have the shape"):
        run_case(others()[0]._replace(attributes={"strides": [2, 2]}))
