import jax
import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import onnx2jax
from tests.helpers.ml_models import assert_all_match, side_by_side, texts
from tests.helpers.onnx_models import (
    assert_close,
    assert_matches,
    normal,
    run_onnxruntime,
    single_node,
)

NORMALIZERS = [("Normalizer", {"norm": norm}) for norm in ("MAX", "L1", "L2")]


def test_numeric_features():
    x = np.vstack([normal(4, 3), np.zeros((1, 3), np.float32)])
    cases = [
        *NORMALIZERS,
        ("Scaler", {"offset": [1.0, 2.0, 3.0], "scale": [0.5, 2.0, -1.0]}),
        ("Scaler", {"offset": [1.0], "scale": [3.0]}),
        ("Binarizer", {"threshold": 0.25}),
        ("Imputer", {"imputed_value_floats": [7.0, 8.0, 9.0], "replaced_value_float": 0.0}),
        ("FeatureVectorizer", {"inputdimensions": [2]}),
        ("FeatureVectorizer", {"inputdimensions": [5]}),
        ("OneHotEncoder", {"cats_int64s": [1, -1, 0]}),
    ]
    model = assert_all_match(x, cases)
    assert np.isfinite(jax.grad(lambda x: sum(y.sum() for y in model(x)))(x)).all()


def test_missing_values():
    x = np.array([[np.nan, 1.5], [-0.0, np.nan]], np.float32)
    imputer = {"imputed_value_floats": [7.0, 8.0], "replaced_value_float": np.nan}
    keys = [np.nan, *np.arange(-9, 9, 0.5).tolist()]
    cases = [("Imputer", imputer)] + [
        ("LabelEncoder", {"keys_floats": keys[:n], "values_int64s": range(n)}) for n in (2, 37)
    ]
    assert_all_match(x, cases, opset=4)


def test_encoders_between_numbers_need_no_host():
    x, keys = np.arange(-30, 30).reshape(20, 3), [2**32 + 1, *range(40, -40, -3)]
    short = {"values_tensor": np.arange(28, dtype=np.int16), "default_tensor": np.int16([9])}
    cases = [
        ("LabelEncoder", {"keys_int64s": keys, "values_floats": normal(28), "default_float": 4.0}),
        ("LabelEncoder", {"keys_int64s": keys[:3], "values_int64s": [1, 2, 3]}),
        ("OneHotEncoder", {"cats_int64s": keys}),
        ("Imputer", {"imputed_value_int64s": [5], "replaced_value_int64": -1}),
        ("Scaler", {"offset": [0.5], "scale": [2.0]}),
    ]
    proto = side_by_side(x, cases, opset=4)
    model, want = onnx2jax.convert(proto), run_onnxruntime(proto, {"x": x})
    assert_close(model(x), want)
    with jax.enable_x64(True):  # A key is beyond 32 bits, so jit must not narrow the input.
        assert_close(jax.jit(model)(x), want)
    tensors = {name: numpy_helper.from_array(value) for name, value in short.items()}
    words = {"keys_strings": list(map(str, keys)), **tensors}
    assert_all_match(texts("40", "37", "x"), [("LabelEncoder", words)], opset=4, jit=False)


def test_a_repeated_key_takes_its_last_value():
    cases = [("LabelEncoder", {"keys_int64s": [1] * n, "values_int64s": range(n)}) for n in (2, 40)]
    assert_all_match(np.array([1]), cases, opset=4, want=[np.array([1]), np.array([39])], jit=False)


@pytest.mark.parametrize("x", [texts(["b", "?"], ["é", "b"]), np.array([[7, 0], [1, 5]])])
def test_encoders_with_strings(x):
    mapper = ("CategoryMapper", {"cats_strings": ["é", "b"], "cats_int64s": [5, 7]})
    classes = ("LabelEncoder", {"classes_strings": ["b", "é"], "default_string": "none"})
    assert_all_match(x, [mapper, classes], opset=1, jit=False)
    keys = {"keys_strings": ["b", "é"]} if x.dtype == object else {"keys_int64s": [7, 1]}
    cases = [("LabelEncoder", keys | {"values_strings": ["x", "y"]})]
    if x.dtype == object:
        cases += [("LabelEncoder", keys | {"values_floats": [0.5, 2.0]})]
        cases += [("OneHotEncoder", {"cats_strings": ["é", "b", "c"]})]
    assert_all_match(x, cases, jit=False)


def test_an_unknown_text_that_must_not_pass():
    x, strict = texts("a", "z"), {"cats_strings": ["a"], "zeros": 0}
    with pytest.raises(onnx2jax.Onnx2JaxError, match="'z' is none of its categories"):
        onnx2jax.convert(side_by_side(x, [("OneHotEncoder", strict)]))(x)


@pytest.mark.parametrize("x", [normal(4), normal(2, 3, 4), texts("a", "b", "c", "d")])
def test_array_feature_extractor(x):
    inputs = [x, np.array([[3], [0]])]
    proto, feeds = single_node("ArrayFeatureExtractor", inputs, domain="ai.onnx.ml", opset=1)
    assert_matches(proto, feeds, jit=False)


def test_zip_map_gives_floats_and_keeps_gradients():
    x = normal(3, 2)
    cases = [
        ("ZipMap", {"classlabels_strings": ["a", "b"]}),
        ("ZipMap", {"classlabels_int64s": [4, 2]}),
    ]
    model = onnx2jax.convert(proto := side_by_side(x, cases))
    assert list(model(x)) == run_onnxruntime(proto, {"x": x})
    assert_close(jax.grad(lambda x: model(x)[0][1]["b"])(x), np.float32([[0, 0], [0, 1], [0, 0]]))


def check_map(key, value, x, cases, want=None):
    """onnxruntime takes only maps of floats from Python, so the others need a `want`."""
    declared = helper.make_map_type_proto(key, helper.make_tensor_type_proto(value, None))
    assert_matches(side_by_side(declared, cases), {"x": x}, want=want, jit=False)


def test_dict_vectorizer():
    words = [("DictVectorizer", {"string_vocabulary": ["a", "x", "b"]})]
    numbers = [("DictVectorizer", {"int64_vocabulary": [3, 1]})]
    check_map(TensorProto.STRING, TensorProto.FLOAT, {"b": 1.5, "x": 2.0, "other": 3.0}, words)
    check_map(TensorProto.STRING, TensorProto.INT64, {"b": 4}, words, np.array([[0, 0, 4]]))
    check_map(TensorProto.INT64, TensorProto.STRING, {1: "one"}, numbers, texts(["", "one"]))


def test_cast_map():
    cases = [
        ("CastMap", {"cast_to": to, "map_form": form, "max_map": 5})
        for form in ("DENSE", "SPARSE")
        for to in ("TO_FLOAT", "TO_INT64", "TO_STRING")
    ]
    check_map(TensorProto.INT64, TensorProto.FLOAT, {3: 1.5, 0: -2.0}, cases)
    want = [np.float32([[-2, 1]]), np.array([[-2, 1]]), texts(["-2", "1"])]
    check_map(TensorProto.INT64, TensorProto.STRING, {3: "1", 0: "-2"}, cases[:3], want)
