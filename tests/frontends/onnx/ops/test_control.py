import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import onnx2jax
from tests.helpers.onnx_models import (
    assert_close,
    assert_gradient,
    assert_matches,
    normal,
    parse,
    run_onnxruntime,
)

INT64_MAX = np.iinfo(np.int64).max
f32 = np.float32


def growth(limit="n", cond="go", rows=False, **weights):
    """Multiplies `x` by `w` while its sum is below `top`."""
    return parse(
        f"""g (float[2] x, float top, int64 n, bool go)
            => (float[2] y {", float[?, 2] ys" * rows}) {{
            y {", ys" * rows} = Loop({limit or '""'}, {cond or '""'}, x) <body = b (
                int64 i, bool c, float[2] v) => (bool more, float[2] u {", float[2] r" * rows}) {{
                u = Mul(v, w)
                total = ReduceSum<keepdims = 0>(u)
                more = Less(total, top)
                r = Sqrt(u)
            }}>
        }}""",
        w=f32([1.5, 1.25]),
        **weights,
    )


def feeds(top=20, n=100, go=True):
    return {"x": f32([1, 2]), "top": f32(top), "n": np.int64(n), "go": np.bool_(go)}


@pytest.mark.parametrize("limit", ["n", ""])
@pytest.mark.parametrize("cond", ["go", ""])
def test_loop_with_count_and_condition_given_or_omitted(limit, cond):
    proto = growth(limit, cond)
    model = onnx2jax.convert(proto)
    for inputs in (feeds(), feeds(n=2), feeds(n=0), feeds(go=False), feeds(n=INT64_MAX)):
        assert_close(model(inputs), run_onnxruntime(proto, inputs))
    assert_close(jax.jit(model)(feeds()), run_onnxruntime(proto, feeds()))


def test_loop_has_no_hidden_cap():
    proto = parse("""g (int64 n) => (int64 y) <int64 zero = {0}, int64 one = {1}> {
        y = Loop(n, "", zero) <body = b (int64 i, bool c, int64 v) => (bool c, int64 u) {
            u = Add(v, one)
        }>
    }""")
    assert onnx2jax.convert(proto)(70_000) == 70_000
    assert onnx2jax.convert(proto, constants={"n": 70_000})() == 70_000


def test_open_ended_loop_is_a_while_loop_in_the_callers_jit():
    program = str(jax.make_jaxpr(onnx2jax.convert(growth()))(feeds()))
    assert "while[" in program


@pytest.mark.parametrize("inputs", [feeds(), feeds(n=3), feeds(n=0), feeds(go=False)])
def test_rows_are_exact_in_a_plain_call(inputs):
    proto = growth(rows=True)
    assert_close(onnx2jax.convert(proto)(inputs), run_onnxruntime(proto, inputs))


def test_rows_have_gradients(x64):
    proto = growth(rows=True)
    model, ys = onnx2jax.convert(proto), run_onnxruntime(proto, feeds())[1]
    gradient = jax.grad(lambda x: model(feeds() | {"x": x})[1].sum())(f32([1, 2]))
    assert_close(gradient, ys.sum(0) / f32([2, 4]))


def test_rows_inside_jit_ask_for_a_bound():
    with pytest.raises(onnx2jax.Onnx2JaxError, match=r"Loop.*max_loop_iterations"):
        jax.jit(onnx2jax.convert(growth(rows=True)))(feeds())


def test_unused_rows_need_no_bound():
    proto = growth(rows=True)
    model = onnx2jax.convert(proto, outputs=["y"])
    assert_close(jax.jit(model)(feeds()), run_onnxruntime(proto, feeds())[0])


def test_rows_are_padded_to_the_bound():
    proto = growth(rows=True)
    model = onnx2jax.convert(proto, max_loop_iterations=10)
    y, ys = run_onnxruntime(proto, feeds())
    want = y, np.pad(ys, [(0, 10 - len(ys)), (0, 0)]), np.int64(len(ys))
    assert [spec.name for spec in model.outputs] == ["y", "ys", "ys.size"]
    assert_close(model(feeds()), want)
    assert_close(jax.jit(model)(feeds()), want)
    gradient = jax.jit(jax.grad(lambda x: model(feeds() | {"x": x})[1].sum()))(f32([1, 2]))
    assert_close(gradient, ys.sum(0) / f32([2, 4]))
    sizes = jax.vmap(lambda top: model(feeds() | {"top": top})[2])(f32([5, 20]))
    assert sizes.tolist() == [2, len(ys)]


def test_rows_are_padded_to_a_smaller_fixed_count():
    model = onnx2jax.convert(growth("eight", rows=True, eight=np.int64(8)), max_loop_iterations=50)
    assert model(feeds())[1].shape == (8, 2)


def test_overflow_shows_and_the_loop_still_finishes():
    proto = growth(rows=True)
    model, (y, ys) = onnx2jax.convert(proto, max_loop_iterations=3), run_onnxruntime(proto, feeds())
    with pytest.raises(onnx2jax.Onnx2JaxError, match="raise max_loop_iterations"):
        model(feeds())
    assert_close(jax.jit(model)(feeds()), (y, np.full((3, 2), np.nan, f32), np.int64(len(ys))))
    error, _ = jax.jit(checkify.checkify(model))(feeds())
    assert "above its bound of 3" in error.get()


def test_overflow_inside_a_subgraph_raises_in_a_plain_call():
    proto = parse("""g (float[N] x, bool go) => (float y) {
        y = If(go) <then_branch = a () => (float t) {
            at = NonZero(x)
            wide = Cast<to = 1>(at)
            t = ReduceSum<keepdims = 0>(wide)
        }, else_branch = b () => (float e) { e = ReduceSum<keepdims = 0>(x) }>
    }""")
    model = onnx2jax.convert(proto, max_sizes={"at": 2})
    assert model(f32([0, 1, 1]), True) == 3
    with pytest.raises(onnx2jax.Onnx2JaxError, match="raise max_sizes"):
        model(f32([1, 1, 1]), True)


COUNTED = """g (float[N, 2] x) => (float[2] y, float[?, 2] ys) <int64 zero = {0}> {
    dims = Shape(x)
    n = Gather(dims, zero)
    y, ys = Loop(n, "", w)
        <body = b (int64 i, bool c, float[2] v) => (bool d, float[2] u, float[2] r) {
        d = Identity(c)
        row = Gather(x, i)
        u = Mul(v, row)
        r = Tanh(u)
    }>
}"""


def test_fixed_count_fits_in_jit_and_is_never_padded():
    proto = parse(COUNTED, w=normal(2))
    assert_matches(proto, {"x": normal(5, 2)})
    model = assert_matches(proto, {"x": normal(5, 2)}, max_loop_iterations=3)
    (n,) = jax.export.symbolic_shape("n")
    exported = jax.export.export(jax.jit(model))(jax.ShapeDtypeStruct((n, 2), f32))
    assert_close(exported.call(normal(4, 2)), run_onnxruntime(proto, {"x": normal(4, 2)}))


def test_count_from_a_concrete_input_is_read_inside_jit():
    proto = parse("""g (float[2] x, int64 n) => (float[?, 2] ys) {
        y, ys = Loop(n, "", x)
            <body = b (int64 i, bool c, float[2] v) => (bool c, float[2] u, float[2] u) {
            u = Add(v, v)
        }>
    }""")
    assert_matches(proto, {"x": normal(2), "n": np.int64(3)}, want=normal(2) * f32([[2], [4], [8]]))


NESTED = """g (double x, double rate) => (double y) <double one = {1}, double top = {30}> {
    y = Loop("", "", x) <body = outer (int64 i, bool c, double v) => (bool more, double u) {
        gap = Sub(top, v)
        root = Sqrt(gap)
        small = Loop("", "", root)
            <body = inner (int64 j, bool d, double s) => (bool on, double t) {
            t = Mul(s, rate)
            done = Less(t, one)
            on = Not(done)
        }>
        grown = Mul(v, small)
        u = Add(v, grown)
        more = Less(u, top)
    }>
}"""


def nested_in_python(v, rate):
    while True:
        s = jnp.sqrt(30 - v)
        while (s := s * rate) >= 1:
            pass
        v = v + v * s
        if v >= 30:
            return v


@pytest.mark.long
def test_nested_loops_under_vmap_match_python(x64):
    # A finished lane has a NaN root, on which the inner loop would never end.
    model, xs = onnx2jax.convert(parse(NESTED)), jnp.array([0.5, 20.0])
    want = [jax.value_and_grad(nested_in_python, (0, 1))(x, 0.7) for x in xs]
    want = jax.tree.map(lambda *x: jnp.stack(x), *want)
    assert_close(jax.jit(jax.vmap(jax.value_and_grad(model, (0, 1)), (0, None)))(xs, 0.7), want)
    total = jax.jit(jax.grad(lambda rate: jax.vmap(model, (0, None))(xs, rate).sum()))(0.7)
    assert_close(total, want[1][1].sum())


DECAY = """g (double x, double rate, int64 outer, int64 inner) => (double y) <int64 zero = {0}> {
    start = Greater(outer, zero)
    y, left = Loop("", start, x, outer) <body = a (int64 i, bool c, double v, int64 n) => (
        bool more, double u, int64 m) <int64 one = {1}> {
        u = Loop(inner, "", v) <body = b (int64 j, bool d, double s) => (bool d, double t) {
            square = Mul(s, s)
            loss = Mul(square, rate)
            t = Sub(s, loss)
        }>
        m = Sub(n, one)
        more = Greater(m, zero)
    }>
}"""


def decay_in_python(x, rate, trips):
    by_x, by_rate = 1.0, 0.0
    for _ in range(trips):
        slope = 1 - 2 * rate * x
        x, by_x, by_rate = x - rate * x * x, slope * by_x, slope * by_rate - x * x
    return x, by_x, by_rate


@pytest.mark.optimised
@pytest.mark.long
def test_nested_gradients_at_0_1_and_200_000_trips(x64):
    model = onnx2jax.convert(parse(DECAY))
    gradient = jax.value_and_grad(model, (0, 1))
    single, batched = jax.jit(gradient), jax.jit(jax.vmap(gradient, (None, None, 0, 0)))
    for counts in ([(0, 1), (1, 0), (1, 1), (1, 200_000)], [(0, 1), (1, 0), (1, 1), (200_000, 1)]):
        want = np.array([decay_in_python(0.8, 1e-5, a * b) for a, b in counts])
        assert_close(batched(0.8, 1e-5, *np.transpose(counts)), list(want.T), 1e-8)
        for (outer, inner), row in zip(counts, want, strict=True):
            assert_close(single(0.8, 1e-5, outer, inner), list(row), 1e-8)


@pytest.mark.long
def test_every_mode_of_differentiation_through_an_open_ended_loop():
    model, x, factors = onnx2jax.convert(growth()), f32([1, 2]), f32([1.5, 1.25]) ** 7

    def energy(x):
        return jnp.sum(model(feeds() | {"x": x}) ** 2) / 2

    got = jax.jit(lambda x: (jax.jacfwd(energy)(x), jax.hessian(energy)(x)))(x)
    assert_close(got, (x * factors**2, np.diag(factors**2)))


def test_gradient_memory_does_not_grow_with_the_trips():
    def memory(trips):
        model = onnx2jax.convert(growth("count", "", count=np.int64(trips)))
        gradient = jax.jit(jax.grad(lambda x: model(feeds() | {"x": x}).sum()))
        return gradient.lower(f32([1, 2])).compile().memory_analysis().temp_size_in_bytes

    assert 0 < memory(100_000) <= 2 * memory(1000)


def test_params_have_gradients_through_an_open_ended_loop():
    model = onnx2jax.convert(growth())
    gradient = jax.jit(jax.grad(lambda p: model.apply(p, feeds()).sum()))(model.params)
    trips = 7
    assert_close(gradient["w"], trips * f32([1, 2]) * f32([1.5, 1.25]) ** (trips - 1))


GROWING = """g (float[1] x, int64 n, float top) => (float[?] y) {{
    y = Loop(n, "", x) <body = b (int64 i, bool c, float[?] v) => (bool more, float[?] u) {{
        total = ReduceSum(v)
        u = Concat<axis = 0>(v, total)
        last = Squeeze(total)
        more = {condition}
    }}>
}}"""


def test_growing_state_is_unrolled_when_the_count_is_known():
    proto = parse(GROWING.format(condition="Identity(c)"))
    assert_matches(proto, {"x": f32([1]), "n": np.int64(4), "top": f32(0)})


def test_growing_state_is_stepped_from_the_host_otherwise():
    proto = parse(GROWING.format(condition="Less(last, top)"))
    inputs = {"x": f32([1]), "n": np.int64(99), "top": f32(7)}
    model = assert_matches(proto, inputs, jit=False)
    assert jax.grad(lambda x: model(inputs | {"x": x}).sum())(f32([1])) == 16
    with pytest.raises(onnx2jax.Onnx2JaxError, match="change shape"):
        jax.jit(model)(inputs)


def test_sequence_as_carried_value_and_output():
    proto = parse("""g (float[N] x, int64 n) => (seq(float[?]) ys) <int64[1] zero = {0}> {
        empty = SequenceEmpty()
        ys = Loop(n, "", empty)
            <body = b (int64 i, bool c, seq(float[?]) s) => (bool d, seq(float[?]) t) {
            d = Identity(c)
            end = Unsqueeze(i, zero)
            part = Slice(x, zero, end)
            t = SequenceInsert(s, part)
        }>
    }""")
    assert_matches(proto, {"x": normal(4), "n": np.int64(3)})


def test_optional_as_carried_value():
    proto = parse("""g (optional(float[2]) start, int64 n) => (float[2] y)
        <float[2] ones = {1, 1}> {
        last = Loop(n, "", start) <body = b (int64 i, bool c, optional(float[2]) o) => (
            bool d, optional(float[2]) p) {
            d = Identity(c)
            given = OptionalHasElement(o)
            v = If(given) <then_branch = t () => (float[2] t) { t = OptionalGetElement(o) },
                           else_branch = e () => (float[2] e) { e = Identity(ones) }>
            twice = Add(v, v)
            p = Optional(twice)
        }>
        y = OptionalGetElement(last)
    }""")
    model = onnx2jax.convert(proto)
    assert model(None, 3).tolist() == [8, 8]
    assert model([1, 3], 3).tolist() == [8, 24]


def test_each_trip_draws_other_random_numbers():
    model = onnx2jax.convert(
        parse("""g (int64 n) => (float[?, 3] ys, float[?, 3] zs) {
        ys, zs = Loop(n, "") <body = b (int64 i, bool c) => (bool c, float[3] y, float[3] z) {
            y = RandomUniform<shape = [3]>()
            z = RandomUniform<shape = [3]>()
        }>
    }""")
    )
    draws = model(4, rng=jax.random.key(0))
    assert len(np.unique(draws)) == 24
    assert_close(model(4, rng=jax.random.key(0)), draws)


BRANCHES = """g (float[N] x) => (float[?] y) <float zero = {{0}}> {{
    low = ReduceMin<keepdims = 0>(x)
    positive = Greater(low, zero)
    y = If(positive) <then_branch = a () => (float[?] t) {{ t = Sqrt(x) }},
                      else_branch = b () => (float[?] e) {{ e = {otherwise} }}>
}}"""


def test_traced_condition_and_no_nan_from_the_other_branch():
    proto, xs = parse(BRANCHES.format(otherwise="Neg(x)")), f32([[1, 4], [-1, 4]])
    for x in xs:
        model = assert_matches(proto, {"x": x})
    assert_close(jax.grad(lambda xs: jax.vmap(model)(xs).sum())(xs), f32([[0.5, 0.25], [-1, -1]]))


def test_branches_of_different_shapes():
    proto = parse(BRANCHES.format(otherwise="Concat<axis = 0>(x, x)"))
    for x in f32([[1, 4], [-1, 4]]):
        model = assert_matches(proto, {"x": x}, jit=False)
    assert_close(jax.grad(lambda x: model(x).sum())(f32([-1, 4])), f32([2, 2]))


def test_branch_with_a_size_from_data():
    proto = parse(BRANCHES.format(otherwise="Unique(x)"))
    assert_matches(proto, {"x": f32([-1, 4, 4])}, jit=False)


def test_static_condition_traces_one_branch():
    proto = parse("""g (float[N] x) => (float[?] y) <int64 two = {2}, int64[2] dims = {1, 2}> {
        n = Size(x)
        pair = Equal(n, two)
        y = If(pair) <then_branch = a () => (float[?] t) { m = Reshape(x, dims) t = Squeeze(m) },
                      else_branch = b () => (float[?] e) { e = Neg(x) }>
    }""")
    assert_matches(proto, {"x": normal(2)})
    model = assert_matches(proto, {"x": normal(3)})
    assert "cond[" not in str(jax.make_jaxpr(model)(normal(3)))


def test_scan_with_axes_and_directions(x64):
    proto = parse("""g (double[3] s, double[3, 4] a, double[4, 3] b)
        => (double[3] last, double[3, 4] ys) {
        last, ys = Scan(s, a, b) <num_scan_inputs = 2, scan_input_axes = [-1, 0],
            scan_input_directions = [1, 0], scan_output_axes = [1], scan_output_directions = [1],
            body = f (double[3] h, double[3] p, double[3] q) => (double[3] k, double[3] y) {
                m = Mul(h, p)
                k = Add(m, q)
                y = Mul(k, k)
            }>
    }""")
    inputs = {n: normal(*s, dtype=float) for n, s in {"s": [3], "a": [3, 4], "b": [4, 3]}.items()}
    assert_gradient(assert_matches(proto, inputs), *inputs.values())


@pytest.mark.parametrize("lengths", ["n", '""'])
def test_scan_of_opset_8(lengths):
    proto = parse(
        f"""g (int64[2] n, float[2, 1] s, float[2, 3, 1] x)
            => (float[2, 1] last, float[2, 3, 1] ys) {{
        last, ys = Scan({lengths}, s, x) <num_scan_inputs = 1, directions = [0],
            body = f (float[1] h, float[1] p) => (float[1] k, float[1] y) {{
                k = Add(h, p)
                y = Neg(k)
            }}>
    }}""",
        opset=8,
    )
    assert_matches(proto, {"n": np.int64([3, 2]), "s": normal(2, 1), "x": normal(2, 3, 1)})


@pytest.mark.parametrize("trip_type, cond_type", [("[1]", ""), ("", "[1]"), ("[1]", "[1]")])
@pytest.mark.parametrize("go", ["go", '""'])
@pytest.mark.parametrize("step", ["Add(v, v)", "Concat<axis = 0>(v, v)"])
def test_the_body_declares_the_ranks_of_trip_and_condition(trip_type, cond_type, go, step):
    proto = parse(
        f"""g (float[2] x) => (float[?] y, int64[] trips, bool[] conditions) {{
            y, trips, conditions = Loop(n, {go}, x) <body = b (
                int64{trip_type} i, bool{cond_type} c, float[?] v
            ) => (bool{cond_type} more, float[?] u, int64{trip_type} t, bool{cond_type} d) {{
                more = Identity(c)
                u = {step}
                t = Identity(i)
                d = Not(c)
            }}>
        }}""",
        n=np.array(3),
        go=np.ones(1 if cond_type else (), bool),
    )
    assert_matches(proto, {"x": normal(2)})


def test_a_body_that_never_runs_and_cannot_be_traced_gives_rows_as_declared():
    proto = parse("""g (int64 n, float[4] x) => (y) {
        y = Loop(n, "") <body = b (int64 i, bool c) => (bool d, int64[1, ?] at) {
            d = Identity(c)  s = Sin(x)  at = NonZero(s) }> }""")
    assert_matches(proto, {"n": np.array(0), "x": normal(4)}, jit=False)
