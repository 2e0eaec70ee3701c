"""Low-rank adapters, against onnxruntime on the files that they are saved to."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest

import onnx2jax
from onnx2jax import Decoder, Onnx2JaxError, Padded
from tests.helpers import language_models
from tests.helpers.onnx_models import assert_close, normal, parse, run_onnxruntime, small_network
from tests.helpers.quantized_models import codes, scales, weight_codes

K, N = 32, 24
X = normal(6, K)
FLOATS = {"w": normal(K, N) / 4}
TRANSPOSED = {"w": normal(N, K) / 4}
GRIDS = {"s": np.float32(0.03), "z": np.uint8(128), "ws": np.float32(0.004), "wz": np.int8(0)}
INT8 = {"w": weight_codes(K, N), **GRIDS}
INT8_TRANSPOSED = {"w": weight_codes(N, K), **GRIDS}
SIZES = f"K = {K}, N = {N}, block_size = 16"
QUANTISED = "q = QuantizeLinear(x, s, z)"
DYNAMIC = "q, qs, qz = DynamicQuantizeLinear(x)"

# For each kind of layer: its nodes, its weights, and the factor that it applies to the product.
LAYERS = {
    "matmul": ("y = MatMul(x, w)", FLOATS, 1),
    "gemm": ("y = Gemm<transB = 1, alpha = 0.5>(x, w, b)", {**TRANSPOSED, "b": normal(N)}, 0.5),
    "both transposed": ("t = Transpose(x) y = Gemm<transA = 1, transB = 1>(t, w)", TRANSPOSED, 1),
    "transpose node": ("i = Identity(w) t = Transpose(i) y = MatMul(x, t)", TRANSPOSED, 1),
    "dequantised": ("d = DequantizeLinear(w, ws, wz) y = MatMul(x, d)", INT8, 1),
    "dequantised and transposed": (
        "d = DequantizeLinear<axis = 0>(w, c) t = Transpose<perm = [1, 0]>(d) y = MatMul(x, t)",
        {"w": weight_codes(N, K), "c": scales(N, size=0.004)},
        1,
    ),
    "batched and transposed": (
        """u = Unsqueeze(x, first) t = Transpose<perm = [0, 2, 1]>(u) d = DequantizeLinear(w, ws)
        p = com.microsoft.FusedMatMul<transA = 1>(t, d) y = Squeeze(p, first)""",
        {**INT8, "first": np.int64([0])},
        1,
    ),
    "integer sums": (
        f"""{DYNAMIC} i = MatMulInteger(q, w, qz, wz) f = Cast<to = 1>(i)
        both = Mul(qs, ws) y = Mul(f, both)""",
        INT8,
        1,
    ),
    "integer to float": (
        f"{DYNAMIC} y = com.microsoft.MatMulIntegerToFloat(q, w, qs, ws, qz, wz)",
        INT8,
        1,
    ),
    "dynamic": ("y = com.microsoft.DynamicQuantizeMatMul(x, w, ws, wz)", INT8, 1),
    "qlinear": (
        f"{QUANTISED} r = QLinearMatMul(q, s, z, w, ws, wz, s, z) y = DequantizeLinear(r, s, z)",
        INT8,
        1,
    ),
    "qgemm": (
        f"{QUANTISED} y = com.microsoft.QGemm<transB = 1>(q, s, z, w, ws, wz)",
        INT8_TRANSPOSED,
        1,
    ),
    "4 bits": (
        f"y = com.microsoft.MatMulNBits<{SIZES}, bits = 4>(x, w, c)",
        {"w": codes(N, 2, 8), "c": scales(N, 2)},
        1,
    ),
    "bnb4": (
        f"y = com.microsoft.MatMulBnb4<{SIZES}, quant_type = 1>(x, w, c)",
        {"w": codes(N * K // 2), "c": scales(N * 2, size=0.3)},
        1,
    ),
}


def layer(kind):
    nodes, weights, _ = LAYERS[kind]
    return parse(f"g (float[n, {K}] x) => (float[n, {N}] y) {{ {nodes} }}", **weights)


def tuned(model, **options):
    adapted = model.with_lora(model.find("*").weights, rank=3, rng=jax.random.key(1), **options)
    params = {n: normal(*x.shape, seed=i) / 6 for i, (n, x) in enumerate(adapted.params.items())}
    return adapted, adapted.with_params(params)


def assert_saves(model, feeds, folder, tolerance=1e-4):
    model.save(folder / "tuned.onnx")
    onnx.checker.check_model(folder / "tuned.onnx")
    assert_close(model(feeds), run_onnxruntime(folder / "tuned.onnx", feeds), tolerance)


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.sampled(3)
def test_an_adapter_adds_its_product(kind, tmp_path):
    model = onnx2jax.convert(layer(kind))
    start, adapted = tuned(model, alpha=6)
    assert {n: x.shape for n, x in start.params.items()} == {"w.lora_A": (3, K), "w.lora_B": (N, 3)}
    assert all(start.buffers[n] is x for n, x in (model.params | model.buffers).items())
    np.testing.assert_array_equal(start(X), model(X))

    def change(params):
        return 2 * LAYERS[kind][2] * X @ params["w.lora_A"].T @ params["w.lora_B"].T

    # Codes give the adapter a rounded input, and may round its result.
    step = 0.04 if kind in ("qlinear", "qgemm", "integer to float") else 1e-5
    want, weights = model(X) + change(adapted.params), normal(6, N) / 8
    inside = np.abs(want) < 3.7 if kind == "qlinear" else np.ones(want.shape, bool)
    assert_close(jax.jit(lambda m: m(X))(adapted)[inside], want[inside], step)
    got = jax.jit(jax.grad(lambda p: (adapted.apply(p, X) * weights * inside).sum()))
    slopes = jax.grad(lambda p: (change(p) * weights * inside).sum())(adapted.params)
    assert_close(got(adapted.params), slopes, step)
    assert_saves(adapted, {"x": X}, tmp_path)
    assert_close(pickle.loads(pickle.dumps(adapted))(X), adapted(X), 0)


def test_no_gradient_is_formed_for_the_base():
    adapted = tuned(onnx2jax.convert(layer("matmul")))[1]
    gradient = jax.jit(jax.grad(lambda p, m: m.apply(p, X).sum()))
    lines = gradient.lower(adapted.params, adapted).as_text().splitlines()
    products = [line for line in lines if "dot_general" in line]
    assert products
    assert not any(line.endswith((f"<{K}x{N}xf32>", f"<{N}x{K}xf32>")) for line in products)


def test_tied_tables_and_kernels_are_adapted_wherever_they_are_used(tmp_path):
    proto = parse(
        """g (int64[1, 5] ids) => (float[1, 4, 9] y, float[1, 4, 6] z) {
            rows = Gather(table, ids)
            mixed = Conv(rows, kernel)
            turned = Transpose(table)
            y = MatMul(mixed, turned)
            z = MatMul(y, table)
        }""",
        table=normal(9, 6),
        kernel=normal(4, 5, 1),
    )
    start, adapted = tuned(onnx2jax.convert(proto))
    feeds = {"ids": np.int64([[1, 8, 0, 3, 3]])}
    assert [x.shape for x in adapted.params.values()] == [(3, 6), (9, 3), (3, 5), (4, 3)]
    assert len(tuned(onnx2jax.convert(proto, trainable=[]))[1].params) == 4
    assert adapted.run(feeds, taps=["turned"])["turned"].shape == (6, 9)
    assert_close(start(feeds), run_onnxruntime(proto, feeds), 1e-4)
    assert_saves(adapted, feeds, tmp_path)


def test_adapters_are_saved_in_both_branches_and_beside_earlier_ones(tmp_path):
    branch = f"() => (float[n, {N}] r) {{ r = com.microsoft.DynamicQuantizeMatMul(h, w, ws) }}"
    proto = parse(
        f"""g (float[n, {K}] x, bool c) => (float[n, {N}] y) {{
            h = Constant<value_float = 2.0>()
            g = Mul(x, h)
            y = If(c) <then_branch = a {branch.replace("(h", "(g")},
                       else_branch = b {branch.replace("(h", "(x")}>
        }}""",
        **INT8,
    )
    for source in (proto, tmp_path / "tuned.onnx"):
        adapted = tuned(onnx2jax.convert(source))[1]
        for c in (True, False):
            assert_saves(adapted, {"x": X, "c": np.array(c)}, tmp_path)


def test_a_half_precision_model_has_float32_adapters(tmp_path):
    text = f"g (float16[n, {K}] x) => (float16[n, {N}] y) {{ {LAYERS['4 bits'][0]} }}"
    model = onnx2jax.convert(parse(text, w=codes(N, 2, 8), c=np.float16(scales(N, 2))))
    adapted = tuned(model)[1]
    assert {x.dtype for x in adapted.params.values()} == {np.dtype(np.float32)}
    assert_saves(adapted, {"x": np.float16(X)}, tmp_path, 5e-3)


def test_adapters_add_up_and_work_with_padding():
    model, x = onnx2jax.convert(small_network()), normal(4, 3)
    adapted = model.with_lora("w1", rank=2).with_lora(["w2"], rank=1)
    assert list(adapted.params) == ["w1.lora_A", "w1.lora_B", "w2.lora_A", "w2.lora_B"]
    again = pickle.loads(pickle.dumps(adapted))
    assert jax.tree.structure(again) == jax.tree.structure(adapted)
    params = jax.tree.map(jnp.ones_like, adapted.params)
    padded = Padded(np.vstack([x, np.full((2, 3), np.nan, np.float32)]), {0: 4})
    got = jax.grad(lambda p: adapted.apply(p, padded).array.sum())(params)
    assert_close(got, jax.grad(lambda p: adapted.apply(p, x).sum())(params), 1e-4)


def test_a_decoder_generates_with_adapters(tmp_path):
    adapted = tuned(onnx2jax.convert(language_models.with_group_query_attention()))[1]
    adapted.save(tmp_path / "tuned.onnx")
    want, _ = language_models.generate_in_onnxruntime(onnx.load(tmp_path / "tuned.onnx"), [3, 1], 8)
    assert Decoder(adapted, 16).generate([[3, 1]], 8).tolist() == [want]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weights": ["w3"]}, "cannot name 'w3'.*'w[12]'"),
        ({"weights": ["b1"]}, "none of the weights"),
        ({"weights": []}, "none of the weights"),
        ({"weights": ["w1"], "rank": 0}, "rank must be"),
        ({"weights": ["w1"], "rng": 0}, "rng must be"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(Onnx2JaxError, match=message):
        onnx2jax.convert(small_network()).with_lora(**arguments)


def test_codes_that_no_dense_layer_reads_are_named():
    text = f"""g (float[n, {K}] x, int64[n] i) => (float[n, {N}] y) {{
        rows = Gather(table, i) e = DequantizeLinear(rows, ws) s = Add(x, e) y = MatMul(s, w)
    }}"""
    model = onnx2jax.convert(parse(text, table=weight_codes(20, K), ws=GRIDS["ws"], **FLOATS))
    with pytest.warns(UserWarning, match="'table'.* get no adapter"):
        model.with_lora(model.find("*").weights)


def test_a_tied_table_of_codes_says_that_its_lookup_is_not_adapted():
    text = f"""g (int64[n] i) => (float[n, {K}] y) {{
        d = DequantizeLinear(w, ws) rows = Gather(d, i) t = Transpose(d) y = MatMul(rows, t)
    }}"""
    with pytest.warns(UserWarning, match="'w'.* get no adapter where"):
        onnx2jax.convert(parse(text, **INT8)).with_lora(["w"])


def test_sums_that_an_adapter_cannot_follow_are_refused(tmp_path):
    start = f"{DYNAMIC} i = MatMulInteger(q, w, qz, wz) f = Cast<to = 1>(i)"
    text = f"g (float[n, {K}] x) => (y) {{ {start} h = Mul(f, qs) y = Mul(h, ws) }}"
    with pytest.raises(Onnx2JaxError, match="none of the weights"):
        onnx2jax.convert(parse(text, **INT8)).with_lora(["w"])
    text = f"g (float[n, {K}] x) => (y, g) {{ {start} m = Mul(qs, ws) y = Mul(f, m) g = Neg(f) }}"
    cut = onnx2jax.convert(parse(text, **INT8), outputs=["y"]).with_lora(["w"])
    with pytest.raises(Onnx2JaxError, match="no place for the adapter"):
        cut.save(tmp_path / "m.onnx")


HALF_LAYERS = {
    "dense": ("y = Gemm<transB = 1>(x, w)", normal(6, K), (N, K)),
    "kernel": ("y = Conv<pads = [1, 1]>(x, w, b)", normal(1, K, 6), (N, K, 3)),
    "tied table": ("r = Gather(w, x) t = Transpose(w) y = MatMul(r, t)", np.arange(6), (N, K)),
}


def in_float16(nodes, x, shape, size):
    """A model with an adapter of that size, its input, and the change that the adapter makes."""
    x, kind = (np.float16(x), "float16") if x.dtype.kind == "f" else (x, "int64")
    weights = {"w": np.float16(normal(*shape) / 8), "b": np.float16(normal(N))}
    text = f"g ({kind}{list(x.shape)} x) => (y) {{ {nodes} }}"
    adapted = onnx2jax.convert(parse(text, **weights)).with_lora(["w"], rank=2)
    a, b = adapted.params.values()
    b = normal(*b.shape) * size
    return adapted.with_params({"w.lora_A": a, "w.lora_B": b}), x, (b @ a).reshape(shape)


@pytest.mark.parametrize("kind", HALF_LAYERS)
def test_an_adapter_that_16_bits_would_round_away_is_saved_beside_the_layer(kind, tmp_path):
    adapted, x, change = in_float16(*HALF_LAYERS[kind], size=5e-4)
    adapted.save(tmp_path / "m.onnx")
    assert_close(adapted(x), run_onnxruntime(tmp_path / "m.onnx", {"x": x}), 2e-3)
    # Only float64 shows so small a change.
    with jax.enable_x64(True):
        saved = onnx2jax.convert(tmp_path / "m.onnx", dtype="float64")
        bare = saved.with_params({n: w * ("lora" not in n) for n, w in saved.params.items()})
        merged = bare.with_params(bare.params | {"w": bare.params["w"] + np.asarray(change)})
        got, want = np.asarray(saved(x) - bare(x)), np.asarray(merged(x) - bare(x))
    assert np.linalg.norm(got - want) < 0.01 * np.linalg.norm(want)


def test_an_adapter_that_16_bits_can_hold_is_merged(tmp_path):
    adapted, _, change = in_float16(*HALF_LAYERS["dense"], size=0.5)
    adapted.save(tmp_path / "m.onnx")
    saved = onnx2jax.convert(tmp_path / "m.onnx")
    assert_close(saved.params, [np.float16(adapted.buffers["w"] + change)], 1e-3)


def test_an_adapter_that_would_be_rounded_away_and_has_no_place_is_refused(tmp_path):
    adapted = in_float16("y = Mul(x, w)", normal(N, K), (N, K), 5e-4)[0]
    with pytest.raises(Onnx2JaxError, match=r"'w' is too narrow .*Mul"):
        adapted.save(tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())
