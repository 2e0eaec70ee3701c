"""A repeated block is traced once, and means what its nodes mean one by one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import onnx2jax
from onnx2jax import Padded
from tests.helpers.deep_models import LAYER, repetitions, transformer
from tests.helpers.extras import import_or_skip
from tests.helpers.onnx_models import (
    assert_close,
    assert_gradient,
    assert_matches,
    normal,
    parse,
    run_onnxruntime,
)

X = normal(2, 5, 8)


def by_hand(params, h, depth=9, patch=None):
    """The last value of `transformer`, and each layer's `e`."""
    seen = []
    for i in range(depth):
        n = (h - h.mean(-1, keepdims=True)) / jnp.sqrt(h.var(-1, keepdims=True) + 1e-5)
        n = n * params[f"g{i}"]
        p = jax.nn.softmax(n @ params[f"wq{i}"] @ n.mT / (h.shape[-1] + i))
        e = jnp.tanh(p @ n @ params[f"wu{i}"])
        seen.append(-e if i == patch else e)
        h = h + seen[-1]
    return h, seen


@pytest.mark.parametrize("width", [8, 128, 512])
def test_a_block_is_traced_once_and_compiled_once(width):
    x = normal(2, 5, width)
    model = assert_matches(transformer(width=width), {"h0": x}, tolerance=1e-4)
    assert repetitions(model, x) == [9]
    text = jax.jit(model.apply).lower(model.params, x).compile().as_text()
    assert text.count(" tanh(") == 1


def test_a_loop_copies_no_large_weight():
    model = onnx2jax.convert(transformer(width=256))
    compiled = jax.jit(model.apply).lower(model.params, normal(1, 2, 256)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < model.params["wq0"].nbytes


@pytest.mark.parametrize("width, rows", [(256, 1), (1536, 1), (1536, 20)])
def test_packed_weights(width, rows):
    rng, blocks, weights, text = np.random.default_rng(0), width // 32, {}, ""
    for i in range(8):
        weights[f"w{i}"] = rng.integers(0, 256, (width, blocks, 16), np.uint8)
        weights[f"s{i}"] = rng.random(width * blocks, np.float32) / width**0.5 / 4
        text += f"""a{i} = com.microsoft.MatMulNBits<K = {width}, N = {width}, block_size = 32>
            (h{i}, w{i}, s{i})  h{i + 1} = Tanh(a{i})  """
    proto = parse(f"g (float[rows, {width}] h0) => (h8) {{ {text} }}", **weights)
    frozen, x = onnx2jax.convert(proto).frozen(), normal(rows, width)
    compiled = jax.jit(lambda frozen, x: frozen(x)).lower(frozen, x).compile()
    assert_close(compiled(frozen, x), run_onnxruntime(proto, {"h0": x}), 1e-4)
    assert compiled.as_text().count(" tanh(") == 1
    if (width, rows) == (1536, 1):
        assert compiled.memory_analysis().temp_size_in_bytes < weights["w0"].nbytes


def test_blocks_with_large_results_are_not_copied_through_a_loop():
    model, x = onnx2jax.convert(transformer()), normal(1, 256, 8)
    taps = [f"p{i}" for i in range(9)]
    call = jax.jit(lambda x: model.run({"h0": x}, taps=taps))
    assert repetitions(call, x) == [9]
    assert "while" not in call.lower(x).as_text()
    assert_close(call(x)["h9"], by_hand(model.params, x)[0], 1e-4)


@pytest.mark.parametrize(
    "old, new",
    [
        ("Tanh", "Sin"),
        ("Softmax", "Softmax<axis = 1>"),
        ("Add(h{i}, e{i})", "Add(n{i}, e{i})"),
        ("Add(h{i}, e{i})", "Add(h3, e{i})"),
        ("Mul(r{i}, c{i})", "Mul(r{i}, r{i})"),
    ],
)
def test_one_block_differs(old, new):
    model = assert_matches(transformer(19, changed={9: LAYER.replace(old, new)}), {"h0": X})
    assert sum(repetitions(model, X)) >= 17


def test_results_that_depend_on_no_input():
    more = "z{i} = Shape(n{i})  o{i} = ConstantOfShape(z{i})  d{i} = Dropout(g0)  "
    layer = more + LAYER.replace("Add(h{i}, e{i})", "Sum(h{i}, e{i}, o{i}, d{i})")
    model, taps = onnx2jax.convert(transformer(10, layer=layer)), ["z4", "o5", "d6"]
    results = model.run({"h0": X}, taps=taps)
    assert_close([results[name] for name in taps], [np.int64(X.shape), X * 0, model.params["g0"]])
    assert repetitions(lambda: model.run({"h0": X}, taps=taps))


def test_constants_that_decide_sizes_are_compared_by_value():
    layer = LAYER.replace("e{i} = Tanh(u{i})", "t{i} = Softmax(u{i})  e{i} = ReduceSum(t{i}, x{i})")
    axes = {f"x{i}": np.int64([1 if i < 8 else 0]) for i in range(17)}
    model = assert_matches(transformer(17, layer=layer, **axes), {"h0": X})
    assert len(repetitions(model, X)) == 2


def random_blocks(seed):
    """Blocks with random edges, which may reach back two blocks. A few nodes and edges differ."""
    rng, lines = np.random.default_rng(seed), ["shared = Sin(x)"]
    depth, size, weights = rng.integers(9, 20), rng.integers(2, 6), {"tied": normal(4, 4) / 2}
    kinds = ["before"] * 4 + ["own"] * 3 + ["shared", "x", "tied", "weight", "scalar", "first"]
    kinds += ["earlier"] * (seed % 5 == 0)

    def drawn(at):
        op = rng.choice(["Add", "Sub", "Mul", "Max"]) if at else "MatMul"
        return op, rng.choice(kinds), rng.integers(size), rng.random() < 0.5

    plan, names = [drawn(at) for at in range(size)], ["x"]
    for i in range(depth):
        for at in range(size):
            op, kind, other, swaps = drawn(at) if rng.random() < 0.015 else plan[at]
            start = {"own": i, "before": i - 1, "earlier": i - 2, "first": 0}.get(kind)
            place = 0 if start is None else min(1 + start * size + other, len(names) - 1)
            operand = kind if start is None else names[max(place, 0)]
            if kind in ("weight", "scalar"):
                shape = (4, 4) if kind == "weight" or op == "MatMul" else ()
                weights[operand := f"w{i}_{at}"] = np.float32(rng.normal(size=shape))
            inputs = ", ".join([names[-1], operand][:: -1 if swaps else 1])
            names.append(f"t{i}_{at}")
            lines.append(f"r{i}_{at} = {op}({inputs})  {names[-1]} = Tanh(r{i}_{at})")
    outputs = ", ".join(dict.fromkeys([names[-1], *rng.choice(names[1:], seed % 4)]))
    weights = {name: np.asarray(x) for name, x in weights.items()}
    return parse(f"g (float[4, 4] x) => ({outputs}) {{ {'  '.join(lines)} }}", **weights)


@pytest.mark.thinned(10)
@pytest.mark.parametrize("seed", range(150))
def test_random_blocks(seed):
    proto, x = random_blocks(seed), normal(4, 4)
    assert_close(onnx2jax.convert(proto)(x), run_onnxruntime(proto, {"x": x}), 2e-3)


def test_most_random_blocks_are_found():
    models = (onnx2jax.convert(random_blocks(seed)) for seed in range(15))
    assert sum(bool(repetitions(model, normal(4, 4))) for model in models) >= 8


@pytest.mark.parametrize("width, remat", [(8, False), (8, True), (192, False)])
def test_gradients(width, remat):
    model, x = onnx2jax.convert(transformer(width=width), remat=remat), normal(2, 5, width)
    got = jax.jit(jax.grad(lambda *args: model.apply(*args).var(), (0, 1)))(model.params, x)
    want = jax.jit(jax.grad(lambda *args: by_hand(*args)[0].var(), (0, 1)))(model.params, x)
    assert_close(got, want, 1e-4)


def test_a_small_block_is_derived_once():
    model = onnx2jax.convert(transformer())
    gradient = jax.jit(jax.grad(lambda params: model.apply(params, X).var()))
    assert gradient.lower(model.params).as_text().count("stablehlo.tanh") == 1


def test_derivatives_in_both_modes_and_of_second_order():
    with jax.enable_x64(True):
        model, x = onnx2jax.convert(transformer(8, 4, np.float64)), normal(1, 3, 4, dtype="f8")
        assert_gradient(jax.jit(jax.grad(lambda x: model(x).var())), x)


def test_an_unused_nan_stays_out_of_gradients():
    model, x = onnx2jax.convert(transformer()), X.copy()
    x[1] = np.nan
    got = jax.jit(jax.grad(lambda params: model.apply(params, x)[0].var()))(model.params)
    want = jax.jit(jax.grad(lambda params: by_hand(params, x[0])[0].var()))(model.params)
    assert_close(got, want, 1e-4)


def test_doubles_stay_doubles():
    proto, x = transformer(dtype=np.float64), X.astype(np.float64)
    model = onnx2jax.convert(proto)
    assert_close(model(x), run_onnxruntime(proto, {"h0": x}), 2e-7)
    assert repetitions(model, x) == [9]


def test_halves_are_not_rounded_between_blocks():
    model, x = onnx2jax.convert(transformer(12, dtype=np.float16)), X.astype(np.float16)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("onnx2jax.graph.runs.LEAST_BLOCKS", 99)
        unrolled = onnx2jax.convert(transformer(12, dtype=np.float16), remat=True)
        want = unrolled(x)
    assert repetitions(unrolled, x) == []
    assert repetitions(model, x) == [11]
    assert np.mean(model(x) == want) > 0.95


def test_the_gradient_of_a_shared_half_is_summed_in_float32():
    text = "".join(f"a{i} = MatMul(h{i}, w{i})  h{i + 1} = Add(a{i}, b)  " for i in range(40))
    weights = {f"w{i}": np.float16([[2048 if i == 39 else 1]]) for i in range(40)}
    weights["w38"] = np.float16([[1 / 2048]])
    text = f"g (float16[1, 1] h0, float16[1] b) => (h40) {{ {text} }}"
    model = onnx2jax.convert(parse(text, **weights))
    x, b = np.zeros((1, 1), np.float16), np.zeros(1, np.float16)
    assert repetitions(model, x, b)
    assert jax.grad(lambda b: model(x, b).sum())(b) == np.float16(1 + 2048 + 38)


@pytest.mark.parametrize("mapped", ["h0", "wq4", "wu8"])
def test_vmap(mapped):
    model = onnx2jax.convert(transformer())
    values = {**model.params, "h0": X}
    batch = jnp.stack([values[mapped], values[mapped] / 2], 1)

    def calling(function):
        def call(x):
            params = values | {mapped: x}
            return function(params, params.pop("h0"))

        return jax.jit(jax.vmap(call, 1))

    assert_close(calling(model.apply)(batch), calling(by_hand)(batch)[0], 1e-4)
    assert repetitions(calling(model.apply), batch) == [9]


def test_export_with_symbolic_sizes():
    model = onnx2jax.convert(transformer(width=128))
    like = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, t, 128"), np.float32)
    exported, x = jax.export.export(jax.jit(model))(like), normal(2, 5, 128)
    assert_close(exported.call(x), by_hand(model.params, x)[0], 1e-4)


def test_taps_and_patches():
    model = onnx2jax.convert(transformer(18))
    h, seen = by_hand(model.params, X, 18, patch=8)

    def run(x):
        return model.run({"h0": x}, taps=["e2", "e17", "h1"], patches={"e8": jnp.negative})

    want = {"h18": h, "e2": seen[2], "e17": seen[17], "h1": X + seen[0]}
    assert_close([run(X), jax.jit(run)(X)], [want, want], 1e-4)
    assert len(repetitions(run, X)) == 2


@pytest.mark.parametrize("layers", [range(9), [0]])
def test_adapters(layers):
    model = onnx2jax.convert(transformer())
    adapted = model.with_lora([f"wu{i}" for i in layers], rank=2, rng=jax.random.key(0))
    params = {name: x + 0.1 for name, x in adapted.params.items()}

    def merged(params):
        weights = dict(model.params)
        for name in (f"wu{i}" for i in layers):
            weights[name] += (params[f"{name}.lora_B"] @ params[f"{name}.lora_A"]).T
        return by_hand(weights, X)[0].var()

    got = jax.jit(jax.value_and_grad(lambda params: adapted.apply(params, X).var()))(params)
    assert_close(got, jax.jit(jax.value_and_grad(merged))(params), 1e-4)
    assert repetitions(adapted, X)[0] >= 8


def test_padding_reaches_no_result_or_gradient():
    model = onnx2jax.convert(transformer())
    padded = np.pad(X, [(0, 0), (0, 3), (0, 0)], constant_values=np.nan)

    def loss(params, n):
        return jnp.sin(model.apply(params, Padded(padded, {1: n})).array).sum()

    want = jax.value_and_grad(lambda params: jnp.sin(by_hand(params, X)[0]).sum())
    assert_close(jax.jit(loss)(model.params, 5), jax.jit(want)(model.params)[0], 1e-4)
    assert_close(jax.jit(jax.grad(loss))(model.params, 5), jax.jit(want)(model.params)[1], 1e-3)
    assert repetitions(loss, model.params, 5) == [9]


def with_lookups(tables):
    """Each layer looks its own input `at{i}` up, or all the same one."""
    lookup = "v{i} = Gather(wq{i}, " + ("at{i}" if tables else "at0") + ")  h{j} = Sum(v{i}, "
    inputs = "".join(f", int64[1] at{i}" for i in range(9 if tables else 1))
    return onnx2jax.convert(transformer(layer=LAYER.replace("h{j} = Add(", lookup), inputs=inputs))


def test_a_fault_names_its_own_layer_and_spoils_no_earlier_one():
    model = with_lookups(True)
    feeds = {"h0": X, **{f"at{i}": np.int32([99 if i in (5, 7) else 0]) for i in range(9)}}
    assert repetitions(model, feeds) == [9]
    with pytest.raises(onnx2jax.Onnx2JaxError, match=r"node 'v5'.*99"):
        model(feeds)
    run = jax.jit(lambda feeds: model.run(feeds, taps=["h5", "h6"]))
    spoilt = {name: bool(np.isnan(x).all()) for name, x in run(feeds).items()}
    assert spoilt == {"h5": False, "h6": True, "h9": True}
    assert "node 'v5'" in checkify.checkify(run)(feeds)[0].get()


def test_a_fault_of_all_layers_spoils_each():
    model, feeds = with_lookups(False), {"h0": X, "at0": np.int32([99])}
    with pytest.raises(onnx2jax.Onnx2JaxError, match="node 'v0'"):
        model(feeds)
    results = jax.jit(lambda feeds: model.run(feeds, taps=["e0", "v0", "v6"]))(feeds)
    assert [name for name, x in results.items() if not np.isnan(x).all()] == ["e0"]


def test_an_error_names_its_own_layer():
    wrong = transformer(12)
    (weight,) = (x for x in wrong.graph.initializer if x.name == "wu10")
    weight.dims[:] = 4, 16
    with pytest.raises(onnx2jax.Onnx2JaxError, match="node 'u10'"):
        onnx2jax.convert(wrong)(X)


def test_each_block_draws_its_own_random_numbers():
    layer = LAYER.replace("e{i} = Tanh(u{i})", "e{i}, m{i} = Dropout(u{i}, rate, on)")
    model = onnx2jax.convert(transformer(layer=layer, rate=np.array(0.5, "f"), on=np.array(True)))
    kept = model.run({"h0": X}, rng=jax.random.key(0), taps=[f"e{i}" for i in range(9)])
    assert len({np.asarray(kept[f"e{i}"] == 0).tobytes() for i in range(9)}) == 9


def test_blocks_on_both_sides_of_a_size_that_is_read():
    cut = "z = Abs(h9)  top = ReduceMax<keepdims = 0>(z)  ok = Greater(top, top)  "
    cut += "n = Cast<to = 7>(ok)  stop = Add(n, three)  short = Slice(h9, zero, stop, one)  "
    sizes = {"zero": np.int64([0]), "one": np.int64([1]), "three": np.int64([3])}
    changed = {9: cut + LAYER.replace("h{i}", "short")}
    assert_matches(transformer(19, changed=changed, **sizes), {"h0": X}, jit=False)


@pytest.mark.parametrize("kind", ["tensorflow", "tflite"])
def test_other_formats(kind):
    tf = import_or_skip("tensorflow")
    from tests.helpers import tf_programs, tflite_files

    def network(h):
        for i in range(9):
            n = h * tf.math.rsqrt(tf.reduce_mean(h * h, -1, keepdims=True) + 1e-5)
            halves = tf.split(n @ normal(8, 16, seed=i) + normal(16, seed=i), 2, -1)
            p = tf.nn.softmax(tf.matmul(halves[0], n, transpose_b=True) / 3)
            y = tf.concat([(p @ halves[1])[..., 4:], n[..., :4]], -1)
            h += tf.tanh(tf.reshape(y, tf.stack([tf.shape(h)[0], -1, 8])))
        return h

    if kind == "tflite":
        data = tflite_files.from_function(network, X)
        model = tflite_files.assert_matches(data, X, tolerance=1e-3)
    else:
        model = onnx2jax.convert(tf_programs.traced(network, X))
        got = jax.value_and_grad(lambda x: model(x).var())(X)
        with tf.GradientTape() as tape:
            tape.watch(x := tf.constant(X))
            loss = tf.math.reduce_variance(network(x))
        tf_programs.assert_close(got, [loss, tape.gradient(loss, x)], 1e-3)
    assert repetitions(model, X)[0] >= 8


@pytest.mark.parametrize("is_loop", [False, True])
def test_higher_derivatives_keep_the_slopes_of_rounding(is_loop):
    layer = """m{i} = MatMul(h{i}, w)  q{i} = QuantizeLinear(m{i}, step, zero)
        a{i} = DequantizeLinear(q{i}, step, zero)  h{j} = Add(h{i}, a{i})  """
    text = "".join(layer.format(i=i, j=i + 1) for i in range(9))
    if is_loop:
        text = f"""h9 = Loop(nine, "", h0) <body = b (int64 i, bool c, float[5, 8] h1) => (c, h2)
            {{ {layer.format(i=1, j=2)} }}>"""
    w, x = normal(8, 8) / 8, normal(5, 8)
    constants = {"step": np.float32(1 / 8), "zero": np.uint8(128), "nine": np.int64(9)}
    model = onnx2jax.convert(parse(f"g (float[5, 8] h0) => (h9) {{ {text} }}", w=w, **constants))

    def rounded_by_hand(h):
        for _ in range(9):
            h += (m := h @ w) + jax.lax.stop_gradient(jnp.round(m * 8) / 8 - m)
        return h

    def derivatives(function):
        first = jax.grad(lambda x: jnp.sin(function(x)).sum())
        second = jax.grad(lambda v: jnp.vdot(first(v), x))
        return jax.jvp(second, [x], [x]), jax.grad(lambda v: jax.vjp(function, v)[0].sum())(x)

    assert_close(derivatives(model), derivatives(rounded_by_hand), 1e-4)
