import jax
import numpy as np
import pytest
from scipy import special

import onnx2jax
from tests.helpers.ml_models import assert_all_match, side_by_side
from tests.helpers.onnx_models import assert_close, assert_matches, normal, run_onnxruntime
from tests.helpers.precisions import product_precisions

TRANSFORMS = ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"]
KERNELS = ["LINEAR", "POLY", "RBF", "SIGMOID"]


def floats(count, seed=0):
    return normal(count, seed=seed).tolist()


def linear(scores, labels, **attributes):
    weights = {"coefficients": floats(4 * scores), "intercepts": floats(scores)}
    kind = "strings" if isinstance(labels[0], str) else "ints"
    return "LinearClassifier", {**weights, f"classlabels_{kind}": labels, **attributes}


def svc(classes, kernel="RBF", probabilities=False, **attributes):
    counts, pairs = [2, 3, 1, 2][:classes], classes * (classes - 1) // 2
    if probabilities:
        attributes |= {"prob_a": floats(pairs, 1), "prob_b": floats(pairs, 2)}
    return "SVMClassifier", {
        "classlabels_ints": [9, 5, 7, 3][:classes],
        "coefficients": floats((classes - 1) * sum(counts)),
        "kernel_params": [0.3, 0.5, 3.0],
        "kernel_type": kernel,
        "rho": [0.2 * r for r in floats(pairs)],
        "support_vectors": floats(4 * sum(counts)),
        "vectors_per_class": counts,
        **attributes,
    }


def test_linear_models():
    regressor = {"coefficients": floats(12), "targets": 3}
    cases = [linear(3, [4, 8, 6], post_transform=t) for t in TRANSFORMS]
    cases += [linear(1, [4, 8], post_transform=t) for t in TRANSFORMS[:2]]
    cases += [("LinearRegressor", regressor | {"post_transform": t}) for t in TRANSFORMS]
    cases += [("LinearRegressor", regressor | {"intercepts": floats(3)})]
    x = normal(20, 4)
    assert_all_match(x, cases)
    assert_all_match(np.array([1, -2, 0, 3]), cases[:1], jit=False)


def test_a_transform_applies_to_a_single_target():
    # onnxruntime skips the first and approximates the second.
    x = np.array([[0.1], [0.7]], np.float32)
    cases = [
        ("LinearRegressor", {"coefficients": [1.0], "post_transform": t})
        for t in ("LOGISTIC", "PROBIT")
    ]
    assert_all_match(x, cases, want=[special.expit(x), special.ndtri(x)], jit=False)


def test_softmax_zero_leaves_zeros_out():
    identity = {"coefficients": np.eye(3).ravel(), "targets": 3, "post_transform": "SOFTMAX_ZERO"}
    x = np.array([[0, 1, 2], [-1, 0, 0]], np.float32)
    assert_all_match(x, [("LinearRegressor", identity)], jit=False)


def test_support_vector_machines():
    regressor = {"kernel_params": [0.3, 0.5, 2.0], "rho": [0.1]}
    supported = regressor | {
        "coefficients": floats(5),
        "support_vectors": floats(20),
        "n_supports": 5,
    }
    cases = [svc(3, kernel) for kernel in KERNELS]
    cases += [svc(2), svc(2, post_transform="LOGISTIC"), svc(4, post_transform="SOFTMAX")]
    cases += [svc(2, probabilities=True), svc(4, probabilities=True)]
    cases += [("SVMRegressor", supported | {"kernel_type": kernel}) for kernel in KERNELS]
    cases += [
        ("SVMRegressor", supported | {"kernel_type": "RBF", "one_class": 1}),
        ("SVMRegressor", regressor | {"coefficients": floats(4)}),
        ("SVMClassifier", regressor | {"coefficients": floats(12), "classlabels_ints": [3, 1, 2]}),
    ]
    assert_all_match(normal(30, 4), cases, jit=False)


@pytest.mark.parametrize("case", [linear(3, [4, 8, 6]), *(svc(3, kernel) for kernel in KERNELS)])
def test_products_ask_for_the_highest_precision(case):
    model = onnx2jax.convert(side_by_side(x := normal(5, 4), [case]), outputs=["z0"])
    assert set(product_precisions(jax.value_and_grad(lambda x: model(x).sum()), x)) == {True}


def test_a_narrow_kernel_on_unscaled_features_keeps_its_digits():
    vectors = 1000 * normal(6, 4)
    attributes = {"kernel_type": "RBF", "kernel_params": [0.5, 0.0, 0.0], "rho": [0.0]}
    attributes |= {"support_vectors": vectors.ravel(), "n_supports": 6, "coefficients": floats(6)}
    assert_all_match(vectors + normal(6, 4, seed=1), [("SVMRegressor", attributes)], jit=False)


def test_probabilities_of_an_svm_under_vmap_and_grad():
    proto = side_by_side(x := normal(6, 4), [svc(3, probabilities=True)])
    model = onnx2jax.convert(proto, outputs=["z0"])
    assert_close(jax.vmap(model)(x)[:, 0], run_onnxruntime(proto, {"x": x})[1])
    ends = [run_onnxruntime(proto, {"x": x + step})[1][:, 0] for step in np.float32([1e-3, -1e-3])]
    slopes = jax.jit(jax.grad(lambda x: model(x)[:, 0].sum()))(x).sum(1)
    assert_close(slopes, (ends[0] - ends[1]) / 2e-3, 2e-4)


def test_string_labels_leave_the_scores_in_jax():
    x, case = normal(5, 4), linear(3, ["ant", "bee", "cat"])
    proto = side_by_side(x, [case])
    model = assert_matches(proto, {"x": x}, jit=False)
    slope = jax.grad(lambda x: model(x)[1][:, 0].sum())(x)
    assert_close(slope, np.tile(np.float32(case[1]["coefficients"][:4]), (5, 1)))
    assert_close(jax.jit(onnx2jax.convert(proto, outputs=["z0"]))(x), model(x)[1])
    with pytest.raises(onnx2jax.Onnx2JaxError, match=r"LinearClassifier.*strings.*outputs="):
        jax.jit(lambda x: model(x)[1])(x)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (linear(3, [1, 2, 3], post_transform="SOFT"), "post_transform must be one of"),
        (linear(3, [1, 2]), "3 scores but 2 class labels"),
        (linear(2, [1, 2**40]), "x64"),
        (svc(3, kernel="CUBIC"), "kernel_type must be one of"),
        (svc(3, rho=[0.0]), "rho has 1 values"),
        (svc(3, vectors_per_class=[3, 3]), "vectors_per_class"),
    ],
)
def test_bad_models_are_refused(case, message):
    x = normal(2, 4)
    with pytest.raises(onnx2jax.Onnx2JaxError, match=message):
        onnx2jax.convert(side_by_side(x, [case]))(x)
