"""The linear models and support vector machines of ai.onnx.ml, and what all its models share.

Classifiers see integer labels only: `host_steps` turns string labels into a node of their own.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from onnx2jax.frontends.onnx.choices import chosen
from onnx2jax.frontends.onnx.domains import ml
from onnx2jax.graph.static import to_device
from onnx2jax.numerics.classical import svm

Floats = Sequence[float]

Learnt = Array | Floats | None
"""One of the attributes in `tensors.COEFFICIENTS`, which usually arrives as a flat weight."""


def as_rows(x: Array) -> Array:
    if x.ndim not in (1, 2):
        raise ValueError("the input must be one row of features, or a matrix of rows")
    return jnp.atleast_2d(x)


def _softmax_zero(scores: Array) -> Array:
    """A softmax over the scores that are not zero. The others stay zero."""
    return jax.nn.softmax(scores, where=~(jnp.abs(scores) <= 1e-7))


# In the order in which TreeEnsemble numbers them.
TRANSFORMS: Mapping[str, Callable[[Array], Array]] = {
    "NONE": lambda scores: scores,
    "SOFTMAX": jax.nn.softmax,
    "LOGISTIC": jax.nn.sigmoid,
    "SOFTMAX_ZERO": _softmax_zero,
    "PROBIT": jax.scipy.special.ndtri,
}


def transformed(scores: Array, post_transform: str) -> Array:
    return chosen("post_transform", post_transform, TRANSFORMS)(scores)


def two_sided(score: Array, post_transform: str, is_probability: bool) -> Array:
    """The scores of both classes, from a column with the second class's score."""
    complement = post_transform == "PROBIT" or (is_probability and post_transform == "NONE")
    return transformed(jnp.hstack([1 - score if complement else -score, score]), post_transform)


def labelled(index: Array, labels: Sequence[int]) -> Array:
    if not labels:
        raise ValueError("it has no class labels")
    return to_device(np.array(labels, np.int64))[index.astype(np.int32)]


def flat(values: Learnt) -> Array:
    return jnp.asarray(() if values is None else values, np.float32).ravel()


def _matrix(attribute: str, values: Any, rows: int, columns: int) -> Any:
    if len(values) != rows * columns:
        raise ValueError(f"{attribute} has {len(values)} values, but needs {rows} x {columns}")
    values = values if isinstance(values, jax.Array) else np.array(values, np.float32)
    return values.reshape(rows, columns)


def _dots(x: Array, rows: Array | np.ndarray) -> Array:
    """`x @ rows.T` with all digits, since kernels and unscaled features make terms that cancel."""
    return jnp.matmul(x, rows.T, precision="highest")


def _affine(x: Array, coefficients: Array, intercepts: Array, count: int) -> Array:
    x = as_rows(x).astype(np.float32)
    y = _dots(x, _matrix("coefficients", coefficients, count, x.shape[1]))
    return y + _matrix("intercepts", intercepts, 1, count) if len(intercepts) else y


@ml("LinearRegressor")
def linear_regressor(
    x: Array,
    coefficients: Learnt,
    intercepts: Learnt = None,
    *,
    post_transform: str = "NONE",
    targets: int = 1,
) -> Array:
    return transformed(_affine(x, flat(coefficients), flat(intercepts), targets), post_transform)


@ml("LinearClassifier")
def linear_classifier(
    x: Array,
    coefficients: Learnt,
    intercepts: Learnt = None,
    *,
    classlabels_ints: Sequence[int] = (),
    multi_class: int = 0,  # It tells how the model was fitted, and changes nothing here.
    post_transform: str = "NONE",
) -> tuple[Array, Array]:
    coefficients, intercepts = flat(coefficients), flat(intercepts)
    count = len(intercepts) or len(coefficients) // max(as_rows(x).shape[1], 1)
    scores = _affine(x, coefficients, intercepts, count)
    if count == 1 and len(classlabels_ints) == 2:
        return labelled(scores[:, 0] > 0, classlabels_ints), two_sided(scores, post_transform, True)
    if count != len(classlabels_ints):
        raise ValueError(f"it has {count} scores but {len(classlabels_ints)} class labels")
    return labelled(scores.argmax(1), classlabels_ints), transformed(scores, post_transform)


def _kernel(x: Array, vectors: Floats, count: int, kernel_type: str, params: Floats) -> Array:
    """The kernel between each row of `x` and each support vector."""
    x = as_rows(x).astype(np.float32)
    support = _matrix("support_vectors", vectors, count, x.shape[1])
    gamma, offset, degree = _matrix("kernel_params", params or [0, 0, 0], 1, 3)[0].tolist()
    power = int(degree) if degree.is_integer() else degree
    kernels = {
        "LINEAR": lambda: _dots(x, support),
        "POLY": lambda: (gamma * _dots(x, support) + offset) ** power,
        "RBF": lambda: svm.radial_kernel(x, support, gamma),
        "SIGMOID": lambda: jnp.tanh(gamma * _dots(x, support) + offset),
    }
    return chosen("kernel_type", kernel_type, kernels)()


@ml("SVMRegressor")
def svm_regressor(
    x: Array,
    coefficients: Learnt,
    rho: Learnt,
    *,
    kernel_params: Floats = (),
    kernel_type: str = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
    support_vectors: Floats = (),
) -> Array:
    if n_supports:
        x = _kernel(x, support_vectors, n_supports, kernel_type, kernel_params)
    y = _affine(x, flat(coefficients), flat(rho)[:1], 1)
    return jnp.where(y > 0, 1, -1).astype(y.dtype) if one_class else transformed(y, post_transform)


@ml("SVMClassifier")
def svm_classifier(
    x: Array,
    coefficients: Learnt,
    rho: Learnt,
    prob_a: Learnt = None,
    prob_b: Learnt = None,
    *,
    classlabels_ints: Sequence[int] = (),
    kernel_params: Floats = (),
    kernel_type: str = "LINEAR",
    post_transform: str = "NONE",
    support_vectors: Floats = (),
    vectors_per_class: Sequence[int] = (),
) -> tuple[Array, Array]:
    coefficients, rho, prob_a, prob_b = map(flat, (coefficients, rho, prob_a, prob_b))
    classes, count = len(classlabels_ints), sum(vectors_per_class)
    if not count:
        scores = _affine(x, coefficients, jnp.tile(rho[:1], classes), classes)
        return labelled(scores.argmax(1), classlabels_ints), transformed(scores, post_transform)
    if len(vectors_per_class) != classes or classes < 2 or min(vectors_per_class) < 0:
        raise ValueError("vectors_per_class needs a count for each of two or more class labels")

    # Each pair of classes holds a contest, which the first wins with a positive margin.
    pairs = classes * (classes - 1) // 2
    offsets = _matrix("rho", rho, 1, pairs)
    first, second = np.triu_indices(classes, 1)
    kernel = _kernel(x, support_vectors, count, kernel_type, kernel_params)
    weights = _matrix("coefficients", coefficients, classes - 1, count)
    ends = np.cumsum(vectors_per_class)[:-1]
    by_class = zip(jnp.split(kernel, ends, 1), jnp.split(weights, ends, 1), strict=True)
    sums = jnp.stack([_dots(k, w) for k, w in by_class], 1)
    margins = sums[:, first, second - 1] + sums[:, second, first] + offsets

    def table(of_first: Array) -> Array:
        """Each class's result against each other one, with the samples last."""
        empty = jnp.zeros((classes, classes, of_first.shape[0]), np.float32)
        return empty.at[first, second].set(of_first.T).at[second, first].set(1 - of_first.T)

    votes = table((margins > 0).astype(np.float32)).sum(1)
    labels = labelled(votes.argmax(0), classlabels_ints)
    if len(prob_a):
        logits = margins * _matrix("prob_a", prob_a, 1, pairs) + _matrix("prob_b", prob_b, 1, pairs)
        wins = jnp.clip(jax.nn.sigmoid(-logits), 1e-7, 1 - 1e-7)
        return labels, transformed(svm.couple(table(wins)), post_transform)
    if classes == 2:
        return labels, two_sided(margins, post_transform, False)
    return labels, transformed(margins, post_transform)
