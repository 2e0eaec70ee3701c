"""`Padded` inputs, `max_dims=`, and sizes that a model finds as it runs."""

import pickle
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import onnx2jax
from benchmarks.compiling import compilations
from onnx2jax import Onnx2JaxError, Padded
from onnx2jax.sizes.extents import bucket
from tests.helpers.onnx_models import assert_close, normal, parse, run_onnxruntime, single_node

f32 = np.float32
pytestmark = pytest.mark.filterwarnings("error:a part of this model")

# Each takes x[2, 3, n] to y, and is valid from the given n on.
NETWORKS = {
    "attention": (1, """t = Transpose<perm = [0, 2, 1]>(x)  s = MatMul(t, x)  p = Softmax(s)
        y = MatMul(x, p)"""),
    "convolution": (3, "c = Conv(x, w)  r = Relu(c)  y = GlobalAveragePool(r)"),
    "same padding": (1, """c = Conv<auto_pad = "SAME_LOWER", strides = [2]>(x, w)
        y = ConvTranspose<strides = [3]>(c, w)"""),
    "pools": (2, """m = MaxPool<kernel_shape = [2], strides = [2], ceil_mode = 1>(x)
        y = AveragePool<kernel_shape = [3], pads = [1, 1]>(m)"""),
    "merged axes": (1, """f = Flatten(x)  c = CumSum<reverse = 1>(f, last)  s = Shape(x)
        y = Reshape(c, s)"""),
    "reversed": (0, "r = Slice(x, last, least, last, last)  y = Concat<axis = 2>(r, x, r)"),
    "reflected": (2, 'y = Pad<mode = "reflect">(x, pads)'),
    "resized": (1, 'y = Resize<mode = "linear">(x, "", scales)'),
    "best two": (2, "y, at = TopK(x, two)"),
    "recurrent": (1, """t = Transpose<perm = [2, 0, 1]>(x)
        y = GRU<hidden_size = 3, direction = "reverse">(t, gates, gates)"""),
    "normalised": (1, """m = ReduceMean(x, last)  d = Sub(x, m)  n = ReduceL2(x, last)
        y = Div(d, n)"""),
    "solver": (1, """y = Loop("", "", x) <body = b (int64 i, bool c, s) => (bool more, t) {
        t = Mul(s, half)  q = ReduceSumSquare<keepdims = 0>(t)  more = Greater(q, half) }>"""),
}  # fmt: skip


def network(nodes):
    constants = """int64[1] last = {-1}, int64[1] least = {-9999}, int64[1] two = {2},
        int64[6] pads = {0, 0, 1, 0, 0, 1}, float[3] scales = {1, 1, 2}, float half = {0.5}"""
    text = f"g (float[2, 3, n] x) => (y) <{constants}> {{ {nodes} }}"
    return parse(text, w=normal(3, 3, 3), gates=normal(1, 9, 3))


def with_nan(x, capacity):
    return np.pad(x, [(0, 0), (0, 0), (0, capacity - x.shape[2])], constant_values=np.nan)


def trimmed(y):
    return y.trim() if isinstance(y, Padded) else y


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.sampled(4)
def test_a_batch_of_sizes_is_one_program_with_the_true_values_and_gradients(name):
    least, nodes = NETWORKS[name]
    proto, sizes = network(nodes), np.int32([least, 5, 8])
    model, xs = onnx2jax.convert(proto), [normal(2, 3, int(n)) for n in sizes]

    def loss(params, x, n):
        y = model.apply(params, x if n is None else Padded(x, {-1: n}))
        return jnp.sin(getattr(y, "array", y)).sum(), y

    gradient = jax.grad(loss, (0, 1), has_aux=True)
    padded = np.stack([with_nan(x, 8) for x in xs])
    batch = jax.jit(jax.vmap(gradient, (None, 0, 0)))(model.params, padded, sizes)
    rows = [jax.tree.map(lambda leaf, i=i: leaf[i], batch) for i in range(3)]
    for x, (_, y) in zip(xs, rows, strict=True):
        assert_close(trimmed(y), run_onnxruntime(proto, {"x": x}), 1e-4)
    (d_params, d_x), _ = jax.jit(gradient)(model.params, xs[1], None)
    assert_close(rows[1][0], (d_params, np.nan_to_num(with_nan(d_x, 8))), 1e-4)


def test_only_an_output_whose_size_depends_on_n_is_padded_and_with_zeros():
    proto = parse("g (float[n] x) => (y, total) { y = Exp(x)  total = ReduceSum<keepdims = 0>(x) }")
    y, total = onnx2jax.convert(proto)(Padded([0, 0, np.nan], {0: 2}))
    assert (y.array.tolist(), y.sizes, y.trim().tolist(), total) == ([1, 1, 0], {0: 2}, [1, 1], 0)


@pytest.mark.parametrize("dims", [("n", "n"), ("n", "m"), ("?", "?")])
def test_sizes_that_must_be_equal(dims):
    proto = parse("g (float[{}] a, float[{}] b) => (y) {{ y = MatMul(a, b) }}".format(*dims))
    model, x = onnx2jax.convert(proto), f32([1, 2, 3])
    product = jax.jit(lambda m, n: model(Padded(x, {0: m}), Padded(x, {0: n})))
    assert product(2, 2) == 5 and np.isnan([product(2, 3), product(4, 4)]).all()
    if dims == ("n", "n"):
        assert model(Padded(x, {0: 2}), x) == 5


def test_an_index_is_out_of_range_beyond_the_true_size():
    model = onnx2jax.convert(parse("g (float[n] x, int64[3] at) => (y) { y = Gather(x, at) }"))
    assert_close(model(Padded([1, 2, 3], {0: 2}), [-1, 0, 1]), f32([2, 1, 2]))
    with pytest.raises(Onnx2JaxError, match=r"index 2 .* size 2"):
        model(Padded([1, 2, 3], {0: 2}), [-1, 0, 2])


def test_random_draws_do_not_depend_on_the_capacity():
    model, key = onnx2jax.convert(network("y = RandomNormalLike(x)")), jax.random.key(0)
    x = normal(2, 3, 5)
    assert_close(model(Padded(with_nan(x, 8), {2: 5}), rng=key).trim(), model(x, rng=key))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: Padded(x, {2: 9}), "room for 8 entries"),
        (lambda x: Padded(x, {2: 1.5}), "one integer"),
        (lambda x: Padded(x, {3: 1}), "dict from axes"),
        (lambda x: Padded(x, {1: 1}), "only the free axes"),
    ],
)
def test_wrong_padding(make, message):
    with pytest.raises(Onnx2JaxError, match=message):
        onnx2jax.convert(network("y = Neg(x)"))(make(normal(2, 3, 8)))


@pytest.mark.parametrize("limit", [2, 5, 16, 100, 512, 1280, 30000])
def test_a_few_buckets_hold_all_sizes(limit):
    sizes = range(2, limit + 1, 1 + limit // 500)
    buckets = [bucket(n, limit) for n in sizes]
    assert all(b.low <= n <= b.high <= limit for n, b in zip(sizes, buckets, strict=True))
    assert len(set(buckets)) <= 7


@pytest.mark.parametrize("key", ["n", ("x", -1)])
@pytest.mark.long
def test_max_dims_gives_true_shapes_and_compiles_nothing_inside_a_bucket(key):
    proto = network(NETWORKS["same padding"][1])
    model = pickle.loads(pickle.dumps(onnx2jax.convert(proto, max_dims={key: 512})))
    xs = [normal(2, 3, n) for n in (17, 32, 20, 27)]
    xs[-1] = jnp.asarray(xs[-1])
    model(xs[0])
    with compilations() as seen:
        results = [model(x) for x in xs]
    assert seen == [] and all(isinstance(y, jax.Array) for y in results)
    assert_close(results, [run_onnxruntime(proto, {"x": x}) for x in xs], 1e-4)
    slope = jax.grad(lambda x, model: jnp.sin(model(x)).sum())
    assert_close(slope(xs[2], model), jax.jit(slope)(xs[2], model), 1e-4)
    with pytest.raises(Onnx2JaxError, match="513 entries along axis 2, above the bound of 512"):
        model(normal(2, 3, 513))


def test_max_dims_knows_the_free_dimensions():
    with pytest.raises(Onnx2JaxError, match=r"cannot name \('x', 0\).* \['n'\]"):
        onnx2jax.convert(network("y = Neg(x)"), max_dims={("x", 0): 4})


def test_a_dimension_that_is_a_sum():
    proto = parse("""g (float[past] a, float[new] b, float["past + new"] mask) => (y) {
        c = Concat<axis = 0>(a, b)  y = Mul(c, mask) }""")
    model = onnx2jax.convert(proto, max_dims={"past": 64, "new": 64})
    for past, new in [(0, 5), (5, 1), (6, 3)]:
        feeds = {"a": normal(past), "b": normal(new), "mask": normal(past + new)}
        assert_close(model(feeds), run_onnxruntime(proto, feeds))


def test_bounds_flow_through_stages():
    proto = parse("""g (float[n] x) => (y)
        <int64 zero = {0}, int64 one = {1}, int64[1] axis = {1}> {
        total = ReduceSum<keepdims = 0>(x)  count = Cast<to = 7>(total)
        steps = Range(zero, count, one)
        frames = Cast<to = 1>(steps)  column = Unsqueeze(frames, axis)  grid = Mul(column, x)
        y = Softmax<axis = 0>(grid) }""")
    model = onnx2jax.convert(proto, max_dims={"n": 512})
    xs = [np.full(n, 2.25, f32) for n in (9, 10, 12, 14)]
    model(xs[0])
    with compilations() as seen:
        results = [model(x) for x in xs]
    assert seen == []
    assert_close(results, [run_onnxruntime(proto, {"x": x}) for x in xs])


def test_what_cannot_be_bounded_runs_at_its_exact_size_with_one_warning():
    proto = parse(
        "g (float[1, n, 1] x) => (y) <int64 axis = {1}> { [spectrum] y = DFT(x, , axis) }"
    )
    model, xs = onnx2jax.convert(proto, max_dims={"n": 64}), [normal(1, n, 1) for n in (5, 6)]
    with warnings.catch_warnings(record=True, action="always") as told:
        results = [*map(model, xs), model(Padded(xs[1], {1: 6})).trim()]
    assert_close(results, [run_onnxruntime(proto, {"x": x}) for x in [*xs, xs[1]]], 1e-4)
    assert len(told) == 1 and "'spectrum'" in str(told[0].message)
    with pytest.raises(Onnx2JaxError, match="padded sizes: node 'spectrum'"):
        jax.jit(model)(Padded(xs[0], {1: 4}))


def test_a_reshape_that_fits_one_size_drops_no_entries():
    proto = parse("g (float[n, 2] x) => (y) <int64[1] flat = {2}> { y = Reshape(x, flat) }")
    with pytest.raises(Onnx2JaxError, match="a reshape fits only some"):
        jax.jit(onnx2jax.convert(proto))(Padded(normal(3, 2), {0: 2}))


def test_many_shapes_warn_once_with_the_option_to_use():
    model = onnx2jax.convert(parse("g (float[2, length] many) => (y) { y = Neg(many) }"))
    with warnings.catch_warnings(record=True, action="always") as told:
        for n in range(1, 12):
            model(normal(2, n))
    assert len(told) == 1 and "max_dims={'length': 16}" in str(told[0].message)


@pytest.mark.parametrize("x", [[1, 3, 0.5, 4], [3, 3, 3, 3], [1, 1, 1, 3]])
@pytest.mark.parametrize("reduction", ["ReduceSum", "ReduceProd", "ReduceLogSumExp"])
@pytest.mark.sampled(4)
def test_later_nodes_do_not_see_the_padding_of_max_sizes(x, reduction):
    proto = parse(f"""g (float[n] x) => (y) <float cut = {{2}}> {{ near = Less(x, cut)
        at = NonZero(near)  d = Gather(x, at)  u = Reciprocal(d)
        y = {reduction}<keepdims = 0>(u) }}""")
    exact, model, x = onnx2jax.convert(proto), onnx2jax.convert(proto, max_sizes={"at": 3}), f32(x)
    assert_close(jax.jit(model)(x), [*run_onnxruntime(proto, {"x": x}), np.sum(x < 2)])
    assert_close(jax.jit(jax.grad(lambda x: model(x)[0]))(x), jax.grad(exact)(x))
    assert_close(jax.jit(model)(Padded(np.append(x, f32(0)), {0: 4})), model(x))


HALVING = """g (float[?] x) => (mean, rows) <float half = {{0.5}}> {{
    last, rows = Loop("", "", x) <body = b (int64 i, bool c, s) => (bool more, t, row) {{
        row = ReduceMin<keepdims = 0>(s)  more = Greater(row, half)
        h = Mul(s, half)  t = {state} }}>
    mean = ReduceMean<keepdims = 0>(rows) }}"""


@pytest.mark.parametrize("state", ["Identity(h)", "Concat<axis = 0>(h, h)"])
def test_later_nodes_do_not_see_the_padding_of_a_loops_rows(state):
    proto, x = parse(HALVING.format(state=state)), f32([4])
    mean, rows = run_onnxruntime(proto, {"x": x})
    got = onnx2jax.convert(proto, max_loop_iterations=6)(x)
    assert_close(got, [mean, np.pad(rows, (0, 2)), np.int64(4)])


@pytest.mark.parametrize(
    ("start", "body"),
    [
        ("Identity(x)", "m = ReduceMean(s, first)  u = Cos(m)  t = Concat<axis = 0>(s, u)"),
        ("SequenceConstruct(x)", "m = SequenceAt(s, back)  u = Cos(m)  t = SequenceInsert(s, u)"),
    ],
)
def test_a_state_that_grows_does_not_compile_for_every_trip(start, body):
    kind = "seq(float[1, 4])" if "Sequence" in start else "float[?, 4]"
    proto = parse(f"""g (float[1, 4] x, int64 n) => ({kind} y)
        <int64[1] first = {{0}}, int64 back = {{-1}}> {{
        init = {start}  y = Loop(n, "", init) <body = b (int64 i, bool c, {kind} s)
            => (bool more, {kind} t) {{ more = Identity(c)  {body} }}> }}""")
    feeds = {"x": normal(1, 4), "n": np.array(60)}
    with compilations() as seen:
        assert_close(onnx2jax.convert(proto)(feeds), run_onnxruntime(proto, feeds))
    assert len(seen) < 15


@pytest.mark.parametrize("total", [4, 9])
def test_group_query_attention_with_a_traced_length(total):
    past, lengths = (
        [normal(1, 1, 8, 8, seed=i) for i in (0, 1)],
        [np.int32([total - 1]), np.int32(total)],
    )
    inputs, heads = (
        [normal(1, 1, 32), None, None, *past, *lengths],
        {"num_heads": 2, "kv_num_heads": 1},
    )
    proto, feeds = single_node(
        "GroupQueryAttention", inputs, domain="com.microsoft", outputs=3, **heads
    )
    model, want = onnx2jax.convert(proto), run_onnxruntime(proto, feeds)
    assert_close(model(feeds)[0], want[0])
    # Inside jit the cache cannot grow.
    assert_close(jax.jit(model)(feeds)[0], want[0] if total <= 8 else want[0] * np.nan)


def test_a_node_between_stages_does_not_see_the_padding_of_max_sizes():
    proto = parse("""g (float[4] x) => (y, chosen) {
        at = NonZero(x)  chosen = Gather(x, at)  text = Cast<to = 8>(chosen)
        back = Cast<to = 1>(text)  y = ReduceSum<keepdims = 0>(back) }""")
    y, chosen, size = onnx2jax.convert(proto, max_sizes={"at": 3})(f32([5, 0, 7, 0]))
    assert_close((y, chosen, size), (f32(12), f32([[5, 7, 0]]), np.int64(2)))


def test_outputs_are_padded_also_if_the_last_node_runs_between_stages():
    proto = parse("g (float[n] x) => (float[n] y) { t = Cast<to = 8>(x)  y = Cast<to = 1>(t) }")
    y = onnx2jax.convert(proto)(Padded(f32([1, 2, np.nan]), {0: 2}))
    assert_close(y.trim(), f32([1, 2]))


def test_a_traced_size_beyond_the_capacity_spoils_integers_too():
    model = onnx2jax.convert(parse("g (float[n] x) => (y) { y = ArgMax(x) }"))
    assert jax.jit(model)(Padded(f32([1, 2, 3]), {0: 4})).tolist() == [np.iinfo(np.int32).min]


@pytest.mark.filterwarnings("error")
def test_a_size_that_was_cast_to_float_still_counts_positions():
    proto = parse("""g (float[n] x) => (y) <float one = {1}, float two = {2}> {
        shape = Shape(x)  n = Squeeze(shape)  end = Cast<to = 1>(n)  y = Range(one, end, two) }""")
    model = onnx2jax.convert(proto, max_dims={"n": 512})
    model(normal(17))
    with compilations() as seen:
        got = [model(normal(n)) for n in (20, 23)]
    assert seen == []
    assert_close(got, [run_onnxruntime(proto, {"x": normal(n)}) for n in (20, 23)])


def test_a_plain_gradient_with_max_sizes():
    text = """g (float[5] x) => (float y) {
        c = Greater(x, zero) kept = Compress(x, c) e = Exp(kept) y = ReduceSum<keepdims = 0>(e)
    }"""
    model = onnx2jax.convert(parse(text, zero=np.float32(0)), max_sizes={"kept": 3})
    gradient, x = jax.grad(lambda x: model(x)[0]), np.float32([1, -1, 2, -2, -3])
    assert_close(gradient(x), np.exp(x) * (x > 0))
    with pytest.raises(onnx2jax.Onnx2JaxError, match="above its bound"):
        gradient(abs(x))
