"""NonZero, Unique and Compress: exact in a plain call, and padded inside jit."""

import jax
import numpy as np
import pytest

import onnx2jax
from tests.helpers.onnx_models import (
    assert_close,
    assert_matches,
    normal,
    run_onnxruntime,
    single_node,
)
from tests.helpers.random_nodes import assert_nodes_match

X = np.float32([[2, 0, 2], [0, 0, 0], [-1, 3, -1], [2, 0, 2]])
MASK = np.array([True, False, True])


def test_exact_sizes():
    nodes = [("NonZero", [x], {}) for x in (X, X[1], X[:0], X > 0, np.float32([np.nan, -0.0]))]
    nodes += [("Compress", [X, MASK], attributes) for attributes in ({}, {"axis": 0}, {"axis": -1})]
    assert_nodes_match([*nodes, ("Compress", [X, MASK & False], {"axis": 0})], 21)


@pytest.mark.parametrize("attributes", [{}, {"axis": 0}, {"axis": -1}])
@pytest.mark.parametrize("order", [0, 1])
@pytest.mark.sampled(3)
def test_unique(attributes, order):
    assert_matches(*single_node("Unique", [X], outputs=4, sorted=order, **attributes), jit=False)


@pytest.mark.parametrize("order", [0, 1])
def test_unique_with_nan(order):
    for x in ([np.nan, 1, np.nan, 2, 2, 0], [3, np.nan, 1, np.nan, np.inf, 3]):
        proto, feeds = single_node("Unique", [np.float32(x)], outputs=4, sorted=order)
        assert_matches(proto, feeds, jit=False)


def test_unique_slices_with_nan_are_refused():
    proto, feeds = single_node("Unique", [np.float32([[1, np.nan], [1, 2]])], axis=0)
    with pytest.raises(onnx2jax.Onnx2JaxError, match="hold NaN"):
        onnx2jax.convert(proto)(feeds)


def test_unique_of_nothing_and_of_strings():
    assert_matches(*single_node("Unique", [X[:0]], outputs=4), jit=False)
    words = np.array(["b", "a", "b"], object)
    assert_matches(*single_node("Unique", [words], outputs=4, sorted=0), jit=False)
    assert_matches(*single_node("Compress", [words, MASK]), jit=False)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "axis"),
    [("NonZero", [X], {}, 1), ("Unique", [X], {}, 0), ("Compress", [X, MASK], {"axis": 1}, 1)],
)
def test_padded_results_fit_in_jit(op, inputs, attributes, axis):
    proto, feeds = single_node(op, inputs, **attributes)
    (exact,) = run_onnxruntime(proto, feeds)
    got, size = jax.jit(onnx2jax.convert(proto, max_sizes={"y0": 9}))(feeds)
    widths = [(0, 9 - n if a == axis else 0) for a, n in enumerate(exact.shape)]
    assert size == exact.shape[axis]
    assert_close(got, np.pad(exact, widths))


def test_gradients_reach_the_selected_elements():
    x = normal(3)
    compress = onnx2jax.convert(single_node("Compress", [x, MASK])[0])
    assert jax.grad(lambda x: compress(x, MASK).sum())(x).tolist() == [1, 0, 1]
    unique = onnx2jax.convert(single_node("Unique", [x])[0])
    assert jax.grad(lambda x: unique(x).sum())(X[0]).tolist() == [1, 1, 0]
