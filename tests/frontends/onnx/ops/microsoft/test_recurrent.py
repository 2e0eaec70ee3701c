from functools import partial

import numpy as np
import pytest

import onnx2jax
from tests.helpers.onnx_cases import (
    Case,
    assert_case_gradients,
    assert_cases,
    assert_exports,
    run_case,
)
from tests.helpers.onnx_models import assert_close, normal, run_onnxruntime

case = partial(Case, domain="com.microsoft")


def linear(q=2, k=2, v=2, decays=1, rates=None, length=5, past=True, **attributes):
    qkv = [normal(2, length, n, seed=i) / 2 for i, n in enumerate([q * 4, k * 4, v * 3])]
    gates = -abs(normal(2, length, v * decays)), abs(normal(2, length, rates or v, seed=1)) / 2
    inputs = [*qkv, normal(2, v, 4, 3) if past else None, *gates]
    return case("LinearAttention", inputs, {"q_num_heads": q, "kv_num_heads": v} | attributes, 2)


def delta_net(tokens=(2, 5), packed=False, decays=(), size=0.5, **attributes):
    qkv = [normal(*tokens, *s, seed=i) * size for i, s in enumerate([(2, 4), (2, 4), (4, 3)])]
    if packed:
        qkv = [np.concatenate([x.reshape(*tokens, -1) for x in qkv], -1), None, None]
    inputs = [*qkv, None, -abs(normal(*tokens, 4, *decays)), abs(normal(*tokens, 4, seed=1)) / 2]
    inputs.append(normal(2, 4, 3, 4))
    inputs += [normal(4), normal(4, *decays, seed=1)] if "gate_activation" in attributes else []
    return case("GatedDeltaNet", inputs, attributes, 2)


def convolution(shape=(2, 6, 5), past=(2, 6, 2), **attributes):
    inputs = [normal(*shape), normal(6, 1, 3), normal(6), past and normal(*past)]
    return case("CausalConvWithState", inputs, attributes, 2)


ROWS = normal(2, 2, 3, 8)
USUAL = [
    linear(v=4),
    delta_net(qk_l2_norm=1, gate_activation="softplus", beta_activation="sigmoid"),
    convolution(activation="silu"),
    case("GatedAdd", [*ROWS, normal(2, 3, 1)], {}),
    case("GatedRMSNorm", [ROWS[0], normal(4), ROWS[1]], {"epsilon": 0.1}),
    case("LinearAttentionGate", [ROWS[0] * 20, *normal(2, 8), ROWS[1]], {}, 2),
]


def test_as_models_use_them():
    assert_cases(USUAL)


@pytest.mark.long
def test_their_other_forms():
    cases = [linear(q=4, k=1, decays=4, rates=1, scale=0.3), linear(length=1, past=False)]
    cases += [linear(update_rule=rule) for rule in ("linear", "gated", "delta")]
    cases += [delta_net((6,), packed=True), delta_net(decays=(4,), gate_activation="kda")]
    cases.append(delta_net(size=1e-5, qk_l2_norm=1))
    cases += [
        convolution((2, 6, 1), None, dilation=2),
        convolution((2, 5, 2, 3), (2, 2, 2, 3), channels_last=1),
    ]
    cases.append(case("GatedRMSNorm", [ROWS[0], normal(8), ROWS[1]], {"activation": "sigmoid"}))
    assert_cases(cases)


@pytest.mark.long
@pytest.mark.parametrize(
    ("plain", "timed", "axis"),
    [(linear(length=2), (0, 1, 2, 4, 5), 1), (convolution((2, 6, 2)), (0,), 2)],
)
def test_a_window_of_states_has_the_state_after_each_token(plain, timed, axis):
    shorter = [x.take([0], axis) if i in timed else x for i, x in enumerate(plain.inputs)]
    (_, first), (y, last) = (
        run_onnxruntime(*c.model(21)) for c in (plain._replace(inputs=shorter), plain)
    )
    inputs = [np.stack([x * np.nan, x + 1, x]) if i == 3 else x for i, x in enumerate(plain.inputs)]
    got = run_case(plain._replace(inputs=inputs, attributes=plain.attributes | {"state_window": 3}))
    assert_close(got, [y, np.stack([0 * last, first, last])])


@pytest.mark.long
def test_gradients(x64):
    assert_case_gradients(USUAL)


@pytest.mark.long
def test_symbolic_sizes():
    assert_exports(USUAL[1], dict.fromkeys((0, 1, 2, 4, 5), "_, t, ..."))


def test_a_missing_gate_is_refused():
    with pytest.raises(onnx2jax.Onnx2JaxError, match="delta rules beta"):
        run_case(linear()._replace(inputs=linear().inputs[:5]))
