import copy
import copyreg
import pickle
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest

import onnx2jax
from onnx2jax import Onnx2JaxError
from tests.helpers.extras import import_or_skip
from tests.helpers.onnx_models import assert_close, normal, parse, run_onnxruntime, small_network

X = normal(4, 3)


@pytest.fixture
def model():
    return onnx2jax.convert(small_network())


def expected(x=X):
    return run_onnxruntime(small_network(), {"x": x})[0]


def test_ways_to_call(model):
    for result in (model(X), model(x=X), model({"x": X}), model.apply(model.params, x=X)):
        assert isinstance(result, jax.Array)
        assert_close(result, expected())
    assert list(model.run({"x": X})) == ["y"]


@pytest.mark.long
def test_transformations(model):
    assert_close(jax.jit(model)(X), expected())
    assert_close(jax.vmap(model)(X[:, None])[:, 0], expected())
    by_params = jax.grad(lambda p: model.apply(p, X).sum())(model.params)
    by_model = jax.grad(lambda m: jax.checkpoint(m)(X).sum())(model)
    assert_close(by_model.params, by_params)
    assert_close(by_params["b2"], np.full(2, 4, np.float32))


def test_conversion_and_first_call_inside_jit():
    assert_close(jax.jit(lambda x: onnx2jax.convert(small_network(seed=0))(x))(X), expected())


def test_specs_and_repr(model):
    (spec,) = model.inputs
    assert (spec.name, spec.dtype, spec.shape) == ("x", np.float32, ("batch", 3))
    assert "output y: float32[batch, 2]" in repr(model)
    assert "params: 50 in 4 arrays" in repr(model)


def test_model_is_immutable_and_hashed_by_identity(model):
    model.params.clear()
    assert len(model.params) == 4
    with pytest.raises(AttributeError):
        model.params = {}
    assert len({model, model, model.with_params(model.params)}) == 2
    assert copy.deepcopy(model) is model


def test_weights_are_arguments_and_code_is_shared(model):
    traces = []
    call = jax.jit(lambda m, x: traces.append(1) or m(x))
    other = onnx2jax.convert(small_network(seed=1))
    assert_close(call(model, X), expected())
    assert_close(call(other, X), run_onnxruntime(small_network(seed=1), {"x": X}))
    assert_close(call(other.with_params(model.params), X), expected())
    assert len(traces) == 1
    assert not jax.make_jaxpr(lambda m, x: m(x))(model, X).consts


def test_step_without_state_returns_the_same_model(model):
    outputs, after = model.step(X)
    assert_close(outputs, expected())
    assert after is model


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda p: {"w1": p["w1"]}, r"missing \['b1'"),
        (lambda p: p | {"w3": 1}, r"unknown \['w3'\]"),
        (lambda p: p | {"w1": p["w1"].T}, r"params\['w1'\] must be float32\[3, 8\]"),
        (lambda p: X, "must be a dict"),
    ],
)
def test_wrong_params(model, change, message):
    with pytest.raises(Onnx2JaxError, match=message):
        model.apply(change(model.params), X)


def test_calls_from_several_threads(model):
    inputs = [normal(1 + i % 3, 3, seed=i) for i in range(24)]
    with ThreadPoolExecutor(8) as pool:
        assert_close(list(pool.map(model, inputs)), list(map(expected, inputs)))


@pytest.mark.long
def test_rng():
    text = "g (float[3] x) => (float[3] y) {{ y = RandomNormalLike{}(x) }}"
    unseeded, seeded = (onnx2jax.convert(parse(text.format(a))) for a in ("", "<seed = 1.0>"))
    with pytest.raises(Onnx2JaxError, match="rng="):
        unseeded(X[0])
    with pytest.raises(Onnx2JaxError, match="one JAX random key"):
        unseeded(X[0], rng=0)
    assert_close(seeded(X[0]), seeded(X[0]))
    draws = [seeded(X[0], rng=key) for key in (jax.random.key(1), jax.random.PRNGKey(2))]
    assert len(np.unique([seeded(X[0]), *draws])) == 9


def test_pickle_keeps_weights_and_options(tmp_path):
    model = onnx2jax.convert(small_network(), outputs=["active"], trainable=["w1"])
    tuned = model.with_params({"w1": normal(3, 8, seed=5)})
    restored = pickle.loads(pickle.dumps(tuned))
    assert list(restored.params) == ["w1"]
    assert_close(restored(X), tuned(X))
    restored.save(tmp_path / "whole.onnx")
    assert len(onnx.load(tmp_path / "whole.onnx").graph.initializer) == 4


def test_pickle_layout_of_the_first_release_opens():
    from onnx2jax.conversion import restore

    proto = small_network()
    tensors = {str(i): onnx.numpy_helper.to_array(t) for i, t in enumerate(proto.graph.initializer)}
    for tensor in proto.graph.initializer:
        tensor.raw_data = b""
    options = dict.fromkeys(["outputs", "inputs", "max_loop_iterations", "dtype", "signature"])
    options |= {"constants": {}, "input_shapes": {}, "max_sizes": {}, "rules": {}}
    model = restore("onnx", proto.SerializeToString(), tensors, options | {"trainable": ["b2"]}, {})
    assert list(model.params) == ["b2"]
    assert_close(model(X), expected())


def test_a_pickle_of_a_later_format_is_refused(model):
    restore, (*fields, version) = copyreg.dispatch_table[onnx2jax.Model](model)
    assert version == 3
    with pytest.raises(onnx2jax.Onnx2JaxError, match=r"format version 4.*upgrade"):
        restore(*fields, version + 1)


def test_inside_equinox(model):
    eqx = import_or_skip("equinox")

    class Net(eqx.Module):
        params: dict
        body: onnx2jax.Model

    net = Net(model.params, model)
    loss = eqx.filter_jit(eqx.filter_grad(lambda net: net.body.apply(net.params, X).sum()))
    assert_close(loss(net).params["b2"], np.full(2, 4, np.float32))


@pytest.mark.xfail(
    jax.__version_info__ >= (0, 12, 2),
    reason="flax.nnx 0.12.12 imports a private name that this JAX has dropped",
    raises=ImportError,
)
def test_inside_flax_nnx(model):
    nnx = import_or_skip("flax.nnx")

    class Net(nnx.Module):
        def __init__(self):
            self.params, self.body = nnx.Param(model.params), nnx.Variable(model)

    grads = nnx.jit(
        nnx.grad(lambda net: net.body.get_value().apply(net.params.get_value(), X).sum())
    )(Net())
    assert list(grads) == ["params"]
    assert_close(grads["params"].get_value()["b2"], np.full(2, 4, np.float32))


def test_orbax_checkpoint_with_any_names(tmp_path):
    ocp = import_or_skip("orbax.checkpoint")
    proto = parse(
        'g (float[3] x) => (float[3] y) { a = Mul(x, "fc/w:0")  y = Add(a, "fc.b") }',
        **{"fc/w:0": normal(3), "fc.b": normal(3, seed=1)},
    )
    model = onnx2jax.convert(proto)
    tuned = jax.tree.map(jnp.negative, model)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "model", tuned)
        checkpointer.wait_until_finished()
        assert_close(checkpointer.restore(tmp_path / "model", model)(X[0]), tuned(X[0]))


def test_a_repeated_call_still_checks_its_arguments_and_follows_the_settings():
    model = onnx2jax.convert(parse("g (int64[n] x) => (int64[n] y) { y = Add(x, x) }"))
    for _ in range(2):
        assert model(np.int64([1])).tolist() == [2]
    with pytest.raises(onnx2jax.Onnx2JaxError, match="x64"):
        model(np.int64([2**40]))
    with jax.enable_x64(True):
        for x in (1, 2**40):
            assert model(np.int64([x])).tolist() == [2 * x]
        assert model(np.int64([1, 2])).tolist() == [2, 4]
        with pytest.raises(onnx2jax.Onnx2JaxError, match="cannot hold"):
            model(np.float64([0.5, 1]))
    assert model(np.int64([1, 2])).dtype == np.int32


@pytest.mark.parametrize("remat", [False, True])
def test_an_input_whose_values_are_not_read_is_no_argument_of_the_compiled_program(remat):
    text = "g (float[4, 3] x, float[3, 4] like) => (y) { s = Shape(like)  y = Reshape(x, s) }"
    model, like = onnx2jax.convert(parse(text), remat=remat), normal(3, 4)
    compiled = jax.jit(lambda x, like: model(x, like)).lower(X, like).compile()
    assert compiled.memory_analysis().argument_size_in_bytes == X.nbytes
    assert_close(compiled(X, like), X.reshape(3, 4))
    slopes = jax.grad(lambda x, like: model(x, like).sum(), (0, 1))(X, like)
    assert_close(slopes, (np.ones_like(X), np.zeros_like(like)))
