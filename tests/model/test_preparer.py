"""The memory of a called model: no weight is held twice, or widened before its turn."""

import gc
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest

import onnx2jax
from onnx2jax.model import preparer
from tests.helpers.onnx_models import assert_close, normal, parse, run_onnxruntime

DEPTH = 12
LAYERS = {  # The nodes from x to y, the shape of x, and those of the weights.
    "MatMul": ("y = MatMul(x, w)", (2, 256), {"w": (256, 256)}),
    "Gemm": ("y = Gemm<transB = 1>(x, w)", (2, 256), {"w": (256, 256)}),
    "Einsum": ('y = Einsum<equation = "ab,cb->ac">(x, w)', (2, 256), {"w": (256, 256)}),
    "Conv": ("y = Conv<pads = [1, 1, 1, 1]>(x, w)", (1, 96, 3, 3), {"w": (96, 96, 3, 3)}),
    "GRU": (
        'h = GRU<hidden_size = 128, direction = "bidirectional">(x, w, r)  y = Reshape(h, shape)',
        (3, 1, 256),
        {"w": (2, 384, 256), "r": (2, 384, 128)},  # Too large for a loop over layers to copy.
    ),
}


def network(layer, dtype="float32", stored=None, depth=DEPTH):
    """Equal layers in a row, and an input. With `stored`, the weights are cast from that type."""
    text, shape, shapes = LAYERS[layer]
    nodes, weights = [], {"shape": np.array(shape)}
    for i in range(depth):
        names = {"x": f"x{i}", "y": f"y{i}", "h": f"h{i}"} | {key: f"{key}{i}" for key in shapes}
        for key, dims in shapes.items():
            w = (normal(*dims, seed=i) / 16).astype("f2").astype(stored or dtype)
            weights[f"{key}{i}_stored" if stored else f"{key}{i}"] = w
            nodes += [f"{key}{i} = Cast<to = 1>({key}{i}_stored)"] * bool(stored)
        words = text.replace("(", "( ").replace(",", " , ").replace(")", " )").split()
        nodes += [" ".join(names.get(word, word) for word in words), f"x{i + 1} = Tanh(y{i})"]
    kind = {"float32": "float"}.get(dtype, dtype)
    graph = f"g ({kind}{list(shape)} x0) => (x{depth}) {{ {' '.join(nodes)} }}"
    return parse(graph, 22, **weights), normal(*shape).astype("f2").astype(dtype)


def packed_layer(rows, columns, dtype="float32"):
    random, kind = np.random.default_rng(0), {"float32": "float"}.get(dtype, dtype)
    weights = {
        "w": random.integers(0, 256, (columns, rows // 32, 16), np.uint8),
        "scales": (normal(columns, rows // 32) / 100).astype(dtype),
    }
    node = f"com.microsoft.MatMulNBits<K = {rows}, N = {columns}, block_size = 32>(x, w, scales)"
    return parse(f"g ({kind}[n, {rows}] x) => (y) {{ y = {node} }}", **weights), weights


def nbytes(tree):
    return sum(x.nbytes for x in {id(x): x for x in jax.tree.leaves(tree)}.values())


def scratch(model, x):
    compiled = jax.jit(lambda frozen, x: frozen(x)).lower(model.frozen(), x).compile()
    return compiled.memory_analysis().temp_size_in_bytes


def held_after(function):
    """The function's result, and the bytes of the arrays that it leaves alive."""

    def alive():
        gc.collect()
        return sum({x.unsafe_buffer_pointer(): x.nbytes for x in jax.live_arrays()}.values())

    before, result = alive(), function()
    return result, alive() - before


def called(proto, x, **options):
    model = onnx2jax.convert(proto, **options)
    jax.block_until_ready(model(x))
    return model


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr(preparer, "MAX_COPIED", 0)
    jax.clear_caches()  # Models of one structure share their plans.
    yield
    jax.clear_caches()


@pytest.mark.parametrize("layer", [*list(LAYERS)[:-1], pytest.param("GRU", marks=pytest.mark.long)])
@pytest.mark.parametrize(
    ("dtype", "stored", "option"),
    [
        ("float16", None, None),
        ("bfloat16", None, None),
        ("float32", "float16", None),
        ("float32", None, "float16"),
        ("float32", None, None),
    ],
)
def test_a_large_model_holds_little_more_than_its_file(layer, dtype, stored, option, as_if_large):
    proto, x = network(layer, dtype, stored)
    model, held = held_after(lambda: called(proto, x, dtype=option))
    assert held + scratch(model, x) < 1.4 * proto.ByteSize()
    wide, feed = network(layer)
    (want,) = run_onnxruntime(wide, {"x0": feed})
    tolerance = {"float32": 1e-4, "float16": 2e-2, "bfloat16": 0.2}[option or dtype]
    for y in (model(x), jax.jit(model)(x)):
        assert y.dtype == dtype
        np.testing.assert_allclose(np.float32(y), want, atol=tolerance)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("head", ["y = MatMul(h, t)", "y = Gemm<transB = 1>(h, w)"])
def test_a_large_table_is_never_widened_whole(dtype, head):
    w, ids = (normal(9001, 256) / 16).astype(dtype), np.int32([3, 9000, 17])
    text = f"g (int32[n] ids) => (y) {{ t = Transpose(w)  h = Gather(w, ids)  {head} }}"
    model, wide = onnx2jax.convert(parse(text, 22, w=w)), np.float32(w)
    bounded = onnx2jax.convert(parse(text, 22, w=w), max_dims={"n": 8})
    for y in (model(ids), jax.jit(model)(ids), jax.vmap(model)(ids[:, None])[:, 0], bounded(ids)):
        np.testing.assert_allclose(np.float32(y), wide[ids] @ wide.T, atol=1e-2)
    if dtype == "float16" or jax.__version_info__ >= (0, 11):  # jax 0.10 has no loop on bfloat16.
        assert scratch(model, ids) < w.nbytes


@pytest.mark.parametrize("node", ["MatMul(x, w)", "Gemm<transB = 1>(x, w)"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_large_matrix_is_narrowed_in_tiles(node, dtype, as_if_large):
    w, x = normal(2100, 2100) / 40, normal(3, 2100)
    model = onnx2jax.convert(
        parse(f"g (float[n, 2100] x) => (y) {{ y = {node} }}", w=w), dtype=dtype
    )
    a, b = (np.float32(factor.astype(dtype)) for factor in (x, w.T if "Gemm" in node else w))
    for y in (model(x), jax.jit(model)(x), jax.vmap(model)(x[:, None])[:, 0]):
        assert_close(y, a @ b, 1e-4)
    assert scratch(model, x) < w.nbytes / 3
    slopes = jax.grad(lambda x: model(x).sum())(x)
    np.testing.assert_allclose(slopes, np.tile(b.sum(1), (3, 1)), atol=0.05)


def test_a_lookup_in_a_loop_widens_only_its_rows():
    w = normal(9001, 256).astype("f2")
    text = "g (int32[n] ids) => (y) { t = Cast<to = 1>(w)  y = Gather(t, ids) }"
    model, ids = onnx2jax.convert(parse(text, w=w)), np.int32([[1, 2], [9000, 2]])
    loop = jax.jit(lambda frozen: jax.lax.map(frozen, ids)).lower(model.frozen()).compile()
    assert loop.memory_analysis().temp_size_in_bytes + nbytes(model.frozen()) < 1.1 * w.nbytes
    np.testing.assert_array_equal(loop(model.frozen()), w[ids])
    slopes = jax.grad(lambda p: model.apply(p, ids[:, 1]).sum())(model.params)["w"]
    assert slopes[2].min() == 2 and np.float32(slopes).sum() == 2 * 256


def test_the_gradient_through_a_large_half_matrix():
    w, x = (normal(512, 4200) / 20).astype("f2"), normal(3, 512).astype("f2")
    model = onnx2jax.convert(parse("g (float16[n, 512] x) => (y) { y = MatMul(x, w) }", w=w))
    slope = jax.grad(lambda x: model(x).astype("f4").sum())
    for got in (slope(x), jax.jit(slope)(x)):
        np.testing.assert_allclose(got, np.tile(np.float32(w).sum(1), (3, 1)), atol=1e-2)


def test_a_large_packed_matrix_is_decoded_in_tiles():
    proto, weights = packed_layer(1024, 4100)
    model, x = onnx2jax.convert(proto), normal(9, 1024)
    (want,) = run_onnxruntime(proto, {"x": x})
    for y in (model(x), jax.jit(model)(x), model.apply(model.params, x)):
        assert_close(y, want)
    assert scratch(model, x) < 2 * nbytes(weights)
    (matrix,) = run_onnxruntime(proto, {"x": np.eye(1024, dtype="f4")})
    assert_close(jax.grad(lambda x: model(x).sum())(x), np.tile(matrix.sum(1), (9, 1)), 1e-4)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_packed_weights_are_held_once_and_come_back_as_they_were(dtype, tmp_path):
    (proto, weights), x = packed_layer(1024, 1024, dtype), normal(1, 1024).astype(dtype)
    model, held = held_after(lambda: called(proto, x))
    assert held == nbytes(weights)
    model.save(tmp_path / "saved.onnx")
    assert onnx.load(tmp_path / "saved.onnx") == proto
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model))(x), model(x))
    inside_jit = jax.jit(lambda: called(proto, x).buffers)()
    jax.tree.map(np.testing.assert_array_equal, inside_jit, weights)
    leaves = {key.key: w for (key,), w in jax.tree.leaves_with_path(called(proto, x))}
    jax.tree.map(np.testing.assert_array_equal, leaves, weights)
    np.testing.assert_array_equal(called(proto, x).apply({}, x), model(x))
    with jax.default_matmul_precision("highest"):
        assert_close(model(x), called(proto, x)(x))


@pytest.mark.parametrize("layer", ["Conv", "GRU"])
@pytest.mark.parametrize("stored", [None, "float16"])
def test_params_come_back_from_their_prepared_layout(layer, stored):
    proto, x = network(layer, stored=stored, depth=2)
    model = onnx2jax.convert(proto)
    want, first = jax.tree.map(np.array, model.params), weakref.ref(jax.tree.leaves(model)[0])
    model(x)
    assert first() is None
    for name, w in model.params.items():
        np.testing.assert_array_equal(w, want[name], strict=True)
        assert w is model.params[name] and not w.committed


def test_a_param_that_the_user_holds_stays_the_same_array():
    proto, x = network("Conv", depth=1)
    model = onnx2jax.convert(proto)
    params = {"w0": jax.device_put(model.params["w0"] + 1, jax.devices()[0])}
    other = model.with_params(params)
    other(x)
    assert other.params["w0"] is params["w0"]
    other = model.with_params({"w0": params["w0"] + 1})
    other(x)
    assert other.params["w0"].committed
    np.testing.assert_array_equal(other.params["w0"], params["w0"] + 1)


def test_a_weight_whose_prepared_form_lacks_digits_is_kept():
    w = normal(512, 512)
    proto = parse("g (float[n, 512] x) => (y) { y = MatMul(x, w) }", w=w)
    np.testing.assert_array_equal(called(proto, w, dtype="bfloat16").params["w"], w)


def test_equal_preparations_are_compiled_once_and_others_keep_their_constants(caplog):
    steps = [f"s{i} = Mul(w{i}, k{i % 2})  x{i + 1} = MatMul(x{i}, s{i})" for i in range(100)]
    weights = {f"w{i}": np.linalg.qr(normal(4, 4, seed=i))[0] for i in range(100)}
    text = f"g (float[n, 4] x0) => (x100) <float k0 = {{2}}, float k1 = {{0.5}}> {{ {' '.join(steps)} }}"  # noqa: E501
    proto, x = parse(text, **weights), normal(2, 4)
    model = onnx2jax.convert(proto, trainable=list(weights))
    with jax.log_compiles():
        frozen = model.frozen()
    assert caplog.text.count("Finished XLA compilation") == 2
    assert_close(frozen(jnp.asarray(x)), run_onnxruntime(proto, {"x0": x})[0], 1e-4)
