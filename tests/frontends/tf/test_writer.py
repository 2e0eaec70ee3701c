"""`save`: TensorFlow loads what it writes, and a save that is cut short harms nothing."""

import os
import pickle
import shutil
from itertools import count

import jax
import numpy as np
import pytest

import onnx2jax
from onnx2jax.errors import InputError, ModelError
from onnx2jax.frontends.tf.checkpoints.checkpoint import read_checkpoint
from tests.helpers.tf_graph_texts import node
from tests.helpers.tf_programs import (
    Affine,
    assert_close,
    frozen,
    in_session,
    normal,
    save_version_1,
    served,
    tf,
    traced,
    tuned,
    v1,
    version_1_graph,
)

X = normal(4, 3)


def another_model():
    module = Affine()
    return tuned(onnx2jax.convert(traced(module.__call__, X)))


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """It has two signatures, a table from an asset, and state that neither signature uses."""
    folder, module = tmp_path_factory.mktemp("original"), Affine()
    (folder / "words.txt").write_text("fig\nplum\n")
    reader = tf.lookup.TextFileInitializer(str(folder / "words.txt"), tf.string, -2, tf.int64, -1)
    module.words = tf.lookup.StaticHashTable(reader, 2)
    module.spare, module.note = tf.Variable(normal(5)), tf.Variable(b"\xff")
    module.scale = tf.Variable(3.0, name="scale")
    rows = tf.function(lambda w: tf.gather(module.kernel, module.words.lookup(w)) * module.scale)
    signatures = {"serving_default": traced(module.__call__, X)}
    signatures["rows"] = rows.get_concrete_function(tf.TensorSpec([None], tf.string))
    tf.saved_model.save(module, str(folder / "model"), signatures)
    return folder / "model"


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def test_all_of_a_saved_model_outlives_its_folder_and_a_pickle(folder, original):
    model = tuned(onnx2jax.convert(folder))
    shutil.rmtree(folder)
    pickle.loads(pickle.dumps(model)).save(folder)
    loaded, kernel = tf.saved_model.load(str(folder)), model.params["dense/kernel"]
    assert_close(model(X), loaded.signatures["serving_default"](tf.constant(X)))
    assert_close(kernel[np.array([1, 2])] * 3, loaded.signatures["rows"](tf.constant(["plum", ""])))
    assert_close(normal(5), loaded.spare)
    assert loaded.note.numpy() == b"\xff"
    assert contents(folder)["saved_model.pb"] == contents(original)["saved_model.pb"]
    assert jax.tree.structure(onnx2jax.convert(folder)) == jax.tree.structure(model)


def test_a_checkpoint_of_every_type_is_written_as_it_was_read(tmp_path):
    arrays = {name: tf.constant((normal(3, 5) * 9).astype(name)) for name in ("bool", "bfloat16")}
    arrays |= {"empty": tf.zeros([0, 2]), "text": tf.constant([[b"", b"\xff" * 200]])}
    arrays |= {"quantised": tf.constant([3], tf.qint8), "scalar": tf.constant(2j)}
    arrays["list"] = tf.raw_ops.TensorListFromTensor(tensor=X, element_shape=[3])
    where = {"tensor_names": list(arrays), "shape_and_slices": [""] * len(arrays)}
    where["prefix"] = str(tmp_path / "variables/variables")
    tf.raw_ops.SaveV2(tensors=list(arrays.values()), **where)
    for name, pieces in read_checkpoint(tmp_path / "saved_model.pb").files().items():
        (tmp_path / name).write_bytes(b"".join(pieces))
    *got, items = tf.raw_ops.RestoreV2(dtypes=[x.dtype for x in arrays.values()], **where)
    for x, wanted in zip(got, arrays.values(), strict=False):
        np.testing.assert_array_equal(x.numpy(), wanted.numpy(), strict=True)
    stacked = tf.raw_ops.TensorListStack(
        input_handle=items, element_shape=[3], element_dtype="float"
    )
    assert_close(X, stacked)


def test_constants_of_a_saved_model_can_be_tuned(tmp_path):
    captured = tf.constant(normal(3, 200))
    function = traced(lambda x: tf.tanh(x @ captured) @ normal(200, 2), X)
    module = tf.Module()
    module.captured = captured
    tf.saved_model.save(module, str(tmp_path), function)
    model = tuned(onnx2jax.convert(tmp_path))
    assert len(model.params) == 2
    model.save(tmp_path / "saved_model.pb")
    assert_close(model(X), served(tmp_path, X))


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("resource", "as_text"), [(True, False), (False, True)])
def test_version_1_with_partitions_and_a_main_op(tmp_path, resource, as_text):
    with version_1_graph(), v1.Session() as session:
        x, halves = v1.placeholder(tf.float32, [None, 3]), v1.fixed_size_partitioner(2)
        kernel = v1.get_variable("kernel", [3, 2], partitioner=halves, use_resource=resource)
        w, average = (v1.Variable(normal(2, seed=s), use_resource=resource) for s in (1, 2))
        session.run(v1.global_variables_initializer())
        y, main = tf.matmul(x, kernel) * w, tf.group(w.assign(2 * average))
        folder = save_version_1(session, tmp_path / "m", x, y, as_text, main_op=main)
    for _ in range(2):
        model = tuned(onnx2jax.convert(folder))
        model.save(folder)
        with tf.Graph().as_default(), v1.Session() as session:
            v1.saved_model.load(session, ["serve"], str(folder))
            wanted = session.run(y.name, {x.name: X})
        assert_close([model(X), onnx2jax.convert(folder)(X)], [wanted, wanted])


def test_cast_weights_are_saved_in_the_declared_types(folder):
    model = jax.tree.map(lambda x: x.astype("float16"), onnx2jax.convert(folder))
    pickle.loads(pickle.dumps(model)).save(folder)
    kernel = tf.saved_model.load(str(folder)).kernel.numpy()
    np.testing.assert_array_equal(kernel, normal(3, 2).astype("f2").astype("f4"), strict=True)


def test_a_step_is_saved(tmp_path):
    total = tf.Variable(np.int64(2**40), trainable=False), tf.Variable(1.0, trainable=False)
    function = traced(lambda x: (total[1].assign_add(x), total[0] // 2**39), np.float32(0))
    with jax.enable_x64(True):
        onnx2jax.convert(function).step(2.0)[1].save(tmp_path)
    assert_close([np.array(7), np.array(2)], served(tmp_path, 4.0))


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("first", "second"), [("pb", "pb"), ("pb", "pbtxt"), ("pbtxt", "pb")])
def test_a_frozen_graph(tmp_path, first, second):
    from google.protobuf import text_format

    module = Affine()

    def repeated(x):
        x = tf.while_loop(lambda i, h: i < 2, lambda i, h: (i + 1, h @ normal(3, 3)), (0, x))[1]
        with tf.device("/cpu:0"):
            return module(x) + tf.zeros([2]), tf.strings.length(b"\xff\xfe")

    graph, outputs = frozen(traced(repeated, X), lower_control_flow=False)
    path = tf.io.write_graph(graph, str(tmp_path), f"graph.{first}", first == "pbtxt")
    model = tuned(onnx2jax.convert(path, outputs=outputs[:1]))
    os.unlink(path)
    pickle.loads(pickle.dumps(model)).save(tmp_path / f"tuned.{second}")
    data, written = (tmp_path / f"tuned.{second}").read_bytes(), v1.GraphDef()
    text_format.Parse(data, written) if second == "pbtxt" else written.ParseFromString(data)
    assert_close([model(X), np.array(2)], in_session(written, outputs, X))
    assert [(n.name, n.device) for n in written.node] == [(n.name, n.device) for n in graph.node]


def test_the_default_of_a_placeholder_is_saved(tmp_path):
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, [None, 3], "x")
        tf.multiply(x, v1.placeholder_with_default([1.0, 2.0, 3.0], [3], "scale"), "y")
    model = tuned(onnx2jax.convert(graph, trainable=["scale"]))
    model.save(tmp_path / "graph.pb")
    written = v1.GraphDef.FromString((tmp_path / "graph.pb").read_bytes())
    assert_close(X * [0.75, 1.25, 1.75], in_session(written, "y:0", X))


def test_names_of_any_script_survive_as_text(tmp_path):
    text = node("x", "Placeholder") + node("größe", "Sin", "x")
    onnx2jax.convert(text.encode()).save(tmp_path / "graph.pbtxt")
    assert_close(onnx2jax.convert(tmp_path / "graph.pbtxt").run({"x": X})["größe"], np.sin(X))


def test_a_live_function_becomes_a_saved_model(tmp_path):
    weights = [tf.Variable(normal(3, seed=seed)) for seed in range(2)]
    offset = tf.constant(normal(200, 3))
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([4, 7], [9, 150]), 0)
    inner = tf.function(lambda x, ids: x * weights[0] + tf.gather(offset, table.lookup(ids)))
    ids = np.array([7, 5, 4, 7], np.int32)
    function = traced(lambda ids, x: {"y": inner(x, ids) * weights[1]}, ids, X)
    model = tuned(onnx2jax.convert(function))
    pickle.loads(pickle.dumps(model)).save(tmp_path)
    assert_close(model(ids, X), served(tmp_path, x=X, ids=ids)["y"])
    again = onnx2jax.convert(tmp_path)
    assert list(again.params) == list(model.params) == ["Variable", "Variable_1"]
    assert_close(again(ids, X), model(ids, X))


def test_what_cannot_be_saved_is_refused(folder, tmp_path):
    model = onnx2jax.convert(folder)
    with pytest.raises(InputError, match="folder"):
        model.save(tmp_path / "graph.pb")
    with pytest.raises(ModelError, match="in the way"):
        model.save(folder / "assets/words.txt")
    with pytest.raises(ModelError, match="does not exist"):
        model.save(tmp_path / "no/folder")
    (folder / "assets/zone").symlink_to(folder / "variables")
    with pytest.raises(ModelError, match="cannot be saved without 'assets/zone'"):
        onnx2jax.convert(folder).save(tmp_path / "copy")
    (folder / "assets/words.txt").unlink()
    with pytest.raises(ModelError, match=r"cannot be saved without 'assets/words\.txt'"):
        onnx2jax.convert(folder).save(tmp_path / "copy")
    assert os.listdir(tmp_path) == ["model"]


def test_only_the_old_models_files_are_replaced(folder):
    (folder / "variables/variables.index.old").write_text("mine")
    (folder / "variables/variables.data-00001-of-00002").write_text("stale")
    (folder / "saved_model.pb").chmod(0o600)
    model = another_model()
    model.save(folder)
    ours = [
        "saved_model.pb",
        "variables/variables.data-00000-of-00001",
        "variables/variables.index",
    ]
    assert sorted(contents(folder)) == ["assets/words.txt", *ours, f"{ours[-1]}.old"]
    assert {(folder / name).lstat().st_mode for name in ours} == {0o100600}
    assert_close(model(X), served(folder, X))


@pytest.mark.long
@pytest.mark.parametrize("is_killed", [False, True])
def test_a_save_that_is_cut_short_leaves_one_whole_model(
    original, tmp_path, monkeypatch, is_killed
):
    """The n-th change to the file system fails. In a killed process, so does every later one."""
    old, new = onnx2jax.convert(original), another_model()
    new.save(tmp_path / "new")
    wanted = [contents(original), contents(tmp_path / "new") | {"assets/words.txt": b"fig\nplum\n"}]
    seen = []

    def failing(function, calls, limit):
        def wrapper(*args, **kwargs):
            if (number := next(calls)) == limit or (is_killed and number > limit):
                raise KeyboardInterrupt
            return function(*args, **kwargs)

        return wrapper

    for limit in count():
        folder, calls = shutil.copytree(original, tmp_path / str(limit)), count()
        with monkeypatch.context() as patch:
            for name in ("replace", "link", "symlink", "unlink", "mkdir", "rmdir", "fsync"):
                patch.setattr(os, name, failing(getattr(os, name), calls, limit))
            try:
                new.save(folder)
                break
            except KeyboardInterrupt:
                pass
        visible = {name: data for name, data in contents(folder).items() if name[0] != "."}
        seen.append(wanted.index(visible))
        if limit % 8 == 0:
            assert_close(onnx2jax.convert(folder)(X), (old, new)[seen[-1]](X))
            old.save(folder)
            assert_close(onnx2jax.convert(folder)(X), old(X))
    assert seen == sorted(seen) and set(seen) == {0, 1}


def test_without_links_a_model_is_not_replaced(folder, original, tmp_path, monkeypatch):
    def refuse(*args, **kwargs):
        raise PermissionError(1, "Operation not permitted")

    monkeypatch.setattr(os, "symlink", refuse)
    model = tuned(onnx2jax.convert(folder))
    with pytest.raises(ModelError, match="Save to a new folder"):
        model.save(folder)
    assert contents(folder) == contents(original)
    model.save(tmp_path / "new")
    assert_close(onnx2jax.convert(tmp_path / "new")(X), model(X))
