from functools import partial

import jax
import ml_dtypes
import numpy as np
import pytest

import onnx2jax
from tests.helpers.onnx_cases import Case, assert_case_gradients, assert_cases, run_case
from tests.helpers.onnx_models import assert_close, assert_matches, normal, parse

case = partial(Case, domain="com.microsoft")
CASES = [
    case("CDist", [normal(5, 3), normal(4, 3)], {}),
    case("CDist", [normal(5, 3), normal(4, 3)], {"metric": "euclidean"}),
    case("Inverse", [normal(2, 3, 3) + 3 * np.eye(3, dtype="f")], {}),
    case("Trilu", [normal(2, 3, 4), np.array(1)], {"upper": 0}),
    case("GridSample", [normal(1, 2, 4, 5), normal(1, 3, 2, 2)], {"padding_mode": "border"}),
]


def hashed(x, **attributes):
    return case("MurmurHash3", [x], attributes)


def test_values():
    numbers = np.array([[0, 7, -1], [-(2**31), 2**31 - 1, 99]])
    hashes = [hashed(numbers.astype(t), seed=-5, positive=0) for t in ("i4", "u4", "i8", "f4")]
    assert_cases([*CASES, *hashes, hashed(abs(numbers).astype("u8"))])


@pytest.mark.long
def test_gradients(x64):
    assert_case_gradients(CASES)


def test_the_distance_between_equal_points_is_zero_and_has_a_slope():
    points = normal(4, 3) + 1000
    model = onnx2jax.convert(case("CDist", [points, points], {"metric": "euclidean"}).model(21)[0])
    total, slope = jax.value_and_grad(lambda x: model(x, points).trace())(points)
    assert total == 0 and not slope.any()


def test_the_gradient_of_distances_keeps_no_differences():
    a, b = normal(100, 64), normal(200, 64)
    model = onnx2jax.convert(case("CDist", [a, b], {"metric": "euclidean"}).model(21)[0])
    program = jax.jit(jax.grad(lambda a, b: model(a, b).sum())).lower(a, b).compile()
    assert program.memory_analysis().temp_size_in_bytes < len(b) * a.nbytes / 4


def test_hashes_of_strings():
    texts = np.array([["", "a", "ab", "abc"], ["abcd", "abcde", "b", "größer als 8"]], object)
    assert_matches(*hashed(texts, seed=3).model(21), jit=False)


def test_hashes_of_wide_values(x64):
    assert_cases([hashed(np.array([2**40, -3])), hashed(np.array([0.1, -2.0]))])


def test_a_hash_goes_by_the_type_in_the_file():
    text = "g (int32[2] x) => (y) { wide = Cast<to = %d>(x)  y = com.microsoft.MurmurHash3(wide) }"
    for code in (7, 11):
        assert_matches(parse(text % code), {"x": np.int32([4, -4])})


def test_products_with_small_floats():
    """onnxruntime has no kernel for them on a CPU, so NumPy follows their definition."""
    narrow, x, bias = ml_dtypes.float8_e4m3fn, normal(2, 3, 32), normal(5)
    w, scales = normal(5, 32).astype(narrow), abs(normal(5, 2)).astype(narrow)
    spread, how = scales.astype("f").repeat(16, 1), {"block_size": 16}
    inputs = [x, w, scales.astype("f"), np.float32(0.25), bias]
    got = run_case(case("MatMulBlockQuantizedFp8Weight", inputs, how, fixed=(1, 2, 3)))
    assert_close(got, (4 * x).astype(narrow).astype("f") / 4 @ (w.astype("f") * spread).T + bias)

    codes = np.random.default_rng(0).integers(0, 16, (5, 32), np.uint8)
    inputs = [x, codes[:, ::2] + 16 * codes[:, 1::2], scales.view("u1"), np.float32(0.5)]
    values = codes.view(ml_dtypes.float4_e2m1fn).astype("f")
    assert_close(
        run_case(case("MatMulBlockQuantizedFp4Weight", inputs, how)), x @ (values * spread / 2).T
    )
