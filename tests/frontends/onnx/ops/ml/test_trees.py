import jax
import numpy as np
import pytest
from onnx import numpy_helper
from scipy import special

import onnx2jax
from onnx2jax.numerics.classical import trees
from tests.helpers.ml_models import assert_all_match, side_by_side
from tests.helpers.onnx_models import assert_close, run_onnxruntime

MODES = [f"BRANCH_{name}" for name in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]


def samples(count=40, dtype=np.float32):
    """Whole numbers, so that many equal a threshold, and some missing values."""
    return np.random.default_rng(0).choice([*range(-3, 4), np.nan], (count, 5)).astype(dtype)


def forest(prefix, targets, count=7, low=-1.0, all_targets=False, seed=0):
    """Random trees in the older encoding, with scattered ids."""
    rng, nodes, leaves = np.random.default_rng(seed), [], []

    def grow(tree, node, depth):
        if depth == 0 or rng.random() < 0.2:
            nodes.append((tree, node, 0, 0.0, "LEAF", 0, 0, 0))
            ids = targets if all_targets else [rng.choice(targets)]
            leaves.extend((tree, node, int(i), rng.uniform(low, 1) / count) for i in ids)
            return
        test = rng.integers(5), float(rng.integers(-2, 3)), str(rng.choice(MODES))
        nodes.append((tree, node, *test, 2 * node + 1, 2 * node + 2, rng.integers(2)))
        grow(tree, 2 * node + 1, depth - 1)
        grow(tree, 2 * node + 2, depth - 1)

    for tree in range(count):
        grow(3 * tree, 0, 5)
    names = "treeids nodeids featureids values modes truenodeids falsenodeids"
    names = [f"nodes_{name}" for name in [*names.split(), "missing_value_tracks_true"]]
    names += [f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    return dict(zip(names, [*zip(*nodes, strict=True), *zip(*leaves, strict=True)], strict=True))


def regressor(**changes):
    return "TreeEnsembleRegressor", forest("target", [0, 1, 2]) | {"n_targets": 3} | changes


def classifier(labels, targets, attributes=(), **options):
    kind = "strings" if isinstance(labels[0], str) else "int64s"
    described = forest("class", targets, **options) | {f"classlabels_{kind}": labels}
    return "TreeEnsembleClassifier", described | dict(attributes)


def indexed(dtype=np.float32, **changes):
    """Two trees in the newer encoding, which share a branch and test membership."""
    tensors = {
        "nodes_modes": np.array([0, 6, 6, 3], np.uint8),
        "nodes_splits": np.array([0, 0, 0, 1], dtype),
        "membership_values": np.array([-3, 1, 2, np.nan, *range(2, 30), -1, np.nan], dtype),
        "leaf_weights": np.array([1, -2, 4, 8, -16], dtype),
    }
    return "TreeEnsemble", {
        **{name: numpy_helper.from_array(x) for name, x in tensors.items()},
        "n_targets": 2,
        "tree_roots": [0, 3],
        "nodes_featureids": [0, 1, 2, 3],
        "nodes_truenodeids": [1, 0, 2, 4],
        "nodes_trueleafs": [0, 1, 1, 1],
        "nodes_falsenodeids": [2, 1, 3, 0],
        "nodes_falseleafs": [0, 1, 1, 1],
        "nodes_missing_value_tracks_true": [1, 0, 1, 0],
        "leaf_targetids": [0, 1, 0, 1, 0],
        **changes,
    }


def test_regressors():
    cases = [regressor(aggregate_function=name) for name in ("SUM", "AVERAGE", "MIN", "MAX")]
    cases.append(regressor(base_values=[1.0, 2.0, 3.0], post_transform="SOFTMAX"))
    assert_all_match(samples(), cases, jit=False)


def test_classifiers():
    logistic = {"post_transform": "LOGISTIC", "base_values": [0.1]}
    cases = [
        classifier([7, 3, 5], [0, 1, 2], all_targets=True, low=0),
        classifier(["a", "b", "c"], [0, 1, 2], {"base_values": [0.1, 0.0, -0.1]}),
        classifier([7, 3], [0], low=0),
        classifier([7, 3], [0]),
        classifier([7, 3], [1]),
        classifier(["no", "yes"], [0], logistic),
    ]
    assert_all_match(samples(), cases, jit=False)


def test_two_classes_with_a_score_each_give_the_better_label():
    # onnxruntime answers 0 or 1 here, whatever the labels are.
    proto = side_by_side(x := samples(), [classifier([7, 3], [0, 1], all_targets=True)])
    scores = run_onnxruntime(proto, {"x": x})[1]
    assert_close(onnx2jax.convert(proto)(x), [np.array([7, 3])[scores.argmax(1)], scores])


def test_the_newer_encoding():
    cases = [indexed(aggregate_function=code) for code in range(4)]
    assert_all_match(samples(), cases, opset=5, jit=False)


def test_the_codes_of_transforms():
    # onnxruntime swaps these two, against the specification.
    cases = [indexed(post_transform=code) for code in range(3)]
    raw, softmax, logistic = onnx2jax.convert(side_by_side(x := samples(), cases, opset=5))(x)
    assert_close([softmax, logistic], [special.softmax(raw, 1), special.expit(raw)])


@pytest.mark.usefixtures("x64")
def test_double_thresholds_keep_their_digits():
    op, attributes = regressor()
    for name, shift in (("nodes_values", 1e-12), ("target_weights", 0)):
        values = np.array(attributes.pop(name)) - shift
        attributes[f"{name}_as_tensor"] = numpy_helper.from_array(values)
    assert_all_match(samples(dtype=np.float64), [(op, attributes)], jit=False)
    assert_all_match(samples(dtype=np.float64), [indexed(np.float64)], opset=5, jit=False)


def test_uneven_blocks_of_trees_under_every_transformation(monkeypatch):
    monkeypatch.setattr(trees, "WALKS", 120)
    x = samples()
    proto = side_by_side(x, [regressor(base_values=[0.5, 0.0, 0.0])])
    model, (want,) = onnx2jax.convert(proto), run_onnxruntime(proto, {"x": x})
    assert_close(jax.jit(model)(x), want)
    assert_close(jax.vmap(model)(x)[:, 0], want)
    assert not jax.grad(lambda x: model(x).sum())(x).any()
    assert model(x[:0]).shape == (0, 3)
    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 5"), np.float32)
    export = jax.export.export(jax.jit(model), platforms=["cpu", "cuda", "tpu"])
    assert_close(export(symbolic).call(x), want)


def rewired(**columns):
    """One tree of three branches in a row and a leaf."""
    tree = {"treeids": [0] * 4, "nodeids": [0, 1, 2, 3], "featureids": [0] * 4, "values": [0.0] * 4}
    tree |= {"modes": ["BRANCH_LT"] * 3 + ["LEAF"], "truenodeids": [1, 2, 3, 0]}
    tree |= {"falsenodeids": [3, 3, 3, 0], **columns}
    leaf = {
        "target_treeids": [0],
        "target_nodeids": [3],
        "target_ids": [0],
        "target_weights": [1.0],
    }
    return "TreeEnsembleRegressor", {f"nodes_{name}": x for name, x in tree.items()} | leaf


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (rewired(truenodeids=[1, 2, 1, 0]), "cycle"),
        (rewired(truenodeids=[1, 2, 0, 0]), "cycle"),
        (rewired(truenodeids=[1, 1, 3, 0], falsenodeids=[3, 1, 3, 0]), "cycle"),
        (rewired(truenodeids=[1, 2, 9, 0]), "node that it does not have"),
        (rewired(nodeids=[0, 1, 1, 3]), "same id"),
        (rewired(featureids=[0, 5, 0, 0]), "feature 5"),
        (rewired(featureids=[0, 0]), "nodes_featureids has 2 entries"),
        (rewired(modes=["BRANCH"] * 4), "mode must be one of"),
        (regressor(n_targets=2), "target_ids is out of range"),
        (indexed(nodes_trueleafs=[0, 0, 1, 1]), "cycle"),
        (indexed(nodes_truenodeids=[1, 0, 2, 5]), "child's id is out of range"),
        (indexed(post_transform=7), "between 0 and 4"),
    ],
)
def test_bad_trees_are_refused(case, message):
    x = samples()
    with pytest.raises(onnx2jax.Onnx2JaxError, match=message):
        onnx2jax.convert(side_by_side(x, [case], opset=5))(x)
