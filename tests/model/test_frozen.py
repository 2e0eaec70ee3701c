"""The path of a call: frozen models, JAX's settings, the user's rules, and fixed branches."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Var

import onnx2jax
from onnx2jax import Onnx2JaxError
from tests.helpers.onnx_models import (
    assert_close,
    assert_matches,
    normal,
    parse,
    run_onnxruntime,
    small_network,
)

f32 = np.float32
RELU = "g (float[n] x) => (float[n] y) { y = Relu(x) }"


def busy_weights(seed=0):
    """Every product has weights that need work first, one of them inside a branch."""
    text = """g (float[n, 4, 6] x, bool go) => (y) <float step = {0.1}> {
        c = Conv(x, kernel)
        normed = BatchNormalization(c, scale, scale, scale, variance)
        "", h = LSTM<hidden_size = 2>(normed, w, r)
        flat = Flatten<axis = 2>(h)
        decoded = DequantizeLinear(codes, step)
        dense = Gemm<transB = 1>(flat, decoded)
        q, s, z = DynamicQuantizeLinear(dense)
        sums = MatMulInteger(q, square, z)
        wide = Cast<to = 1>(sums)
        y = If(go) <then_branch = a () => (t) { u = Transpose(last)  t = MatMul(wide, u) },
                    else_branch = b () => (e) { e = Identity(wide) }>
    }"""
    shapes = {"kernel": (3, 4, 2), "scale": (3,), "w": (1, 8, 5), "r": (1, 8, 2), "last": (20, 20)}
    weights = {name: normal(*shape, seed=seed) for name, shape in shapes.items()}
    codes = {"codes": normal(20, 2) * 9, "square": normal(20, 20) * 9}
    codes = {name: x.astype(np.int8) for name, x in codes.items()}
    return parse(text, variance=np.ones(3, f32), **weights, **codes)


def test_a_frozen_model_is_called_like_the_model():
    proto, feeds = busy_weights(), {"x": normal(2, 4, 6), "go": np.True_}
    model, want = onnx2jax.convert(proto), run_onnxruntime(proto, feeds)
    frozen = model.frozen()
    assert not hasattr(frozen, "params") and frozen.inputs == model.inputs
    inside_jit = jax.jit(lambda f, feeds: f(feeds))(frozen, feeds)
    frozen_in_jit = jax.jit(lambda m, feeds: m.frozen()(feeds))(model, feeds)
    for got in (frozen(*feeds.values()), frozen.run(feeds)["y"], inside_jit, frozen_in_jit):
        assert_close(got, want, 1e-4)

    def slope(call):
        return jax.grad(lambda x: call(x, True).sum())(feeds["x"])

    assert_close(slope(frozen), slope(onnx2jax.convert(proto, optimise=False)), 1e-3)
    with pytest.raises(Onnx2JaxError, match="store the model"):
        pickle.dumps(frozen)


def test_no_work_on_weights_alone_is_left():
    frozen = onnx2jax.convert(busy_weights()).frozen()
    traced = jax.jit(lambda f, x: f(x, True)).trace(frozen, normal(2, 4, 6))
    jaxpr = traced.jaxpr
    while len(jaxpr.eqns) == 1:  # The stage's jit, and its rule for derivatives.
        (jaxpr,) = (x for x in jaxpr.eqns[0].params.values() if hasattr(x, "eqns"))
    weights = {v for v in jaxpr.jaxpr.invars if v.aval.size > 3 and v.aval.shape != (2, 4, 6)}
    assert len(weights) >= 6
    idle = [e for e in jaxpr.eqns if {v for v in e.invars if isinstance(v, Var)} <= weights]
    used = [e for e in idle if any(isinstance(v, Var) for v in e.invars)]
    # Only the gradient of an integer product would use these casts.
    assert {eqn.primitive.name for eqn in used} <= {"convert_element_type"}


def test_frozen_models_share_code_and_copy_no_weight_that_needs_no_work():
    traces, x = [], normal(4, 3)
    call = jax.jit(lambda frozen, x: traces.append(1) or frozen(x))
    for seed in (0, 1):
        model = onnx2jax.convert(small_network(seed))
        assert_close(call(model.frozen(), x), run_onnxruntime(small_network(seed), {"x": x}))
    assert len(traces) == 1
    assert set(map(id, jax.tree.leaves(model.frozen()))) == set(map(id, jax.tree.leaves(model)))


def test_a_weight_that_many_nodes_use_is_prepared_once():
    nodes = " ".join(
        f"t{i} = Transpose(w)  h{i + 1} = Gemm<transB = 1>(h{i}, t{i})" for i in range(9)
    )
    proto = parse(f"g (float[1, 3] h0) => (h9) {{ {nodes} }}", w=normal(3, 3))
    frozen = onnx2jax.convert(proto).frozen()
    assert len(set(map(id, jax.tree.leaves(frozen)))) == 1
    assert_close(frozen(normal(1, 3)), run_onnxruntime(proto, {"h0": normal(1, 3)}), 1e-4)


@pytest.mark.parametrize(("op", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_a_node_may_prepare_one_weight_for_two_of_its_inputs(op, gates):
    text = f"g (float[3, 1, 2] x) => (y) {{ y = {op}<hidden_size = 2>(x, w, w) }}"
    assert_matches(parse(text, w=normal(1, 2 * gates, 2)), {"x": normal(3, 1, 2)})


@pytest.mark.parametrize("on_host", [np.array, np.asarray, np.float64])
def test_numpy_leaves_are_prepared_once(on_host):
    proto, x = parse("g (float[2] x) => (y) { n = Neg(w)  y = Mul(x, n) }", w=f32([1, 2])), [1, 1]
    model = jax.tree.map(on_host, onnx2jax.convert(proto))
    assert model(x).tolist() == [-1, -2]
    assert model.frozen() is model.frozen()
    assert "neg" not in str(jax.make_jaxpr(model)(f32(x)))


def test_params_are_what_a_call_uses_though_a_numpy_leaf_is_overwritten():
    model, x = jax.tree.map(np.array, onnx2jax.convert(small_network())), normal(2, 3)
    leaf, before = model.params["w1"], model(x)
    leaf[:] = 0
    assert_close([model(x), model.apply(model.params, x)], [before, before])


def test_a_snapshot_on_the_host_survives_a_call_and_a_donation():
    snapshot, x = jax.device_get(onnx2jax.convert(small_network())), normal(2, 3)
    before = snapshot(x)
    jax.jit(lambda m: jax.tree.map(jnp.negative, m), donate_argnums=0)(snapshot)
    assert_close([snapshot(x), snapshot.apply(snapshot.params, x)], [before, before])


def test_only_the_model_lets_a_call_replace_a_weight():
    proto = parse("g (float[2] x, float[2] w) => (y) { n = Neg(w)  y = Mul(x, n) }", w=f32([1, 2]))
    model = onnx2jax.convert(proto)
    assert [model([1, 1]).tolist(), model([1, 1], w=[3, 4]).tolist()] == [[-1, -2], [-3, -4]]
    with pytest.raises(Onnx2JaxError, match="cannot replace its weight 'w'"):
        model.frozen()([1, 1], w=[3, 4])


def test_a_numpy_input_may_be_filled_again_at_once():
    proto = parse("g (float[n, 64] x) => (y) { p = MatMul(x, w)  y = Add(p, x) }", w=normal(64, 64))
    model, frames = onnx2jax.convert(proto), normal(12, 512, 64)
    raw = np.empty(frames[0].nbytes + 64, np.uint8)  # JAX does not copy what is aligned.
    buffer = raw[-raw.ctypes.data % 64 :][: frames[0].nbytes].view(f32).reshape(512, 64)
    results = []
    for frame in frames:
        buffer[:] = frame
        results.append(model(buffer))
    assert_close(results, [model(frame) for frame in frames], 0)


def test_a_new_conversion_traces_its_rules_anew():
    def scaled(x):
        return factor * x

    models = []
    for factor in (2, 3):
        models.append(onnx2jax.convert(parse(RELU), rules={("", "Relu"): scaled}))
        assert models[-1]([1.0]) == factor


def test_a_rule_may_close_over_a_traced_value():
    def loss(a):
        return onnx2jax.convert(parse(RELU), rules={("", "Relu"): lambda x: a * x})([1, 2]).sum()

    assert jax.grad(loss)(1.0) == jax.jit(jax.grad(loss))(1.0) == 3


def test_a_call_obeys_the_settings_of_jax():
    noise = onnx2jax.convert(parse(RELU.replace("Relu", "RandomNormalLike<seed = 1.0>")))
    usual = noise([0, 0])
    with jax.default_prng_impl("rbg"):
        assert (noise([0, 0]) != usual).all()
    proto, feeds = busy_weights(), {"x": normal(2, 4, 6), "go": np.True_}
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        model = onnx2jax.convert(proto)
        assert_close(model(feeds), run_onnxruntime(proto, feeds), 1e-4)
        assert jax.grad(lambda p: model.apply(p, feeds).sum())(model.params)["kernel"].any()


def nested_loops(depth, limit):
    body = "n0 = Relu(s0)"
    for d in range(depth):
        body = f"""n{d + 1} = Loop({limit}, "", s{d + 1}) <body = b (int64 i{d}, bool c{d},
            float s{d}) => (bool k{d}, float n{d}) {{ k{d} = Identity(c{d})  {body} }}>"""
    return parse(
        f"g (float s{depth}, int64 n) => (float n{depth}) <int64 two = {{2}}> {{ {body} }}"
    )


def test_disable_jit_shows_the_values_in_every_trip():
    seen = []
    rules = {("", "Relu"): lambda x: seen.append(float(x)) or x + 1}
    with jax.disable_jit():
        assert onnx2jax.convert(nested_loops(2, "n"), rules=rules)(0.0, 2) == 4
    assert seen == [0, 1, 2, 3]


@pytest.mark.parametrize("limit", ["two", "n"])
@pytest.mark.long
def test_nested_loops_trace_their_body_once(limit):
    traces = []
    rules = {("", "Relu"): lambda x: traces.append(1) or x + 1}
    assert onnx2jax.convert(nested_loops(6, limit), rules=rules)(0.0, 2) == 64
    assert len(traces) == 1


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
@pytest.mark.parametrize("proto", [nested_loops(2, "n"), nested_loops(1, "two"), None])
def test_the_error_of_a_rule_is_the_one_reported(proto, transform):
    proto = proto or parse("""g (float x, int64 n) => (float y) { go = Cast<to = 9>(n)  y = If(go) <
        then_branch = a () => (t) { t = Relu(x) }, else_branch = b () => (u) { u = Neg(x) }> }""")
    model = onnx2jax.convert(proto, rules={("", "Relu"): lambda x: jnp.misspelt(x)})
    with pytest.raises(Onnx2JaxError, match=r"\(Relu.*misspelt"):
        transform(model)(1.0, 2)


CHOICE = """g (float[t] past, float[2] x, int64 mode) => (y) <int64 one = {1}> {
    use = Equal(mode, one)
    y = If(use) <then_branch = a () => (p) { s = Mul(past, w)  p = local.Unknown(s, x) },
                 else_branch = b () => (q) { inner = Relu(x)  q = Neg(inner) }>
}"""


def test_a_fixed_condition_leaves_only_its_branch():
    proto, x = parse(CHOICE, w=f32([1, 2])), f32([1, -1])
    model = onnx2jax.convert(proto, constants={"mode": 0})
    assert [spec.name for spec in model.inputs] == ["x"]
    # Calls and params from before the branch was dropped still fit.
    assert list(model.params) == ["w"]
    for y in (model(x), model(x=x), model([9], x), model([9], x=x), model({"past": [9], "x": x})):
        assert y.tolist() == [-1, 0]
    for cut in ({"outputs": ["inner"]}, {"outputs": ["inner"], "inputs": ["x"]}):
        assert onnx2jax.convert(proto, constants={"mode": 0}, **cut)(x).tolist() == [1, 0]
    with pytest.raises(Onnx2JaxError, match="Unknown"):
        onnx2jax.convert(proto, constants={"mode": 1})


def test_a_condition_that_a_call_may_replace_is_not_fixed():
    proto = parse(CHOICE.replace("local.Unknown", "Add"), w=f32([1, 2]), mode=np.int64(0))
    model = onnx2jax.convert(proto)
    assert [model([1, 1], [1, 1], **mode).tolist() for mode in ({}, {"mode": 1})] == [
        [-1, -1],
        [2, 3],
    ]


def test_a_rule_that_reads_a_traced_value_is_the_one_reported():
    proto = parse(
        """g (string[1] s, float[2] x) => (y) {
        y = Loop(two, "", x) <body = b (int64 i, bool c, v) => (bool d, t) {
            d = Identity(c)  n = Cast<to = 1>(s)  m = local.Mine(v)  t = Add(m, n) }> }""",
        two=np.array(2),
    )
    model = onnx2jax.convert(proto, rules={("local", "Mine"): np.asarray})
    with pytest.raises(Onnx2JaxError, match=r"local\.Mine.*__array__"):
        model(["1"], normal(2))
