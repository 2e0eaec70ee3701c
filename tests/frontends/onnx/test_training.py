"""`training=True` for ONNX, and the running statistics that `step` advances."""

import pickle

import jax
import numpy as np
import onnx
import pytest

from onnx2jax import Onnx2JaxError, Padded, convert
from tests.helpers.extras import import_or_skip
from tests.helpers.onnx_models import assert_close, normal, parse, run_onnxruntime

X, KEY = 2 * normal(6, 3, 2) + 1, jax.random.key(0)
WEIGHTS = {
    "s": normal(3),
    "b": normal(3, seed=1),
    "mean": normal(3, seed=2),
    "var": np.exp(normal(3)),
}
NORM = "BatchNormalization<momentum = 0.75>(x, s, b, mean, var)"


def network(body=f"y = {NORM}", opset=21, inputs="", **weights):
    return parse(f"g (float[n, 3, 2] x{inputs}) => (y) {{ {body} }}", opset, **WEIGHTS | weights)


def normalised(x):
    unit = (x - x.mean((0, 2), keepdims=True)) / np.sqrt(x.var((0, 2), keepdims=True) + 1e-5)
    return unit * WEIGHTS["s"][:, None] + WEIGHTS["b"][:, None]


def advanced(x, old=WEIGHTS):
    batch = {"mean": x.mean((0, 2)), "var": x.var((0, 2), ddof=1)}
    return {name: 0.75 * old[name] + 0.25 * new for name, new in batch.items()}


@pytest.mark.parametrize("opset", [7, 9, 15])
def test_batch_statistics(opset, tmp_path):
    model = pickle.loads(pickle.dumps(convert(network(opset=opset), training=True)))
    assert_close(model(X), normalised(X))
    for step in (type(model).step, jax.jit(type(model).step)):
        y, stepped = step(model, X)
        assert_close([y, stepped.buffers], [normalised(X), advanced(X)])
    stepped.save(tmp_path / "m.onnx")
    want = run_onnxruntime(network(**advanced(X)), {"x": X})
    assert_close(run_onnxruntime(tmp_path / "m.onnx", {"x": X}), want)


@pytest.mark.parametrize("training", [None, True])
@pytest.mark.parametrize(("opset", "mode"), [(9, ""), (15, "training_mode = 1, ")])
def test_a_file_that_was_exported_in_training(opset, mode, training):
    source = network(f"y, m, v = {NORM.replace('<', '<' + mode)}", opset)
    assert_close(convert(source, training=training).step(X)[1].buffers, advanced(X))


def test_padding_is_no_part_of_the_statistics():
    padded = Padded(np.concatenate([X, np.full_like(X, np.nan)]), {0: 6})
    stepped = jax.jit(lambda model, x: model.step(x)[1])(convert(network(), training=True), padded)
    assert_close(stepped.buffers, advanced(X))


def test_a_layer_that_is_called_twice_advances_twice():
    model = convert(network(f"h = {NORM}  y = {NORM.replace('(x', '(h')}"), training=True)
    assert_close(model.step(X)[1].buffers, advanced(normalised(X), advanced(X)))


def test_only_the_branch_that_runs_advances():
    body = f"""y = If(c) <then_branch = a () => (p) {{ p = {NORM} }},
        else_branch = e () => (q) {{ q = Neg(x) }}>"""
    model = convert(network(body, inputs=", bool c"), training=True)
    step = jax.jit(lambda c: model.step(X, c)[1].buffers)
    assert_close([step(True), step(False)], [advanced(X), model.buffers])


def test_statistics_that_an_exporter_merged_move_apart(tmp_path):
    source = network(f"mean = Identity(b)  var = Identity(s)  y = {NORM}", s=WEIGHTS["var"])
    del source.graph.initializer[2:]
    stepped = convert(source, training=True).step(X)[1]
    want = advanced(X, {"mean": WEIGHTS["b"], "var": WEIGHTS["var"]})
    assert_close(
        [stepped.buffers, stepped.params], [want, {"b": WEIGHTS["b"], "s": WEIGHTS["var"]}]
    )
    stepped.save(tmp_path / "m.onnx")
    assert_close(convert(tmp_path / "m.onnx").buffers, want)


@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (6, "Dropout<ratio = 0.25, is_test = 1>(x)"),
        (7, "Dropout<ratio = 0.25>(x)"),
        (10, "Dropout<ratio = 0.25>(x)"),
        (13, "Dropout<seed = 1>(x, ratio)"),
        (13, "Dropout(x, ratio, off)"),
    ],
)
def test_dropout(opset, node):
    weights = {"ratio": np.float32(0.25), "off": np.array(False)}
    source = parse(f"g (float[n] x) => (y, mask) {{ y, mask = {node} }}", opset, **weights)
    model, x = convert(source, training=True), np.ones(4000, np.float32)
    y, mask = model(x, rng=KEY)
    assert mask.dtype == (bool if opset >= 10 else np.float32) and abs(mask.mean() - 0.75) < 0.03
    assert_close([y, jax.jit(model)(x, rng=KEY)[0]], [x * mask / 0.75] * 2)
    assert (model(x, rng=jax.random.key(1))[0] != y).any()
    with pytest.raises(Onnx2JaxError, match="rng="):
        model(x)


def test_refusals(tmp_path):
    with pytest.raises(Onnx2JaxError, match=r"optimize=False.*do_constant_folding=False"):
        convert(network("y = Relu(x)"), training=True)
    with pytest.raises(Onnx2JaxError, match="shared with other layers"):
        convert(network(f"y = {NORM.replace('mean', 'b')}"), training=True)
    loop = f"y = Loop(trips, , x) <body = l (i, go, x) => (go, z) {{ z = {NORM} }}>"
    with pytest.raises(Onnx2JaxError, match="inside the loop"):
        convert(network(loop, trips=np.array(2)), training=True)
    with pytest.raises(Onnx2JaxError, match="more than one value"):
        convert(network(), training=True, input_shapes={"x": None}).step(X[:1, :, :1])


def test_a_file_in_text(tmp_path):
    onnx.save(network(), tmp_path / "m.textproto")
    assert_close(convert(tmp_path / "m.textproto", training=True)(X), normalised(X))


@pytest.mark.long
@pytest.mark.parametrize("dynamo", [False, True])
def test_three_steps_with_a_new_head_follow_pytorch(dynamo, tmp_path):
    torch = import_or_skip("torch")
    nn, x, labels = torch.nn, normal(6, 2, 5, 5), np.arange(6) % 3
    torch.manual_seed(0)
    layers = (
        nn.Conv2d(2, 4, 3, bias=False),
        nn.BatchNorm2d(4, momentum=0.3),
        nn.ReLU(),
        nn.Flatten(),
    )
    module = nn.Sequential(*layers, nn.BatchNorm1d(36), nn.Linear(36, 10))
    path, unfolded = tmp_path / "m.onnx", {"optimize" if dynamo else "do_constant_folding": False}
    torch.onnx.export(
        module.eval(), torch.tensor(x), path, input_names=["x"], dynamo=dynamo, **unfolded
    )
    module[5] = nn.Linear(36, 3)
    model = convert(path, weights=dict(module[5].named_parameters("5")), training=True)

    def loss(params, model):
        logits, model = model.with_params(params).step(x)
        return -jax.nn.log_softmax(logits)[np.arange(6), labels].mean(), model

    optimizer, slope = (
        torch.optim.SGD(module.train().parameters(), 0.1),
        jax.grad(loss, has_aux=True),
    )
    for _ in range(3):
        optimizer.zero_grad()
        nn.functional.cross_entropy(module(torch.tensor(x)), torch.tensor(labels)).backward()
        optimizer.step()
        gradient, model = jax.jit(slope)(model.params, model)
        model = model.with_params({n: w - 0.1 * gradient[n] for n, w in model.params.items()})
    want = {name: w.numpy() for name, w in module.state_dict().items() if w.is_floating_point()}
    assert_close(model.params | model.buffers, want, 1e-4)
    model.save(tmp_path / "tuned.onnx")
    logits = module.eval()(torch.tensor(x)).detach().numpy()
    assert_close(run_onnxruntime(tmp_path / "tuned.onnx", {"x": x}), logits, 1e-4)


@pytest.mark.parametrize("opset", [12, 15])
def test_a_file_in_training_mode_runs_for_inference(opset):
    mode = "<training_mode = 1>" * (opset > 13)
    outputs = "z, m, v" if mode else "z, m, v, saved_m, saved_v"
    body = f"{outputs} = BatchNormalization{mode}(x, s, b, mean, var)  y = Dropout(z, half, on)"
    source = network(body, opset, half=np.float32(0.5), on=np.True_)
    model = pickle.loads(pickle.dumps(convert(source, training=False)))
    (want,) = run_onnxruntime(network(), {"x": X})
    y, stepped = jax.jit(type(model).step)(model, X)
    assert_close([model(X), y, stepped.buffers["mean"]], [want, want, WEIGHTS["mean"]])


@pytest.mark.parametrize(("gain", "shift", "count"), [("val_1", "val_2", 0), ("weight", "bias", 2)])
def test_a_batch_norm_without_parameters_learns_none(gain, shift, count):
    weights = {gain: np.ones(3, "f"), shift: np.zeros(3, "f"), "running_mean": normal(3)}
    body = f"y = BatchNormalization(x, {gain}, {shift}, running_mean, var)"
    model = convert(network(body, **weights), training=True)
    assert len(model.params) == count
    stored = model.with_params({gain: np.full(3, 2, "f"), shift: weights[shift]})
    assert_close(stored(X), 2 * model(X))


@pytest.mark.long
@pytest.mark.parametrize("dynamo", [False, True])
def test_an_export_with_some_batch_norms_folded_away_is_refused(dynamo, tmp_path):
    torch = import_or_skip("torch")
    nn, path = torch.nn, tmp_path / "m.onnx"
    layers = nn.Sequential(nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3), nn.ReLU(), nn.BatchNorm1d(3))
    torch.onnx.export(layers.eval(), (torch.tensor(X),), path, dynamo=dynamo)
    with pytest.raises(Onnx2JaxError, match="cannot switch all batch norms"):
        convert(path, training=True)
    assert_close(convert(path, training=False)(X), layers(torch.tensor(X)).detach().numpy())
