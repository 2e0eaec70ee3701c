import ml_dtypes
import numpy as np
import onnx
import pytest

import onnx2jax
from onnx2jax import Onnx2JaxError
from tests.frontends.test_formats import LFS_POINTER
from tests.helpers.onnx_models import assert_close, normal, parse, run_onnxruntime, small_network

X = normal(4, 3)
WANT = run_onnxruntime(small_network(), {"x": X})


def save_with_data(folder, proto=None, location="weights.bin"):
    folder.mkdir(parents=True, exist_ok=True)
    path, proto = folder / "model.onnx", proto or small_network()
    onnx.save(proto, path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    for tensor in proto.graph.initializer:
        tensor.external_data[0].value = location
    path.write_bytes(proto.SerializeToString())
    return path


@pytest.mark.parametrize(
    "name", ["m.pb", "模型 é.ONNX", "m", "m.textproto", "m.pbtxt", "m.JSON", "m.onnxtxt"]
)
def test_names_and_formats(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    onnx.save(small_network(), name.lower())
    (tmp_path / name.lower()).rename(name)
    assert_close(onnx2jax.convert(name)(X), WANT)


def test_text_format_as_windows_saves_it(tmp_path):
    text = onnx.printer.to_text(small_network())
    (tmp_path / "m.onnxtxt").write_text(text, "utf-8-sig", newline="\r\n")
    assert_close(onnx2jax.convert(tmp_path / "m.onnxtxt")(X), WANT)


def test_external_data(tmp_path):
    assert_close(onnx2jax.convert(save_with_data(tmp_path))(X), WANT)


def test_packed_external_data(tmp_path):
    codes = np.arange(-3, 2).astype(ml_dtypes.int4)
    proto = parse("g (float s) => (float[5] y) { y = DequantizeLinear(q, s) }", q=codes)
    assert_close(
        onnx2jax.convert(save_with_data(tmp_path, proto))(2), np.float32([-6, -4, -2, 0, 2])
    )


def test_hub_cache_of_links(tmp_path):
    snapshot, blobs = tmp_path / "snapshots" / "main", tmp_path / "blobs"
    path = save_with_data(snapshot)
    blobs.mkdir()
    for blob, name in enumerate(["model.onnx", "weights.bin"]):
        (snapshot / name).rename(blobs / str(blob))
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    assert_close(onnx2jax.convert(path)(X), WANT)


@pytest.mark.parametrize("location", ["../outside.bin", "{}/outside.bin", "link.bin"])
def test_external_data_outside_the_folder_is_not_read(tmp_path, location):
    path = save_with_data(tmp_path / "model", location=location.format(tmp_path))
    (path.parent / "weights.bin").rename(tmp_path / "outside.bin")
    (path.parent / "link.bin").symlink_to(tmp_path / "outside.bin")
    with pytest.raises(Onnx2JaxError, match="outside the model's folder"):
        onnx2jax.convert(path)


def test_model_in_memory_reads_no_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = save_with_data(tmp_path).read_bytes()
    for source in (data, onnx.load_from_string(data)):
        with pytest.raises(Onnx2JaxError, match="Pass the model's path"):
            onnx2jax.convert(source)


def test_a_sparse_tensor_reads_no_file_from_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    values = onnx.load(save_with_data(tmp_path), load_external_data=False).graph.initializer[1]
    indices = onnx.numpy_helper.from_array(np.arange(8))
    proto = parse("g (float x) => (float[8] y) { y = Add(x, b1) }")
    proto.graph.sparse_initializer.add(dims=[8], values=values, indices=indices)
    with pytest.raises(Onnx2JaxError, match="only initializers and constants"):
        onnx2jax.convert(proto)


def test_tensors_may_share_external_data_but_not_multiply_it(tmp_path):
    def model_at(offsets):
        names = [f"w{i}" for i in range(len(offsets))]
        proto = parse(f"g () => (float[8] y) {{ y = Sum({', '.join(names)}) }}")
        for name, offset in zip(names, offsets, strict=True):
            tensor = proto.graph.initializer.add(name=name, dims=[8], data_type=1, data_location=1)
            tensor.external_data.add(key="location", value="data")
            tensor.external_data.add(key="offset", value=str(offset))
        (tmp_path / "model.onnx").write_bytes(proto.SerializeToString())
        return tmp_path / "model.onnx"

    normal(12).tofile(tmp_path / "data")
    assert_close(onnx2jax.convert(model_at([4] * 5))(), 5 * normal(12)[1:9])
    with pytest.raises(Onnx2JaxError, match="overlap"):
        onnx2jax.convert(model_at([0, 4, 8, 12]))


def test_short_or_missing_external_data(tmp_path):
    path = save_with_data(tmp_path)
    (tmp_path / "weights.bin").write_bytes(bytes(10))
    with pytest.raises(Onnx2JaxError, match=r"'weights\.bin'.* tensor 'w1', is too short"):
        onnx2jax.convert(path)
    (tmp_path / "weights.bin").write_bytes(LFS_POINTER)
    with pytest.raises(Onnx2JaxError, match="git lfs pull"):
        onnx2jax.convert(path)
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(Onnx2JaxError, match=r"'weights\.bin'.* is missing"):
        onnx2jax.convert(path)


@pytest.mark.parametrize("size", [2, 4, -1, 2**40])
def test_bytes_that_disagree_with_the_shape(size):
    proto = small_network()
    proto.graph.initializer[0].dims[0] = size
    with pytest.raises(Onnx2JaxError, match="tensor 'w1' does not match"):
        onnx2jax.convert(proto)
