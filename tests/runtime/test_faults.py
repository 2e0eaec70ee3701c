"""Faults at run time: a plain call raises, and a traced one spoils what depends on them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

from onnx2jax import Onnx2JaxError, Padded, convert
from tests.helpers.onnx_models import assert_close, assert_matches, normal, parse

f32, LEAST = np.float32, np.iinfo(np.int32).min
X, GOOD, BAD = f32([5, 7, 6]), np.int32([2, -3]), np.int32([0, 3])
LOOKUP = "[lookup] picked = Gather(x, at)"
BODY = "b (int64 i, bool c, float[2] s) => (bool more, float[2] t)"

# In each, `y` depends on the lookup.
NETWORKS = {
    "argmax": f"{LOOKUP}  y = ArgMax<keepdims = 0>(picked)",
    "comparison": f"{LOOKUP}  big = Greater(picked, one)  y = Where(big, one, half)",
    "write": "[lookup] y = ScatterElements(x, at, pair)",
    "branch": f"""y = If(yes) <then_branch = a () => (float[2] picked) {{ {LOOKUP} }},
        else_branch = b () => (float[2] e) {{ e = Identity(pair) }}>""",
    "fixed loop": f"""y = Loop(three, "", pair) <body = {BODY} {{
        {LOOKUP}  bad = IsNaN(picked)  t = Where(bad, s, picked)  more = Identity(c) }}>""",
    "open loop": f"""y = Loop("", "", pair) <body = {BODY} {{ {LOOKUP}  t = Div(s, picked)
        top = ReduceSum<keepdims = 0>(t)  done = Less(top, half)  more = Not(done) }}>""",
    "loop that NaN would not end": f"""{LOOKUP}  y = Loop("", "", picked) <body = {BODY} {{
        t = Mul(s, half)  top = ReduceSum<keepdims = 0>(t)  done = Less(top, half)
        more = Not(done) }}>""",
}


def network(nodes):
    return parse(f"""g (float[n] x, int64[2] at) => (y, other)
        <float one = {{1}}, float half = {{0.5}}, int64 three = {{3}}, float[2] pair = {{1, 2}}> {{
        other = ReduceSum<keepdims = 0>(x)  yes = Greater(other, one)  {nodes} }}""")


def is_spoilt(y):
    return bool(np.all(np.isnan(y) if y.dtype.kind == "f" else np.asarray(y) == LEAST))


@pytest.mark.parametrize("name", NETWORKS)
def test_a_fault_is_raised_or_spoils_only_what_depends_on_it(name):
    model = assert_matches(network(NETWORKS[name]), {"x": X, "at": np.int64(GOOD)})
    with pytest.raises(Onnx2JaxError, match=r"'lookup'.*index 3 .* size 3"):
        model(X, BAD)
    y, other = jax.jit(jax.vmap(model, (None, 0)))(X, np.stack([BAD, GOOD]))
    assert is_spoilt(y[0])
    assert_close((y[1], other), (model(X, GOOD)[0], f32([18, 18])))


def test_gradients_raise_or_are_nan_for_the_faulty_example_alone():
    model = convert(network(NETWORKS["fixed loop"]))
    slope = jax.grad(lambda x, at: model(x, at)[0].sum())
    with pytest.raises(Onnx2JaxError, match="'lookup'"):
        slope(X, BAD)
    assert np.isnan(jax.jit(slope)(X, BAD)).any()
    second = jax.grad(lambda x: jax.vmap(model, (None, 0))(x, np.stack([BAD, GOOD]))[0][1].sum())
    assert_close(second(X), f32([1, 0, 1]))


def test_a_branch_that_is_not_taken_and_padding_make_no_fault():
    model = convert(network(NETWORKS["branch"]))
    assert_close(model(-X, BAD)[0], f32([1, 2]))
    assert_close(
        jax.vmap(model)(np.stack([-X, X]), np.stack([BAD, GOOD]))[0], f32([[1, 2], [6, 5]])
    )
    model = convert(parse("g (float[n] x, int64[k] at) => (y) { y = Gather(x, at) }"))
    assert_close(model(X, Padded(BAD, {0: 1})).trim(), X[:1])
    assert_close(jax.jit(model)(X, Padded(BAD, {0: 1})).trim(), X[:1])


def test_work_on_weights_alone_is_a_fault_only_in_the_branch_that_is_taken():
    text = """g (bool go) => (y) <int64 at = {3}> { y = If(go) <
        then_branch = a () => (float t) { t = Gather(table, at) },
        else_branch = b () => (float e) { e = ReduceSum<keepdims = 0>(table) }> }"""
    model = convert(parse(text, table=X))
    assert model(False) == jax.jit(model)(False) == 18
    with pytest.raises(Onnx2JaxError, match="index 3"):
        model(True)


def test_a_fault_is_raised_before_its_value_decides_a_size():
    model = convert(network(f"{LOOKUP}  n = Cast<to = 7>(picked)  y = ConstantOfShape(n)"))
    assert model(X, GOOD)[0].shape == (6, 5)
    for is_eager in (False, True):
        with jax.disable_jit(is_eager), pytest.raises(Onnx2JaxError, match=r"'lookup'.*index 3"):
            model(X, BAD)


WAYS = {
    "jit": lambda f: jax.jit(f),
    "vmap": lambda f: lambda x, at: jax.vmap(f, (None, 0))(x, jnp.stack([GOOD, at])),
    "vmap of jit": lambda f: WAYS["vmap"](jax.jit(f)),
    "grad": lambda f: jax.grad(lambda x, at: f(x, at)[0].sum()),
}


@pytest.mark.parametrize("way", WAYS)
def test_checkify_reports_it_and_other_callers_get_no_effect(way):
    function = WAYS[way](convert(network(NETWORKS["fixed loop"])))
    checked = jax.jit(checkify.checkify(function))
    assert checked(X, GOOD)[0].get() is None
    assert "'lookup' (Gather, opset 21): the index 3" in checked(X, BAD)[0].get()
    stored = jax.export.export(jax.jit(function))(X, GOOD).serialize()
    assert_close(jax.export.deserialize(stored).call(X, GOOD), function(X, GOOD))


def test_a_checkpointed_gradient_can_be_exported():
    model = convert(network(NETWORKS["write"]))
    slope = jax.jit(jax.grad(jax.checkpoint(lambda x, at: model(x, at)[0].sum())))
    stored = jax.export.export(slope)(X, GOOD).serialize()
    assert_close(jax.export.deserialize(stored).call(X, GOOD), f32([0, 1, 0]))


def test_a_name_with_braces_stays_text():
    proto = network(NETWORKS["argmax"])
    proto.graph.node[2].name = "{0.real}{"
    with pytest.raises(Onnx2JaxError, match=r"'\{0.real\}\{'"):
        convert(proto)(X, BAD)


def test_a_model_that_can_have_no_fault_checks_nothing():
    text = """g (float[n, 3] x) => (y) <int64[3] at = {2, 0, 1}> {
        picked = Gather<axis = 1>(x, at)  y = ArgMax<axis = 1>(picked) }"""
    error, _ = checkify.checkify(convert(parse(text)))(normal(2, 3))
    assert not jax.tree.leaves(error)


def test_an_invalid_padded_size_is_a_fault():
    model = convert(parse("g (float[n] x) => (y) { y = ArgMax<keepdims = 0>(x) }"))
    error, y = jax.jit(checkify.checkify(lambda n: model(Padded(X, {0: n}))))(4)
    assert is_spoilt(y)
    assert "capacity" in error.get()


@pytest.mark.parametrize(
    ("declared", "x"), [("float16", f32([1, 7e4])), ("uint8", np.int32([1, -1]))]
)
def test_an_input_that_its_type_cannot_hold_is_a_fault(declared, x):
    model = convert(parse(f"g ({declared}[n] x) => (y) {{ y = ArgMax<keepdims = 0>(x) }}"))
    for given in (x, jnp.asarray(x)):
        with pytest.raises(Onnx2JaxError, match=declared):
            model(given)
    assert is_spoilt(jax.jit(model)(x))
    assert jax.jit(model)(x[:1]) == 0


def test_a_weight_that_overflows_float16_is_a_fault():
    text = "g (float16[2] x) => (y) { p = Mul(x, w)  y = ArgMax<keepdims = 0>(p) }"
    model, large = convert(parse(text, w=np.float16([1, 2]))), {"w": f32([1, 7e4])}
    with pytest.raises(Onnx2JaxError, match=r"params\['w'\].*float16"):
        model.with_params(large)
    assert is_spoilt(jax.jit(model.apply)(large, np.ones(2)))
    assert jax.jit(model.apply)({"w": f32([1, 6e4])}, np.ones(2)) == 1
