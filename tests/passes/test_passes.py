"""Each rewrite against the graph that it came from, and against onnxruntime."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import onnx2jax
from onnx2jax.model.model import parts_of
from tests.helpers.onnx_models import assert_close, assert_matches, normal, parse, run_onnxruntime

IMAGES = """g (float[n, 4, 24, 24] x) => (float[n, 6, 24, 24] y, float[n, 8, 24, 24] r)
<float six = {6}, float zero = {0}, float[4] twice = {1, 1, 2, 2}> {
    c = Conv <pads = [1, 1, 1, 1]> (x, w1)
    n = BatchNormalization <epsilon = 0.01> (c, scale, bias, mean, variance)
    k = Clip(n, zero, six)
    d = Div(k, six)
    r = Mul(d, by_column)
    again = Conv(r, w2, bias)
    shared = BatchNormalization(again, scale, bias, mean, variance)
    s = Sum(again, shared, r)
    p = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (s)
    u = Resize <mode = "linear"> (p, , twice)
    a, b = Split <axis = -3, num_outputs = 2> (u)
    joined = Concat <axis = 1> (b, x, a)
    y = Conv(joined, w3)
}"""


def images():
    shapes = {"w1": (8, 4, 3, 3), "w2": (8, 8, 1, 1), "w3": (6, 12, 1, 1), "by_column": (24,)}
    weights = {name: normal(*shape) / 2 for name, shape in shapes.items()}
    weights |= {name: normal(8, seed=i) for i, name in enumerate(["scale", "bias", "mean"])}
    return parse(IMAGES, variance=np.exp(normal(8)), **weights), {"x": normal(2, 4, 24, 24)}


@pytest.mark.long
def test_the_rewritten_graph_has_the_values_and_gradients_of_the_plain_one():
    proto, feeds = images()
    assert_matches(proto, feeds, tolerance=1e-4)

    def gradients(model):
        def loss(params, feeds):
            return sum(jnp.mean(y**2) for y in model.apply(params, feeds))

        return jax.jit(jax.grad(loss, (0, 1)))(model.params, feeds)

    models = (onnx2jax.convert(proto, optimise=optimise) for optimise in (True, False))
    assert_close(*map(gradients, models), 1e-4)


@pytest.mark.long
def test_the_plain_lowering_has_no_rewrite_and_no_special_kernel():
    proto, feeds = images()
    model = assert_matches(proto, feeds, tolerance=1e-4, optimise=False)
    text = jax.jit(lambda model: model(feeds)).lower(model.frozen()).as_text()
    assert (text.count("stablehlo.convolution"), text.count("stablehlo.rsqrt")) == (3, 2)
    assert "optimization_barrier" not in text


def test_only_a_batch_norm_that_alone_uses_a_convolution_is_folded():
    tuned = parts_of(onnx2jax.convert(images()[0]))[0].program.graph
    ops = [tuned.producers[name].op for name in ("n (kernel)", "n", "shared")]
    assert ops == ["FoldBatchNorm", "Conv", "BatchNormalization"]


def test_a_rule_of_the_users_own_is_not_rewritten():
    proto, feeds = images()
    rules = {("", "BatchNormalization"): lambda x, *_, **__: x + x.shape[1]}
    y = onnx2jax.convert(proto, outputs=["n"], rules=rules)(feeds)
    assert_close(y, onnx2jax.convert(proto, outputs=["c"])(feeds) + 8)


def test_channels_move_only_at_the_ends_of_the_graph():
    proto, feeds = images()
    model = onnx2jax.convert(proto, outputs=["y"])
    hlo = jax.jit(lambda model, x: model(x)).lower(model, feeds["x"]).compile().as_text()
    moves = [line for line in hlo.splitlines() if " transpose(" in line and "f32[2," in line]
    assert {line.split("f32[")[1].split("]")[0] for line in moves} <= {"2,24,24,4", "2,6,24,24"}


def test_a_quotient_that_is_rounded_stays_exact():
    proto = parse("""g (float[n] x) => (float[n] y) <float d = {41}, float zero = {0}> {
        q = Div(x, d) moved = Add(q, zero) smooth = Tanh(q)
        whole = Floor(moved) y = Mul(whole, smooth)
    }""")
    assert_matches(proto, {"x": np.arange(100, dtype=np.float32) * 41})


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.long
def test_dtype_narrows_products_and_nothing_that_the_user_sees(dtype):
    proto, feeds = images()
    model, wide = onnx2jax.convert(proto, dtype=dtype), onnx2jax.convert(proto)

    def gradient(model):
        loss = jax.jit(jax.grad(lambda params: jnp.mean(model.apply(params, feeds)[0] ** 2)))
        return loss(model.params)["w3"]

    want = run_onnxruntime(proto, feeds)[0], gradient(wide)
    for a, b in zip((model(feeds)[0], gradient(model)), want, strict=True):
        assert a.dtype == np.float32
        assert 1e-5 < np.linalg.norm(a - b) / np.linalg.norm(b) < 4 * jnp.finfo(dtype).eps
    assert {x.dtype for x in model.params.values()} == {np.dtype(np.float32)}


def test_strings_after_a_pool():
    proto = parse("""g (float[1, 2, 2, 3] x) => (string[1, 4, 1, 2] y)
        <float zero = {0.5}, string yes = {"yes"}, string no = {"no"}> {
        pooled = MaxPool<kernel_shape = [2, 2]>(x)  high = Greater(pooled, zero)
        words = Where(high, yes, no)  y = Concat<axis = 1>(words, words)
    }""")
    assert_matches(proto, {"x": normal(1, 2, 2, 3)}, jit=False)
