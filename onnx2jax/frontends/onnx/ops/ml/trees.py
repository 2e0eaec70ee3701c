"""The tree ensembles of ai.onnx.ml: both of their encodings, read into one `Forest`."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from jax import Array

from onnx2jax.frontends.onnx.choices import chosen
from onnx2jax.frontends.onnx.domains import ml
from onnx2jax.frontends.onnx.ops.ml import models
from onnx2jax.frontends.onnx.ops.ml.models import TRANSFORMS, labelled, transformed, two_sided
from onnx2jax.graph.limits import MAX_HOST_ELEMENTS
from onnx2jax.numerics.classical.trees import EQUAL, GREATER, LESS, MISSING, Forest, predict

Attributes = Mapping[str, Any]

# Both tables are in the order in which TreeEnsemble numbers their entries.
_TESTS = {
    "BRANCH_LEQ": LESS | EQUAL,
    "BRANCH_LT": LESS,
    "BRANCH_GTE": GREATER | EQUAL,
    "BRANCH_GT": GREATER,
    "BRANCH_EQ": EQUAL,
    "BRANCH_NEQ": LESS | GREATER | MISSING,
    "BRANCH_MEMBER": EQUAL,
}
_AGGREGATES: Mapping[str, Literal["add", "min", "max"]] = {
    "AVERAGE": "add",
    "SUM": "add",
    "MIN": "min",
    "MAX": "max",
}


@ml("TreeEnsemble", since=5)
def tree_ensemble(
    x: Array, *, n_targets: int, aggregate_function: int = 1, post_transform: int = 0, **trees: Any
) -> Array:
    aggregate = _named("aggregate_function", aggregate_function, _AGGREGATES)
    scores = _scores(x, _read_indexed(trees, n_targets), n_targets, aggregate)
    return transformed(scores, _named("post_transform", post_transform, TRANSFORMS)).astype(x.dtype)


@ml("TreeEnsembleRegressor")
def tree_ensemble_regressor(
    x: Array,
    *,
    n_targets: int = 1,
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
    **trees: Any,
) -> Array:
    scores = _scores(x, _read_labelled(trees, "target", n_targets), n_targets, aggregate_function)
    base = _floats(trees, "base_values")
    if len(base) not in (0, 1, n_targets):
        raise ValueError(f"it has {len(base)} base values for {n_targets} targets")
    scores = scores + base.astype(scores.dtype) if len(base) else scores
    return transformed(scores, post_transform).astype(np.float32)


@ml("TreeEnsembleClassifier")
def tree_ensemble_classifier(
    x: Array, *, classlabels_int64s: Sequence[int] = (), post_transform: str = "NONE", **trees: Any
) -> tuple[Array, Array]:
    classes, base = len(classlabels_int64s), _floats(trees, "base_values")
    if len(base) > classes:
        raise ValueError(f"it has {len(base)} base values for {classes} class labels")
    scores = _scores(x, _read_labelled(trees, "class", classes), classes, "SUM")
    scores += np.pad(base, (0, classes - len(base))).astype(scores.dtype)
    scored = set(trees.get("class_ids", ()))
    if classes != 2 or len(scored) != 1:
        index, scores = scores.argmax(1), transformed(scores, post_transform)
        return labelled(index, classlabels_int64s), scores.astype(np.float32)

    # Exporters store one score for two classes. It is the second's, whichever id it has,
    # and onnxruntime takes it for a probability unless some weight is negative.
    (column,), is_probability = scored, bool((_floats(trees, "class_weights") >= 0).all())
    index = scores[:, column] > (0.5 if is_probability else 0)
    if column == 0 and len(base) < 2:
        scores = two_sided(scores[:, :1], post_transform, is_probability)
    else:
        scores = transformed(scores, post_transform)
    return labelled(index, classlabels_int64s), scores.astype(np.float32)


def _scores(x: Array, forest: Forest, count: int, aggregate: str) -> Array:
    x = models.as_rows(x).astype(np.float64 if x.dtype == np.float64 else np.float32)
    scores = predict(forest, x, count, chosen("aggregate_function", aggregate, _AGGREGATES))
    return scores / max(len(forest.roots), 1) if aggregate == "AVERAGE" else scores


def _named(attribute: str, code: int, names: Mapping[str, Any]) -> str:
    if not 0 <= code < len(names):
        raise ValueError(f"{attribute} must be between 0 and {len(names) - 1}, not {code}")
    return list(names)[code]


def _floats(trees: Attributes, name: str) -> np.ndarray:
    return np.asarray(trees.get(f"{name}_as_tensor", trees.get(name, ())), np.float64).ravel()


def _columns(trees: Attributes, prefix: str, count: int, *names: str) -> list[np.ndarray]:
    """Integer attributes that must all have `count` entries."""
    columns = [np.asarray(trees.get(f"{prefix}_{name}", ()), np.int64).ravel() for name in names]
    for name, column in zip(names, columns, strict=True):
        if len(column) != count:
            raise ValueError(f"{prefix}_{name} has {len(column)} entries, but needs {count}")
    return columns


def _within(what: str, indices: np.ndarray, limit: Any) -> np.ndarray:
    if ((indices < 0) | (indices >= limit)).any():
        raise ValueError(f"{what} is out of range")
    return indices


def _with_missing(tests: np.ndarray, thresholds: np.ndarray, trees: Attributes) -> np.ndarray:
    """The tests, with their outcomes for a threshold or a feature that is NaN."""
    tests = np.where(np.isnan(thresholds), np.where(tests & MISSING, tests | EQUAL, 0), tests)
    if not trees.get("nodes_missing_value_tracks_true"):
        return tests
    (tracks_true,) = _columns(trees, "nodes", len(tests), "missing_value_tracks_true")
    return tests | np.where(tracks_true, MISSING, 0)


def _leaf_tables(
    count: int, leaves: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The targets and weights of each of `count` nodes, in rows of one length."""
    order = np.argsort(leaves, kind="stable")
    rows = leaves[order]
    slots = np.arange(len(rows)) - np.searchsorted(rows, rows)
    shape = (count, int(slots.max(initial=0)) + 1)
    if shape[0] * shape[1] > max(MAX_HOST_ELEMENTS, 4 * len(rows)):
        raise ValueError(f"{shape[0]:,} nodes with up to {shape[1]:,} weights each are too many")
    target_table, weight_table = np.full(shape, -1, np.int32), np.zeros(shape)
    target_table[rows, slots], weight_table[rows, slots] = targets[order], weights[order]
    return target_table, weight_table


def _read_labelled(trees: Attributes, prefix: str, count: int) -> Forest:
    """Reads the older encoding, in which a pair of a tree id and a node id names a node."""
    thresholds, weights = _floats(trees, "nodes_values"), _floats(trees, f"{prefix}_weights")
    size, modes = len(thresholds), trees.get("nodes_modes", ())
    tree_ids, node_ids, features, *child_ids = _columns(
        trees, "nodes", size, "treeids", "nodeids", "featureids", "falsenodeids", "truenodeids"
    )
    *leaf_ids, targets = _columns(trees, prefix, len(weights), "treeids", "nodeids", "ids")
    known = {**_TESTS, "LEAF": 0}
    del known["BRANCH_MEMBER"]
    codes = {mode: chosen("a node's mode", mode, known) for mode in set(modes)}
    (tests,) = _columns({"nodes_modes": list(map(codes.get, modes))}, "nodes", size, "modes")
    is_branch = tests != 0

    def key(tree: np.ndarray, node: np.ndarray) -> np.ndarray:
        return _within("a tree id", tree, 2**31) << 32 | _within("a node id", node, 2**32)

    keys, order = np.unique(key(tree_ids, node_ids), return_index=True)
    if len(keys) != size:
        raise ValueError("two nodes of one tree have the same id")

    def find(tree: np.ndarray, node: np.ndarray) -> np.ndarray:
        wanted = key(tree, node)
        found = np.minimum(np.searchsorted(keys, wanted), size - 1)
        if len(wanted) and (not size or (keys[found] != wanted).any()):
            raise ValueError("a tree refers to a node that it does not have")
        return order[found]

    children = np.repeat(np.arange(size)[:, None], 2, 1)
    children[is_branch] = np.stack([find(tree_ids[is_branch], c[is_branch]) for c in child_ids], 1)
    _refuse_loops(children, is_branch)
    orphans = np.flatnonzero(np.bincount(children[is_branch].ravel(), minlength=size) == 0)
    roots = np.sort(orphans[np.unique(tree_ids[orphans], return_index=True)[1]])
    if len(roots) != len(np.unique(tree_ids)):
        raise ValueError("a tree has a cycle, so it has no root")

    # Forests of classifiers list every class at every leaf, though most weights are zero.
    kept = (weights != 0) | (prefix != "class")
    leaves, targets = find(*leaf_ids), _within(f"one of {prefix}_ids", targets, count)
    return Forest(
        roots,
        children,
        _within("a feature id", np.where(is_branch, features, 0), 2**27),
        thresholds,
        _with_missing(tests, thresholds, trees),
        *_leaf_tables(size, leaves[kept], targets[kept], weights[kept]),
    )


def _read_indexed(trees: Attributes, count: int) -> Forest:
    """Reads the newer encoding, which lists branches and leaves apart. The leaves come last."""
    thresholds, weights = _floats(trees, "nodes_splits"), _floats(trees, "leaf_weights")
    size = len(thresholds)
    modes, features = _columns(trees, "nodes", size, "modes", "featureids")
    ids = np.stack(_columns(trees, "nodes", size, "falsenodeids", "truenodeids"), 1)
    to_leaf = np.stack(_columns(trees, "nodes", size, "falseleafs", "trueleafs"), 1) != 0
    (targets,) = _columns(trees, "leaf", len(weights), "targetids")
    children = _within("a child's id", ids, np.where(to_leaf, len(weights), size)) + to_leaf * size
    _refuse_loops(children, np.ones(size, bool))
    leaves = size + np.arange(len(weights))

    def with_leaves(column: np.ndarray, fill: int = 0) -> np.ndarray:
        return np.pad(column, (0, len(leaves)), constant_values=fill)

    tests = np.array(list(_TESTS.values()))[_within("a node's mode", modes, len(_TESTS))]
    has_set, sets = modes == list(_TESTS).index("BRANCH_MEMBER"), None
    thresholds = np.where(has_set, 0, thresholds)
    if has_set.any():
        set_ids = with_leaves(np.where(has_set, has_set.cumsum() - 1, -1), -1)
        sets = (set_ids, *_set_tables(_floats(trees, "membership_values"), has_set.sum()))
    return Forest(
        _within("a root", np.array(trees.get("tree_roots", ()), np.int64), size),
        np.concatenate([children, np.stack([leaves, leaves], 1)]),
        with_leaves(_within("a feature id", features, 2**27)),
        with_leaves(thresholds),
        with_leaves(_with_missing(tests, thresholds, trees)),
        *_leaf_tables(size + len(leaves), leaves, _within("a target id", targets, count), weights),
        sets,
    )


def _refuse_loops(children: np.ndarray, is_branch: np.ndarray) -> None:
    """Refuses a branch that is its own child, like a leaf. `predict` finds the longer cycles."""
    if (children == np.arange(len(children))[:, None])[is_branch].any():
        raise ValueError("a tree has a cycle: a node is its own child")


def _set_tables(values: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The distinct members of sets that each end in NaN, and which of them each set has."""
    is_end = np.isnan(values)
    if is_end[:-1].sum() + (len(values) > 0) != count:
        raise ValueError(f"membership_values must hold {count} sets, each followed by NaN")
    members, ranks = np.unique(values[~is_end], return_inverse=True)
    shape = (int(count), len(members) // 8 + 1)
    if shape[0] * shape[1] > MAX_HOST_ELEMENTS:
        raise ValueError(f"{count:,} sets over {len(members):,} distinct values are too many")
    bits = np.zeros(shape, np.uint8)
    np.bitwise_or.at(bits, (is_end.cumsum()[~is_end], ranks >> 3), np.uint8(128 >> (ranks & 7)))
    return members, bits
