"""Parameters that were equal when PyTorch exported them, as those of a new network are."""

import pickle

import jax
import numpy as np
import onnx
import pytest

from onnx2jax import convert
from tests.helpers.extras import import_or_skip
from tests.helpers.onnx_models import assert_close, normal, run_onnxruntime

X = normal(2, 3, 8)


def new_network(torch):
    nn = torch.nn

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
            self.norm, self.twice, self.partly = (nn.LayerNorm(8) for _ in range(3))
            self.slope, self.other_slope = nn.PReLU(), nn.PReLU()
            self.second.weight, self.second.bias = self.first.weight, self.first.bias
            self.partly.weight = self.norm.weight
            layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
            nn.init.constant_(layer.self_attn.out_proj.bias, 0.5)  # An exporter drops a zero one.
            self.copies = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

        def forward(self, x):
            x = self.partly(self.second(self.norm(self.slope(self.first(self.twice(x))))))
            return self.other_slope(self.copies(self.slope(self.twice(x)))).sin()

    torch.manual_seed(0)
    return Network().eval()


@pytest.fixture(scope="module", params=[False, pytest.param(True, marks=pytest.mark.long)])
def exported(request, tmp_path_factory):
    torch, path = import_or_skip("torch"), tmp_path_factory.mktemp("new") / "model.onnx"
    network, options = new_network(torch), {"external_data": False, "input_names": ["x"]}
    torch.onnx.export(network, (torch.from_numpy(X),), path, dynamo=request.param, **options)
    return network, path


def stepped(model, wrap=jax.jit):
    slopes = wrap(jax.grad(lambda params: model.apply(params, X).mean()))(model.params)
    return model.with_params({name: x - slopes[name] for name, x in model.params.items()})


def as_the_file_has_it(path):
    """The model with one weight for each stored tensor, as format versions 1 and 2 had it."""
    proto = onnx.load(path)
    proto.producer_name = ""
    return convert(proto)


@pytest.mark.parametrize("wrap", [jax.jit, lambda function: function])
def test_a_step_of_training_is_pytorchs(exported, wrap, tmp_path):
    torch, (network, path) = import_or_skip("torch"), exported
    x, weights = torch.from_numpy(X), dict(network.named_parameters())
    slopes = torch.autograd.grad(network(x).mean(), list(weights.values()))
    tuned = {name: w - slope for (name, w), slope in zip(weights.items(), slopes, strict=True)}
    want = torch.func.functional_call(network, tuned, x).detach().numpy()

    model = stepped(convert(path), wrap)
    assert len(model.params) == len(weights)
    assert {"partly.bias", "copies.layers.1.norm2.weight"} <= model.params.keys()
    model.save(saved := tmp_path / "tuned.onnx")
    for found in (model, convert(saved), pickle.loads(pickle.dumps(model))):
        assert_close(found(X), want, tolerance=1e-4)
    assert_close(run_onnxruntime(onnx.load(saved), {"x": X})[0], want, tolerance=1e-4)
    assert not any(note in saved.read_bytes() for note in (b" (merged)", b"onnx2jax: "))


def test_an_untouched_model_is_saved_as_it_was(exported, tmp_path):
    pickle.loads(pickle.dumps(convert(exported[1]))).save(tmp_path / "same.onnx")
    assert (tmp_path / "same.onnx").read_bytes() == exported[1].read_bytes()


def test_a_new_weight_changes_only_its_own_layer(exported):
    torch, (network, path) = import_or_skip("torch"), exported
    for name in ("twice.bias", "partly.bias"):
        new = {name: normal(8)}
        want = torch.func.functional_call(network, {name: torch.tensor(new[name])}, torch.tensor(X))
        assert_close(convert(path, weights=new)(X), want.detach().numpy(), tolerance=1e-4)


def test_what_was_stored_with_merged_weights_still_loads(exported):
    old, new = stepped(as_the_file_has_it(exported[1])), convert(exported[1])
    stored = {path: np.asarray(x) for path, x in jax.tree.flatten_with_path(old)[0]}
    places, structure = jax.tree.flatten_with_path(new)

    assert_close(new.with_params(old.params)(X), old(X))
    assert stored.keys() == dict(places).keys()
    assert_close(jax.tree.unflatten(structure, [stored[path] for path, _ in places])(X), old(X))


def test_a_whole_model_keeps_its_copies_apart(exported):
    model = convert(exported[1])
    slopes = jax.jit(jax.grad(lambda model: model(X).mean()))(model)
    np.testing.assert_allclose(
        jax.tree.map(np.subtract, model, slopes)(X), stepped(model)(X), atol=1e-5
    )


def test_stored_params_may_also_choose_or_replace_the_weights(exported):
    old, path = stepped(as_the_file_has_it(exported[1])), exported[1]
    names = list(old.params)
    assert_close(convert(path, trainable=names).with_params(old.params)(X), old(X))
    assert_close(convert(path, weights=old.params)(X), old(X))

    chosen = convert(path, trainable=names.__contains__)
    assert (
        sorted(chosen.params) == sorted(pickle.loads(pickle.dumps(chosen)).params) == sorted(names)
    )


def test_layers_stay_apart_if_only_some_were_tuned(exported, tmp_path):
    model = convert(exported[1])
    biases = {name: x + normal(*x.shape) for name, x in model.params.items() if "linear" in name}
    model.with_params(model.params | biases).save(tmp_path / "tuned.onnx")
    assert convert(tmp_path / "tuned.onnx").params.keys() == model.params.keys()


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.long)])
def test_constants_that_equal_a_new_norms_parameters_are_not_trained(dynamo, tmp_path):
    torch = import_or_skip("torch")
    nn, x, weights = torch.nn, torch.from_numpy(normal(2, 4, 6)), normal(2, 4, 6, seed=1)
    torch.manual_seed(0)
    norms = [nn.GroupNorm(4, 4), nn.InstanceNorm1d(4), nn.InstanceNorm1d(4, affine=True)]
    layers = [(nn.Conv1d(4, 4, 1), norm, nn.Tanh()) for norm in (*norms, nn.GroupNorm(2, 4))]
    network = nn.Sequential(*(layer for three in layers for layer in three)).eval()
    torch.onnx.export(network, (x,), tmp_path / "norms.onnx", dynamo=dynamo)
    (network(x) * torch.from_numpy(weights)).mean().backward()
    torch.optim.SGD(network.parameters(), 0.5).step()

    model = convert(tmp_path / "norms.onnx")
    slopes = jax.grad(lambda params: (model.apply(params, x) * weights).mean())(model.params)
    tuned = {name: w - 0.5 * slopes[name] for name, w in model.params.items()}
    assert_close(model.apply(tuned, x), network(x).detach().numpy(), tolerance=1e-4)


def test_training_mode_saves_no_unused_tensor(tmp_path):
    torch = import_or_skip("torch")
    network = torch.nn.Sequential(*(torch.nn.BatchNorm1d(3) for _ in range(2))).eval()
    torch.onnx.export(network, (torch.from_numpy(X),), tmp_path / "norms.onnx", dynamo=False)

    _, model = convert(tmp_path / "norms.onnx", training=True).step(X)
    model.save(tmp_path / "tuned.onnx")
    stored = onnx.load(tmp_path / "tuned.onnx").graph.initializer
    assert {x.name for x in stored} == {n for n in network.state_dict() if "batches" not in n}


def test_stored_params_lack_those_that_were_one_with_a_statistic(tmp_path):
    torch, path = import_or_skip("torch"), tmp_path / "norms.onnx"
    norms = torch.nn.BatchNorm1d(3), torch.nn.LayerNorm(8), torch.nn.LayerNorm(8)
    torch.onnx.export(torch.nn.Sequential(*norms).eval(), (torch.tensor(X),), path, dynamo=False)
    old = as_the_file_has_it(path)
    params, buffers = jax.tree.map(lambda x: x + 0.5, (old.params, old.buffers))
    want = old.with_params(params).with_buffers(buffers)(X)

    for new in (convert(path), convert(path, trainable=list(params))):
        assert_close(new.with_params(params).with_buffers(buffers)(X), want)
    assert_close(convert(path, weights=params | buffers)(X), want)
