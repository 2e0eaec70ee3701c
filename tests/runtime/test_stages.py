import gc

import jax
import numpy as np
import pytest

import onnx2jax
from onnx2jax.runtime import stages
from tests.helpers.onnx_models import assert_close, assert_matches, normal, parse, run_onnxruntime

f32 = np.float32

DURATIONS = """g (float[N, 2] x) => (float[?, ?] y)
    <float zero = {0}, float one = {1}, int64[1] row = {0}> {
    scores = MatMul(x, w)
    durations = Exp(scores)
    total = ReduceSum<keepdims = 0>(durations)
    length = Ceil(total)
    frames = Range(zero, length, one)
    scaled = Mul(frames, total)
    frame_count = Shape(scaled)
    items = Size(scores)
    whole = Cast<to = 7>(length)
    rows = Unsqueeze(whole, row)
    target = Concat<axis = 0>(rows, frame_count)
    y = Expand(scaled, target)
}"""


@pytest.fixture
def traces(monkeypatch):
    """Grows by one whenever a stage is traced."""
    calls, trace = [], stages.trace
    monkeypatch.setattr(stages, "trace", lambda *args: calls.append(1) or trace(*args))
    return calls


def test_size_from_computed_data_keeps_its_weights_trainable(traces):
    proto, x = parse(DURATIONS, w=normal(2, 1)), normal(3, 2)
    model = assert_matches(proto, {"x": x}, jit=False)
    assert len(traces) == 2  # The size for Expand is read together with the one for Range.
    model(x * 1.0001)
    assert len(traces) == 2

    durations = np.exp(x @ normal(2, 1))
    n = np.ceil(durations.sum())
    gradient = jax.grad(lambda p: model.apply(p, x).sum())(model.params)
    assert_close(gradient["w"], x.T @ durations * n * n * (n - 1) / 2, 1e-4)


@pytest.mark.parametrize("transform", [jax.jit, lambda f: lambda x: jax.vmap(f)(x[None])])
def test_error_inside_a_transformation_names_the_node_and_options(transform):
    model = onnx2jax.convert(parse(DURATIONS, w=normal(2, 1)))
    with pytest.raises(onnx2jax.Onnx2JaxError, match=r"'frames' \(Range.*constants=.*outputs="):
        transform(model)(normal(3, 2))


def test_independent_sizes_share_a_stage(traces):
    proto = parse("""g (float[N] x) => (int64[1, ?] a, float[?] b) {
        a = NonZero(x)
        b = Unique(x)
    }""")
    assert_matches(proto, {"x": f32([0, 3, 3, 1])}, jit=False)
    assert len(traces) == 2


def test_each_operator_takes_a_size_from_computed_data(traces):
    proto = parse("""g (float[3, 4] x) => (a, b, c, d, e, f, g, h, i) <int64[1] zero = {0},
        int64[1] one = {1}, int64[1] rest = {-1}, int64 start = {0}, int64 step = {1}> {
        top = ReduceMax<keepdims = 0>(x)
        count = Cast<to = 7>(top)
        n = Unsqueeze(count, zero)
        rows = Concat<axis = 0>(n, rest)
        sizes = Concat<axis = 0>(n, n)
        stack = Concat<axis = 0>(n, one, one)
        widths = Concat<axis = 0>(sizes, sizes)
        a = Range(start, count, step)
        b = Reshape(x, rows)
        c = Slice(x, zero, n)
        d = Expand(x, stack)
        e, f = TopK(x, n)
        g = Tile(x, sizes)
        h = Pad(x, widths)
        i = Resize(x, "", "", sizes)
    }""")
    assert_matches(proto, {"x": np.linspace(0, 2.5, 12, dtype=f32).reshape(3, 4)}, jit=False)
    assert len(traces) == 2


RESHAPE = "g (float[N] x, int64[2] dims) => (float[?, ?] y) { y = Reshape(x, dims) }"


def test_small_input_is_read_by_value_in_one_stage(traces):
    model = onnx2jax.convert(parse(RESHAPE))
    assert model(normal(6), [2, 3]).shape == (2, 3)
    assert model(normal(6), jax.numpy.array([3, -1])).shape == (3, 2)
    assert len(traces) == 2
    assert jax.jit(lambda x: model(x, [6, 1]))(normal(6)).shape == (6, 1)


def test_float_that_sets_a_size_keeps_its_gradient():
    proto = parse("""g (float[1, 1, 2] x, float[3] scales) => (float[1, 1, ?] y) {
        large = Resize(x, "", scales)
        factor = ReduceProd(scales)
        y = Mul(large, factor)
    }""")
    feeds = {"x": f32([[[1, 2]]]), "scales": f32([1, 1, 2])}
    model = assert_matches(proto, feeds, jit=False)
    assert_close(jax.grad(lambda s: model(feeds["x"], s).sum())(feeds["scales"]), f32([12, 12, 6]))


def test_shape_arithmetic_through_a_rule_without_a_numpy_form():
    proto = parse("""g (float[N] x) => (float[?] y) <int64[1] zero = {0}> {
        dims = Shape(x)
        n = Cast<to = 1>(dims)
        soft = Softplus(n)
        half = Sqrt(soft)
        end = Cast<to = 7>(half)
        y = Slice(x, zero, end)
    }""")
    assert_matches(proto, {"x": normal(10)})


NONZERO = "g (float[N] x) => (float[1, ?] y) { at = NonZero(x)  y = Gather(x, at) }"


def test_max_sizes_fits_jit_vmap_and_export():
    model = onnx2jax.convert(parse(NONZERO), max_sizes={"at": 3})
    x, want = f32([5, 0, 7, 0]), (f32([[5, 7, 0]]), np.int64(2))
    assert_close(model(x), want)
    assert_close(jax.export.export(jax.jit(model))(x).call(x), want)
    assert jax.vmap(model)(f32([x, x + 1]))[1].tolist() == [2, 4]
    with pytest.raises(onnx2jax.Onnx2JaxError, match="size 4, above its bound of 3"):
        model(x + 1)
    with pytest.raises(onnx2jax.Onnx2JaxError, match=r"only these.*\['at'\]"):
        onnx2jax.convert(parse(NONZERO), max_sizes={"y": 3})


def test_compiled_stages_go_with_their_model():
    proto = parse("g (float[N] x) => (float[N] y) { y = Neg(x) }")
    model = onnx2jax.convert(proto)
    for size in range(1, 4):
        assert_close(model(normal(size)), run_onnxruntime(proto, {"x": normal(size)}))
    executables = len(jax.devices()[0].client.live_executables())
    del model
    gc.collect()
    assert len(jax.devices()[0].client.live_executables()) <= executables - 3
