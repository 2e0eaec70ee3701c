import numpy as np
import pytest

import onnx2jax
from tests.onnx_models import assert_matches, normal, parse

f32 = np.float32


def network():
    return parse(
        """g (float[N, 2, 2, 2] x) => (float[N, 1] y) <int64[2] flat = {0, -1}, float two = {2}> {
            variance = Identity(var)
            normed = BatchNormalization(x, scale, shift, mean, variance)
            large = Resize(normed, "", scales)
            rows = Reshape(large, flat)
            gain = Constant<value = float[1, 32] {"""
        + ", ".join(["0.5"] * 32)
        + """}>()
            scaled = Mul(rows, gain)
            masked = Add(scaled, mask)
            soft = Softmax(masked)
            squared = Pow(soft, two)
            divided = Div(squared, six)
            w = DequantizeLinear(codes, step)
            hidden = MatMul(divided, w)
            score = MatMul(hidden, last)
            y = Add(score, bias)
        }""",
        **{
            name: abs(normal(2, seed=i)) for i, name in enumerate(["scale", "shift", "mean", "var"])
        },
        scales=f32([1, 1, 2, 2]),
        mask=np.where(np.arange(32) < 30, 0, -np.inf).astype(f32),
        six=f32([6]),
        codes=np.arange(96, dtype=np.int8).reshape(32, 3),
        step=f32(0.1),
        last=normal(3, 1),
        bias=normal(1),
    )


def test_weights_are_sorted_by_use():
    model = assert_matches(network(), {"x": normal(3, 2, 2, 2)})
    assert set(model.params) == {"scale", "shift", "gain", "last", "bias"}
    assert set(model.buffers) == {"mean", "var", "mask", "codes", "step"}


def test_trainable_by_names_or_predicate():
    named = assert_matches(network(), {"x": normal(1, 2, 2, 2)}, trainable=["last", "six"])
    assert set(named.params) == {"last", "six"}
    assert "gain" in named.buffers
    chosen = onnx2jax.convert(network(), trainable=lambda name: name.startswith("s"))
    assert set(chosen.params) == {"scale", "shift"}
    with pytest.raises(onnx2jax.Onnx2JaxError, match=r"trainable cannot name 'lsat'.*'last'"):
        onnx2jax.convert(network(), trainable=["lsat"])


def test_names_that_clash_across_subgraphs_get_a_prefix():
    proto = parse("""g (float[2] x, bool go) => (float[2] y) {
        [choice] y = If(go) <
            then_branch = a () => (float[2] t) <float[2] w = {1, 2}> { t = Mul(x, w) },
            else_branch = b () => (float[2] t) <float[2] w = {3, 4}, float[2] v = {5, 6}> {
                s = Mul(x, w)
                t = Add(s, v)
            }>
    }""")
    model = assert_matches(proto, {"x": normal(2), "go": np.False_})
    assert set(model.params) == {"choice/then_branch/w", "choice/else_branch/w", "v"}
