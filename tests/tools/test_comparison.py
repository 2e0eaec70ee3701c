import dataclasses
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import onnx2jax
from onnx2jax import Onnx2JaxError
from onnx2jax.model import samples
from onnx2jax.passes import batch_norm
from onnx2jax.tools.distance import relative_error
from tests.helpers.extras import import_or_skip
from tests.helpers.onnx_models import normal, parse, single_node, small_network

NOISY = """g (float[N, 3] x) => (float[N, 3] y) {
    noise = RandomNormalLike(x)
    [mix] noisy = Add(x, noise)
    y = Tanh(noisy)
}"""


def test_symbolic_sizes_need_no_inputs():
    report = onnx2jax.check(small_network())
    assert report and report.first_difference is None
    assert report.inputs == {"x": "float32[1, 3]"}
    assert 0 <= report.errors["y"] < 1e-5
    assert str(report).endswith("agrees with onnxruntime")


@pytest.mark.parametrize(
    ("op", "broken", "node"),
    [("Tanh", jnp.sin, "activation"), ("Gemm", lambda x, w, b: x @ w, "first")],
)
def test_broken_rule_is_named(op, broken, node):
    report = onnx2jax.check(small_network(), {"x": normal(4, 3)}, rules={("", op): broken})
    assert not report
    assert report.first_difference == f"node '{node}' ({op}, opset 21)"


VARIANCE = """squares = Mul(x, x)  a = ReduceMean(squares, last)  [mean] m = ReduceMean(x, last)
    b = Mul(m, m)  [variance] y = Sub(a, b)"""


@pytest.mark.parametrize(
    "nodes",
    [
        VARIANCE,
        f"""z = If(yes) <then_branch = t () => (y) {{ {VARIANCE} }},
                         else_branch = e () => (u) {{ u = Neg(x) }}>  y2 = Neg(z)""",
    ],
)
def test_rounding_is_not_blamed_but_a_rule_that_is_off_by_a_hundredth_is(nodes):
    output = "y2" if "If" in nodes else "y"
    text = f"g (float[8, 2048] x, bool yes) => ({output}) <int64[1] last = {{-1}}> {{ {nodes} }}"
    proto, feeds = parse(text), {"x": normal(8, 2048) + 500}
    report = onnx2jax.check(proto, feeds)
    assert report and report.errors[output] > 1e-3 and "rounding alone" in str(report)
    report = onnx2jax.check(proto, feeds, rules={("", "Sub"): lambda a, b: 1.01 * (a - b)})
    assert not report and "'variance'" in report.first_difference


def test_an_error_that_no_node_makes_on_its_own_is_a_difference(monkeypatch):
    broken = dataclasses.replace(batch_norm._FOLD, function=lambda w, _, s, *__, **___: (w, s))
    monkeypatch.setattr(batch_norm, "_FOLD", broken)
    text = "g (float[1, 2, 3] x) => (y) { c = Conv(x, w)  y = BatchNormalization(c, s, s, s, s) }"
    report = onnx2jax.check(parse(text, w=normal(2, 2, 1), s=np.float32([2, 3])))
    assert not report and report.first_difference is None


def test_made_up_inputs_suit_a_language_model():
    proto = parse(
        """g (int64[batch, new] input_ids, int64[batch, total_length] attention_mask,
            int64[batch, new] position_ids, float[batch, 2, past_length, depth] past_key) => (y) {
        words = Gather(table, input_ids)
        places = Gather(table, position_ids)
        tokens = Add(words, places)
        keys = Transpose<perm = [0, 2, 1, 3]>(tokens)
        all = Concat<axis = 2>(past_key, keys)
        mask = Cast<to = 1>(attention_mask)
        y = MatMul(mask, all)
    }""",
        table=normal(40, 2, 80),
    )
    report = onnx2jax.check(proto)
    assert report and report.inputs["past_key"] == "float32[1, 2, 5, 80]"
    feeds = next(samples.candidates(onnx2jax.convert(proto).inputs, {}))
    assert feeds["position_ids"].tolist() == [list(range(5, 37))]
    assert feeds["attention_mask"].tolist() == [[1] * 37]


def test_made_up_positions_fit_a_static_cache():
    text = """g (int64[1, new] input_ids, int64[new] cache_position, float[1, 1, 24, 3] past_key)
        => (y) { old = Gather<axis = 2>(past_key, cache_position)
        words = Gather(table, input_ids)  y = Add(old, words) }"""
    report = onnx2jax.check(parse(text, table=normal(2, 3)))
    assert report and report.inputs["cache_position"] == "int64[8]"


def test_matmul_nbits_is_compared_with_the_exact_mode():
    codes = np.random.default_rng(0).integers(0, 256, (8, 2, 16), np.uint8)
    sizes = {"K": 64, "N": 8, "block_size": 32, "accuracy_level": 4}
    inputs = [normal(3, 64), codes, normal(16)]
    proto, feeds = single_node(
        "MatMulNBits", inputs, domain="com.microsoft", stored=[1, 2], **sizes
    )
    assert onnx2jax.check(proto, feeds).errors["y0"] < 1e-5


def test_sizes_are_tried_until_one_fits():
    proto = parse("g (float[N, K] x) => (float[N, 2] y) { y = MatMul(x, w) }", w=normal(224, 2))
    assert onnx2jax.check(proto).inputs == {"x": "float32[1, 224]"}
    proto = parse("g (float[N, K] x) => (float[N, 2] y) { y = MatMul(x, w) }", w=normal(7, 2))
    with pytest.raises(Onnx2JaxError, match=r"\['x'\] were made up; give real inputs"):
        onnx2jax.check(proto)


def test_cut_and_fixed_inputs():
    proto = parse("""g (float[6] x, int64[2] dims, float[2] other) => (float[?, ?] y, float[2] z) {
        rows = Reshape(x, dims)
        y = Neg(rows)
        z = Abs(other)
    }""")
    report = onnx2jax.check(proto, outputs=["rows"], constants={"dims": [2, 3]})
    assert report and list(report.errors) == ["rows"]


def test_strings_and_sequences():
    proto = parse("""g (string[N] s, seq(float[2]) xs) => (string[N] t, seq(float[2]) ys) {
        t = StringConcat(s, s)
        ys = Identity(xs)
    }""")
    assert onnx2jax.check(proto).errors == {"t": 0, "ys": 0}


def test_both_runtimes_use_the_same_random_draws():
    assert onnx2jax.check(parse(NOISY))
    report = onnx2jax.check(parse(NOISY), rules={("", "Add"): jnp.subtract})
    assert "'mix'" in report.first_difference


def test_draws_that_cannot_be_shared_are_no_difference():
    proto = parse("""g (float[99] x) => (float[99] y) <float half = {0.5}, bool on = {1}> {
        y = Dropout(x, half, on)
    }""")
    with pytest.raises(Onnx2JaxError, match=r"other results on each run.*outputs="):
        onnx2jax.check(proto)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"feeds": {"z": normal(1, 3)}}, r"cannot name 'z'"),
        ({"feeds": {"x": normal(3)}}, r"expected x: float32\[batch, 3\]"),
        ({"feeds": normal(1, 3)}, "maps input names"),
        ({"inputs": ["active"]}, "cannot take inputs="),
    ],
)
def test_wrong_arguments(arguments, message):
    with pytest.raises(Onnx2JaxError, match=message):
        onnx2jax.check(small_network(), **arguments)


def test_missing_runtime_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(Onnx2JaxError, match=r"\[onnxruntime\] extra"):
        onnx2jax.check(small_network())


@pytest.mark.parametrize(
    ("got", "want", "error"),
    [
        ([3.0, 4.5], [3.0, 4.0], 0.1),
        ([np.nan, np.inf, 1], [np.nan, np.inf, 1], 0),
        ([np.nan, 1], [1, 1], np.inf),
        ([1, 1], [np.inf, 1], np.inf),
        ([1, 1], [1], np.inf),
        (["a"], [b"a"], 0),
        (["a"], ["b"], np.inf),
    ],
)
def test_relative_error(got, want, error):
    assert relative_error(np.array(got), np.array(want)) == pytest.approx(error)


@pytest.mark.parametrize("name", ["saved", "frozen.pb"])
@pytest.mark.long
def test_tensorflow_files(tmp_path, name):
    tf = import_or_skip("tensorflow")
    module = tf.Module()
    module.w = tf.Variable(normal(3, 4)) if name == "saved" else normal(3, 4)
    module.call = tf.function(
        lambda x: tf.nn.softmax(tf.tanh(x @ module.w, "act")), autograph=False
    )
    function = module.call.get_concrete_function(tf.TensorSpec([None, 3], name="x"))
    if name == "saved":
        tf.saved_model.save(module, str(tmp_path / name), function)
    else:
        (tmp_path / name).write_bytes(function.graph.as_graph_def().SerializeToString())

    assert str(onnx2jax.check(tmp_path / name)).endswith("agrees with tensorflow")
    report = onnx2jax.check(tmp_path / name, rules={("tensorflow", "Tanh"): lambda x, **_: -x})
    assert "act' (tensorflow.Tanh)" in report.first_difference
    with pytest.raises(Onnx2JaxError, match="write a SavedModel"):
        onnx2jax.check(function)


def test_check_asks_for_the_digits_that_a_cpu_gives():
    asked = []

    def matmul(a, b):
        asked.append(jax.default_matmul_precision.value)
        return a @ b

    proto = parse("g (float[2, 3] x) => (y) { y = MatMul(x, w) }", w=normal(3, 4))
    assert onnx2jax.check(proto, rules={("", "MatMul"): matmul})
    assert set(asked) == {"highest"} and jax.default_matmul_precision.value is None
