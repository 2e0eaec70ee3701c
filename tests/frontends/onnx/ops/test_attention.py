import jax
import numpy as np
import onnx
import pytest

import onnx2jax
from tests.helpers.onnx_cases import (
    Case,
    assert_case_gradients,
    assert_cases,
    assert_exports,
    run_case,
    run_reference,
)
from tests.helpers.onnx_models import assert_close, normal

Q, K, V = normal(2, 4, 3, 6), normal(2, 2, 5, 6), normal(2, 2, 5, 3)


def attentions():
    past, packed = [normal(2, 2, 2, 6), normal(2, 2, 2, 3)], [normal(2, 3, n) for n in (8, 4, 6)]
    window = {"left_window_size": 1, "right_window_size": 1}
    return [
        Case("Attention", [Q, K, V, normal(3, 7), *past], {"is_causal": 1, "softcap": 2.0}, 3),
        Case("Attention", [Q, K, V, normal(2, 1, 3, 4) > 0], {"scale": 0.3, **window}),
        Case("Attention", [Q, K, V, None, None, None, np.array([2, 5])], {"is_causal": 1}),
        Case("Attention", packed, {"q_num_heads": 4, "kv_num_heads": 2}),
    ]


def recurrences():
    q, k, v = normal(2, 3, 8), normal(2, 3, 4), normal(2, 3, 6)
    gates = [normal(2, 2, 2, 3), -(normal(2, 3, 4) ** 2), normal(2, 3, 1)]
    wide = {"q_num_heads": 1, "kv_num_heads": 1, "v_num_heads": 2, "update_rule": "linear"}
    signal = [normal(2, 3, 2), normal(3, 1, 3), normal(3), normal(2, 3, 4)]
    return [
        Case("LinearAttention", [q, k, v, *gates], {"q_num_heads": 4, "kv_num_heads": 2}, 3),
        Case("LinearAttention", [2 * k, k, v], wide, 2),
        Case("CausalConvWithState", signal, {"dilation": 2, "activation": "silu"}, 2),
    ]


def rotations():
    cached = [Q, normal(9, 2), normal(9, 2, seed=1), np.array([[0, 8, 2], [3, 4, 5]])]
    direct = [normal(2, 3, 8), normal(2, 3, 2), normal(2, 3, 2, seed=1)]
    return [
        Case("RotaryEmbedding", cached, {"rotary_embedding_dim": 4, "interleaved": 1}),
        Case("RotaryEmbedding", direct, {"num_heads": 2}),
    ]


def test_against_the_reference():
    assert_cases(attentions() + rotations(), 25, run_reference)


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < 29, reason="the oracle needs opset 29")
def test_recurrences_against_the_reference():
    assert_cases(recurrences(), 29, run_reference)


@pytest.mark.long
def test_gradients(x64):
    assert_case_gradients(attentions()[:3] + rotations()[:1] + recurrences()[::2], 29)


def test_a_row_hidden_by_a_bias_gives_zeros_and_no_nan_gradient():
    bias = np.float32([[0], [-np.inf], [0]]).repeat(5, 1)
    model = onnx2jax.convert(Case("Attention", [Q, K, V, bias], {}).model(23)[0])
    assert not model(Q, K, V, bias)[:, :, 1].any()
    assert np.isfinite(jax.grad(lambda k: model(Q, k, V, bias).sum())(K)).all()


def test_half_precision_scores_do_not_overflow():
    q, k, v = (x.astype(np.float16) for x in (200 * Q, 200 * K, V))
    want = run_case(Case("Attention", [x.astype(np.float32) for x in (q, k, v)], {}), 23)
    assert_close(run_case(Case("Attention", [q, k, v], {}), 23), want.astype(np.float16), 1e-3)


def test_flex_attention_applies_its_subgraphs():
    twice = onnx.parser.parse_graph("twice (float[] s) => (float[] t) { t = Add(s, s) }")
    modified = {"score_mod": twice, "prob_mod": twice, "scale": 0.25}
    got = run_case(Case("FlexAttention", [Q, K, V], modified, domain="ai.onnx.preview"), 1)
    assert_close(got, 2 * run_case(Case("Attention", [Q, K, V], {"scale": 0.5}), 23))


def test_symbolic_sizes():
    shapes = ["b, 4, q, 6", "b, 2, k, 6", "b, 2, k, 3", None, "b, 2, p, 6", "b, 2, p, 3"]
    case = attentions()[0]
    case.inputs[3] = None
    assert_exports(case, {i: shape for i, shape in enumerate(shapes) if shape}, 23)
