"""Long attention runs in blocks, however it is written, with the same values and gradients."""

import jax
import numpy as np
import pytest

import onnx2jax
from onnx2jax import Padded
from tests.helpers.onnx_models import assert_close, normal, parse, run_onnxruntime

LONG = 2**14  # The scores alone would take 16 bytes for each pair of positions.
HEAD = "g (float[1, 4, n, 8] q, float[1, 4, n, 8] k, float[1, 4, n, 8] v) => (y)"
SCORES = "t = Transpose<perm = [0, 1, 3, 2]>(k)  s = MatMul(q, t)"
CAUSAL = """length = Shape<start = 2, end = 3>(q)  square = Concat<axis = 0>(length, length)
    all = ConstantOfShape<value = float[1] {-1e9}>(square)  one = Constant<value_int = 1>()
    mask = Trilu(all, one)"""
FLAT = "flat = Constant<value_ints = [0, 0, -1]>()" + "".join(
    f" {x}1 = Transpose<perm = [0, 2, 1, 3]>({x})  {x}2 = Reshape({x}1, flat)" for x in "qkv"
)
FORMS = {
    "spelled out": f"""{SCORES} {CAUSAL} root = Constant<value_float = 2.83>()  d = Div(s, root)
        m = Add(d, mask)  p = Softmax(m)  bad = IsNaN(p)  zero = Constant<value_float = 0.0>()
        w = Where(bad, zero, p)  y = MatMul(w, v)""",
    "einsum": """s = Einsum<equation = "bhkd,bhqd->bhqk">(k, q)  p = Softmax(s)
        y = Einsum<equation = "bhqk,bhkd->bqhd">(p, v)""",
    "reshaped": f"""{SCORES} z = Constant<value_ints = [0]>()  r = Squeeze(s, z)  p = Softmax(r)
        u = Squeeze(v, z)  y = MatMul(p, u)""",
    "standard": """e = Constant<value_ints = [0, 2]>()  kk = Gather<axis = 1>(k, e)
        vv = Gather<axis = 1>(v, e)  y = Attention<is_causal = 1, softcap = 9.0>(q, kk, vv)""",
    "fused": f"""{FLAT}
        y = com.microsoft.MultiHeadAttention<num_heads = 4, unidirectional = 1>(q2, k2, v2)""",
}


def network(form):
    return parse(f"{HEAD} {{ {FORMS[form]} }}", 23)


def inputs(length):
    return [normal(1, 4, length, 8, seed=seed) for seed in range(3)]


def gradient(model, *args):
    return jax.grad(lambda args: (model(*args) ** 2).sum())(args)


def scratch(function, *args):
    return jax.jit(function).lower(*args).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.sampled(5)
@pytest.mark.parametrize("form", FORMS)
def test_values_and_gradients_are_those_of_the_plain_form(form):
    proto, args = network(form), inputs(2063)
    model, plain = onnx2jax.convert(proto), onnx2jax.convert(proto, optimise=False)
    assert_close(model(*args), run_onnxruntime(proto, dict(zip("qkv", args, strict=True))), 2e-5)
    assert_close(gradient(model, *args), gradient(plain, *args), 2e-4)
    assert scratch(gradient, model, *inputs(LONG)) < LONG**2


@pytest.mark.long
def test_forward_mode_batches_and_padding():
    proto, args = network("spelled out"), inputs(2000)
    model, plain = onnx2jax.convert(proto), onnx2jax.convert(proto, optimise=False)
    assert_close(jax.jvp(model, args, args), jax.jvp(plain, args, args), 2e-4)
    assert_close(jax.vmap(model)(*(x[None] for x in args))[0], plain(*args), 2e-5)

    def padded(n, *args):
        return model(*(Padded(x, {2: n}) for x in args)).array

    grown = [np.pad(x, [(0, 0), (0, 0), (0, 64), (0, 0)], constant_values=np.nan) for x in args]
    got = jax.jit(lambda n, *args: gradient(lambda *args: padded(n, *args), *args))(2000, *grown)
    assert_close([x[:, :, :2000] for x in got], gradient(plain, *args), 2e-4)
    assert scratch(padded, 2000, *inputs(LONG)) < LONG**2


@pytest.mark.long
def test_narrow_products_are_blocked_too():
    model = onnx2jax.convert(network("standard"), dtype="bfloat16")
    plain = onnx2jax.convert(network("standard"), dtype="bfloat16", optimise=False)
    assert_close(model(*inputs(2064)), plain(*inputs(2064)), 1e-2)
    assert scratch(gradient, model, *inputs(LONG)) < LONG**2


def attend(q, k, v):
    weights = jax.lax.exp(q @ k.mT)
    return weights / weights.sum(-1, keepdims=True) @ v


@pytest.mark.parametrize(
    "rule",
    [
        jax.checkpoint(attend),
        lambda q, k, v: jax.lax.cond(q.sum() != 7, attend, lambda q, *_: q, q, k, v),
        lambda *args: jax.lax.map(lambda rows: attend(*rows), args),
    ],
    ids=["checkpoint", "branch", "loop"],
)
@pytest.mark.sampled(3)
def test_attention_inside_a_body_is_blocked(rule):
    proto = parse(f"{HEAD} {{ y = Attention(q, k, v) }}", 23)
    model, args = onnx2jax.convert(proto, rules={("", "Attention"): rule}), inputs(2063)
    assert_close(model(*args), attend(*args), 2e-5)
    assert_close(gradient(model, *args), gradient(attend, *args), 2e-4)
    assert scratch(gradient, model, *inputs(LONG)) < LONG**2


@pytest.mark.long
def test_probabilities_that_are_an_output_stay_whole():
    proto = parse(f"{HEAD[:-1]}, p) {{ {SCORES} p = Softmax(s)  y = MatMul(p, v) }}")
    feeds = dict(zip("qkv", inputs(2064), strict=True))
    assert_close(onnx2jax.convert(proto)(feeds), run_onnxruntime(proto, feeds), 2e-5)
