"""No node, and none of the user's code, takes padding for data."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from onnx2jax import Onnx2JaxError, Padded, convert
from onnx2jax.jax_support.kernel import Kernel
from onnx2jax.sizes.symbols import Bound, Sizes
from tests.helpers.onnx_models import assert_close, normal, parse, run_onnxruntime

f32 = np.float32
RELU = "g (float[n] x) => (float[n] y) { y = Relu(x) }"
exact_sizes = pytest.mark.filterwarnings("ignore:a part of this model")


def with_rule(function, **options):
    return convert(parse(RELU), rules={("", "Relu"): function}, **options)


POSITIVES = """g (float[n] x) => (y, p) <float z = {0}, int64[2] axes = {0, 2}> {
    k = Greater(x, z)  %s  u = Unsqueeze(p, axes)  %s  y = ReduceMean<keepdims = 0>(f) }"""
BRANCHES = """top = ReduceMax<keepdims = 0>(x)  any = Greater(top, z)
    p = If(any) <then_branch = a () => (float[?] t) { t = Compress(x, k) },
    else_branch = b () => (float[?] e) { e = Identity(x) }>"""


@exact_sizes
def test_a_node_that_cannot_be_bounded_runs_at_the_true_size_of_max_sizes():
    proto, x = parse(POSITIVES % ("p = Compress(x, k)", "f = DFT(u)")), f32([1, -1, 2, -3, 5])
    model = convert(proto, max_sizes={"p": 4})
    y, _ = run_onnxruntime(proto, {"x": x})
    assert_close(model(x), (y, f32([1, 2, 5, 0]), np.int64(3)))
    with pytest.raises(Onnx2JaxError, match="size 5, above its bound of 4"):
        model(abs(x))
    with pytest.raises(Onnx2JaxError, match=r"padded sizes: node 'f"):
        jax.jit(model)(x)


@exact_sizes
@pytest.mark.parametrize("op", ["ReduceMax", "ArgMin"])
def test_the_best_of_what_was_found_fits_inside_jit(op):
    proto = parse(f"""g (float[n] x) => (y) <float z = {{0}}> {{
        k = Less(x, z)  p = Compress(x, k)  s = Softmax(p)  y = {op}(s) }}""")
    model, x = convert(proto, max_sizes={"p": 4}), f32([1, -1, 2, -3, 5])
    for call in (model, jax.jit(model)):
        assert_close(call(x)[0], run_onnxruntime(proto, {"x": x}))
    assert not jax.jit(model)(abs(x))[0] >= 0


@exact_sizes
def test_a_branch_hands_out_no_padding():
    proto, x = parse(POSITIVES % (BRANCHES, "f = Identity(u)")), f32([1, -1, 2, -3, 6])
    model = convert(proto, max_sizes={"t": 5})
    assert model(x)[0] == 3
    with pytest.raises(Onnx2JaxError, match=r"\(If"):
        jax.jit(model)(x)


@exact_sizes
def test_a_reshape_into_pairs_drops_no_odd_entry():
    proto = parse("""g (float[n] x) => (y) <int64[1] two = {2}> { n = Shape(x)  half = Div(n, two)
        shape = Concat<axis = 0>(half, two)  p = Reshape(x, shape)
        y = ReduceSum<keepdims = 0>(p) }""")
    model, x = convert(proto, max_dims={"n": 64}), np.ones(8, f32)
    assert model(x[:6]) == jax.jit(model)(Padded(x, {0: 6})) == 6
    assert np.isnan(jax.jit(model)(Padded(x, {0: 7})))
    with pytest.raises(Onnx2JaxError, match="Reshape"):
        model(x[:7])


def test_a_plain_input_is_padded_only_where_the_graph_says_so():
    text = "g (float[n] x, float[n] w, float[n] v) => (y) { p = Mul(x, w)  %s }"
    x, w = Padded(f32([1, 2, np.nan]), {0: 2}), f32([3, 4, 5])
    tied = convert(parse(text % "y = Add(p, v)"))
    free = convert(parse(text % "s = ReduceSum(v)  y = Add(p, s)"))
    for call in (lambda f: f, jax.jit):
        assert_close(call(tied)(x, w, w).trim(), f32([6, 12]))
        assert_close(call(free)(x, w, Padded(w, {0: 3})).trim(), f32([15, 20]))
        with pytest.raises(Onnx2JaxError, match="axis 0 of 'v'"):
            call(free)(x, w, w)


@exact_sizes
@pytest.mark.parametrize(
    "rule",
    [
        lambda x: x[::-1] if x.shape[0] % 2 == 0 else x,
        lambda x: x if x.shape[0] % 2 else -x,
        lambda x: x * (2 if x.shape == (4,) else 1),
        lambda x: x * {4: 2}.get(x.size, 1),
        lambda x: x * (3 if x.shape[0] != 4 else 1),
    ],
)
def test_a_rule_that_looks_at_a_size_gets_its_value(rule):
    model = with_rule(rule, max_dims={"n": 64})
    for x in (normal(3), normal(4)):
        assert_close(model(x), rule(x))
    with pytest.raises(Onnx2JaxError, match="looks at a size"):
        jax.jit(model)(Padded(normal(8), {0: 4}))


@pytest.mark.filterwarnings("error")
def test_a_rule_whose_question_has_one_answer_stays_bounded():
    def rule(x):
        return x if x.shape[0] == 1 else jax.checkpoint(lambda x: x - x.sum() / x.shape[0])(x)

    assert_close(with_rule(rule, max_dims={"n": 64})(normal(5)), rule(normal(5)))


@exact_sizes
@pytest.mark.parametrize("kind", [jax.custom_jvp, jax.custom_vjp])
def test_a_rule_with_a_loop_keeps_its_own_derivative(kind):
    @kind
    def ceiling(x):
        return jax.lax.while_loop(lambda y: (y < x).any(), lambda y: y + (y < x), jnp.zeros_like(x))

    if kind is jax.custom_jvp:
        ceiling.defjvp(lambda x, t: (ceiling(*x), 2 * t[0]))
    else:
        ceiling.defvjp(lambda x: (ceiling(x), None), lambda _, t: (2 * t,))
    model, x = with_rule(ceiling, max_dims={"n": 16}), f32([0.5, 1.5, 2.5])
    assert_close(jax.value_and_grad(lambda x: model(x).sum())(x), (f32(6), f32([2, 2, 2])))


@exact_sizes
def test_a_kernel_with_no_rule_is_refused():
    centred = Kernel("centred", lambda x: [x - x.mean()])
    model = with_rule(lambda x: centred(x)[0], max_dims={"n": 64})
    assert_close(model(f32([1, 2, 3])), f32([-1, 0, 1]))


@pytest.mark.parametrize(("to", "factor"), [(2, 100), (5, 10**4), (6, 25 * 10**7), (7, 10**12)])
def test_a_bounded_size_wraps_as_any_number_does(to, factor):
    doubled = "Add(e, e)" if to > 5 else "Identity(e)"  # onnxruntime adds no narrower type.
    text = f"""g (float[n] x) => (y) {{ s = Shape(x)  d = Mul(s, k)  e = Cast<to = {to}>(d)
        f = {doubled}  y = Cast<to = 1>(f) }}"""
    proto = parse(text, k=np.int64([factor]))
    model = convert(proto, max_dims={"n": 64})
    assert_close(model(normal(5)), run_onnxruntime(proto, {"x": normal(5)}))


@exact_sizes
@pytest.mark.parametrize("options", [{}, {"max_dims": {"n": 64, "m": 64}}])
@pytest.mark.parametrize("nodes", ["y = NonZero(a)", "c = Slice(z, s, e)  y = Add(a, c)"])
def test_a_stage_runs_once(nodes, options):
    calls = []
    text = f"""g (float[n] x, float[m] z) => (y) <int64[1] s = {{0}}, int64[1] e = {{3}}> {{
        a = Relu(x)  {nodes} }}"""
    rules = {("", "Relu"): lambda x: jax.debug.callback(calls.append, x[0]) or x}
    proto, feeds = parse(text), {"x": f32([1, 0, 2]), "z": normal(4)}
    assert_close(convert(proto, rules=rules, **options)(feeds), run_onnxruntime(proto, feeds))
    jax.effects_barrier()
    assert len(calls) == 1


def test_an_assumption_does_not_change_what_a_stated_size_means():
    stated = [Bound(0, 9), Bound(0, 9)]
    before = Sizes(stated)
    text = str(jax.core.min_dim(before.dim(0), 5) + before.dim(1))
    after = Sizes([Bound(1, 9), Bound(2, 9)], stated=stated)
    assert [after.value(after.given(text), {0: n, 1: 3}, np) for n in (2, 8)] == [5, 8]


def test_a_warning_points_at_the_callers_line():
    model = with_rule(lambda x: jnp.fft.fft(x).real, max_dims={"n": 64})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        jax.grad(lambda x: model(x).sum())(normal(3))
    assert [warning.filename for warning in caught] == [__file__]
