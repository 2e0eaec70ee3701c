"""The StableHLO operators and composites that litert-torch writes."""

import jax
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import onnx2jax
from tests.frontends.tflite.test_packed_weights import by_block, dense
from tests.helpers.tflite_files import (
    Fed,
    assert_close,
    assert_matches,
    normal,
    one_operator,
    packed,
)

X, ZERO, INTEGERS = normal(4, 6), np.zeros((), np.float32), np.int32([[1, 6], [12, 3]])
GREATER, LESS, TOTAL_ORDER = 3, 5, 2


def calling(file, callee):
    """The file with the graph of another as its subgraph 1."""
    for tensor in callee.subgraphs[0].tensors:
        tensor.buffer += len(file.buffers) if tensor.buffer else 0
    for operator in callee.subgraphs[0].operators:
        operator.opcodeIndex += len(file.operatorCodes)
    for name in ("subgraphs", "buffers", "operatorCodes"):
        getattr(file, name).extend(getattr(callee, name))
    return file


def with_body(made, op):
    body, _ = one_operator(op or "ADD", [Fed(ZERO), Fed(ZERO)], [ZERO])
    if op is None:  # It returns its second argument.
        body.subgraphs[0].operators, body.subgraphs[0].outputs = [], [1]
    return calling(made[0], body), made[1]


def scatter(op, rows=(2, 0, 2)):
    options = schema.StablehloScatterOptionsT(False, [1], [0], [0], 1, False, 1)
    inputs = [Fed(X), Fed(np.int32(rows)[:, None]), Fed(normal(len(rows), 6))]
    return with_body(one_operator("STABLEHLO_SCATTER", inputs, [X], options), op)


def windows(op, start, base=(1, 1), dilations=(1, 1)):
    how = [2, 3], [1, 2], list(base), list(dilations), [1, 0, -1, 2], 1
    options = schema.StablehloReduceWindowOptionsT(*how)
    inputs = [Fed(X), np.asarray(start, np.float32)]
    return with_body(one_operator("STABLEHLO_REDUCE_WINDOW", inputs, [X], options), op)


def gather():
    options = schema.StablehloGatherOptionsT([1], [0], [0, 1], 0, [1, 3])
    starts = Fed(np.int32([[3, 0, 1], [1, 5, 2]]))
    return one_operator("STABLEHLO_GATHER", [Fed(X), starts], [normal(3, 3)], options)


def sort(*operands, direction, axis):
    """A sort by the first operand."""
    pairs = [Fed(x.ravel()[0]) for x in operands for _ in "ab"]
    how = schema.StablehloCompareOptionsT(direction, TOTAL_ORDER)
    comparator, _ = one_operator("STABLEHLO_COMPARE", pairs, [np.True_], how)
    comparator.subgraphs[0].operators[0].inputs = [0, 1]
    options = schema.StablehloSortOptionsT(axis, True, 1)
    file, args = one_operator("STABLEHLO_SORT", list(map(Fed, operands)), operands, options)
    return calling(file, comparator), args


def elementwise(op, x, y):
    return one_operator(f"STABLEHLO_{op}", [Fed(x), Fed(y)], [x])


CASES = {
    "pad": lambda: one_operator(
        "STABLEHLO_PAD",
        [Fed(X), ZERO + 2],
        [X],
        schema.StablehloPadOptionsT([1, -1], [0, 2], [1, 0]),
    ),
    "gather": gather,
    "scatter that adds": lambda: scatter("STABLEHLO_ADD"),
    "scatter of maxima": lambda: scatter("STABLEHLO_MAXIMUM"),
    "scatter that replaces, and drops": lambda: scatter(None, (3, 9, 1)),
    "sums": lambda: windows("ADD", 0, base=(2, 1)),
    "maxima": lambda: windows("MAXIMUM", -np.inf, dilations=(2, 1)),
    "minima below a bound": lambda: windows("MINIMUM", -0.5),
    "add": lambda: elementwise("ADD", X, X[::-1]),
    "multiply": lambda: elementwise("MULTIPLY", X, X[::-1]),
    "maximum": lambda: elementwise("MAXIMUM", X, X[::-1]),
    "minimum": lambda: elementwise("MINIMUM", X, X[::-1]),
    "and": lambda: elementwise("AND", INTEGERS, INTEGERS.T),
    "shift": lambda: elementwise("SHIFT_LEFT", INTEGERS, INTEGERS.T),
}


@pytest.mark.parametrize("name", CASES)
def test_an_operator_matches_litert(name):
    file, args = CASES[name]()
    assert_matches(packed(file), *args)


def test_a_dilated_maximum_has_a_gradient():
    model = onnx2jax.convert(packed(CASES["maxima"]()[0]))
    counts = [(np.asarray(model(X)) == x).sum() for x in X.ravel()]
    np.testing.assert_array_equal(jax.grad(lambda x: model(x).sum())(X).ravel(), counts)


def test_a_body_that_is_no_simple_reduction_is_refused():
    with pytest.raises(onnx2jax.Onnx2JaxError, match=r"combines values by \['SUB'\]"):
        onnx2jax.convert(packed(scatter("SUB")[0]))


@pytest.mark.parametrize(
    ("shape", "axis", "direction"), [((3, 13), 1, LESS), ((8, 2), 0, GREATER), ((1,), 0, LESS)]
)
def test_a_sort_is_stable_and_differentiable(shape, axis, direction):
    keys, values = np.round(normal(*shape)) + 0.5, normal(*shape, seed=1)
    model = onnx2jax.convert(packed(sort(keys, values, direction=direction, axis=axis)[0]))
    order = np.argsort(keys if direction == LESS else -keys, axis, kind="stable")
    want = [np.take_along_axis(x, order, axis) for x in (keys, values)]
    for call in (model, jax.jit(model)):
        assert_close(call(keys, values), want)
    assert_close(jax.grad(lambda v: (model(keys, v)[1] * want[1]).sum())(values), [values])


def test_the_total_order_places_zeros_and_nan():
    x = np.float32([np.nan, 0.0, -np.inf, -0.0, 1, -2])
    got = onnx2jax.convert(packed(sort(x, direction=LESS, axis=0)[0]))(x)
    assert np.asarray(got).tobytes() == x[[2, 5, 3, 1, 4, 0]].tobytes()


def composite():
    """A composite that hands its decomposition a matrix with scales by block."""
    w = by_block("int4", 8, 64)
    inner, (x,) = dense(w)
    graph, options = inner.subgraphs[0], schema.StableHLOCompositeOptionsT("odml.dense", 1, [])
    graph.inputs.append(index := graph.operators[0].inputs[1])
    graph.tensors[index].buffer = 0
    outer, _ = one_operator("STABLEHLO_COMPOSITE", [Fed(x), w], [normal(3, 8)], options)
    return calling(outer, inner), [x]


def test_a_composite_takes_a_packed_matrix():
    (file, args), plain = composite(), dense(by_block("int4", 8, 64))[0]
    want = assert_matches(packed(plain), *args)(*args)
    assert_close(onnx2jax.convert(packed(file))(*args), [np.asarray(want)])
