import jax
import numpy as np
import pytest

import onnx2jax
from tests.helpers.onnx_models import assert_matches, normal, run_onnxruntime, single_node

X, TABLE = normal(2, 4, 5), normal(6, 3)
INDICES = np.array([1, 5, 2, 2, 0])


@pytest.mark.parametrize(("mode", "reduce"), [(0, np.sum), (1, np.mean), (2, np.max)])
def test_embedding_bag(mode, reduce):
    rows = TABLE[INDICES]
    want = np.stack([reduce(rows[:2], 0), 0 * rows[0], reduce(rows[2:], 0)])
    inputs = [TABLE, INDICES, np.array([0, 2, 2])]
    assert_matches(*single_node("ATen", inputs, operator="embedding_bag", mode=mode), want=[want])


def test_embedding_bag_with_every_argument_as_an_input():
    weights = normal(5)
    inputs = [TABLE, INDICES, np.array([0, 2, 5]), False, 0, False, weights, True, 2]
    rows = TABLE[INDICES] * weights[:, None]
    proto, feeds = single_node("ATen", inputs, stored=[3, 4, 5, 7, 8], operator="_embedding_bag")
    assert_matches(proto, feeds, want=[np.stack([rows[0] + rows[1], rows[4]])])


def test_an_embedding_has_pytorchs_gradient():
    settings = {"operator": "embedding", "padding_idx": 5, "scale_grad_by_freq": 1}
    model = assert_matches(
        *single_node("ATen", [TABLE, INDICES], **settings), want=[TABLE[INDICES]]
    )
    slope = jax.grad(lambda table: model(table, INDICES).sum(1) @ np.float32([1, 2, 4, 8, 16]))
    for function in (slope, jax.jit(slope)):
        assert function(TABLE)[:, 0].tolist() == [16, 1, (4 + 8) / 2, 0, 0, 0]


def test_normalisations_keep_their_weights_trainable():
    inputs = [X, normal(5), normal(5, seed=1)]
    want = run_onnxruntime(*single_node("LayerNormalization", inputs, epsilon=0.1))
    settings = {"operator": "layer_norm", "normalized_shape": [5], "eps": 0.1, "cudnn_enable": 1}
    assert_matches(*single_node("ATen", inputs, **settings), want=want)

    inputs = [X, normal(4), normal(4, seed=1)]
    want = run_onnxruntime(*single_node("GroupNormalization", inputs, num_groups=2, epsilon=0.1))
    inputs = [X, 2, *inputs[1:], np.float32(0.1)]
    place = {"domain": "org.pytorch.aten", "opset": 1, "stored": range(1, 5)}
    model = assert_matches(*single_node("ATen", inputs, operator="group_norm", **place), want=want)
    assert sorted(model.params) == ["x2", "x3"]


@pytest.mark.parametrize(
    ("operator", "inputs", "settings", "want"),
    [
        ("cumsum", [X], {"dim": 1}, X.cumsum(1)),
        ("triu", [X], {"diagonal": 1}, np.triu(X, 1)),
        ("tril", [X], {}, np.tril(X)),
        ("diagonal", [X], {"offset": 1, "dim1": 1, "dim2": 2}, X.diagonal(1, 1, 2)),
        ("embedding", [TABLE, INDICES], {}, TABLE[INDICES]),
        ("index", [X, None, INDICES % 4, -INDICES], {}, X[:, INDICES % 4, -INDICES]),
        (
            "unfold",
            [X],
            {"dimension": 1, "size": 2, "step": 2},
            np.lib.stride_tricks.sliding_window_view(X, 2, 1)[:, ::2],
        ),
    ],
)
def test_simple_forms(operator, inputs, settings, want):
    assert_matches(*single_node("ATen", inputs, operator=operator, **settings), want=[want])


def test_the_error_names_the_inner_operator():
    proto, feeds = single_node("ATen", [X], operator="lgamma")
    with pytest.raises(onnx2jax.Onnx2JaxError, match="PyTorch operator 'lgamma' is not supported"):
        onnx2jax.convert(proto)(feeds)
