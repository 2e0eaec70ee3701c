import jax
import jax.numpy as jnp
import numpy as np
import pytest

import onnx2jax
from tests.helpers.onnx_models import assert_close, assert_matches, normal, parse
from tests.helpers.quantized_models import scales, weight_codes

STEP = {"s": np.float32(0.125), "z": np.uint8(128)}


def fake_quantize(x, scale, zero):
    """Quantisation-aware training's stand-in for rounding to uint8, in floats alone."""
    rounded = jnp.round(x / scale) + zero
    clipped = jnp.clip(rounded, 0, 255)
    slope = jnp.where(clipped == rounded, x - jax.lax.stop_gradient(x), 0)
    return jax.lax.stop_gradient((clipped - zero) * scale) + slope


def assert_same_derivatives(function, oracle, x):
    @jax.jit
    def derivatives(x):
        def of(f):
            y, tangent = jax.jvp(f, [x], [normal(*x.shape, seed=1)])
            return y, tangent, jax.grad(lambda x: jnp.vdot(f(x), normal(*y.shape, seed=2)))(x)

        return of(function), of(oracle)

    got, want = derivatives(x)
    assert np.any(want[2])
    assert_close(got, want, 1e-4)


def round_trip(between, **weights):
    return parse(
        f"""g (float[1, 2, 4, 4] x) => (float[] y) {{
            q = QuantizeLinear(x, s, z)
            {between}
            y = DequantizeLinear(r, s, z)
        }}""",
        **STEP,
        **weights,
    )


def test_the_slope_is_one_until_the_codes_saturate():
    model = onnx2jax.convert(round_trip("r = Identity(q)"))
    x = np.resize(np.float32([-16.1, -16.05, 0.06, 15.9, 15.95, np.inf, -np.inf, 3]), (1, 2, 4, 4))
    slopes = jax.grad(lambda x: model(x).sum())(x)
    np.testing.assert_array_equal(slopes.ravel()[:8], [0, 1, 1, 1, 0, 0, 0, 1])


@pytest.mark.parametrize(
    ("between", "oracle"),
    [
        ("t = Transpose(q) r = Flatten(t)", lambda x: x.T.reshape(4, 8)),
        ("a, r = Split<axis = 1, num_outputs = 2>(q)", lambda x: x[:, 1:]),
        ("r = Concat<axis = 0>(zeros, q)", lambda x: jnp.concatenate([0 * x, x])),
        ('r = Pad(q, pads, z, "")', lambda x: jnp.pad(x, [(0, 0), (0, 0), (0, 0), (1, 2)])),
        ("r = MaxPool<kernel_shape = [4, 4]>(q)", lambda x: x.max((2, 3), keepdims=True)),
        ("r = Clip(q, z)", lambda x: jnp.maximum(x, 0)),
        ("w = Cast<to = 6>(q) r = Cast<to = 2>(w)", lambda x: x),
    ],
)
@pytest.mark.sampled(3)
def test_gradients_follow_codes_through_other_operators(between, oracle):
    zeros, pads = np.full((1, 2, 4, 4), 128, np.uint8), np.array([0, 0, 0, 1, 0, 0, 0, 2])
    model = onnx2jax.convert(round_trip(between, zeros=zeros, pads=pads))
    x = np.random.default_rng(0).permutation(32).reshape(1, 2, 4, 4).astype("f4") * 0.3 - 4
    assert_same_derivatives(model, lambda x: oracle(fake_quantize(x, 0.125, 128)), x)


@pytest.mark.parametrize(
    "body",
    [
        """q, s, z = DynamicQuantizeLinear(x)
        sums = MatMulInteger(q, w, z)
        floats = Cast<to = 1>(sums)
        both = Mul(s, w_scale)
        y = Mul(floats, both)""",
        "y = com.microsoft.DynamicQuantizeMatMul(x, w, w_scale)",
    ],
)
@pytest.mark.long
def test_dynamic_quantisation(body):
    x, w, w_scale = normal(3, 5), weight_codes(5, 4), scales(4)
    proto = parse(f"g (float[3, 5] x) => (float[3, 4] y) {{ {body} }}", w=w, w_scale=w_scale)
    model, scale = assert_matches(proto, {"x": x}), np.ptp(x) / np.float32(255)
    zero = np.round(-x.min() / scale)
    assert_same_derivatives(model, lambda x: fake_quantize(x, scale, zero) @ (w * w_scale), x)
    assert not model.params


def test_a_cast_to_bool_has_no_slope():
    proto = parse(
        """g (float[4] x) => (float[4] y) {
            q = QuantizeLinear(x, s, z)
            flags = Cast<to = 9>(q)
            y = Cast<to = 1>(flags)
        }""",
        **STEP,
    )
    model = onnx2jax.convert(proto)
    assert not np.any(jax.grad(lambda x: model(x).sum())(normal(4)))


@pytest.mark.long
def test_a_chain_of_integer_operators():
    kernel, w, w_scale = weight_codes(3, 2, 3), weight_codes(5, 4), np.float32(2**-6)
    proto = parse(
        """g (float[2, 2, 5] x) => (float[2, 3, 4] y) {
            q = QuantizeLinear(x, s, z)
            c = QLinearConv<pads = [1, 1]>(q, s, z, kernel, w_scale, w_zero, s, z)
            d = com.microsoft.QLinearAdd(c, s, z, c, s, z, s, z)
            r = QLinearMatMul(d, s, z, w, w_scale, w_zero, s, z)
            y = DequantizeLinear(r, s, z)
        }""",
        **STEP,
        **{"kernel": kernel, "w": w, "w_scale": w_scale, "w_zero": np.int8(2)},
    )

    def oracle(x):
        x = jax.lax.conv(fake_quantize(x, 0.125, 128), (kernel - 2) * w_scale, [1], "SAME")
        x = fake_quantize(2 * fake_quantize(x, 0.125, 128), 0.125, 128)
        return fake_quantize(x @ ((w - 2) * w_scale), 0.125, 128)

    assert_same_derivatives(onnx2jax.convert(proto), oracle, 3 * normal(2, 2, 5))


@pytest.mark.parametrize("zero", [np.uint8(128), np.zeros((), jnp.float8_e4m3fn)])
def test_float_weights_train_and_scales_do_not(zero):
    proto = parse(
        """g (float[3, 5] x) => (float[3, 4] y) {
            q = QuantizeLinear(w, s, z)
            r = DequantizeLinear(q, s, z)
            y = MatMul(x, r)
        }""",
        w=normal(5, 4),
        s=scales(4, size=0.1),
        z=np.full(4, zero),
    )
    model, x = onnx2jax.convert(proto), normal(3, 5)
    assert (list(model.params), sorted(model.buffers)) == (["w"], ["s", "z"])
    grads = jax.grad(lambda params: model.apply(params, x).sum())(model.params)
    assert_close(grads["w"], x.T @ np.ones((3, 4), np.float32))


@pytest.mark.long
def test_second_derivatives_and_vmap():
    model, xs = onnx2jax.convert(round_trip("r = Identity(q)")), normal(3, 1, 2, 4, 4)
    slope = jax.grad(lambda x: (model(x) ** 2).sum())
    assert_close(jax.vmap(slope)(xs), 2 * fake_quantize(xs, 0.125, 128))
    assert_close(jax.grad(lambda x: slope(x).sum())(xs[0]), np.full_like(xs[0], 2))


def test_a_branch_may_dequantize_what_it_captures():
    proto = parse(
        """g (float[4] x, bool c) => (float[4] y) {
            q = QuantizeLinear(x, s, z)
            y = If(c) <
                then_branch = a () => (float[4] r) { r = DequantizeLinear(q, s, z) },
                else_branch = b () => (float[4] t) { t = Neg(x) }>
        }""",
        **STEP,
    )
    model = onnx2jax.convert(proto)
    slope = jax.jit(jax.grad(lambda x, c: model(x, c).sum()))
    np.testing.assert_array_equal(slope(normal(4), True), np.ones(4))


def test_the_graph_can_be_cut_at_codes():
    proto, x = round_trip("r = Transpose(q)"), normal(1, 2, 4, 4)
    both = onnx2jax.convert(proto, outputs=["q", "y"])
    q, y = both(x)
    assert_close(q, (np.rint(8 * x) + 128).astype(np.uint8))
    assert_close(jax.grad(lambda x: both(x)[1].sum())(x), np.ones_like(x))
    assert_close(onnx2jax.convert(proto, inputs=["q"])(q), y)


def test_a_users_rule_sees_plain_codes():
    rules = {("", "DequantizeLinear"): lambda q, scale, zero: q + 1}
    model = onnx2jax.convert(round_trip("r = Identity(q)"), rules=rules)
    assert_close(model(np.zeros((1, 2, 4, 4), "f4")), np.full((1, 2, 4, 4), 129, np.uint8))
