"""The gathers and scatters: random cases, and repeated indices."""

import itertools

import jax
import numpy as np
import pytest

import onnx2jax
from tests.helpers.onnx_models import (
    assert_close,
    assert_gradient,
    assert_matches,
    normal,
    single_node,
)
from tests.helpers.random_nodes import assert_nodes_match, random_array, random_shape

REDUCTIONS = ["none", "add", "mul", "min", "max", "mean"]


def random_indices(rng, size, shape):
    return np.asarray(rng.integers(-np.array(size), size, shape))


def random_gather(rng, opset):
    x = random_array(rng, random_shape(rng, empty=0))
    axis = int(rng.integers(-x.ndim, x.ndim))
    indices = random_indices(rng, x.shape[axis], random_shape(rng, 0)[:2])
    return "Gather", [x, indices.astype(rng.choice(["int32", "int64"]))], {"axis": axis}


def random_elements(rng):
    x = random_array(rng, random_shape(rng, empty=0))
    axis = int(rng.integers(-x.ndim, x.ndim))
    shape = [rng.integers(1, n + 1) for n in x.shape]
    shape[axis] = rng.integers(0, 6)
    return x, random_indices(rng, x.shape[axis], shape), axis


def random_gather_elements(rng, opset):
    x, indices, axis = random_elements(rng)
    return "GatherElements", [x, indices], {"axis": axis}


def random_tuples(rng, x, batch):
    depth = rng.integers(1, x.ndim - batch + 1)
    shape = (*x.shape[:batch], *random_shape(rng, 0)[:2], depth)
    return random_indices(rng, x.shape[batch : batch + depth], shape)


def random_gather_nd(rng, opset):
    x = random_array(rng, random_shape(rng, empty=0))
    batch = int(rng.integers(x.ndim)) if opset >= 12 else 0
    return "GatherND", [x, random_tuples(rng, x, batch)], {"batch_dims": batch} if batch else {}


def random_reduction(rng, opset):
    return {"reduction": rng.choice(REDUCTIONS[: 5 if opset >= 18 else 3])} if opset >= 16 else {}


def random_scatter_elements(rng, opset):
    x, indices, axis = random_elements(rng)
    inputs = [x, indices, random_array(rng, indices.shape, [x.dtype])]
    op = "Scatter" if opset < 11 else "ScatterElements"
    return op, inputs, {"axis": axis} | random_reduction(rng, opset)


def random_scatter_nd(rng, opset):
    x = random_array(rng, random_shape(rng, empty=0))
    indices = random_tuples(rng, x, 0)
    updates = random_array(rng, indices.shape[:-1] + x.shape[indices.shape[-1] :], [x.dtype])
    return "ScatterND", [x, indices, updates], random_reduction(rng, opset)


@pytest.mark.parametrize(
    ("make", "opset"),
    [
        *[(make, 11) for make in (random_gather, random_gather_nd, random_scatter_nd)],
        *[(make, 13) for make in (random_gather, random_gather_elements, random_gather_nd)],
        *[(random_scatter_elements, opset) for opset in (9, 16, 18)],
        (random_scatter_nd, 18),
    ],
)
@pytest.mark.sampled(4)
def test_random_nodes(make, opset):
    rng = np.random.default_rng(opset)
    assert_nodes_match([make(rng, opset) for _ in range(20)], opset)


def test_evenly_spaced_indices_become_a_slice():
    runs = [2, -1, [0, 1, 2], [4, 2, 0], [[1, 2], [3, 4]], [-2, -1], [1, 1]]
    for indices in runs:
        proto, feeds = single_node("Gather", [normal(2, 5), np.array(indices)], axis=1)
        model = onnx2jax.convert(proto, constants={"x1": feeds["x1"]})
        assert_close(model(feeds["x0"]), feeds["x0"][:, indices])
        assert ("gather" in str(jax.make_jaxpr(model)(feeds["x0"]))) == (indices == [1, 1])


def scattered(x, indices, updates, reduction):
    """The standard's definition, one element at a time."""
    combine = {"none": lambda v: v[-1], "add": sum, "mul": np.prod, "min": min, "max": max}
    groups = [[old, *updates[indices % x.size == i]] for i, old in enumerate(x)]
    return np.array([combine.get(reduction, np.mean)(group) for group in groups], x.dtype)


def scatter_model(op, x, indices, updates, reduction):
    indices = indices[:, None] if op == "ScatterND" else indices
    version = {"opset": 9} if op == "Scatter" else {"opset": 29, "reduction": reduction}
    proto, _ = single_node(op, [x, indices, updates], **version)
    model = onnx2jax.convert(proto)
    return lambda x, updates: model(x, indices, updates)


@pytest.mark.parametrize(
    ("op", "reduction"),
    [("Scatter", "none"), *itertools.product(["ScatterElements", "ScatterND"], REDUCTIONS)],
)
@pytest.mark.sampled(2)
def test_repeated_indices_under_jit_vmap_and_grad(op, reduction, x64):
    indices = np.array([1, -4, 3, 1, 0, 3])
    xs, updates = normal(2, 5, dtype=np.float64), normal(2, 6, dtype=np.float64)
    function = scatter_model(op, xs[0], indices, updates[0], reduction)
    want = [scattered(x, indices, u, reduction) for x, u in zip(xs, updates, strict=True)]
    assert_close(jax.jit(jax.vmap(function))(xs, updates), np.stack(want))
    assert_gradient(function, xs[0], updates[0])


def test_the_gradient_of_mul_is_right_with_zeros_to_second_order(x64):
    indices = np.array([0, 0, 0, 1, 1, 1, 2, 2])
    x, updates = np.array([2.0, 3, 0, 7]), np.array([0.0, 4, 5, 0, 0, 6, 2, 3])
    function = scatter_model("ScatterElements", x, indices, updates, "mul")
    gradient = jax.jit(jax.grad(lambda x, u: function(x, u).sum(), (0, 1)))
    assert_close(gradient(x, updates), [np.array([0.0, 0, 6, 1]), np.array([40.0, *[0] * 7])])
    assert_gradient(gradient, x, updates)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32])
def test_an_integer_mean_rounds_down_and_cannot_overflow(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x, updates = np.array([high, low, 5], dtype), np.array([high, high - 1, low, low + 1], dtype)
    got = scatter_model("ScatterND", x, np.array([0, 0, 1, 1]), updates, "mean")(x, updates)
    assert got.tolist() == [high - 1, low, 5]


def test_an_unknown_reduction_is_refused():
    x = normal(2)
    with pytest.raises(onnx2jax.Onnx2JaxError, match=r"'sum' is unknown; use one of .*'mean'"):
        scatter_model("ScatterND", x, np.array([0, 1]), x, "sum")(x, x)


def test_strings_are_gathered_and_scattered():
    words, pair = np.array([["a", "b"], ["c", "d"]], object), np.array([[1, 0]])
    assert_matches(*single_node("Gather", [words, np.array(-1)]), want=[words[-1]], jit=False)
    assert_matches(*single_node("GatherND", [words, pair]), jit=False)
    assert_matches(
        *single_node("ScatterElements", [words, pair, np.array([["x", "y"]], object)]), jit=False
    )
    model, feeds = single_node("Gather", [words, np.array(2)])
    with pytest.raises(onnx2jax.Onnx2JaxError, match="out of range"):
        onnx2jax.convert(model)(feeds)


@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_breaks_ties_by_position_even_at_the_lowest_integer(largest):
    x = np.int32([[3, -(2**31), 3, 0, -(2**31)]]).T
    assert_matches(*single_node("TopK", [x, np.array([4])], outputs=2, axis=0, largest=largest))


def test_grouped_products_agree_for_few_and_many_tokens():
    weights = normal(3, 4, 2)
    for tokens in (1, 5):
        x, groups = normal(tokens, 4), np.arange(2 * tokens).reshape(tokens, 2) % 3
        want = np.einsum("mk,mskn->msn", x, weights[groups])
        assert_matches(*single_node("GroupedMatMul", [x, weights, groups], opset=29), want=[want])
    proto, feeds = single_node("GroupedMatMul", [x, weights, groups - 1], opset=29)
    with pytest.raises(onnx2jax.Onnx2JaxError, match="index -1 is out of range"):
        onnx2jax.convert(proto)(feeds)


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_top_k_ignores_the_signs_of_zero_and_nan(x64, dtype, largest):
    tiny = np.finfo(dtype).smallest_subnormal
    rows = [[-0.0, 0.0, tiny, -0.0, 0.0, -tiny], [1, -np.nan, np.inf, np.nan, -np.inf, -np.nan]]
    x = np.array(rows, dtype)
    proto, feeds = single_node("TopK", [x, np.array([5])], outputs=2, largest=largest)
    values, indices = assert_matches(proto, feeds)(feeds)
    np.testing.assert_array_equal(np.signbit(values[0]), np.signbit(x[0, indices[0]]))


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint8])
def test_the_smallest_of_extreme_integers(x64, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x = np.array([high, low, 1, low, high - 1, high], dtype)
    assert_matches(*single_node("TopK", [x, np.array([5])], outputs=2, largest=0))


def test_top_k_of_nothing():
    assert_matches(*single_node("TopK", [normal(2, 3), np.array([0])], outputs=2))
    assert_matches(*single_node("TopK", [normal(0, 3), np.array([2])], outputs=2))
