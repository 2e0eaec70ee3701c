import pickle

import jax
import numpy as np
import pytest

import onnx2jax
from tests.helpers.onnx_models import assert_close, assert_matches, normal, parse, run_onnxruntime

BIG, INT64_MAX = 2**40 + 5, np.iinfo(np.int64).max
ADD = "g (int64[N] x) => (int64[N] y) { y = Add(x, k) }"


@pytest.mark.parametrize(("x", "k"), [([BIG], 1), ([BIG] * 1000, 1), ([1], BIG), ([1], INT64_MAX)])
def test_value_that_does_not_fit_names_x64(x, k):
    with pytest.raises(onnx2jax.Onnx2JaxError, match="x64"):
        onnx2jax.convert(parse(ADD, k=np.int64(k)))(np.int64(x))


def test_x64_keeps_the_models_types(x64):
    assert_matches(parse(ADD, k=np.int64(BIG)), {"x": np.int64([BIG])})


def test_static_values_stay_64_bits_wide():
    proto = parse(
        "g (float[N] x) => (int64[1] y) { n = Shape(x)  wide = Mul(n, k)  y = Div(wide, k) }",
        k=np.int64(BIG),
    )
    assert_matches(proto, {"x": normal(3)})


def test_sentinel_as_an_input_keeps_its_meaning():
    proto = parse("g (float[N] x, int64[1] a, int64[1] b) => (float[?] y) { y = Slice(x, a, b) }")
    assert_matches(proto, {"x": normal(4), "a": np.int64([1]), "b": np.int64([INT64_MAX])})


HASH = """g (int64[n] x) => (y) <int64 k = {1000003}, int64 bins = {50021}> {
    a = Mul(x, k)  b = Mul(a, k)  y = Mod(b, bins) }"""

CALLS = {
    "plain": lambda f, x: f(x),
    "jit": lambda f, x: jax.jit(f)(x),
    "closed over": lambda f, x: jax.jit(lambda: f(x))(),
    "vmap of jit": lambda f, x: jax.vmap(jax.jit(f))(x[None])[0],
    "scan": lambda f, x: jax.lax.map(f, x[None])[0],
    "export": lambda f, x: jax.export.export(jax.jit(f))(symbolic(x)).call(x),
}


def symbolic(x):
    dtype = jax.dtypes.canonicalize_dtype(x.dtype)
    return jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), dtype)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("call", CALLS)
def test_64_bits_inside_whatever_the_callers_setting(call):
    variance = """g (float[n] x) => (y) { d = Cast<to = 11>(x)  s = Mul(d, d)
        a = ReduceMean<keepdims = 0>(s)  m = ReduceMean<keepdims = 0>(d)  q = Mul(m, m)
        v = Sub(a, q)  y = Cast<to = 1>(v) }"""
    for text, x in ((HASH, np.int64([5, 30000, 41234])), (variance, normal(100) + 101325)):
        want = run_onnxruntime(parse(text), {"x": x})
        assert_close(CALLS[call](onnx2jax.convert(parse(text)), x), want, 1e-4)
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("call", ["plain", "closed over"])
def test_numpy_inputs_keep_all_their_bits(call):
    proto = parse("g (int64[n] x) => (y) { y = Mod(x, k) }", k=np.int64(1000))
    assert CALLS[call](onnx2jax.convert(proto), np.full(300, BIG)).tolist() == [BIG % 1000] * 300


def test_every_kind_of_input_is_wide():
    text = """g (int64[1] x, int64[1] k, float[1] f) => (y) <int64[1] bins = {7}> {
        a = Mul(x, x)  b = Mul(k, k)  c = Add(a, b)  n = Mod(c, bins)  y = Expand(f, n) }"""
    proto, x, f = parse(text, k=np.int64([1])), np.int64([100_000]), np.ones(1, np.float32)
    model, want = onnx2jax.convert(proto), np.ones(2 * 10**10 % 7, np.float32)
    assert_close(model(x=x, k=x, f=f), want)
    assert_close(jax.jit(lambda f: model(x=x, k=x, f=f))(f), want)
    undeclared = parse("g (x) => (y) { a = Mul(x, x)  y = Div(a, x) }")
    assert_close(onnx2jax.convert(undeclared)(x), x)


def test_a_double_weight_has_the_files_digits_until_it_is_tuned():
    w = np.array([101325.123456, 2.0])
    proto, x = parse("g (double[2] x) => (y) { y = Sub(x, w) }", w=w), w + 1e-3
    model = assert_matches(proto, {"x": x}, jit=False, tolerance=1e-8)
    assert model.params["w"].dtype == np.float32
    assert_close(model.apply(model.params, x), np.full(2, 1e-3), 1e-8)
    tuned = model.with_params({"w": model.params["w"].at[1].set(3)})
    for same in (tuned, pickle.loads(pickle.dumps(tuned))):
        assert_close(same(x), x - [w[0], 3], 1e-7)
    assert_close(model.apply({"w": np.float32([101325, 2])}, x), x - [101325, 2], 1e-7)


@pytest.mark.filterwarnings("error")
def test_derivatives_through_doubles():
    proto = parse("""g (float[4] x) => (y) <int64 a = {0}, int64[2] pads = {1, 0}> {
        d = Cast<to = 11>(x)  p = Pad(d, pads)  s = CumSum(p, a)
        t = Sin(s)  u = ReduceSum<keepdims = 0>(t)  y = Cast<to = 1>(u) }""")
    model, x = onnx2jax.convert(proto), normal(4)

    def by_hand(x):
        return jax.numpy.sin(x.cumsum()).sum()

    for transform in (jax.grad, jax.jacfwd, jax.hessian, lambda f: jax.grad(jax.checkpoint(f))):
        assert_close(transform(model)(x), transform(by_hand)(x))
        assert_close(jax.jit(jax.vmap(transform(model)))(x[None])[0], transform(by_hand)(x))


def test_a_result_that_does_not_fit_is_a_fault_of_its_own():
    model = onnx2jax.convert(parse("g (int64 x) => (y, z) { y = Mul(x, x)  z = Div(y, x) }"))
    with pytest.raises(onnx2jax.Onnx2JaxError, match=r"'y'.*x64"):
        model(100_000)
    assert jax.jit(model)(100_000) == (np.iinfo(np.int32).min, 100_000)


def test_an_input_that_jit_has_narrowed_is_not_compared_with_larger_constants():
    text = "g (int64[n] x) => (y) { r = Unsqueeze(x, one)  y = Equal(r, keys) }"
    proto = parse(text, one=np.int64([1]), keys=np.int64([BIG, 3]))
    model = assert_matches(proto, {"x": np.int64([BIG, 5])})
    with pytest.raises(onnx2jax.Onnx2JaxError, match=r"input x.*x64"):
        jax.jit(model)(np.int64([BIG, 5]))
    below = parse("g (int64[n] x) => (y) { y = Less(x, k) }", k=np.int64(INT64_MAX))
    assert jax.jit(onnx2jax.convert(below))(np.int64([1])).all()


def test_a_users_rule_keeps_the_callers_default_types():
    seen = []

    def rule(x):
        seen.append(jax.numpy.ones(2).dtype)
        return x * jax.numpy.ones(2)

    proto = parse("g (float[2] x) => (y) { y = Relu(x) }")
    assert_close(onnx2jax.convert(proto, rules={("", "Relu"): rule})(normal(2)), normal(2))
    assert seen == [np.float32]


def test_python_numbers_stay_32_bits_wide():
    proto = parse("""g (float x) => (y) {
        r = Relu(x)  a = Mean(x, x)  b = Mean(r, r)  y = Mul(a, b) }""")
    model = onnx2jax.convert(proto, rules={("", "Relu"): lambda x: jax.numpy.full((), 3.0)})
    assert jax.jit(model)(2.0) == 6
    assert "f64" not in jax.jit(model).lower(2.0).as_text()


def test_a_patch_keeps_all_its_bits():
    model = onnx2jax.convert(parse(HASH))
    assert model.run({"x": [1]}, patches={"b": np.int64([BIG])})["y"] == BIG % 50021


@pytest.mark.filterwarnings("error")
def test_a_seeded_draw_needs_no_x64():
    model = onnx2jax.convert(parse("g (float[2] x) => (y) { y = RandomNormalLike<seed = 1.0>(x) }"))
    assert_close(jax.jit(model)(normal(2)), model(normal(2)))


def test_dtype_float32_narrows_a_float64_model():
    text = "g (double[n, 2] x) => (y) { p = MatMul(x, w)  y = Sub(p, c) }"
    proto, x = parse(text, w=np.eye(2), c=np.array(1e9)), np.full((1, 2), 1e9 + 1)
    assert onnx2jax.convert(proto)(x).tolist() == [[1, 1]]
    narrow = onnx2jax.convert(proto, dtype="float32")
    assert narrow(x).tolist() == [[0, 0]]
    assert "f64" not in jax.jit(narrow).lower(x).as_text()
