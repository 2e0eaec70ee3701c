"""Tests that need four devices. test_meshes.py runs them in a process that has those."""

import re
from functools import cache

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import onnx2jax
from tests.helpers import deep_models, language_models
from tests.helpers.onnx_models import assert_close, normal, parse, run_onnxruntime, small_network

f32 = np.float32
TRANSFER = re.compile(r" (all-gather|all-to-all|all-reduce|collective-permute)(?:-start)?\(")


def convolutional():
    shapes = {"w1": (16, 16, 3, 3), "w2": (16, 1, 3, 3), "w3": (16, 4, 3, 3), "w4": (8, 16, 1, 1)}
    proto = parse(
        """g (float[N, 16, 12, 12] x) => (float[N, 3] y) <float[4] twice = {1, 1, 2, 2}> {
            dense = Conv<pads = [1, 1, 1, 1]>(x, w1)
            normed = BatchNormalization(dense, scale, shift, mean, variance)
            active = Relu(normed)
            depthwise = Conv<group = 16, pads = [1, 1, 1, 1]>(active, w2)
            pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(depthwise)
            grouped = Conv<group = 4, strides = [2, 2]>(pooled, w3)
            large = Resize<mode = "linear">(grouped, "", twice)
            pointwise = Conv(large, w4)
            means = GlobalAveragePool(pointwise)
            flat = Flatten(means)
            y = MatMul(flat, head)
        }""",
        **{name: normal(*shape) / 6 for name, shape in shapes.items()},
        **{
            n: 1 + abs(normal(16, seed=i))
            for i, n in enumerate(["scale", "shift", "mean", "variance"])
        },
        head=normal(8, 3),
    )
    return proto, normal(8, 16, 12, 12)


def recurrent():
    proto = parse(
        """g (int32[N, 5] x) => (float[N, 4] y) <int64[1] zero = {0}> {
            words = Gather(table, x)
            steps = Transpose<perm = [1, 0, 2]>(words)
            all, last = LSTM<hidden_size = 4>(steps, w, r)
            y = Squeeze(last, zero)
        }""",
        table=normal(12, 3),
        w=normal(1, 16, 3),
        r=normal(1, 16, 4),
    )
    return proto, np.arange(40, dtype=np.int32).reshape(8, 5) % 11


def looping():
    """An open-ended Loop, a fixed one and an If. Each carries or returns a constant."""
    proto = parse(
        """g (float[N, 4] x) => (float[N, 4] y)
            <float one = {1}, float top = {9}, int64 two = {2}> {
            dims = Shape(x)
            start = ConstantOfShape(dims)
            settled, budget = Loop("", "", start, one) <body = a (
                int64 i, bool c, float[N, 4] v, float spent)
                    => (bool more, float[N, 4] u, float after) {
                mixed = MatMul(v, w)
                driven = Add(mixed, x)
                u = Tanh(driven)
                after = Add(spent, spent)
                more = Less(after, top)
            }>
            sum = Loop(two, "", start)
                <body = b (int64 j, bool d, float[N, 4] s) => (bool d, float[N, 4] t) {
                t = Add(s, settled)
            }>
            over = Greater(budget, top)
            y = If(over) <then_branch = t () => (float[N, 4] p) { p = Sin(sum) },
                          else_branch = e () => (float[N, 4] q) { q = Identity(start) }>
        }""",
        w=normal(4, 4) / 2,
    )
    return proto, normal(8, 4)


NETWORKS = pytest.mark.parametrize("network", [convolutional, recurrent, looping])
AXES = pytest.mark.parametrize("axes", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])


def loss(params, model, x):
    return jax.numpy.sin(model.apply(params, x)).sum()


@cache
def on_one_device(network):
    """The model and its input, with onnxruntime's output and the unsharded gradient."""
    proto, x = network()
    model = onnx2jax.convert(proto)
    gradient = jax.jit(jax.grad(loss))(model.params, model, x)
    return model, x, run_onnxruntime(proto, {"x": x})[0], jax.device_get(gradient)


def run_and_list_transfers(function, *args):
    compiled = jax.jit(function).lower(*args).compile()
    return compiled(*args), set(TRANSFER.findall(compiled.as_text()))


def assert_sharded(x, mesh, *spec):
    assert x.sharding.is_equivalent_to(NamedSharding(mesh, P(*spec)), x.ndim)


@AXES
@NETWORKS
def test_sharded_batch(network, axes):
    model, x, want, gradient = on_one_device(network)
    mesh = jax.make_mesh((4,), ("data",), (axes,))
    x = jax.device_put(x, NamedSharding(mesh, P("data")))
    y = model(x)
    assert_close(y, want, 1e-4)
    assert_sharded(y, mesh, "data")
    with jax.set_mesh(mesh):
        model = jax.device_put(model, P())
        text = jax.jit(lambda m, x: m(x)).lower(model, x).compile().as_text()
        # The shards only agree on single numbers: whether there was a fault, or a NaN in a window.
        moved = [line for line in text.splitlines() if TRANSFER.search(line)]
        assert [line for line in moved if re.search(r"\[\d", TRANSFER.split(line)[0])] == []
        got, transfers = run_and_list_transfers(
            jax.grad(jax.checkpoint(loss)), model.params, model, x
        )
    assert_close(got, gradient, 1e-3)
    assert transfers == {"all-reduce"}


@NETWORKS
def test_shard_map(network):
    model, x, want, gradient = on_one_device(network)
    mesh = jax.make_mesh((4,), ("data",))

    @jax.shard_map(mesh=mesh, in_specs=(P(), P("data")), out_specs=(P("data"), P()))
    def on_each(model, x):
        return model(x), jax.grad(loss)(model.params, model, x)

    with jax.set_mesh(mesh):
        args = jax.device_put((model, x), (P(), P("data")))
        (y, got), transfers = run_and_list_transfers(on_each, *args)
    assert_close(y, want, 1e-4)
    assert_close(got, gradient, 1e-3)
    assert transfers == {"all-reduce"}


def test_shard_map_of_a_model_that_it_closes_over():
    proto, x = small_network(seed=7), normal(8, 3)
    model, mesh = onnx2jax.convert(proto), jax.make_mesh((4,), ("data",), (AxisType.Auto,))
    want = run_onnxruntime(proto, {"x": x})
    assert_close(
        jax.jit(jax.shard_map(model, mesh=mesh, in_specs=P("data"), out_specs=P("data")))(x), want
    )
    assert_close(model(x), want)


def test_each_shard_runs_a_loop_to_its_own_end():
    proto = parse("""g (float[1] x) => (float[1] y) <float top = {100}> {
        y = Loop("", "", x) <body = b (int64 i, bool c, float[1] v) => (bool more, float[1] u) {
            u = Add(v, v)
            total = ReduceSum<keepdims = 0>(u)
            more = Less(total, top)
        }>
    }""")
    model, mesh = onnx2jax.convert(proto), jax.make_mesh((4,), ("data",), (AxisType.Auto,))
    each = jax.shard_map(model, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    gradient = jax.jit(jax.grad(lambda x: each(x).sum()))(f32([1, 10, 30, 90]))
    assert gradient.tolist() == [128, 16, 4, 2]


@AXES
def test_sharded_params(axes):
    proto, x = small_network(), normal(6, 3)
    model, mesh = onnx2jax.convert(proto), jax.make_mesh((2, 2), ("data", "model"), (axes, axes))
    specs = {"w1": P(None, "model"), "b1": P("model"), "w2": P("model"), "b2": P()}
    gradient = jax.grad(loss)(model.params, model, x)
    with jax.set_mesh(mesh):
        sharded = model.with_params(jax.device_put(model.params, specs))
        batch = jax.device_put(x, P("data"))
        y = sharded(batch)
        got, transfers = run_and_list_transfers(jax.grad(loss), sharded.params, sharded, batch)
    assert_close(y, run_onnxruntime(proto, {"x": x}))
    assert_sharded(y, mesh, "data")
    assert_close(got, gradient, 1e-4)
    assert transfers == {"all-reduce"}
    for name, spec in specs.items():
        assert_sharded(got[name], mesh, *spec)


@AXES
def test_sharded_channels_of_a_convolution(axes, tmp_path):
    proto = parse(
        "g (float[N, 16, 8, 8] x) => (float[N, 32, 6, 6] y) { a = Conv(x, w, b)  y = Relu(a) }",
        w=normal(32, 16, 3, 3),
        b=normal(32),
    )
    model, x, mesh = (
        onnx2jax.convert(proto),
        normal(2, 16, 8, 8),
        jax.make_mesh((4,), ("model",), (axes,)),
    )
    sharded = jax.device_put(model, NamedSharding(mesh, P("model")))
    y, transfers = run_and_list_transfers(lambda m, x: m(x), sharded, x)
    assert transfers == set()
    assert_sharded(y, mesh, None, "model")
    sharded.save(tmp_path / "whole.onnx")
    assert_close([y, sharded(x)], 2 * run_onnxruntime(tmp_path / "whole.onnx", {"x": x}), 1e-4)


@AXES
@pytest.mark.parametrize(("groups", "size", "optimise"), [(2, 3, False), (8, 9, True)])
def test_grouped_convolutions(axes, optimise, groups, size):
    proto = parse(
        f"g (float[N, 8, 9, 9] x) => (float[N, 8, ?, ?] y) {{ y = Conv<group = {groups}>(x, w) }}",
        w=normal(8, 8 // groups, size, size) / 9,
    )
    model, x = onnx2jax.convert(proto, optimise=optimise), normal(4, 8, 9, 9)
    both = jax.jit(jax.value_and_grad(loss, (0, 2)))
    want = both(model.params, model, x)
    with jax.set_mesh(jax.make_mesh((4,), ("all",), (axes,))):
        for weights, batch in [(P(), P("all")), (P("all"), P())]:
            sharded, inputs = jax.device_put((model, x), (weights, batch))
            assert_close(sharded(inputs), run_onnxruntime(proto, {"x": x}), 1e-4)
            assert_close(both(sharded.params, sharded, inputs), want, 1e-4)


@AXES
@pytest.mark.parametrize("spec", [None, P(), P("all")], ids=["one device", "copied", "sharded"])
def test_weights_are_prepared_once_on_a_mesh(axes, spec):
    proto = parse(
        """g (float[N, 16, 8, 8] x) => (y) {
            kernel = Neg(w)  c = Conv(x, kernel)  flat = Flatten(c)
            negated = Neg(head)  y = Gemm<transB = 1>(flat, negated)
        }""",
        w=normal(32, 16, 3, 3) / 9,
        head=normal(256, 32 * 36) / 30,
    )
    model, x = onnx2jax.convert(proto), normal(4, 16, 8, 8)
    mesh, want = jax.make_mesh((4,), ("all",), (axes,)), run_onnxruntime(proto, {"x": x})
    model = model if spec is None else jax.device_put(model, NamedSharding(mesh, spec))
    with jax.set_mesh(mesh):
        assert " neg " not in str(jax.make_jaxpr(model)(x))  # It is first needed inside a trace.
        assert_close(model(jax.device_put(x, P("all"))), want, 1e-4)
        frozen = model.frozen()
    assert model.frozen() is frozen
    assert_close(model(x), want, 1e-4)
    assert all(
        w.is_fully_replicated == (spec != P("all")) for w in jax.tree.leaves(frozen) if w.ndim
    )


@AXES
def test_sizes_from_sharded_data(axes):
    proto = parse("g (float[N] x) => (float[1, ?] y) { at = NonZero(x)  y = Gather(x, at) }")
    mesh, x = jax.make_mesh((4,), ("data",), (axes,)), f32([0, 1, 0, 2, 0, 0, 3, 0])
    y = onnx2jax.convert(proto)(jax.device_put(x, NamedSharding(mesh, P("data"))))
    assert y.tolist() == [[1, 2, 3]]


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_weights_go_straight_to_their_shards_and_generate_there(kind):
    mesh, proto = jax.make_mesh((4,), ("model",), (kind,)), language_models.with_concat()
    columns, rows = NamedSharding(mesh, P(None, "model")), NamedSharding(mesh, P("model"))
    model = onnx2jax.convert(proto, shardings={"w?": columns, "head": rows})
    assert [model.params[name].sharding for name in ("wq", "head")] == [columns, rows]
    assert model.params["words"].sharding == NamedSharding(mesh, P())
    assert model.params["wq"].addressable_shards[0].data.shape == (16, 4)
    lm = onnx2jax.Decoder(model, 32)
    assert sum(not x.is_fully_replicated for x in jax.tree.leaves(lm)) >= 4
    want, _ = language_models.generate_in_onnxruntime(proto, [3, 1, 4], 9)
    assert lm.generate([[3, 1, 4]], 9).tolist() == [want]
    logits, _ = lm(lm.cache(), [[0, 3, 1, 4]], attention_mask=[[0, 1, 1, 1]])
    assert np.asarray(logits)[0, -1].argmax() == want[0]
    adapted = model.with_lora(["wq", "head"])
    assert onnx2jax.Decoder(adapted, 32).generate([[3, 1, 4]], 9).tolist() == [want]


@AXES
@pytest.mark.parametrize("width", [8, 128])
def test_repeated_blocks(axes, width):
    proto, x = deep_models.transformer(width=width), normal(4, 3, width)
    model, mesh = onnx2jax.convert(proto), jax.make_mesh((2, 2), ("data", "model"), (axes, axes))
    want, gradient = run_onnxruntime(proto, {"h0": x}), jax.jit(jax.grad(loss))
    slopes = gradient(model.params, model, x)
    specs = {name: P(None, "model") if name[0] == "w" else P() for name in model.params}
    with jax.set_mesh(mesh):
        sharded = model.with_params(jax.device_put(model.params, specs))
        batch = jax.device_put(x, P("data"))
        assert_close(sharded(batch), want, 1e-4)
        assert_close(gradient(sharded.params, sharded, batch), slopes, 1e-3)
        each = jax.shard_map(lambda m, x: m(x), in_specs=(P(), P("data")), out_specs=P("data"))
        assert_close(jax.jit(each)(jax.device_put(model, P()), batch), want, 1e-4)


@AXES
def test_stacked_caches(axes):
    mesh, proto = jax.make_mesh((2,), ("model",), (axes,)), language_models.deep("concat")
    model = onnx2jax.convert(proto, shardings={"w?": NamedSharding(mesh, P(None, "model"))})
    want, _ = language_models.generate_in_onnxruntime(proto, [3, 1, 4], 9)
    assert onnx2jax.Decoder(model, 32).generate([[3, 1, 4]], 9).tolist() == [want]


def test_a_sharding_that_does_not_fit_names_its_weight():
    rows = NamedSharding(jax.make_mesh((4,), ("model",)), P("model"))
    with pytest.raises(onnx2jax.Onnx2JaxError, match=r"'w1' of shape \(3, 8\)"):
        onnx2jax.convert(small_network(), shardings=lambda name, shape: rows)
    with pytest.raises(onnx2jax.Onnx2JaxError, match="closest weights"):
        onnx2jax.convert(small_network(), shardings={"w3*": rows})


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("spec", [P("d"), P(None, "d")])
def test_a_large_half_matrix_in_shards_comes_back_in_them(kind, spec):
    w, x = (normal(4200, 512) / 20).astype("f2"), normal(4, 512).astype("f2")
    proto = parse("g (float16[n, 512] x) => (y) { y = Gemm<transB = 1>(x, w) }", w=w)
    sharding = NamedSharding(jax.make_mesh((4,), ("d",), (kind,)), spec)
    model = onnx2jax.convert(proto, shardings={"w": sharding})
    assert_close(model(x), (f32(x) @ f32(w).T).astype("f2"), 1e-2)
    assert model.params["w"].sharding == sharding
    np.testing.assert_array_equal(model.params["w"], w)
