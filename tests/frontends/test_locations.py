"""Models in folders, on disk and on a stand-in for the Hub."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnx2jax
from onnx2jax import Onnx2JaxError
from onnx2jax.tools.cli import main
from tests.helpers.extras import import_or_skip
from tests.helpers.hub import mocked_hub
from tests.helpers.onnx_models import assert_close, normal, parse

X, W = normal(2, 40), normal(40, 40)
DATA = f"data/{'long ' * 30}[1].bin"  # The length of this name takes two bytes.


def save(path, w=W, data=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    (path.parent / "data").mkdir(exist_ok=True)
    model = parse("g (float[n, 40] x) => (float[n, 40] y) { y = MatMul(x, w) }", w=w)
    onnx.save(model, path, save_as_external_data=bool(data), location=data)


def assert_is(source, w=W):
    assert_close(onnx2jax.convert(source)(X), X @ w, 1e-4)


@pytest.fixture
def hub(tmp_path):
    save(tmp_path / "main/onnx/model.onnx", data=DATA)
    save(tmp_path / "main/onnx/model_q8.onnx", -W, "model_q8.onnx_data")
    save(tmp_path / "old/model.onnx", 2 * W)
    with mocked_hub(tmp_path / "cache") as hub:
        hub.add(tmp_path / "main")
        hub.add(tmp_path / "old", "old")
        yield hub


def test_a_folder_with_one_model(tmp_path):
    for name in ("model.safetensors", "tf_model.h5", "test_data_set_0/input_0.pb", ".git/x.onnx"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    save(tmp_path / "onnx/model.onnx", data="weights")
    assert_is(tmp_path)
    save(tmp_path / "other.onnx")
    with pytest.raises(Onnx2JaxError, match=r"2 models.* onnx/model.onnx, other.onnx"):
        onnx2jax.convert(tmp_path)


def test_a_folder_of_weights_needs_an_export(tmp_path):
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(Onnx2JaxError, match="Export the model"):
        onnx2jax.convert(tmp_path)


@pytest.mark.parametrize(
    ("path", "advice"),
    [
        ("owner/name", "write hf://owner/name$"),
        ("owner/name/onnx/model.onnx", "write hf://owner/name/onnx/model.onnx$"),
        ("https://huggingface.co/owner/name/blob/old/a.onnx", "write hf://owner/name@old/a.onnx$"),
        ("models/absent.onnx", "No such file or directory$"),
        ("main/absent", "No such file or directory$"),
    ],
)
def test_a_plain_path_never_reaches_the_hub(hub, path, advice, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(Onnx2JaxError, match=advice):
        onnx2jax.convert(path)
    assert hub.requests == 0


def test_only_a_model_and_its_data_are_downloaded_and_only_once(hub, monkeypatch):
    path = "hf://owner/name/onnx/model.onnx"
    assert_is(path)
    assert_is(Path(path))
    assert hub.downloads == ["onnx/model.onnx", f"onnx/{DATA}"]
    assert_is("hf://owner/name@old", 2 * W)
    monkeypatch.setattr(import_or_skip("huggingface_hub").constants, "HF_HUB_OFFLINE", True)
    hub.requests = 0
    assert_is(path)
    with pytest.raises(Onnx2JaxError, match=r"model_q8\.onnx"):
        onnx2jax.convert("hf://owner/name/onnx/model_q8.onnx")
    assert hub.requests == 0


def test_offline_mode_finds_the_files_that_other_programs_downloaded(hub, monkeypatch):
    library = import_or_skip("huggingface_hub")
    for name in ("onnx/model.onnx", "onnx/model_q8.onnx", f"onnx/{DATA}"):
        library.hf_hub_download("owner/name", name)
    monkeypatch.setattr(library.constants, "HF_HUB_OFFLINE", True)
    assert_is("hf://owner/name/onnx/model.onnx")
    with pytest.raises(Onnx2JaxError, match=r"model_q8\.onnx_data.* is missing"):
        onnx2jax.convert("hf://owner/name/onnx/model_q8.onnx")
    with pytest.raises(Onnx2JaxError, match="HF_HUB_OFFLINE is set, and the cache has no such"):
        onnx2jax.convert("hf://owner/name/config.json")


def test_data_in_the_store_that_repositories_share(hub, tmp_path):
    """Large files are links to `blobs/` at the top of the cache, if that has the library's mark."""
    path, store = "hf://owner/name/onnx/model_q8.onnx", tmp_path / "cache/blobs"
    onnx2jax.convert(path)
    blob = next(tmp_path.glob("cache/*/snapshots/*/onnx/*_data")).resolve()
    (store / "ab").mkdir(parents=True)
    blob.symlink_to(shutil.move(blob, store / "ab"))
    with pytest.raises(Onnx2JaxError, match="outside the model's folder"):
        onnx2jax.convert(path)
    (store / ".huggingface-shared-blobs").touch()
    assert_is(path, -W)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("owner/name", r"2 models.* onnx/model.onnx, onnx/model_q8.onnx"),
        ("owner/name/model.onnx", r"nearest are \['onnx/model.onnx'"),
        ("owner/name@new", "Revision Not Found"),
        ("owner/other", "Repository Not Found"),
        ("name", "namespace/name"),
    ],
)
def test_errors_name_the_path_and_download_nothing(hub, path, message):
    with pytest.raises(Onnx2JaxError, match=f"^hf://{path}: .*{message}"):
        onnx2jax.convert(f"hf://{path}")
    assert hub.downloads == []


def test_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(Onnx2JaxError, match=r"onnx2jax\[hub\]"):
        onnx2jax.convert("hf://owner/name")


@pytest.mark.parametrize("command", ["inspect", "check", "run", "bench", "export"])
def test_each_command_takes_a_folder_on_the_hub(hub, command, tmp_path, capsys):
    np.save(tmp_path / "x.npy", X)
    more = {
        "run": [str(tmp_path / "x.npy")],
        "bench": ["--seconds", "0.01"],
        "export": ["-o", str(tmp_path / "exported"), "--platforms", "cpu"],
    }
    assert main([command, "hf://owner/name@old", *more.get(command, []), "--json"]) == 0
    assert "error" not in json.loads(capsys.readouterr().out)


@pytest.mark.long
def test_a_saved_model_brings_its_variables(hub, tmp_path):
    tf, module = import_or_skip("tensorflow"), import_or_skip("tensorflow").Module()
    module.w = tf.Variable(W)
    function = tf.function(lambda x: x @ module.w, [tf.TensorSpec([None, 40])], autograph=False)
    tf.saved_model.save(module, str(tmp_path / "more/tf"), function)
    hub.add(tmp_path / "more")
    assert_is("hf://owner/name/tf")
    assert onnx2jax.check("hf://owner/name/tf")


@pytest.mark.download
def test_a_published_model():
    model = onnx2jax.convert("hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx")
    assert model.outputs[0].shape[-1] == 384
