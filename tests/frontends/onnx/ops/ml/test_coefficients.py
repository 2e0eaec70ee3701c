"""The coefficients of scikit-learn's models are params, and the advice that such models get."""

import ast
import pickle
import re
import warnings

import jax
import numpy as np
import pytest
from sklearn import linear_model, svm
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from onnx2jax import Onnx2JaxError, convert
from onnx2jax.tools.inspection import inspect
from tests.helpers.extras import import_or_skip
from tests.helpers.onnx_models import assert_close, normal, parse, run_onnxruntime, small_network

X = normal(30, 4)
CLASSES = X[:, :3].argmax(1)


def exported(estimator, y, **options):
    with warnings.catch_warnings(action="ignore"):
        pipeline = make_pipeline(StandardScaler(), estimator).fit(X, y)
        return pipeline, import_or_skip("skl2onnx").to_onnx(pipeline, X[:1], **options)


@pytest.mark.parametrize(
    "estimator",
    [linear_model.Ridge(), linear_model.LogisticRegression(), svm.SVR(), svm.SVC(probability=True)],
    ids=lambda estimator: type(estimator).__name__,
)
def test_tuned_coefficients_are_saved(estimator, tmp_path):
    is_classifier = hasattr(estimator, "predict_proba")
    _, source = exported(estimator, CLASSES, options={"zipmap": False} if is_classifier else None)
    model = convert(source)

    def scores(params):
        return jax.tree.leaves(model.apply(params, X))[-1]

    slopes = jax.jit(jax.grad(lambda p: (scores(p) ** 2).mean()))(model.params)
    assert len(slopes) >= 4 and all(slope.any() for slope in slopes.values())
    tuned = model.with_params({name: x - slopes[name] / 8 for name, x in model.params.items()})
    pickle.loads(pickle.dumps(tuned)).save(tmp_path / "m.onnx")
    assert_close(tuned(X), run_onnxruntime(tmp_path / "m.onnx", {"X": X}), 1e-4)
    assert abs(scores(tuned.params) - scores(model.params)).max() > 1e-3


def test_names_and_values():
    (scaler, ridge), source = exported(linear_model.Ridge(), X[:, 0])
    want = {"Scaler.offset": scaler.mean_, "Scaler.scale": 1 / scaler.scale_}
    want |= {"LinearRegressor.coefficients": ridge.coef_}
    want |= {"LinearRegressor.intercepts": [ridge.intercept_]}
    assert convert(source).params.keys() == want.keys()
    assert_close(convert(source).params, {name: np.float32(x) for name, x in want.items()})
    rules = {
        ("ai.onnx.ml", "Scaler"): lambda x, offset, scale: (x - np.array(offset)) * np.array(scale)
    }
    assert_close(convert(source, rules=rules)(X), convert(source)(X))


def test_a_function_that_gets_its_coefficients_from_the_caller(tmp_path):
    model = convert(
        parse("""g (float[n, 2] x) => (y) { y = local.f<by = [2.0, 3.0]>(x) }
        <domain: "local", opset_import: ["ai.onnx.ml" : 3]>
        f <by> (a) => (b) { b = ai.onnx.ml.Scaler<offset = [1.0], scale: floats = @by>(a) }""")
    )
    model.save(tmp_path / "m.onnx")
    assert_close(convert(tmp_path / "m.onnx")(X[:, :2]), (X[:, :2] - 1) * np.float32([2, 3]))


@pytest.mark.parametrize("labels", [CLASSES, np.array(list("abc"))[CLASSES]], ids=["int", "text"])
def test_a_zip_map_tells_how_to_reach_the_probabilities(labels):
    pipeline, source = exported(linear_model.LogisticRegression(), labels)
    with pytest.raises(Onnx2JaxError) as caught:
        jax.jit(convert(source))(X)
    assert inspect(source, {})["jit"] == {"fits": False, "why": str(caught.value)}
    outputs = ast.literal_eval(re.search(r"outputs=(\[.*?\])", str(caught.value))[1])
    got = jax.jit(convert(source, outputs=outputs))(X)
    assert_close(got[-1], np.float32(pipeline.predict_proba(X)))


def test_doubles_for_a_float32_model_get_advice_under_x64():
    x = np.ones((2, 3))
    with warnings.catch_warnings(action="error"):
        convert(small_network())(x)
        with jax.enable_x64(True):
            convert(small_network())(np.float32(x))
            for dtype in ("float32", "float64"):
                convert(small_network(), dtype=dtype)(x)
    for transform in (lambda model: model, jax.jit):
        with jax.enable_x64(True), pytest.warns(UserWarning, match="'x'.*dtype=\"float64\""):
            transform(convert(small_network()))(x)
