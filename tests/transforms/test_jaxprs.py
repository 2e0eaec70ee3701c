"""Every transformation reaches into every wrapper, and a custom derivative survives it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas

from onnx2jax import Padded, convert
from onnx2jax.jax_support.equations import all_eqns
from onnx2jax.transforms.division import ALWAYS_EXACT
from onnx2jax.transforms.jaxprs import trace
from onnx2jax.transforms.low_precision import narrowed
from tests.helpers.onnx_models import assert_close, normal, parse

f32 = np.float32
pytestmark = pytest.mark.filterwarnings("error:a part of this model")


def with_custom_jvp(f, factor=1):
    g = jax.custom_jvp(f)
    g.defjvp(lambda x, t: (f(*x), factor * jax.jvp(f, x, t)[1]))
    return g


def with_custom_vjp(f, factor=1):
    g = jax.custom_vjp(f)
    g.defvjp(lambda x: (f(x), x), lambda x, t: (factor * jax.vjp(f, x)[1](t)[0],))
    return g


def in_shard_map(f):
    whole, mesh = jax.sharding.PartitionSpec(), jax.sharding.Mesh(jax.devices()[:1], "all")
    return jax.shard_map(f, mesh=mesh, in_specs=whole, out_specs=whole)


WRAPPERS = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "custom_jvp": with_custom_jvp,
    "custom_vjp": with_custom_vjp,
    "cond": lambda f: lambda x: lax.cond(x[0] != 7, f, jnp.negative, x),
    "scan": lambda f: lambda x: lax.map(f, x[None])[0],
    "nested": lambda f: jax.checkpoint(with_custom_vjp(jax.jit(with_custom_jvp(f)))),
    "shard_map": in_shard_map,
}
CUSTOM = [with_custom_jvp, with_custom_vjp]


def with_rule(function, **options):
    proto = parse("g (float[n] x) => (float[n] y) { y = Relu(x) }")
    return convert(proto, rules={("", "Relu"): function}, **options)


def value_and_slope(function, x):
    y, pull_back = jax.vjp(function, x)
    return y, pull_back(jnp.ones_like(y))[0]


@pytest.mark.optimised
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_division_is_true(wrapper):
    model, x = with_rule(WRAPPERS[wrapper](lambda x: x / 41)), 41 * np.arange(1, 9, dtype=f32)
    y, slope = jax.jit(lambda x: value_and_slope(model, x))(x)
    np.testing.assert_array_equal([model(x), y], [x / 41] * 2)
    assert_close(slope, np.full(8, 1 / 41, f32))


@pytest.mark.optimised
def test_a_division_is_true_in_a_loop_and_in_a_primitive_that_nothing_names():
    def solved(x):
        return lax.custom_linear_solve(lambda y: 41 * y, x, lambda _, b: b / 41)

    def looped(x):
        return lax.while_loop(lambda y: y[0] > 1.5, lambda y: y / 41, x)

    x = 41 * np.arange(1, 9, dtype=f32)
    for rule in (solved, looped):
        np.testing.assert_array_equal(with_rule(rule)(x), x / 41)


def test_a_pallas_kernel_is_left_as_it_is():
    def halve(x, y):
        y[...] = x[...] / 2

    x = normal(4)
    function = trace(pallas.pallas_call(halve, jax.ShapeDtypeStruct(x.shape, x.dtype)), x)
    replayed = trace(lambda x: function(x, rules=ALWAYS_EXACT), x)
    assert lax.div_p in {eqn.primitive for eqn in all_eqns(replayed.code.eqns)}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_the_factors_of_a_product_are_narrowed(wrapper):
    w, x, half = normal(4, 4), normal(4, seed=1), np.dtype(jnp.bfloat16)
    function = trace(WRAPPERS[wrapper](lambda x: x @ w), x)

    def rounded(x):
        return function(x, rules=narrowed(half))

    y, slope = jax.jit(lambda x: value_and_slope(rounded, x))(x)
    expected = x.astype(half).astype(f32) @ w.astype(half).astype(f32)
    assert_close((jax.jit(rounded)(x), y), (expected, expected), 1e-6)
    assert_close(slope, w.sum(1), 2e-2)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_an_unused_value_gives_no_nan(wrapper):
    proto = parse("""g (float[n] x) => (y) <float zero = {0}> {
        positive = Greater(x, zero)  root = Sqrt(x)  y = Where(positive, root, x) }""")
    model = convert(proto, rules={("", "Sqrt"): WRAPPERS[wrapper](lambda x: x / jnp.sqrt(x))})
    slope = jax.grad(lambda x: model(x).sum())
    for call in (slope, jax.jit(slope)):
        assert_close(call(f32([-1, 0, 4])), f32([1, 1, 0.25]))


def centred(x):
    return jnp.sin(x - x.sum() / x.shape[0])


@pytest.mark.parametrize("wrapper", [name for name in WRAPPERS if name != "shard_map"])
def test_padding_reaches_no_value_and_no_gradient(wrapper):
    model, x = with_rule(WRAPPERS[wrapper](centred)), normal(3)

    def padded(x):
        return model(Padded(x, {0: 3})).array

    got = jax.jit(lambda x: value_and_slope(padded, x))(np.pad(x, (0, 2), constant_values=np.nan))
    assert_close(got, tuple(np.pad(y, (0, 2)) for y in value_and_slope(centred, x)))


@pytest.mark.parametrize("options", [{}, {"max_dims": {"n": 16}}, {"remat": True}])
@pytest.mark.parametrize("custom", CUSTOM)
def test_a_custom_derivative_survives(custom, options):
    model, x = with_rule(custom(centred, factor=3), **options), normal(5)
    y, slope = value_and_slope(centred, x)
    assert_close(value_and_slope(model, x), (y, 3 * slope))


@pytest.mark.parametrize("custom", CUSTOM)
def test_a_custom_derivative_has_derivatives(custom):
    def curvature(f):
        return jax.jit(jax.grad(lambda x: (value_and_slope(f, x)[1] ** 2).sum()))(normal(4))

    rule = custom(centred, factor=3)
    assert_close(curvature(with_rule(rule)), curvature(rule))


def test_a_backward_pass_hands_no_padding_to_a_weight():
    proto = parse("g (float[n] x, float[1] w) => (y) { s = Add(x, w)  y = Relu(s) }")
    rule = jax.custom_vjp(lambda x: x)
    rule.defvjp(lambda x: (x, None), lambda _, t: (t + 1,))
    model = convert(proto, rules={("", "Relu"): rule}, max_dims={"n": 16})
    assert_close(jax.grad(lambda w: model(normal(3), w).sum())(f32([2])), f32([6]))


def test_a_custom_vjp_may_close_over_a_traced_value_and_give_integers():
    def rule(x):
        scale = lax.stop_gradient(x.max())
        f = jax.custom_vjp(lambda x: (x / scale, x.argmax()))
        f.defvjp(lambda x: ((x / x.max(), x.argmax()), None), lambda _, t: (5 * t[0],))
        return f(x)[0]

    x = f32([1, 4, 2])
    assert_close(value_and_slope(with_rule(rule), x), (x / 4, f32([5, 5, 5])))
