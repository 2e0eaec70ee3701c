"""What an earlier release stored opens whole. `stored/write.py` made the files."""

import pickle
from collections import Counter
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import onnx2jax
from tests.helpers.onnx_models import assert_close

STORED = Path(__file__).parents[1] / "stored"
FOLDERS = sorted(path.parent for path in STORED.glob("version_*/*/model.pickle"))


@pytest.fixture(params=FOLDERS, ids=lambda path: f"{path.parent.name}-{path.name}")
def folder(request):
    return request.param


@pytest.fixture
def model(folder):
    dtype = "float32" if folder.name == "in_float32" else None
    model = onnx2jax.convert(next(folder.glob("source*")), dtype=dtype)
    return model.with_lora(["conv/kernel", "codes"], rank=2) if folder.name == "adapted" else model


def load(path):
    with np.load(path) as arrays:
        return dict(arrays)


def assert_result(function, folder, name):
    feeds = load(folder / "feeds.npz")
    for call in (function, jax.jit(function)):
        assert_close(call(feeds), load(folder / "results.npz")[name])


def test_both_versions_are_there():
    assert Counter(path.parent.name for path in FOLDERS) == {"version_1": 2, "version_2": 9}


def test_pickle(folder):
    model = pickle.loads((folder / "model.pickle").read_bytes())
    assert_result(model, folder, "whole")
    assert_close(model.params, load(folder / "params.npz"), 0)
    assert_result(pickle.loads(pickle.dumps(model)), folder, "whole")


def test_orbax_checkpoint_of_the_model(folder, model):
    with ocp.StandardCheckpointer() as checkpointer:
        restored = checkpointer.restore(folder / "orbax_model", model)
    assert_result(restored, folder, "whole")
    assert jax.tree.map(np.shape, restored).params == jax.tree.map(np.shape, model).params


def test_orbax_checkpoint_of_the_params(folder, model):
    with ocp.StandardCheckpointer() as checkpointer:
        params = checkpointer.restore(folder / "orbax_params")
    assert_result(model.with_params(params), folder, "params")


@pytest.mark.parametrize("folder", FOLDERS[2:], ids=lambda path: path.name)
def test_params_and_buffers(folder, model):
    model = model.with_buffers(load(folder / "buffers.npz"))
    assert_result(model.with_params(load(folder / "params.npz")), folder, "whole")


def test_params(folder, model):
    params = load(folder / "params.npz")
    assert_result(model.with_params(params), folder, "params")
    assert_result(lambda feeds: model.apply(params, feeds), folder, "params")


@pytest.mark.parametrize("name", ["classical", "in_float32"])
def test_the_new_params_of_an_old_checkpoint_are_tuned_and_stored(name, tmp_path):
    folder = FOLDERS[-1].with_name(name)
    fresh, feeds = (
        onnx2jax.convert(folder / "source.onnx", dtype="float32"),
        load(folder / "feeds.npz"),
    )
    with ocp.StandardCheckpointer() as checkpointer:
        model = checkpointer.restore(folder / "orbax_model", fresh)
        assert {x.dtype for x in model.params.values()} == {np.dtype(np.float32)}
        slopes = jax.grad(lambda model: model(feeds).sum())(model)
        assert_close(slopes.params, jax.grad(lambda p: model.apply(p, feeds).sum())(model.params))
        tuned = jax.tree.map(lambda x, slope: x - slope / 1000, model, slopes)
        checkpointer.save(tmp_path / "new", tuned)
        checkpointer.wait_until_finished()
        assert_close(checkpointer.restore(tmp_path / "new", fresh).params, tuned.params, 0)
    assert all((tuned.params[name] != x).any() for name, x in model.params.items())


def test_weights_of_two_types_that_share_a_leaf_keep_their_types():
    model = onnx2jax.convert(STORED / "version_2/half_classical/source.onnx")
    with ocp.StandardCheckpointer() as checkpointer:
        restored = checkpointer.restore(STORED / "version_2/half_classical/orbax_model", model)
    for copy in (restored, jax.jit(lambda x: x)(model.with_params(model.params))):
        assert copy.params["kernel"].dtype == np.float16
        np.testing.assert_array_equal(copy.params["last.coefficients"], np.float32([2.1, -1.1]))


def test_a_tree_around_a_model_that_had_no_weights():
    """Orbax stored such a model as None, which no target with leaves matches."""
    folder, x = STORED / "version_2/state", np.float32([[1, 4]])
    model = onnx2jax.convert(folder / "source.onnx")
    with ocp.StandardCheckpointer() as checkpointer:
        target = {"model": None, "gain": np.float32([0])}
        restored = checkpointer.restore(folder / "orbax_state", target) | {"model": model}
    for state in (restored, pickle.loads((folder / "state.pickle").read_bytes())):
        assert_close(state["gain"] * state["model"].with_params({})(x), np.float32([[-4.5]]))
