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

FOLDERS = sorted(Path(__file__).parents[1].glob("stored/version_*/*"))


@pytest.fixture(params=FOLDERS, ids=lambda path: f"{path.parent.name}-{path.name}")
def folder(request):
    return request.param


@pytest.fixture
def model(folder):
    model = onnx2jax.convert(next(folder.glob("source*")))
    return model.with_lora(["conv/kernel", "codes"], rank=2) if folder.name == "adapted" else model


def load(path):
    with np.load(path) as arrays:
        return dict(arrays)


def assert_result(function, folder, name):
    feeds = load(folder / "feeds.npz")
    for call in (function, jax.jit(function)):
        assert_close(call(feeds), load(folder / "results.npz")[name])


def test_both_versions_are_there():
    assert Counter(path.parent.name for path in FOLDERS) == {"version_1": 2, "version_2": 6}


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
