"""Arithmetic and casts: static and traced operands agree."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from onnx import TensorProto, helper

import onnx2jax
from tests.helpers.onnx_models import assert_close, assert_matches, normal, parse, single_node
from tests.helpers.random_nodes import assert_nodes_match

A, B = np.array([[-7], [-6], [0], [7]]), np.array([-3, -1, 2, 5])
INT64 = np.iinfo(np.int64)


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float16, np.float32])
def test_binary_operators(dtype):
    operands = [A.astype(dtype), B.astype(dtype)]
    ops = ["Add", "Sub", "Mul", "Div", "Min", "Max", "Equal", "Less", "GreaterOrEqual"]
    nodes = [(op, operands, {}) for op in ops] + [("Mod", operands, {"fmod": 1})]
    nodes += [("Mod", operands, {})] if np.dtype(dtype).kind == "i" else []
    assert_nodes_match(nodes, 21, tolerance=1e-3 if dtype == np.float16 else 1e-6)


def test_a_power_has_the_type_of_its_base():
    types = [np.int32, np.int64, np.float32]
    nodes = [
        ("Pow", [np.array([[-2], [-1], [1], [3]], base), np.array(exponents, exponent)], {})
        for base, exponent in itertools.product(types, types)
        for exponents in ([-3, -2, 0, 3], 2, [[[1]]])
    ]
    assert_nodes_match(nodes, 21)


def test_shifts_beyond_the_width():
    x, amounts = np.int8([[-5], [5]]), np.int8([-1, 1, 7, 8, 100])
    want = {
        "LEFT": [[0, -10, -128, 0, 0], [0, 10, -128, 0, 0]],
        "RIGHT": [[-1, -3, -1, -1, -1], [0, 2, 0, 0, 0]],
    }
    nodes = [("BitShift", [x, amounts], {"direction": direction}) for direction in want]
    assert_nodes_match(nodes, 28, lambda *node: np.int8(want[node[2]["direction"]]))


def test_division_by_a_constant_is_exact():
    whole = np.arange(1, 2000, dtype=np.float32)
    text = "g (float[n] x) => (float[n] y) <float c = {41}> { q = Div(x, c) y = Floor(q) }"
    model = onnx2jax.convert(parse(text))
    np.testing.assert_array_equal(model(41 * whole), whole)
    assert_close(jax.grad(lambda x: (x * model(x)).sum())(np.float32([82])), np.float32([2]))


def test_attention_and_its_gradient_have_no_large_float64_on_a_gpu_and_none_on_a_tpu():
    text = """g (float[2, 3, 16, 8] x) => (y) <float root = {2.83}> {
        keys = Transpose<perm = [0, 1, 3, 2]>(x)  products = MatMul(x, keys)
        scores = Div(products, root)  weights = Softmax(scores)  y = MatMul(weights, x) }"""
    model, x = onnx2jax.convert(parse(text)), normal(2, 3, 16, 8)
    with jax.enable_x64(True):
        traced = jax.jit(jax.value_and_grad(lambda x: model(x).sum())).trace(x)
        cuda, tpu = (traced.lower(lowering_platforms=(p,)).as_text() for p in ("cuda", "tpu"))
    assert "16x16xf64" not in cuda and "xf64" not in tpu


def test_broadcasting_along_an_axis_before_opset_7():
    a, b = normal(2, 3, 3), normal(3)
    assert_matches(*single_node("Sub", [a, b], opset=6, broadcast=1, axis=1), want=[a - b[:, None]])
    assert_matches(*single_node("Div", [a, b], opset=6, broadcast=1), want=[a / b])


def test_clip_takes_attributes_before_opset_11_and_lets_the_upper_bound_win():
    x = np.float32([-np.inf, -1, 2, np.inf])
    assert_nodes_match([("Clip", [x], {"min": 0.0}), ("Clip", [x], {})], 9)
    assert_nodes_match([("Clip", [x, np.float32(3), np.float32(1)], {})], 13)


@pytest.mark.parametrize("node", ["Clip(x, low, high)", "Min(x, high)", "Max(low, x)"])
def test_bounds_that_bound_nothing_need_no_x64(node):
    bounds = {"low": np.array(INT64.min), "high": np.array(INT64.max)}
    model = onnx2jax.convert(parse(f"g (int64[2] x) => (int64[2] y) {{ y = {node} }}", **bounds))
    with jax.enable_x64(False):
        assert jax.jit(model)(np.int32([-5, 5])).tolist() == [-5, 5]


@pytest.mark.parametrize("node", ["Clip(x, huge)", "Max(x, huge)", "Add(x, huge)"])
def test_a_huge_value_that_would_reach_the_result_names_x64(node):
    text = f"g (int64[2] x) => (int64[2] y) {{ y = {node} }}"
    with jax.enable_x64(False), pytest.raises(onnx2jax.Onnx2JaxError, match="x64"):
        onnx2jax.convert(parse(text, huge=np.array(2**40)))(np.int32([-5, 5]))


def test_casts_between_the_common_types(x64):
    types = [bool, np.int8, np.uint8, np.int32, np.int64, np.float16, np.float32, np.float64]
    x = np.array([0, 0.4, 1, 2.9, 100])
    codes = [helper.np_dtype_to_tensor_dtype(np.dtype(dtype)) for dtype in types]
    nodes = [("Cast", [x.astype(dtype)], {"to": to}) for dtype in types for to in codes]
    assert_nodes_match([*nodes, ("Cast", [np.int32([200, -200])], {"to": TensorProto.INT8})], 21)


def test_casts_from_and_to_strings(x64):
    def cast(x, to):
        model, feeds = single_node("Cast", [x], to=to)
        return onnx2jax.convert(model)(feeds).tolist()

    texts = ["0.1", "-INF", "NaN", "3"]
    assert cast(np.float32([0.1, -np.inf, np.nan, 3]), TensorProto.STRING) == texts
    assert cast(np.array(["1E2", "+inf"], object), TensorProto.FLOAT) == [100, np.inf]
    assert cast(np.array([str(INT64.max), "100.5"], object), TensorProto.INT64) == [INT64.max, 100]
    assert cast(np.array([INT64.min]), TensorProto.STRING) == [str(INT64.min)]
    with pytest.raises(onnx2jax.Onnx2JaxError, match="'one'"):
        cast(np.array(["one"], object), TensorProto.INT32)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("attributes", "codes"),
    [
        ({"round_mode": "up"}, [0, 0, 1, 127, 128, 128, 254, 255]),
        ({"round_mode": "down"}, [0, 0, 0, 127, 127, 127, 254, 255]),
        ({"round_mode": "nearest", "saturate": 0}, [255, 0, 0, 127, 127, 128, 255, 255]),
    ],
)
def test_rounding_to_a_power_of_two(attributes, codes, dtype, x64):
    x = np.array([0, 2.0**-127, 1.25 * 2.0**-127, 1, 1.25, 1.5, np.inf, np.nan], dtype)
    model, feeds = single_node("Cast", [x], opset=24, to=TensorProto.FLOAT8E8M0, **attributes)
    got = onnx2jax.convert(model)(feeds)
    assert (got.dtype, np.asarray(got).view(np.uint8).tolist()) == (jnp.float8_e8m0fnu, codes)


def test_a_cast_to_six_bits_is_refused():
    proto, feeds = single_node("Cast", [np.float32([1])], opset=29, to=TensorProto.FLOAT6E2M3)
    with pytest.raises(onnx2jax.Onnx2JaxError, match="float6_e2m3fn is not supported"):
        onnx2jax.convert(proto)(feeds)
