"""Exports of scikit-learn, LightGBM and XGBoost, against onnxruntime."""

import jax
import numpy as np
import pytest
from sklearn import compose, ensemble, impute, linear_model, preprocessing, svm
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline

import onnx2jax
from tests.helpers.extras import import_or_skip
from tests.helpers.onnx_models import assert_close, normal, run_onnxruntime

X, UNSEEN = normal(200, 6), normal(50, 6, seed=1)
TARGET = X[:, 0] * X[:, 1] + np.sin(3 * X[:, 2]) + X[:, 3]
NAMES = np.array(["low", "middle", "high"])


def classes(count):
    return np.digitize(TARGET, [-0.5, 0.5][: count - 1])


def with_gaps(x):
    return np.where(np.random.default_rng(0).random(x.shape) < 0.1, np.float32(np.nan), x)


@pytest.fixture
def skl2onnx():
    return import_or_skip("skl2onnx")


def check(proto, *inputs):
    model = onnx2jax.convert(proto)
    feeds = {spec.name: x for spec, x in zip(model.inputs, inputs, strict=True)}
    for got, want in zip(model.run(feeds).values(), run_onnxruntime(proto, feeds), strict=True):
        if isinstance(want, list):
            assert got == [pytest.approx(scores, rel=1e-5, abs=1e-5) for scores in want]
        else:
            assert_close(got, want)
    return model


def test_a_pipeline_with_string_labels_and_zip_map(skl2onnx):
    pipeline = make_pipeline(
        impute.SimpleImputer(), preprocessing.StandardScaler(), linear_model.LogisticRegression()
    )
    proto = skl2onnx.to_onnx(pipeline.fit(with_gaps(X), NAMES[classes(3)]), X[:1])
    model = check(proto, x := with_gaps(UNSEEN))
    labels, maps = model(x)
    assert labels.tolist() == pipeline.predict(x).tolist()
    assert list(maps[0]) == pipeline.classes_.tolist()

    scores = onnx2jax.convert(proto, outputs=["probabilities"])
    assert_close(jax.jit(scores)(x), pipeline.predict_proba(x).astype(np.float32))
    ends = [pipeline.predict_proba(x.astype(float) + step)[:, 0] for step in (1e-4, -1e-4)]
    slopes = jax.grad(lambda x: scores(x)[:, 0].sum())(x)
    assert_close(slopes.sum(1), np.float32((ends[0] - ends[1]) / 2e-4))
    assert_close(jax.grad(lambda x: model(x)[1][0]["high"])(x)[0], slopes[0])


def test_columns_of_mixed_types(skl2onnx):
    rng = np.random.default_rng(0)
    colours, sizes = rng.choice(["red", "green", "blue"], (200, 1)), rng.integers(5, size=(200, 1))
    columns = compose.make_column_transformer(
        (preprocessing.OneHotEncoder(handle_unknown="ignore"), [0]),
        (preprocessing.OrdinalEncoder(), [0]),
        (preprocessing.OneHotEncoder(), [1]),
        (preprocessing.MinMaxScaler(), [2, 3]),
    )
    pipeline = make_pipeline(columns, ensemble.RandomForestClassifier(10, random_state=0))
    feeds = {"colour": colours.astype(object), "size": sizes, "x": X[:, :2]}
    pipeline.fit(np.hstack(list(feeds.values())), NAMES[classes(3)])
    kinds = skl2onnx.common.data_types
    types = [
        kinds.StringTensorType([None, 1]),
        kinds.Int64TensorType([None, 1]),
        kinds.FloatTensorType([None, 2]),
    ]
    proto = skl2onnx.to_onnx(
        pipeline, initial_types=list(zip(feeds, types, strict=True)), options={"zipmap": False}
    )
    check(proto, *feeds.values())


def test_a_text_pipeline(skl2onnx):
    rng = np.random.default_rng(0)
    words = ["Good", "bad", "film", "the", "plot,", "very", "not", "dull!", "fine", "café"]
    texts = np.array([" ".join(rng.choice(words, rng.integers(1, 9))) for _ in range(80)], object)
    vectorizer = TfidfVectorizer(ngram_range=(1, 2), stop_words=["the"])
    pipeline = make_pipeline(vectorizer, linear_model.LogisticRegression())
    pipeline.fit(texts[:60], ["liked" if "Good" in text else "disliked" for text in texts[:60]])
    options = {TfidfVectorizer: {"locale": "C.UTF-8"}, id(pipeline[-1]): {"zipmap": False}}
    proto = skl2onnx.to_onnx(
        pipeline,
        initial_types=[("text", skl2onnx.common.data_types.StringTensorType([None, 1]))],
        options=options,
    )
    model = check(proto, texts[60:, None])
    assert_close(model([["unheard of"]]), run_onnxruntime(proto, {"text": [["unheard of"]]}))


@pytest.mark.parametrize(
    ("estimator", "y"),
    [
        (ensemble.GradientBoostingClassifier(n_estimators=30, random_state=0), classes(3)),
        (ensemble.GradientBoostingClassifier(n_estimators=30, random_state=0), classes(2)),
        (ensemble.GradientBoostingRegressor(random_state=0), TARGET),
        (ensemble.RandomForestClassifier(20, random_state=0), classes(2)),
        (svm.SVC(), classes(3)),
        (svm.SVR(), TARGET),
    ],
    ids=lambda value: type(value).__name__,
)
def test_scikit_learn(skl2onnx, estimator, y):
    check(skl2onnx.to_onnx(estimator.fit(X, y), X[:1]), UNSEEN)


def booster_cases(classifier, regressor):
    x = with_gaps(X)
    return [
        classifier().fit(x, classes(2)),
        classifier().fit(x, classes(3)),
        regressor().fit(x, TARGET),
    ]


def check_boosters(convert, boosters, x):
    types = import_or_skip("onnxmltools.convert.common.data_types")
    for booster in boosters:
        check(convert(booster, initial_types=[("x", types.FloatTensorType([None, 6]))]), x)


@pytest.mark.long
def test_lightgbm():
    lightgbm, tools = import_or_skip("lightgbm"), import_or_skip("onnxmltools")
    options = {"n_estimators": 20, "min_child_samples": 5, "n_jobs": 1, "verbose": -1}
    boosters = booster_cases(
        lambda: lightgbm.LGBMClassifier(**options), lambda: lightgbm.LGBMRegressor(**options)
    )
    categorical = lightgbm.LGBMRegressor(**options, min_data_per_group=5, cat_smooth=1)
    boosters.append(categorical.fit(np.abs(4 * X).round(), TARGET, categorical_feature=[0, 2]))
    x = np.vstack([with_gaps(UNSEEN), np.abs(4 * UNSEEN).round()])
    check_boosters(tools.convert_lightgbm, boosters, x)


def test_xgboost():
    xgboost, tools = import_or_skip("xgboost"), import_or_skip("onnxmltools")
    options = {"n_estimators": 20, "n_jobs": 1}
    boosters = booster_cases(
        lambda: xgboost.XGBClassifier(**options), lambda: xgboost.XGBRegressor(**options)
    )
    check_boosters(tools.convert_xgboost, boosters, with_gaps(UNSEEN))
