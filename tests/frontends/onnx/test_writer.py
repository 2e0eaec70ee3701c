import errno
import itertools
import os
import shutil

import jax
import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import onnx2jax
from onnx2jax.frontends.onnx import writer
from tests.helpers.onnx_models import assert_close, normal, parse, run_onnxruntime
from tests.helpers.processes import start_python

FEEDS = {"x": normal(512), "go": np.True_}


def weights_everywhere():
    proto = parse(
        """g (float[512] x, bool go) => (float[2] y) <float[2] typed = {1, 2}> {
            a = MatMul(x, raw)
            node = Constant<value = float[2] {3, 4}>()
            listed = Constant<value_floats = [5.0, 6.0]>()
            b = Sum(a, typed, node, listed, sparse)
            c = local.Scaled(b)
            y = If(go) <then_branch = t () => (float[2] t) <float[2] w = {7, 8}> { t = Mul(c, w) },
                        else_branch = e () => (float[2] e) <float[2] w = {9, 1}> { e = Mul(c, w) }>
        }
        <domain: "local", opset_import: ["" : 21]>
        Scaled (x) => (y) { w = Constant<value = float[2] {2, 3}>()  y = Mul(x, w) }""",
        raw=normal(512, 2),
        unused=normal(3),
    )
    parts = (
        numpy_helper.from_array(np.float32([7]), "sparse"),
        numpy_helper.from_array(np.int64([1])),
    )
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2]))
    helper.set_model_props(proto, {"licence": "none"})
    return proto


def shifted(model):
    return model.with_params(jax.tree.map(lambda x: x + 0.5, model.params))


@pytest.mark.parametrize("name", ["same.onnx", "same.textproto"])
def test_untouched_model_saves_to_an_equal_proto(tmp_path, name):
    onnx2jax.convert(weights_everywhere(), outputs=["b"]).save(tmp_path / name)
    assert onnx.load(tmp_path / name) == weights_everywhere()


@pytest.mark.parametrize("suffix", ["onnx", "json"])
def test_large_tensors_are_written_as_the_onnx_package_writes_them(tmp_path, suffix):
    proto = parse(
        """g (float[40] x, bool c) => (y) <float s = {0.5}> {
            k = Constant<value = float[1] {0}>()  d = DequantizeLinear(q, s)  h = Cast<to = 1>(b)
            y = If(c) <then_branch = a () => (t) { t = Sum(x, k, d, h) },
                       else_branch = e () => (u) { u = LeakyRelu<alpha = 0.3>(w) }> }""",
        q=np.clip(normal(41, 40) * 3, -7, 7).astype(ml_dtypes.int4),
        b=normal(41, 40).astype(ml_dtypes.bfloat16),
    )
    nodes = proto.graph.node
    nodes[0].attribute[0].t.CopyFrom(numpy_helper.from_array(normal(41, 40)))
    nodes[-1].attribute[1].g.initializer.append(numpy_helper.from_array(normal(41, 40), "w"))
    proto.MergeFromString(b"\xf9\x07" + bytes(8))  # A field that a later ONNX might add.
    onnx.save(proto, tmp_path / f"theirs.{suffix}")
    onnx2jax.convert(proto).save(tmp_path / f"ours.{suffix}")
    assert len({(tmp_path / f"{name}.{suffix}").read_bytes() for name in ("ours", "theirs")}) == 1


def test_float64_weights_lose_nothing_without_x64(tmp_path):
    proto = parse("g (double[2] x) => (double[2] y) { y = Mul(x, w) }", w=np.array([0.1, 0.7]))
    model = onnx2jax.convert(proto)
    model.save(tmp_path / "m.onnx")
    assert onnx.load(tmp_path / "m.onnx") == proto
    shifted(model).save(tmp_path / "m.onnx")
    assert_close(shifted(model)([1, 1]), run_onnxruntime(tmp_path / "m.onnx", {"x": np.ones(2)}))


def test_weights_go_back_wherever_they_were(tmp_path):
    tuned = shifted(onnx2jax.convert(weights_everywhere()))
    assert len(tuned.params) == 8
    tuned.save(tmp_path / "tuned.onnx")
    assert_close(tuned(FEEDS), run_onnxruntime(tmp_path / "tuned.onnx", FEEDS), 1e-4)
    assert_close(onnx2jax.convert(tmp_path / "tuned.onnx").params, tuned.params, 0)


def test_large_model_gets_external_data_and_can_replace_its_source(tmp_path, monkeypatch):
    path = tmp_path / "m.onnx"
    with monkeypatch.context() as patch:
        patch.setattr(writer, "MAX_INLINE_BYTES", 100)
        onnx2jax.convert(weights_everywhere()).save(path)
    tuned = shifted(onnx2jax.convert(path))
    tuned.save(path)
    assert sorted(file.suffix for file in tmp_path.iterdir()) == [".data", ".onnx"]
    assert_close(tuned(FEEDS), run_onnxruntime(path, FEEDS), 1e-4)


@pytest.mark.parametrize("survived_syncs", [0, 1])
def test_killed_save_leaves_the_old_files_whole(tmp_path, survived_syncs):
    path = tmp_path / "m.onnx"
    onnx.save(weights_everywhere(), path, save_as_external_data=True, location="m.onnx.data")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    code = f"""
import os, jax, onnx2jax
model, syncs = onnx2jax.convert("m.onnx"), iter(range({survived_syncs}))
os.fsync = lambda _: next(syncs, None) is None and os._exit(9)
jax.tree.map(lambda x: -x, model).save("m.onnx")"""
    process = start_python("-c", code, cwd=tmp_path)
    process.communicate()
    assert process.returncode == 9
    assert {file: file.read_bytes() for file in before} == before


@pytest.fixture
def path(tmp_path):
    proto = parse("g (float[512] x) => (float[2] y) { y = MatMul(x, w) }", w=normal(512, 2))
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    return tmp_path / "m.onnx"


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_leaves_that_were_cast_are_saved_in_the_files_types(path, dtype):
    cast = jax.tree.map(lambda w: np.asarray(w).astype(dtype), onnx2jax.convert(path))
    cast.save(path)
    want = normal(512) @ cast.params["w"].astype(np.float32)
    assert_close(run_onnxruntime(path, {"x": normal(512)}), want, 1e-4)


@pytest.mark.parametrize(
    "change", [lambda w: w[None], lambda w: None, lambda w: np.float64(w) * 1e99, lambda w: w * 1j]
)
def test_leaves_that_do_not_fit_are_refused(path, change):
    before = contents(path.parent)
    with pytest.raises(onnx2jax.Onnx2JaxError, match=r"'w' is .* float32\[512, 2\]"):
        jax.tree.map(change, onnx2jax.convert(path)).save(path)
    assert contents(path.parent) == before


def test_integers_that_a_cast_rounded_are_refused(tmp_path):
    proto = parse("g (int64 at) => (int64 y) { y = Gather(table, at) }", table=np.arange(999))
    model = onnx2jax.convert(proto)
    jax.tree.map(lambda w: w.astype("float32"), model).save(tmp_path / "m.onnx")
    assert onnx.load(tmp_path / "m.onnx") == proto
    with pytest.raises(onnx2jax.Onnx2JaxError, match="'table' is bfloat16"):
        jax.tree.map(lambda w: w.astype("bfloat16"), model).save(tmp_path / "m.onnx")


@pytest.mark.parametrize("keep", [os.rename, os.link, shutil.copy])
@pytest.mark.parametrize("name", ["best.onnx", "best"])
def test_saving_again_spares_the_weights_of_a_renamed_or_copied_file(path, keep, name):
    model, last = onnx2jax.convert(path), path.with_name("last.onnx")
    model.save(last)
    keep(last, path.with_name(name))
    for _ in range(2):
        shifted(model).save(last)
    assert_close(onnx2jax.convert(path.with_name(name)).params, model.params, 0)
    assert len(list(path.parent.glob("last.onnx.*.data"))) == 2


@pytest.mark.parametrize("private", ["m.onnx", "m.data"])
def test_new_files_are_never_more_readable_than_the_old(path, private, monkeypatch):
    for file in path.parent.iterdir():
        file.chmod(0o600 if file.name == private else 0o644)
    drafts = []
    monkeypatch.setattr(os, "fsync", lambda file: drafts.append(os.fstat(file).st_mode & 0o777))
    onnx2jax.convert(path).save(path)
    assert (
        drafts
        == [file.stat().st_mode & 0o777 for file in path.parent.glob("m.onnx*")]
        == [0o600] * 2
    )


@pytest.mark.parametrize(
    ("function", "survived", "code", "cause"),
    [
        ("fsync", 0, errno.ENOSPC, "disk is full"),
        ("fsync", 1, errno.ENOSPC, "disk is full"),
        ("open", 0, errno.EACCES, "read-only"),
        ("open", 0, errno.EROFS, "read-only"),
    ],
)
def test_a_failed_save_names_its_cause_and_leaves_nothing(
    path, monkeypatch, function, survived, code, cause
):
    model, before, calls = onnx2jax.convert(path), contents(path.parent), itertools.count()

    def failing(*args, **kwargs):
        if next(calls) >= survived:
            raise OSError(code, os.strerror(code))

    with monkeypatch.context() as patch, pytest.raises(onnx2jax.Onnx2JaxError, match=cause):
        patch.setattr(os, function, failing)
        model.save(path)
    assert contents(path.parent) == before


def test_a_missing_folder(path):
    with pytest.raises(onnx2jax.Onnx2JaxError, match=r"cannot write .*folder does not exist"):
        onnx2jax.convert(path).save(path.parent / "absent" / "m.onnx")
