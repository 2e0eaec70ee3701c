from functools import partial

import numpy as np
import pytest
from scipy.special import erf, expit

import onnx2jax
from tests.helpers.onnx_models import (
    assert_gradient,
    assert_matches,
    normal,
    run_onnxruntime,
    single_node,
)

node = partial(single_node, domain="com.microsoft")
X, SKIP = normal(2, 3, 8), normal(2, 3, 8, seed=1)
A, B, C = (normal(8, seed=seed) for seed in range(3))
CONV = [normal(2, 4, 5, 6), normal(6, 2, 3, 3), normal(6)]
WINDOW = {"group": 2, "pads": [1, 1, 1, 1]}
GEMM = [normal(3, 8), normal(5, 8), normal(5)]
HARD = {"activation": "HardSigmoid", "activation_alpha": 0.3, "activation_beta": 0.4}


@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        ("Gelu", [X], {}),
        ("BiasGelu", [X, A], {}),
        ("FastGelu", [X, A], {}),
        ("QuickGelu", [X], {"alpha": 1.3}),
        ("SkipLayerNormalization", [X, SKIP[0], A, B, C], {"epsilon": 0.1}),
        ("SkipLayerNormalization", [X, SKIP, A], {"outputs": 4}),
        ("SkipSimplifiedLayerNormalization", [X, SKIP, A, B], {"outputs": 4}),
        ("SimplifiedLayerNormalization", [X, SKIP[0]], {"domain": "", "axis": 1, "outputs": 2}),
        ("FusedMatMul", [X, SKIP], {"transA": 1, "alpha": 0.3}),
        ("FusedMatMul", [normal(3, 2, 4, 5), normal(2, 4, 6, 5)], {"transBatchA": 1, "transB": 1}),
        ("FusedMatMul", [X, normal(5, 2, 8)], {"transBatchB": 1, "transB": 1}),
        ("FusedGemm", GEMM, {"transB": 1, "beta": 0.5, "activation": "Relu"}),
        ("FusedGemm", GEMM, {"transB": 1, **HARD}),
        ("FusedConv", [*CONV, normal(2, 6, 5, 6)], {**WINDOW, "activation": "Relu"}),
        ("FusedConv", CONV, {**WINDOW, "activation": "Clip", "activation_params": [-1.0, 2.0]}),
        ("FusedConv", CONV, {**WINDOW, "activation": "LeakyRelu", "activation_params": [0.2]}),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
@pytest.mark.sampled(3)
def test_matches_onnxruntime(op, inputs, attributes):
    assert_matches(*node(op, inputs, **attributes))


@pytest.mark.parametrize("complete", [True, False])
def test_embed_layer_normalization(complete):
    ids, mask = np.int32([[1, 6, 2], [0, 3, 3]]), np.int32([[1, 1, 0], [1, 1, 1]])
    inputs = [ids, ids % 2, normal(7, 8), normal(4, 8), normal(2, 8), A, B, mask, ids[:1] % 4]
    if not complete:
        inputs = [None if i in (1, 4) else x for i, x in enumerate(inputs[:7])]
    model = assert_matches(*node("EmbedLayerNormalization", inputs, outputs=3, stored=range(2, 7)))
    assert len(model.params) == 4 + complete


def test_operators_that_onnxruntime_has_only_for_gpus():
    assert_matches(*node("BiasAdd", [X, A, SKIP]), want=[X + A + SKIP])
    value, gate = np.split(X + A, 2, -1)
    assert_matches(
        *node("BiasSplitGelu", [X, A]), want=[value * gate * (1 + erf(gate / 2**0.5)) / 2]
    )
    want = run_onnxruntime(*node("FastGelu", [X @ normal(8, 8), A]))
    assert_matches(*node("GemmFastGelu", [X, normal(8, 8), A]), want=want)
    (want,) = run_onnxruntime(*single_node("Conv", CONV, **WINDOW))
    x, w, want = (x.transpose(0, 2, 3, 1) for x in (*CONV[:2], want))
    assert_matches(*node("NhwcConv", [x, w, CONV[2]], **WINDOW), want=[want])


@pytest.mark.parametrize("channels_last", [0, 1])
def test_group_norms(channels_last):
    x, skip = normal(2, 8, 3, 4), normal(2, 8)
    total = x + (skip + C)[..., None, None]
    (y,) = run_onnxruntime(*single_node("GroupNormalization", [total, A, B], num_groups=2))
    x, total, y = (a.transpose(0, 2, 3, 1) if channels_last else a for a in (x, total, y))
    layout = {"groups": 2, "channels_last": channels_last}
    assert_matches(*node("GroupNorm", [total, A, B], activation=0, **layout), want=[y])
    proto, feeds = node("SkipGroupNorm", [x, A, B, skip, C], outputs=2, activation=1, **layout)
    assert_matches(proto, feeds, want=[y * expit(y), total])


@pytest.mark.parametrize("op", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
def test_gradients(op, x64):
    inputs = [x.astype(np.float64) for x in (X, SKIP, A, B)]
    assert_gradient(onnx2jax.convert(node(op, inputs)[0]), *inputs)
