"""`check(gradients=True)` and `inspect --params`."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest

import onnx2jax
from onnx2jax.tools.cli import main
from tests.helpers.onnx_models import normal, parse, small_network


def with_slope(slope):
    tanh = jax.custom_jvp(lambda x: jnp.tanh(x))
    tanh.defjvp(lambda x, t: (jnp.tanh(*x), t[0] * slope))
    return {("", "Tanh"): tanh}


def test_right_gradients_agree():
    report = onnx2jax.check(small_network(), gradients=True)
    assert report and report.gradients.errors.keys() == {"x", "params"}
    assert max(report.gradients.errors.values()) < 1e-7 and not report.gradients.blocked


@pytest.mark.parametrize("slope", [1.0, np.nan])
@pytest.mark.sampled(2)
def test_a_wrong_gradient_is_traced_to_its_node(slope):
    report = onnx2jax.check(small_network(), gradients=True, rules=with_slope(slope))
    assert not report and "'activation'" in report.gradients.first_difference
    assert "agrees with onnxruntime" in str(report) and "DIFFER from finite" in str(report)


@pytest.mark.parametrize(
    "step", ["[stop] r = Round(h)", "[stop] i = ArgMax<axis = 1>(h) r = Cast<to = 1>(i)"]
)
@pytest.mark.sampled(2)
def test_a_zero_gradient_is_explained(step, tmp_path, capsys):
    text = f"g (float[2, 3] x) => (float[2, 4] y) {{ h = MatMul(x, w) {step} y = Add(r, b) }}"
    onnx.save(parse(text, w=normal(3, 4), b=normal(4)), tmp_path / "m.onnx")
    assert main(["check", str(tmp_path / "m.onnx"), "--gradients"]) == 0
    assert "zero gradient for w, x: blocked by node 'stop'" in capsys.readouterr().out


@pytest.mark.long
def test_a_straight_through_gradient_is_no_fault_and_hides_none():
    text = """g (float[9] x) => (float[9] y, float[9] z) {
        q = QuantizeLinear(x, s) y = DequantizeLinear(q, s) [activation] z = Tanh(x)
    }"""
    proto = parse(text, s=np.float32(0.01))
    report = onnx2jax.check(proto, gradients=True)
    assert report and "not compared past node 'y'" in str(report)
    assert not onnx2jax.check(proto, gradients=True, rules=with_slope(1.0))


@pytest.mark.long
def test_a_fault_shows_in_a_weight_that_matters_little():
    text = """g (float[8] x) => (float[8] y) {
        t = Tanh(w) small = Mul(t, tiny) large = Mul(x, v) y = Add(large, small)
    }"""
    proto = parse(text, w=normal(8), v=normal(8, seed=1), tiny=np.float32(1e-5))
    assert onnx2jax.check(proto, gradients=True)
    assert not onnx2jax.check(proto, gradients=True, rules=with_slope(-3.0))


def test_each_weight_is_listed_with_its_node(tmp_path, capsys):
    onnx.save(small_network(), tmp_path / "m.onnx")
    main(["inspect", str(tmp_path / "m.onnx"), "--params"])
    line = "param        w2: float32[8, 2], in node 'second' (Gemm, opset 21)"
    assert line in capsys.readouterr().out
    main(["inspect", str(tmp_path / "m.onnx"), "--params", "--json"])
    listed = json.loads(capsys.readouterr().out)["params"]
    assert [x["name"] for x in listed] == ["w1", "b1", "w2", "b2"]
