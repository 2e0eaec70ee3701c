import pickle

import jax
import numpy as np
import pytest

import onnx2jax
from tests.helpers.onnx_models import assert_close, assert_matches, normal, parse, run_onnxruntime

f32 = np.float32


def network():
    return parse(
        """g (float[N, 2, 2, 2] x) => (float[N, 1] y) <int64[2] flat = {0, -1}, float two = {2}> {
            variance = Identity(var)
            normed = BatchNormalization(x, scale, shift, mean, variance)
            large = Resize(normed, "", scales)
            rows = Reshape(large, flat)
            gain = Constant<value = float[1, 32] {"""
        + ", ".join(["0.5"] * 32)
        + """}>()
            scaled = Mul(rows, gain)
            masked = Add(scaled, mask)
            soft = Softmax(masked)
            squared = Pow(soft, two)
            divided = Div(squared, six)
            w = DequantizeLinear(codes, step)
            hidden = MatMul(divided, w)
            score = MatMul(hidden, last)
            y = Add(score, bias)
        }""",
        **{
            name: abs(normal(2, seed=i)) for i, name in enumerate(["scale", "shift", "mean", "var"])
        },
        scales=f32([1, 1, 2, 2]),
        mask=np.where(np.arange(32) < 30, 0, -np.inf).astype(f32),
        six=f32([6]),
        codes=np.arange(96, dtype=np.int8).reshape(32, 3),
        step=f32(0.1),
        last=normal(3, 1),
        bias=normal(1),
    )


def test_weights_are_sorted_by_use():
    model = assert_matches(network(), {"x": normal(3, 2, 2, 2)})
    assert set(model.params) == {"scale", "shift", "gain", "last", "bias"}
    assert set(model.buffers) == {"mean", "var", "mask", "codes", "step"}


def test_trainable_by_names_or_predicate():
    named = assert_matches(network(), {"x": normal(1, 2, 2, 2)}, trainable=["last", "six"])
    assert set(named.params) == {"last", "six"}
    assert "gain" in named.buffers
    chosen = onnx2jax.convert(network(), trainable=lambda name: name.startswith("s"))
    assert set(chosen.params) == {"scale", "shift"}
    with pytest.raises(onnx2jax.Onnx2JaxError, match=r"trainable cannot name 'lsat'.*'last'"):
        onnx2jax.convert(network(), trainable=["lsat"])


def test_names_that_clash_across_subgraphs_get_a_prefix():
    proto = parse("""g (float[2] x, bool go) => (float[2] y) {
        [choice] y = If(go) <
            then_branch = a () => (float[2] t) <float[2] w = {1, 2}> { t = Mul(x, w) },
            else_branch = b () => (float[2] t) <float[2] w = {3, 4}, float[2] v = {5, 6}> {
                s = Mul(x, w)
                t = Add(s, v)
            }>
    }""")
    model = assert_matches(proto, {"x": normal(2), "go": np.False_})
    assert set(model.params) == {"choice/then_branch/w", "choice/else_branch/w", "v"}


FREQUENCIES = f32(100 ** -(np.arange(4) / 4))
ANGLES = np.arange(9)[:, None] * FREQUENCIES


@pytest.mark.parametrize(
    ("nodes", "weights", "params"),
    [
        ("p = Cast<to = 1>(at)  a = Mul(p, f)  y = Cos(a)", {"f": normal(4)}, []),
        (
            """p = Cast<to = 1>(at)  e = Unsqueeze(f, first)  a = MatMul(p, e)
            b = Concat<axis = 1>(a, a)  c = Cos(b)  s = Sin(b)  m = Mul(c, w)  y = Add(m, s)""",
            {"f": FREQUENCIES, "w": normal(8)},
            ["w"],
        ),
        ("a = Mul(x, f)  y = Sin(a)", {"f": FREQUENCIES}, []),
        ("a = Mul(x, w)  y = Sin(a)", {"w": normal(4)}, ["w"]),
        (
            "a = Mul(x, f)  b = Add(a, w)  y = Sin(b)",
            {"f": FREQUENCIES, "w": normal(4)},
            ["f", "w"],
        ),
        ("a = Mul(x, f)  s = Sin(a)  y = Div(s, f)", {"f": FREQUENCIES}, ["f"]),
        (
            "c = Gather(cos, at)  s = Gather(sin, at)  m = Mul(c, w)  y = Add(m, s)",
            {"cos": f32(np.cos(ANGLES)), "sin": f32(np.sin(ANGLES)), "w": normal(9, 4)[0]},
            ["w"],
        ),
        ("y = ScatterElements(zeros, at, x)", {"zeros": np.zeros((9, 1), f32)}, []),
        (
            "e = Transpose(zeros)  y = ScatterElements(e, at, x)",
            {"zeros": np.zeros((1, 9), f32)},
            [],
        ),
        ("y = ScatterElements(w, at, x)", {"w": normal(9, 1)}, ["w"]),
        ("y = Add(x, bias)", {"bias": np.zeros(4, f32)}, ["bias"]),
    ],
)
def test_what_is_structure_is_not_trained(nodes, weights, params):
    text = f"g (float[3, 1] x, int64[3, 1] at) => (y) <int64[1] first = {{0}}> {{ {nodes} }}"
    proto, feeds = parse(text, **weights), {"x": normal(3, 1), "at": np.int64([[0], [2], [5]])}
    model = onnx2jax.convert(proto)
    assert sorted(model.params) == params
    assert {*model.params, *model.buffers} == weights.keys()
    assert list(onnx2jax.convert(proto, trainable=list(weights)).params) == list(weights)
    # Params of format version 1 hold them all.
    doubled = {name: 2 * x for name, x in weights.items()}
    assert_close(model.apply(doubled, feeds), run_onnxruntime(parse(text, **doubled), feeds))


def assert_roles(nodes, weights, params, shape=(3, 3), **options):
    scalars = "float eps = {0.001}, float one = {1}, float power = {-0.5}, int64[2] row = {1, -1}"
    text = f"g (float{list(shape)} x) => (y) <{scalars}> {{ {nodes} }}"
    model = onnx2jax.convert(parse(text, **weights), **options)
    assert sorted(model.params) == sorted(params)
    assert {*model.params, *model.buffers} == weights.keys()
    return model


ROOT = "p = Add(v, eps)  d = Sqrt(p)"
AFFINE = "u = Mul(z, gain)  y = Add(u, bias)"
SHIFTED = "t = Mul(m, s)  o = Sub(bias, t)  u = Mul(x, s)  y = Add(u, o)"


@pytest.mark.parametrize(
    ("nodes", "statistics"),
    [
        (f"{ROOT}  c = Sub(x, m)  z = Div(c, d)  {AFFINE}", "mv"),
        (f"{ROOT}  c = Sub(x, m)  u = Mul(gain, c)  z = Div(u, d)  y = Add(z, bias)", "mv"),
        (f"{ROOT}  r = Div(one, d)  s = Mul(gain, r)  {SHIFTED}", "mv"),
        (f"{ROOT}  s = Div(gain, d)  {SHIFTED}", "mv"),
        (
            f"e = CastLike(eps, v)  p = Add(e, v)  r = Pow(p, power)  s = Mul(r, gain) {SHIFTED}",
            "mv",
        ),
        (
            f"""{ROOT}  r = Reciprocal(d)  s = Reshape(r, row)  n = Neg(m)  t = Mul(n, s)
            o = Add(t, bias)  u = Mul(x, s)  z = Add(u, o)  y = Mul(z, gain)""",
            "mv",
        ),
        (f"r = Sqrt(v)  d = Max(r, eps)  c = Sub(x, m)  z = Div(c, d)  {AFFINE}", "mv"),
        (f"d = Reshape(v, row)  c = Sub(x, m)  z = Div(c, d)  {AFFINE}", "mv"),
        (f"c = Sub(x, m)  z = Mul(c, v)  {AFFINE}", "mv"),
        ("a = Mul(x, gain) b = Add(a, bias) d = Reshape(v, row) c = Sub(b, m) y = Div(c, d)", "mv"),
        (f"d = Sqrt(v)  c = Mul(x, d)  z = Add(c, m)  {AFFINE}", ""),
        (f"d = Reshape(v, row)  c = Sub(x, m)  r = Div(c, d)  z = Mul(r, r)  {AFFINE}", ""),
        (f"p = Softplus(v)  d = Sqrt(p)  c = Add(x, m)  z = Div(c, d)  {AFFINE}", ""),
    ],
)
def test_the_statistics_of_a_spelled_out_batch_norm_are_buffers(nodes, statistics):
    weights = {n: np.exp(normal(3, seed=i)) for i, n in enumerate(["m", "v", "gain", "bias"])}
    assert_roles(nodes, weights, weights.keys() - set(statistics))


SHUT = np.triu(np.ones((3, 3), f32), 1)
SCORES = "t = Transpose(x)  s = MatMul(x, t)  z = Add(s, b)  y = Softmax(z)"
LAYER = "s = MatMul(x, x0)  z = Add(s, b)  y = Softmax(z)"


@pytest.mark.parametrize(
    ("nodes", "b", "is_param"),
    [
        (SCORES, -1e4 * SHUT, False),
        (SCORES, -100 * SHUT, False),
        (SCORES, -1e4 * SHUT + normal(3, 3), False),
        (SCORES, f32([0, 0, -1e4]), False),
        (SCORES, normal(3, 3), True),
        (SCORES, normal(3, 3) - 25000, True),
        (SCORES, f32([-25000, 1, 2]), True),
        (
            SCORES.replace("z = Add(s, b)", "m = Trilu(b)  z = Add(s, m)"),
            np.full((3, 3), -1e4),
            False,
        ),
        (LAYER, f32([-25000, 0, 0]), True),
        (LAYER, f32([-np.inf, 0, 0]), False),
        ("y = Add(x, b)", f32([-25000, 0, 0]), True),
        ("y = Gather(b, row)", normal(3, 3) - 1e5 * SHUT, True),
    ],
)
def test_a_mask_is_told_from_a_bias(nodes, b, is_param):
    kernel = {"x0": normal(3, 3)} if nodes == LAYER else {}
    assert_roles(nodes, {"b": f32(b), **kernel}, [*kernel, *["b"] * is_param])


@pytest.mark.parametrize("tuned", [f32([-25000, 3, 4]), f32([1, 2, 3]), np.full(3, -1e5, f32)])
def test_tuning_changes_no_role(tuned, tmp_path):
    weights = {name: normal(3, seed=i) for i, name in enumerate("wb")}
    nodes = "a = Mul(x, w)  s = Sin(a)  z = Add(s, b)  y = Softmax(z)"
    model = assert_roles(nodes, weights, weights).with_params(dict.fromkeys(weights, tuned))
    model.save(tmp_path / "tuned.onnx")
    for again in (onnx2jax.convert(tmp_path / "tuned.onnx"), pickle.loads(pickle.dumps(model))):
        assert jax.tree.structure(again) == jax.tree.structure(model)


def test_params_may_lack_only_what_was_once_a_buffer():
    weights = {"x0": normal(3, 3), "b": normal(3)}
    with pytest.raises(onnx2jax.Onnx2JaxError, match=r"missing \['b'\]"):
        assert_roles(LAYER, weights, weights, (2, 3)).with_params({"x0": normal(3, 3)})


@pytest.mark.parametrize(("heads", "params"), [(1, []), (2, ["b"])])
def test_zeros_for_all_heads_are_a_mask(heads, params):
    weights = {"b": np.zeros((2, heads, 3, 3), f32)}
    proto = parse("g (float[2, 2, 3, 3] x) => (y) { z = Add(x, b)  y = Softmax(z) }", **weights)
    assert list(onnx2jax.convert(proto).params) == params
