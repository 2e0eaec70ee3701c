"""Under `jax.debug_nans` and `jax.debug_infs`, healthy models pass and sick ones name a node."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from onnx2jax import Decoder, Onnx2JaxError, Padded, convert
from tests.helpers import deep_models, language_models
from tests.helpers.extras import import_or_skip
from tests.helpers.onnx_models import assert_close, normal, parse, run_onnxruntime

f32, NAN, INF = np.float32, np.nan, np.inf
GOOD, BAD = f32([-1, 2, 3]), f32([-1, 2, 30])
BODY = "b (int64 i, bool c, float[n] s) => (bool more, float[n] t)"

# The first entry makes NaN and infinity that are dropped. An entry above 9 makes NaN that stays.
SAFE_LOG = """[dropped] l = Log(x)  is_above = Greater(x, zero)  safe = Where(is_above, l, zero)
    masked = Where(is_above, x, least)  shares = Softmax(masked)  room = Sub(nine, x)
    [guilty] root = Sqrt(room)  [later] scaled = Mul(root, w)  y = Sum(safe, shares, scaled)"""


def network(nodes, inputs="float[n] x", **weights):
    text = f"""g ({inputs}) => (y) <float zero = {{0}}, float nine = {{9}}, float least = {{-inf}},
        int64 five = {{5}}, int64[1] one = {{1}}, int64[1] end = {{99}}> {{ {nodes} }}"""
    return parse(text, **weights)


@contextmanager
def alarms(nans=True, infs=True):
    with jax.debug_nans(nans), jax.debug_infs(infs):
        yield
        assert (jax.debug_nans.value, jax.debug_infs.value) == (nans, infs)


def raises(match):
    return pytest.raises(FloatingPointError, match=match)


def gradient(model):
    return jax.grad(lambda x: model(x).sum())


WAYS = {
    "plain": lambda model, x: model(x),
    "without jit": lambda model, x: jax.disable_jit()(model.__call__)(x),
    "jit": lambda model, x: jax.jit(model)(x),
    "model as an argument": lambda model, x: jax.jit(lambda m, x: m(x))(model, x),
    "vmap": lambda model, x: jax.vmap(model)(np.stack([GOOD, x])),
    "jit of vmap": lambda model, x: jax.jit(jax.vmap(model))(np.stack([GOOD, x])),
    "grad": lambda model, x: gradient(model)(x),
    "jit of grad": lambda model, x: jax.jit(gradient(model))(x),
    "vmap of grad": lambda model, x: jax.vmap(gradient(model))(np.stack([GOOD, x])),
    "grad of vmap": lambda model, x: gradient(jax.vmap(model))(np.stack([GOOD, x])),
    "apply": lambda model, x: jax.grad(lambda p: model.apply(p, x).sum())(model.params)["w"],
    "frozen": lambda model, x: model.frozen()(x),
    "padded": lambda model, x: model(Padded(f32([*x, NAN, INF]), {0: 3})).array,
    "jit of padded": lambda model, x: jax.jit(model)(Padded(f32([*x, NAN, INF]), {0: 3})).array,
}


@pytest.mark.parametrize("way", WAYS)
def test_a_healthy_call_passes_and_a_sick_one_names_its_node(way):
    proto = network(SAFE_LOG, w=f32([2]))
    with alarms():
        model = convert(proto, trainable=["w"])
        got = WAYS[way](model, GOOD)
        with raises(r"^node 'guilty' \(Sqrt, opset 21\) made NaN"):
            WAYS[way](model, BAD)
    np.testing.assert_array_equal(got, WAYS[way](model, GOOD))
    assert np.isnan(WAYS[way](model, BAD)).any()  # Nothing that was compiled keeps the alarm.


def test_the_padding_of_max_dims_is_no_alarm():
    proto = network("[guilty] l = Log(x)  y = Div(l, x)")
    model, x = convert(proto, max_dims={"n": 64}), f32([1, 2, 3])
    with alarms():
        assert_close(model(x), np.log(x) / x)
        with raises("'guilty'.* made NaN"):
            model(-x)


ORIGINS = {
    "both sides of a Where": """a = Log(x)  [guilty] b = Sqrt(x)  c = Greater(x, nine)
        y = Where(c, a, b)""",
    "a slice of both": """a = Log(x)  [guilty] b = Sqrt(x)  c = Concat<axis = 0>(a, b)
        y = Slice(c, one, end)""",
    "the first of two": "[guilty] a = Log(x)  b = Sqrt(x)  y = Add(b, a)",
    "beside NaN that is dropped": """a = Log(x)  b = Sub(a, nine)  [guilty] c = Sqrt(b)
        y = Slice(c, one, end)""",
    "a narrow domain": "[guilty] a = Log(x)  b = Acosh(a)  c = Atanh(b)  y = ReduceSum(c)",
    "a later stage": """c = Less(x, nine)  a = Compress(x, c)  [guilty] y = Sqrt(a)""",
    "a branch": """c = Greater(nine, zero)  top = ReduceMax<keepdims = 0>(x)  d = Less(top, nine)
        y = If(d) <then_branch = a () => (float[n] p) { [guilty] p = Sqrt(x) },
        else_branch = b () => (float[n] q) { q = Log(x) }>""",
    "before a loop": f"""[guilty] a = Sqrt(x)  y = Loop(five, "", a) <body = {BODY} {{
        t = Log(s)  more = Identity(c) }}>""",
    "the rows of a scan": """y = Scan(x) <num_scan_inputs = 1,
        body = b (float r) => (float t) { [guilty] t = Sqrt(r) }>""",
    "a sequence": """[guilty] a = Sqrt(x)  s = SequenceConstruct(x, a)
        y = ConcatFromSequence<axis = 0>(s)""",
}


@pytest.mark.parametrize("name", ORIGINS)
def test_the_node_is_the_first_whose_value_reaches_a_result(name):
    model = convert(network(ORIGINS[name]))
    with alarms(infs=False), raises("^node 'guilty'"):
        model(GOOD)


def test_a_loop_names_the_trip():
    nodes = f"""y = Loop(five, "", x) <body = {BODY} {{
        late = Abs(s)  [guilty] t = Log(s)  more = Identity(c) }}>"""
    with alarms(), raises("'guilty'.* made NaN in trip 2 "):
        jax.jit(convert(network(nodes)))(f32([2]))  # 0.69, then -0.37.


def test_a_branch_that_is_not_taken_is_no_alarm():
    model = convert(
        network("""top = ReduceMax<keepdims = 0>(x)  c = Greater(top, zero)
            y = If(c) <then_branch = a () => (float[n] p) { p = Sqrt(x) },
            else_branch = b () => (float[n] q) { q = Neg(x) }>""")
    )
    with alarms():
        assert_close(jax.vmap(model)(f32([[4], [-1]])), f32([[2], [1]]))
        assert_close(jax.vmap(gradient(model))(f32([[4], [-1]])), f32([[0.25], [-1]]))


def test_a_value_that_was_given_is_named():
    model = convert(network("y = MatMul(x, w)", "float[1, 3] x", w=normal(3, 2)))
    with alarms():
        with raises("the input 'x' holds NaN"):
            model(f32([[1, NAN, 2]]))
        with raises("the input 'x' holds inf"):
            jax.jit(model)(f32([[1, INF, 2]]))
        sick = model.with_params({"w": np.full((3, 2), NAN)})
        for call in (sick, jax.jit(sick), pickle.loads(pickle.dumps(sick))):
            with raises("^the weight 'w' holds NaN"):
                call(GOOD[None])
        with raises("the weight 'w.* holds NaN"):
            sick.frozen()(GOOD[None])


def test_a_node_that_works_on_weights_alone_is_named():
    nodes = "[guilty] r = Sqrt(w)  c = Greater(x, zero)  y = Where(c, r, x)"
    with alarms():
        model = convert(network(nodes, w=f32([-1, 4, 9])), trainable=["w"])
        assert_close(model(GOOD), f32([-1, 2, 3]))
        with raises("'guilty'"):
            model(-GOOD)


def test_a_batch_norm_that_is_folded_is_named():
    nodes = "[conv] h = Conv(x, w)  [guilty] y = BatchNormalization(h, a, b, mean, variance)"
    weights = {name: np.ones(2, f32) for name in ("a", "b", "mean")} | {"variance": f32([1, -1])}
    model = convert(network(nodes, "float[1, 2, 4, 4] x", w=normal(2, 2, 3, 3), **weights))
    with alarms(), raises("^node 'guilty'"):
        model(normal(1, 2, 4, 4))


def test_the_right_one_of_repeated_blocks_is_named():
    root = "v{i} = Abs(u{i})  t{i} = Mul(v{i}, g{i})  [root{i}] e{i} = Sqrt(t{i})"
    layer = deep_models.LAYER.replace("e{i} = Tanh(u{i})", root)
    model, x = convert(deep_models.transformer(layer=layer)), normal(1, 3, 8)
    assert deep_models.repetitions(model, x)
    with alarms():
        model(x)
        with raises("'root5'"):
            model.apply(model.params | {"g5": -model.params["g5"]}, x)


def test_an_overflow_of_float16_is_named():
    nodes = "[guilty] a = Mul(x, x)  [later] y = Relu(a)"
    model, x = convert(network(nodes, "float16[n] x")), np.float16([1, 300])
    with alarms(nans=False), raises("'guilty'.* made inf"):
        model(x)
    with alarms(infs=False):
        assert np.isinf(np.asarray(model(x))[1])


def test_nan_that_an_infinity_made_names_both():
    model = convert(network("[first] a = Exp(x)  [second] y = Softmax(a)"))
    with alarms(nans=False), raises("^node 'first'.* made inf, from which node 'second'"):
        model(f32([1, 100]))
    with alarms(infs=False), raises("^node 'second'.* made NaN, since node 'first'.* made inf"):
        model(f32([1, 100]))


def test_masks_may_reach_a_result():
    nodes = "c = Greater(x, zero)  a = Where(c, x, least)  [add] b = Add(a, m)  y = LogSoftmax(b)"
    proto = network(nodes, "float[n] x, float[n] m")
    model, feeds = convert(proto), {"x": GOOD, "m": f32([0, -INF, 0])}
    with alarms():
        got = model(feeds)
        with raises("LogSoftmax.* made NaN, since the input 'm' holds -inf"):
            model(np.abs(GOOD), np.full(3, -INF))
    np.testing.assert_array_equal(got, run_onnxruntime(proto, feeds)[0])


@pytest.mark.long
@pytest.mark.parametrize(("outer", "dtype"), [(jax.jit, np.float32), (partial, np.float64)])
def test_a_derivative_that_is_not_finite_names_its_node(outer, dtype):
    root = "[root{i}] t{i} = Sqrt(g{i})  e{i} = Add(u{i}, t{i})"
    layer = deep_models.LAYER.replace("e{i} = Tanh(u{i})", root)
    model, x = convert(deep_models.transformer(dtype=dtype, layer=layer)), normal(1, 3, 8)
    slopes = outer(jax.grad(lambda params: model.apply(params, x).sum()))
    with alarms(), raises("^the derivative of 'root5' made inf"):
        slopes(model.params | {"g5": np.full(8, 0, f32)})


def test_a_patch_is_named():
    model = convert(network(SAFE_LOG, w=f32([2])))
    with alarms(), raises("safe.* made NaN"):
        model.run({"x": GOOD}, patches={"safe": lambda x: jnp.sqrt(-x)})


def test_a_fault_that_would_be_nan_is_raised():
    model = convert(network("[lookup] y = Gather(x, at)", "float[n] x, int64[1] at"))
    for call in (jax.vmap(model, (None, 0)), jax.jit(jax.vmap(model, (None, 0)))):
        with alarms():
            assert_close(call(GOOD, np.int32([[0], [2]])), f32([[-1], [3]]))
            with pytest.raises(Onnx2JaxError, match=r"'lookup'.*index 3"):
                call(GOOD, np.int32([[0], [3]]))


def test_a_global_setting_still_checks_later_calls_of_the_callers_jit():
    def train():
        model = convert(network("[guilty] y = Sqrt(x)", "double[n] x"))
        step = jax.jit(model)
        jax.config.update("jax_debug_nans", True)
        try:
            step(f32([1]))
            step(f32([4]))
            with raises("'guilty'"):
                step(f32([-1]))
        finally:
            jax.config.update("jax_debug_nans", False)

    with ThreadPoolExecutor(1) as pool:  # Earlier contexts have left their mark on this thread.
        pool.submit(train).result()


PROMPTS, MASK = np.int32([[1, 2, 3], [0, 4, 5]]), np.int32([[1, 1, 1], [0, 1, 1]])
USES = {
    "generate": lambda lm: lm.generate(PROMPTS, 4, attention_mask=MASK),
    "beams": lambda lm: lm.generate(PROMPTS, 4, attention_mask=MASK, beams=2),
    "stream": lambda lm: np.stack(list(lm.stream(PROMPTS, 4, top_k=2, rng=jax.random.key(0)))),
    "score": lambda lm: lm.score(np.tile(PROMPTS, 2), attention_mask=np.tile(MASK, 2)),
    "steps": lambda lm: lm(lm(lm.cache(2), PROMPTS, attention_mask=MASK)[1], PROMPTS)[0],
}


@pytest.fixture(scope="module")
def language_model():
    return convert(language_models.with_concat())


@pytest.mark.long
@pytest.mark.parametrize("use", USES)
def test_a_decoder(language_model, use):
    places = np.array(language_model.params["places"])
    places[4] = NAN  # The prompts are shorter.
    sick = language_model.with_params(language_model.params | {"places": places})
    with alarms():
        got = USES[use](Decoder(language_model, 16))
        with raises("the weight 'places' holds NaN"):
            USES[use](Decoder(sick, 16))
    assert_close(got, USES[use](Decoder(language_model, 16)))


@pytest.mark.long
def test_tensorflow_and_tflite():
    tf = import_or_skip("tensorflow")
    from tests.helpers import tf_programs, tflite_files

    def function(x):
        return tf.where(x > 0, tf.math.log(x), 0) + tf.sqrt(9 - x, name="guilty")

    for source in (tf_programs.traced(function, GOOD), tflite_files.from_function(function, GOOD)):
        with alarms():
            model = convert(source)
            assert_close(model(GOOD), function(GOOD).numpy())
            with raises("^node 'guilty'"):
                jax.jit(model)(BAD)


def test_a_decoder_names_the_node_that_overflows(language_model):
    head = jnp.sign(language_model.params["head"]) * 3e38
    lm = Decoder(language_model.with_params(language_model.params | {"head": head}), 16)
    with alarms(), raises(r"'logits' \(MatMul"):
        USES["generate"](lm)
