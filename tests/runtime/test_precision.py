"""16-bit storage types, true division, what `dtype=` narrows, and what no device may round."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import onnx2jax
from tests.helpers.onnx_models import (
    assert_close,
    assert_matches,
    normal,
    parse,
    run_onnxruntime,
    single_node,
)
from tests.helpers.precisions import BFLOAT16, TF32, with_rounded_factors

f16, f32 = np.float16, np.float32


def products(model, feeds):
    """The lines of the program for a GPU that multiply matrices."""
    traced = jax.jit(lambda model: model(feeds)).trace(model)
    lines = traced.lower(lowering_platforms=("cuda",)).as_text().splitlines()
    return [line for line in lines if "dot_general" in line]


@pytest.mark.parametrize(
    "nodes",
    [
        "s = Pow(x, two)  m = ReduceMean(s, last)  r = Sqrt(m)  y = Div(x, r)",
        "s = Mul(x, x)  t = Transpose(s)  a = Relu(t)  m = ReduceSum(a)  y = Sqrt(m)",
        "t = Transpose(x)  p = MatMul(x, t)  y = Sqrt(p)",
        "q = Div(x, tiny)  y = Mul(q, tiny)",
    ],
)
def test_float16_may_overflow_between_nodes(nodes):
    weights = {"two": f16(2), "tiny": f16(1e-5), "last": np.int64([-1])}
    proto = parse(f"g (float16[1, 4] x) => (y) {{ {nodes} }}", **weights)
    x = f16([[3000, 10, -20, 30]])
    wide = {name: w.astype(f32) if w.dtype == f16 else w for name, w in weights.items()}
    exact = parse(f"g (float[1, 4] x) => (y) {{ {nodes} }}", **wide)
    want = run_onnxruntime(exact, {"x": x.astype(f32)})[0].astype(f16)
    assert_matches(proto, {"x": x}, want=want, tolerance=1e-3)


def test_an_explicit_cast_rounds_unless_float32_was_asked_for():
    proto = parse("""g (float[3] x) => (float[3] y) {
        h = Cast<to = 10>(x)  n = Neg(h)  y = Cast<to = 1>(n) }""")
    x = f32([1.0001, 7e4, 3e-7])
    with np.errstate(over="ignore"):
        assert_matches(proto, {"x": x}, want=-x.astype(f16).astype(f32), tolerance=0)
    assert_matches(proto, {"x": x}, want=-x, tolerance=0, dtype="float32")


def test_float16_factors_stay_narrow_on_a_gpu_unless_float32_was_asked_for():
    proto, feeds = single_node(
        "MatMul", [normal(2, 3, dtype=f16), normal(3, 4, dtype=f16)], stored=[1]
    )
    (line,) = products(onnx2jax.convert(proto), feeds)
    assert "(tensor<2x3xf16>, tensor<3x4xf16>) -> tensor<2x4xf32>" in line
    wide = onnx2jax.convert(proto, dtype="float32")
    assert "f16" not in products(wide, feeds)[0]
    assert (wide(feeds).dtype, wide.params["x1"].dtype) == (f16, np.float32)


@pytest.mark.parametrize(
    "nodes",
    [
        "q = Div(x, d)",
        "p = Mul(x, x)  r = Div(p, d)  q = Div(r, x)",
        "s = Shape(x)  e = Expand(d, s)  q = Div(x, e)",
        "m = ReduceMin(x, last)  e = Mul(m, d)  q = Div(x, e)",
        "u = Unsqueeze(x, last)  t = Tile(u, times)  q = ReduceMean<keepdims = 0>(t, last)",
        "p = Div(x, d)  u = Unsqueeze(p, last)  q = MatMul(u, one)",
    ],
)
def test_a_quotient_is_exact(nodes):
    constants = (
        "float d = {41}, int64[1] last = {-1}, int64[3] times = {1, 1, 41}, float[1] one = {1}"
    )
    proto = parse(f"g (float[8, 255] x) => (y) <{constants}> {{ {nodes}  y = Floor(q) }}")
    feeds = {"x": np.tile(np.arange(1, 256, dtype=f32), (8, 1))}
    model = assert_matches(proto, feeds, tolerance=0)
    with jax.disable_jit():
        assert_close(model(feeds), run_onnxruntime(proto, feeds), 0)


@pytest.mark.parametrize("step", ["Floor(q)", "Where(whole, x, q)", "Floor(logarithm)"])
def test_division_is_exact_before_a_step_whose_result_is_blurred_later(step):
    proto = parse(
        f"""g (float[64, 4] x) => (y) <float one = {{1}}, float c = {{41}}> {{
            q = Div(x, c)  whole = Equal(q, one)  logarithm = Log(q)
            s = {step}  t = Tanh(s)  y = MatMul(t, w) }}""",
        w=np.ones((4, 2), f32),
    )
    assert_matches(proto, {"x": np.full((64, 4), 41, f32)})


def test_a_divisor_whose_reciprocal_is_subnormal():
    proto = parse("g (float[64] x) => (y) { q = Div(x, d)  y = Tanh(q) }", d=f32(2e38))
    assert_matches(proto, {"x": np.linspace(0, 3e38, 64, dtype=f32)})


@pytest.mark.parametrize(
    "nodes",
    [
        "p = Cast<to = 1>(at)  a = MatMul(frequencies, p)  y = Cos(a)",
        "a = MatMul(frequencies, times)  b = Concat<axis = 0>(a, a)  y = Sin(b)",
        "p = Cast<to = 1>(at)  a = MatMul(ones, p)  y = Neg(a)",
        "m = Mul(times, zero)  o = Add(m, lowest)  y = MatMul(ones, o)",
    ],
)
def test_dtype_spares_angles_positions_and_masks(nodes):
    weights = {
        "frequencies": f32(1e4 ** -(np.arange(8) / 8))[:, None],
        "ones": np.ones((8, 1), f32),
        "lowest": np.finfo(f32).min,
        "zero": f32(0),
    }
    proto = parse(f"g (int64[1, 600] at, float[1, 600] times) => (y) {{ {nodes} }}", **weights)
    at = np.arange(600)[None]
    assert_matches(proto, {"at": at, "times": f32(at)}, tolerance=1e-4, dtype="bfloat16")


def test_dtype_spares_the_mask_of_a_fused_attention():
    mask = np.zeros((4, 4), f32)
    mask[0] = np.finfo(f32).min
    proto, feeds = single_node("Attention", [*[normal(1, 2, 4, 8)] * 3, mask], opset=23)
    want = onnx2jax.convert(proto)(feeds)
    assert_matches(proto, feeds, want=want, tolerance=5e-2, dtype="bfloat16")


@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        ("MultiHeadAttention", [normal(1, 3, 16, seed=i) for i in range(3)], {}),
        ("Attention", [normal(1, 3, 16) / 4, normal(16, 48), normal(48)], {}),
        (
            "GroupQueryAttention",
            [normal(1, 3, 32), None, None, None, None, np.int32([2]), np.int32(3)],
            {"kv_num_heads": 1},
        ),
    ],
)
def test_dtype_narrows_the_products_of_microsofts_attention(op, inputs, attributes):
    proto, feeds = single_node(op, inputs, domain="com.microsoft", num_heads=2, **attributes)
    narrow = onnx2jax.convert(proto, dtype="bfloat16")
    lines = products(narrow, feeds)
    assert len(lines) >= 2 and all(line.count("xbf16>") == 2 for line in lines)
    assert_close(narrow(feeds), onnx2jax.convert(proto)(feeds), 5e-2)


def test_a_frozen_model_keeps_its_factors_narrow():
    proto, feeds = single_node("MatMul", [normal(2, 3), normal(3, 4)], stored=[1])
    frozen = onnx2jax.convert(proto, dtype="bfloat16").frozen()
    assert [x.dtype.name for x in jax.tree.leaves(frozen)] == ["bfloat16"]
    assert_close(frozen(feeds), run_onnxruntime(proto, feeds), 5e-2)


@pytest.mark.parametrize(
    "nodes",
    [
        "t = Mul(w, w)  y = Mul(t, x)",
        """t = Div(w, x)  c = ReduceMax<keepdims = 0>(x)  k = Cast<to = 9>(c)
        y = If(k) <then_branch = a () => (p) { p = Mul(t, x) },
            else_branch = b () => (q) { q = Neg(x) }>""",
    ],
)
def test_an_overflow_is_harmless_in_work_on_weights_and_before_a_branch(nodes):
    proto, x = parse(f"g (float16[2] x) => (y) {{ {nodes} }}", w=f16([300, 400])), f16([1e-3] * 2)
    want = f16([90, 160] if "If" not in nodes else [300, 400])
    assert_matches(proto, {"x": x}, want=want, tolerance=2e-3)


def test_a_frozen_model_keeps_no_wide_copy_of_a_weight_that_is_only_moved():
    proto = parse(
        "g (float16[3, 2] x) => (y) { t = Transpose(w)  y = Add(x, t) }", w=normal(2, 3, dtype=f16)
    )
    assert [x.dtype for x in jax.tree.leaves(onnx2jax.convert(proto).frozen())] == [f16]


HALVES = pytest.mark.parametrize("half", ["float16", "bfloat16"])
MANY = 2304  # Ones add up to at most 256 in bfloat16, and to 2048 in float16.
LOOP = """y = Loop(many, , x) <body = b (i, go, s) => (on, t) { on = Identity(go)  %s }>"""


@HALVES
@pytest.mark.parametrize(
    "nodes",
    [
        "y = Gather(w, zeros)",
        "y = GatherElements(w, zeros)",
        "e = Expand(x, length)  y = Add(e, w)",
        "e = Expand(w, length)  y = ScatterElements<reduction = \"add\">(x, zeros, e)",
        LOOP % "t = Add(s, w)",
        LOOP % "t = If(go) <then_branch = a () => (p) { p = Add(s, w) }, "
        "else_branch = b () => (q) { q = Neg(s) }>",
        "p = Mul(w, most)  " + "  ".join(f"{n} = Add(x, w)" for n in "abcdefghijklmnoq")
        + "  r = Sum(a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, q)  y = Add(r, p)",
    ],
)  # fmt: skip
def test_gradients_of_halves_are_summed_wide(nodes, half):
    ones = np.ones(1, jnp.dtype(half))
    counts = {"zeros": np.zeros(MANY, int), "many": np.int64(MANY), "length": np.int64([MANY])}
    most = ones * (MANY - 16)
    proto = parse(f"g ({half}[1] x) => (y) {{ {nodes} }}", w=ones, most=most, **counts)
    model = onnx2jax.convert(proto, trainable=["w"])
    slope = jax.grad(lambda m: m(ones).astype(f32).sum(), allow_int=True)
    assert slope(model).params["w"].tolist() == [MANY]
    assert jax.jit(slope)(model).params["w"].tolist() == [MANY]


def test_bfloat16_is_rounded_by_a_cast_and_not_between_nodes():
    proto = parse("""g (float[2] x) => (float[2] y) <bfloat16 large = {17536}> {
        h = Cast<to = 16>(x)  s = Add(h, large)  d = Sub(s, large)  y = Cast<to = 1>(d) }""")
    x = f32([1.001, 3])  # The constant has the bits of 1024.
    assert_matches(proto, {"x": x}, want=f32([1, 3]), tolerance=0)
    assert_matches(proto, {"x": x}, want=x, tolerance=1e-4, dtype="float32")


def test_bfloat16_factors_stay_narrow_on_accelerators():
    factors = [normal(*shape, dtype=jnp.bfloat16) for shape in [(2, 3), (3, 4)]]
    proto, feeds = single_node("MatMul", factors, stored=[1])
    traced = jax.jit(lambda model: model(feeds)).trace(onnx2jax.convert(proto))
    for platform in ("cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert "(tensor<2x3xbf16>, tensor<3x4xbf16>) -> tensor<2x4xf32>" in text


@pytest.mark.parametrize("size", [7e4, -7e4])
def test_a_factor_that_overflows_float16_is_refused(size):
    text = "g (float[1, 2] x) => (y) { t = Transpose(w)  y = Gemm(x, t, b) }"
    small, large = f32([[1, 2], [3, 4]]), f32([[1, 2], [3, size]])
    feeds = {"x": f32([[1, 1]])}
    assert_matches(parse(text, w=small, b=large[1]), feeds, dtype="float16")
    with pytest.raises(onnx2jax.Onnx2JaxError, match=r"'w' .* too large for float16"):
        onnx2jax.convert(parse(text, w=large, b=small[1]), dtype="float16")


QDQ = (
    "q = QuantizeLinear(x, step)  d = DequantizeLinear(q, step)  v = DequantizeLinear(codes, step)"
)


@pytest.mark.parametrize("mantissa", [TF32, BFLOAT16])
@pytest.mark.parametrize(
    "nodes",
    [
        "p = Cast<to = 1>(at)  y = MatMul(p, w)",
        "a = MatMul(x, w)  y = Sin(a)",
        "t = Transpose(x)  a = MatMul(t, x)  y = Cos(a)",
        "h = Mul(x, row)  a = MatMul(h, w)  b = Add(a, row)  y = Sin(b)",
        "a = MatMul(x, w)  b = Div(a, step)  y = Cast<to = 6>(b)",
        f"{QDQ}  t = Transpose(v)  y = MatMul(d, t)",
    ],
)
def test_accelerators_keep_the_digits_of_integers_and_angles(nodes, mantissa):
    weights = {"w": normal(3, 3), "row": normal(3), "step": f32(0.0137)}
    weights["codes"] = np.int8(normal(3, 3) * 40)
    feeds = {"at": np.int32(normal(4, 3) * 9000), "x": normal(4, 3) * 5}
    text = "g (int32[4, 3] at, float[4, 3] x) => (y, plain) { %s  plain = MatMul(x, w) }"
    proto = parse(text % nodes, **weights)
    got = with_rounded_factors(onnx2jax.convert(proto), mantissa)(feeds)
    want = run_onnxruntime(proto, feeds)
    assert_close(got[0], want[0], 2e-5)
    assert np.abs(got[1] - want[1]).max() > 1e-4


@pytest.mark.parametrize("half", [jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
def test_leaves_that_are_cast_to_16_bits_meet_float32_data(op, half):
    weights = {"w": normal(2, 2, 3, 3), "b": normal(2)}
    rounded = {name: x.astype(half).astype(np.float32) for name, x in weights.items()}
    text, x = f"g (float[1, 2, 6, 6] x) => (y) {{ y = {op}(x, w, b) }}", normal(1, 2, 6, 6)
    model = jax.tree.map(lambda leaf: leaf.astype(half), onnx2jax.convert(parse(text, **weights)))
    (want,) = run_onnxruntime(parse(text, **rounded), {"x": x})
    for y in (model(x), jax.jit(lambda model, x: model(x))(model, x)):
        assert y.dtype == np.float32
        np.testing.assert_allclose(y, want, atol=1e-5)
