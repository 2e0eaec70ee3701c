"""Reductions and running totals over random attributes, opsets, ranks and empty tensors."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest

from tests.helpers.onnx_models import assert_matches, normal, single_node
from tests.helpers.random_nodes import assert_nodes_match, random_array, random_axes, random_shape

KINDS = ["Sum", "Prod", "Max", "Min", "Mean", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"]


def random_reduction(rng, kind, opset):
    # The mean of nothing is undefined.
    shape = random_shape(rng, 0, empty=0 if kind == "Mean" else 0.2)
    exact = kind in ("Sum", "Max", "Min", "Mean", "L1", "SumSquare")
    x = random_array(rng, shape, [np.float32, np.int32] if exact else [np.float32])
    x = np.asarray(np.abs(x) / 3) if kind in ("LogSum", "Prod") else x
    # onnxruntime ignores a negative axis of an empty tensor.
    axes = random_axes(rng, x.ndim, 0, negative=opset >= 11 and x.size > 0)
    attributes = {"keepdims": int(rng.integers(2))}
    if opset < (13 if kind == "Sum" else 18):
        return f"Reduce{kind}", [x], attributes | ({"axes": axes} if axes.size else {})
    attributes["noop_with_empty_axes"] = int(rng.integers(2))
    return f"Reduce{kind}", [x, axes if rng.random() < 0.8 else None], attributes


@pytest.mark.parametrize("opset", [9, 13, 18, 20])
@pytest.mark.sampled(3)
def test_reductions(opset):
    rng = np.random.default_rng(opset)
    assert_nodes_match([random_reduction(rng, kind, opset) for kind in KINDS * 5], opset)


def test_searches_and_running_totals():
    rng, nodes = np.random.default_rng(0), []
    for op in ["ArgMax", "ArgMin", "CumSum"] * 8:
        x = random_array(rng, random_shape(rng, empty=0.2 if op == "CumSum" else 0)).round()
        axis, first, second = int(rng.integers(-x.ndim, x.ndim)), *rng.integers(2, size=2).tolist()
        if op == "CumSum":
            nodes.append((op, [x, np.array(axis)], {"exclusive": first, "reverse": second}))
        else:
            nodes.append((op, [x], {"axis": axis, "keepdims": first, "select_last_index": second}))
    assert_nodes_match(nodes, 18)


def test_running_totals_of_wide_rows():
    x = normal(2, 5, 16)
    flags = [{"exclusive": 1}, {"reverse": 1}]
    assert_nodes_match([("CumSum", [x, np.array(i)], a) for i, a in enumerate(flags)], 18)


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
@pytest.mark.parametrize(("op", "want"), [("ReduceMean", 256), ("ReduceL2", 256 * 64)])
def test_narrow_floats_accumulate_in_float32(op, want, dtype):
    model, feeds = single_node(op, [np.full(4096, 256, dtype)])
    assert_matches(model, feeds, want=[np.array([want], dtype)], jit=False)


def test_searches_pass_over_nan_unless_it_comes_first():
    x = np.float32(list(itertools.product([np.nan, np.inf, -np.inf, 1], repeat=3)))
    x = np.vstack([x, np.float32([[-0.0, 0, -np.nan], [0, -0.0, -0.0]])])
    nodes = [
        (op, [x], {"axis": axis, "select_last_index": last})
        for op in ("ArgMax", "ArgMin")
        for axis in (0, -1)
        for last in (0, 1)
    ]
    assert_nodes_match([*nodes, ("Hardmax", [x], {})], 21)
