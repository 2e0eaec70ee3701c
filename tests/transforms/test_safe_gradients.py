"""What is not selected, or has an incoming gradient of zero, contributes zero and never NaN."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import onnx2jax
from tests.helpers.onnx_models import assert_close, normal, parse

f32 = np.float32
X = f32([-2, 0, 4])

# What is computed for every x but selected only for x > 0, and its first two derivatives at 4.
GUARDED = {
    "r = Sqrt(x)": (1 / 4, -1 / 32),
    "r = Pow(x, half)": (1 / 4, -1 / 32),
    "r = Log(x)": (1 / 4, -1 / 16),
    "r = Div(half, x)": (-1 / 32, 1 / 64),
    "r = Reciprocal(x)": (-1 / 16, 1 / 32),
    "l = Log(x)  r = Mul(x, l)": (np.log(4) + 1, 1 / 4),
    "s = Sqrt(x)  r = Exp(s)": (np.exp(2) / 4, np.exp(2) / 32),
    "l = Log(x)  r = Sin(l)": (
        np.cos(np.log(4)) / 4,
        -(np.sin(np.log(4)) + np.cos(np.log(4))) / 16,
    ),
}


def guarded(nodes, **options):
    text = f"""g (float[3] x) => (float[3] y) <float zero = {{0}}, float half = {{0.5}}> {{
        positive = Greater(x, zero)  {nodes}  y = Where(positive, r, x) }}"""
    return onnx2jax.convert(parse(text), **options)


@pytest.mark.parametrize("nodes", GUARDED)
@pytest.mark.sampled(4)
def test_a_guarded_function_in_every_mode_and_to_second_order(nodes):
    model, (first, second) = guarded(nodes), GUARDED[nodes]

    def total(x):
        return model(x).sum()

    def derivatives(x):
        modes = jax.jacfwd, jax.jacrev
        return [m(model)(x) for m in modes], [m(n(total))(x) for m in modes for n in modes]

    want = [np.diag(f32([1, 1, first]))] * 2, [np.diag(f32([0, 0, second]))] * 4
    assert_close(jax.jit(derivatives)(X), want)


@pytest.mark.parametrize("optimise", [True, False])
@pytest.mark.long
def test_how_a_model_is_called_does_not_change_its_derivatives(optimise):
    model, want = guarded("r = Sqrt(x)", optimise=optimise), f32([1, 1, 0.25])
    for call in (model, model.frozen(), jax.jit(model), jax.checkpoint(model)):
        assert_close(jax.grad(lambda x, call=call: call(x).sum())(X), want)
    assert_close(jax.grad(lambda x: jax.vmap(model)(x).sum())(X[None])[0], want)
    with jax.disable_jit():
        assert_close(jax.grad(lambda x: model(x).sum())(X), want)


def test_a_rule_of_the_users_own_is_guarded_too():
    model = guarded("r = Relu(x)", rules={("", "Relu"): jnp.sqrt})
    assert_close(jax.grad(lambda x: model(x).sum())(X), f32([1, 1, 0.25]))


def test_what_is_selected_still_gives_nan():
    model = onnx2jax.convert(parse("g (float[3] x) => (float[3] y) { y = Sqrt(x) }"))
    assert_close(jax.grad(lambda x: model(x).sum())(X), f32([np.nan, np.inf, 0.25]))
    assert_close(jax.grad(lambda x: model(x)[2])(X), f32([0, 0, 0.25]))


@pytest.mark.long
def test_second_derivatives_where_the_incoming_gradient_is_zero():
    model = onnx2jax.convert(parse("g (float x) => (float y) { y = Log(x) }"))
    for outer in (jax.grad, jax.jacfwd):
        assert_close(outer(jax.grad(lambda x: model(x) ** 2))(f32(1)), f32(2))


@pytest.mark.long
def test_powers_of_zero():
    proto = parse("g (float x) => (float[4] y) { y = Pow(x, e) }", e=f32([0, 1, 2, 3]))
    slope = jax.grad(lambda x: onnx2jax.convert(proto)(x).sum())
    assert_close([slope(f32(0)), jax.grad(slope)(f32(0))], [f32(1), f32(2)])


@pytest.mark.parametrize("loop", ['"", ""', 'two, ""'])
@pytest.mark.long
def test_inside_loops_and_branches(loop):
    condition = "more = Less(i, one)" if loop.startswith('""') else "more = Identity(c)"
    text = f"""g (float[3] x, bool go) => (float[3] y)
        <float zero = {{0}}, int64 one = {{1}}, int64 two = {{2}}> {{
        y = Loop({loop}, x) <body = b (int64 i, bool c, float[3] s) => (bool more, float[3] t) {{
            {condition}
            t = If(go) <then_branch = p () => (float[3] u) {{
                positive = Greater(s, zero)  r = Sqrt(s)  u = Where(positive, r, s)
            }}, else_branch = q () => (float[3] v) {{ v = Neg(s) }}>
        }}>
    }}"""
    model, want = onnx2jax.convert(parse(text)), f32([1, 1, 4**-0.75 / 4])
    assert_close(jax.jit(jax.jacfwd(model))(X, True), np.diag(want))
    both = jax.grad(lambda x: jax.vmap(model, (None, 0))(x, jnp.array([True, False])).sum())
    assert_close(jax.jit(both)(X), want + 1)


@pytest.mark.parametrize("guard", ["", "bad = IsNaN(q)  p = Where(bad, zero, q)"])
@pytest.mark.long
def test_a_fully_masked_row_of_attention(guard):
    text = f"""g (float[2, 3] x, float[2, 2] mask) => (float[2, 3] y) <float zero = {{0}}> {{
        k = Transpose(x)  s = MatMul(x, k)  a = Add(s, mask)  q = Softmax(a)
        {guard or "p = Identity(q)"}  mixed = MatMul(p, x)  y = MatMul(mixed, w) }}"""
    model, x = onnx2jax.convert(parse(text, w=normal(3, 3))), normal(2, 3)

    def gradient(mask):
        return jax.grad(lambda p, x: model.apply(p, x, mask)[1].sum(), (0, 1))(model.params, x)

    assert_close(gradient(f32([[-np.inf] * 2, [0, 0]])), gradient(np.zeros((2, 2), f32)))


@pytest.mark.parametrize("op", ["MatMul", "Conv"])
@pytest.mark.long
def test_a_row_that_is_not_used_does_not_spoil_the_weights_gradient(op):
    proto = parse(
        f"g (float[2, 3, 3] x) => (y) {{ l = Log(x)  y = {op}(l, w) }}", w=normal(1, 3, 3)
    )
    model, good = onnx2jax.convert(proto), np.exp(normal(2, 3, 3))
    bad = good * f32([-1, 1])[:, None, None]

    def gradient(x, row):
        return jax.grad(lambda params: model.apply(params, x)[row].sum())(model.params)["w"]

    assert_close(gradient(bad, 1), gradient(good, 1))
    assert np.isnan(gradient(bad, 0)).all()


LATER = {
    "loop": """y = Loop("", "", x) <body = b (int64 i, bool c, float[1, 4, 4] s) => (bool more,
        float[1, 4, 4] n) { n = MatMul(s, w)  m = ReduceSum(n)  more = Less(m, one) }>""",
    "convolution": "y = Conv(x, w)",
    "quantised product": """q, s, z = DynamicQuantizeLinear(x)  v, t, u = DynamicQuantizeLinear(w)
        p = MatMulInteger(q, v, z, u)  y = Cast<to = 1>(p)""",
}


@pytest.mark.parametrize("name", LATER)
def test_a_backward_pass_keeps_the_precision_of_its_forward_pass(name):
    text = f"g (float[1, 4, 4] x) => (y) <float one = {{1}}> {{ {LATER[name]} }}"
    model = onnx2jax.convert(parse(text, w=normal(1, 4, 4)))

    @jax.jit
    def loss(params, x):
        with jax.default_matmul_precision("highest"):
            return model.apply(params, x).sum()

    traced = jax.jit(jax.grad(loss, (0, 1))).trace(model.params, normal(1, 4, 4))
    lines = traced.lower(lowering_platforms=("cuda",)).as_text().splitlines()
    products = [x for x in lines if ("dot_general" in x or ".convolution" in x) and "xi8>" not in x]
    assert len(products) >= 2
    assert [line for line in products if "HIGHEST" not in line] == []


@pytest.mark.parametrize(
    "nodes",
    [
        "all, y = RNN<hidden_size = 2>(x, w, r)",
        """y = Loop("", "", w) <body = b (int64 i, bool c, s) => (bool more, t) {
            p = MatMul(x, r)  q = ReduceSum<keepdims = 0>(p, first)  t = Add(q, w)
            more = Less(i, one) }>""",
    ],
)
@pytest.mark.long
def test_an_unused_row_is_harmless_where_a_loop_carries_or_captures_it(nodes):
    text = f"""g (float[3, 2, 2] x) => (y) <int64 one = {{1}}, int64[1] first = {{0}}> {{
        {nodes} }}"""
    model = onnx2jax.convert(parse(text, w=normal(1, 2, 2), r=normal(1, 2, 2, seed=1)))
    gradient, x = jax.grad(lambda p, x: model.apply(p, x)[0, 0].sum()), normal(3, 2, 2)
    spoilt = np.where([[True], [False]], x, np.nan)
    assert_close(gradient(model.params, spoilt), gradient(model.params, x))


def test_an_unused_value_gives_no_nan_in_a_backward_pass_inside_other_wrappers():
    root = jax.custom_vjp(jax.numpy.sqrt)
    root.defvjp(lambda x: (root(x), x), lambda x, slope: (slope * 0.5 / root(x),))
    proto = parse("""g (float[n] x) => (y) <float zero = {0}> {
        positive = Greater(x, zero)  root = Sqrt(x)  y = Where(positive, root, x) }""")
    rules = {("", "Sqrt"): lambda x: jax.lax.map(jax.jit(jax.checkpoint(root)), x)}
    model = onnx2jax.convert(proto, rules=rules)
    slope = jax.grad(lambda x: model(x).sum())
    for call in (slope, jax.jit(slope)):
        assert_close(call(np.float32([-1, 0, 4])), np.float32([1, 1, 0.25]))


@pytest.mark.parametrize("optimise", [True, False])
def test_a_nan_that_is_fed_in_and_cropped_away_reaches_no_weight(optimise):
    proto = parse(
        """g (float[1, 32, 24, 24] x) => (y) {
            a = Conv<pads = [1, 1, 1, 1]>(x, w)  b = Tanh(a)
            y = Conv<pads = [1, 1, 1, 1]>(b, v) }""",
        w=normal(64, 32, 3, 3) / 17,
        v=normal(64, 64, 3, 3) / 24,
    )
    model, x = onnx2jax.convert(proto, optimise=optimise), normal(1, 32, 24, 24)
    slopes = jax.jit(jax.grad(lambda p, x: model.apply(p, x)[:, :, :9].sum()))
    gaps = np.where(np.arange(24)[:, None] > 10, np.nan, x)
    assert_close(slopes(model.params, gaps), slopes(model.params, x), 2e-3)
