"""What happens once, as a model loads: the main op, and the filling of tables from assets."""

import pickle
import shutil

import jax
import numpy as np
import pytest

import onnx2jax
from onnx2jax.errors import ModelError, UnsupportedError
from tests.helpers.tf_programs import assert_close, normal, save_version_1, tf, v1, version_1_graph

WORDS = np.array(["pear", "fig", "äpfel", ""])


def save(folder, module, function, spec):
    module.f = tf.function(function, input_signature=[spec])
    tf.saved_model.save(module, str(folder), signatures=module.f)
    return folder


@pytest.mark.parametrize(("resource", "key"), [(True, "main_op"), (False, "legacy_init_op")])
def test_the_main_op_runs(tmp_path, resource, key):
    with version_1_graph(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [2])
        w, average = (v1.Variable(normal(2, seed=s), use_resource=resource) for s in (1, 2))
        local = v1.Variable(tf.range(2.0), collections=["local_variables"], use_resource=resource)
        session.run(v1.global_variables_initializer())
        main = tf.group(w.assign(2 * average), v1.local_variables_initializer())
        folder = save_version_1(session, tmp_path / "m", x, x * w + local, **{key: main})
    model = onnx2jax.convert(folder)
    assert list(model.params) == ["Variable"]
    assert_close(model(normal(2)), normal(2) * 2 * normal(2, seed=2) + [0, 1])


def test_a_main_op_that_cannot_run_is_an_error(tmp_path):
    with version_1_graph(), v1.Session() as session:
        x, w = v1.placeholder(tf.float32, [2]), v1.Variable(normal(2))
        session.run(w.initializer)
        main = tf.group(w.assign(tf.numpy_function(lambda: normal(2), [], tf.float32)))
        folder = save_version_1(session, tmp_path / "m", x, x * w, main_op=main)
    with pytest.raises(ModelError, match=r"loading the model fails.*PyFunc"):
        onnx2jax.convert(folder)


def test_a_reference_variable_is_read_after_what_it_waits_for(tmp_path):
    with version_1_graph(), v1.Session() as session:
        x, w = v1.placeholder(tf.float32, [2]), v1.Variable(normal(2), use_resource=False)
        before = w * x
        with tf.control_dependencies([before]):
            added = v1.assign_add(v1.assign_add(w, x), x)
        with tf.control_dependencies([added]):
            after = w * x
            _, carried = v1.while_loop(lambda i, h: i < 2, lambda i, h: (i + 1, h * w), (0, w * 1))
        y = tf.stack([before, after, carried])
        session.run(w.initializer)
        folder = save_version_1(session, tmp_path / "m", x, y)
        wanted = [session.run(y, {x: normal(2, seed=1)}) for _ in range(2)]
    first, model = onnx2jax.convert(folder).step(normal(2, seed=1))
    assert_close([first, model(normal(2, seed=1))], wanted)


@pytest.fixture
def vocabulary(tmp_path):
    (tmp_path / "words.txt").write_bytes("fig,7\r\näpfel,3\nplum,9\n".encode())
    return str(tmp_path / "words.txt")


@pytest.fixture
def with_asset(tmp_path, vocabulary):
    module = tf.Module()
    reader = tf.lookup.TextFileInitializer(vocabulary, tf.string, 0, tf.int64, 1, delimiter=",")
    module.table = tf.lookup.StaticHashTable(reader, -1)
    return save(tmp_path / "m", module, module.table.lookup, tf.TensorSpec([None], tf.string))


def test_assets_outlive_their_folder(with_asset):
    model = onnx2jax.convert(with_asset)
    shutil.rmtree(with_asset)
    assert pickle.loads(pickle.dumps(model))(WORDS).tolist() == [-1, 7, 3, -1]


def test_assets_are_read_only_from_the_folder(with_asset, vocabulary):
    (with_asset / "assets/words.txt").unlink()
    with pytest.raises(ModelError, match=r"words\.txt.*missing"):
        onnx2jax.convert(with_asset)
    (with_asset / "assets/words.txt").symlink_to(vocabulary)
    with pytest.raises(ModelError, match="outside the model's folder"):
        onnx2jax.convert(with_asset)


@pytest.mark.parametrize("as_text", [False, True])
def test_assets_of_version_1(tmp_path, vocabulary, as_text):
    with version_1_graph() as graph, v1.Session() as session:
        x = v1.placeholder(tf.int64, [None])
        reader = tf.lookup.TextFileInitializer(vocabulary, tf.int64, -1, tf.string, -2, 2)
        y = v1.lookup.StaticHashTable(reader, "?").lookup(x)
        options = {"assets_collection": v1.get_collection("asset_filepaths")}
        options["main_op"] = v1.tables_initializer()
        folder = save_version_1(session, tmp_path / "m", x, y, as_text, **options)
    assert onnx2jax.convert(folder)([1, 2, 0]).tolist() == ["äpfel,3", "?", "fig,7"]
    with pytest.raises(ModelError, match="no asset"):
        onnx2jax.convert(graph, outputs=y.name)


@pytest.mark.parametrize("count", [3, 300])
def test_integer_lookups_fit_inside_jit(count, x64):
    with version_1_graph() as graph, v1.Session() as session:
        x, keys = v1.placeholder(tf.int64, [None, 2]), np.append(np.arange(count) * 7, 2**32 + 1)
        reader = tf.lookup.KeyValueTensorInitializer(keys, normal(count + 1))
        y = v1.lookup.StaticHashTable(reader, 0.5).lookup(x)
        session.run(v1.tables_initializer())
        wanted = session.run(y, {x: [[14, 1], [-7, 0]]})
    model = onnx2jax.convert(graph)
    assert not model.params
    assert_close(jax.jit(model)(np.array([[14, 1], [-7, 0]])), wanted)


def test_a_mutable_table_comes_from_the_checkpoint(tmp_path):
    module, spec = tf.Module(), tf.TensorSpec([None], tf.int64)
    module.table = table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, [0.0, 9])
    table.insert(np.array([4, 2]), normal(2, 2))

    def find(x):
        return table.lookup(x) * tf.cast(table.size(), tf.float32)

    model, x = onnx2jax.convert(save(tmp_path / "a", module, find, spec)), np.array([2, 3, 4])
    assert_close(jax.jit(model)(x), find(x))
    save(tmp_path / "b", module, lambda x: (table.insert(x[:1], [[1.0, 2]]), find(x))[1], spec)
    with pytest.raises(UnsupportedError, match="changes a table"):
        onnx2jax.convert(tmp_path / "b")


@pytest.mark.long
def test_keras_integer_lookups_fit_inside_jit(tmp_path):
    import keras

    x, settings = keras.Input([3], dtype="int64"), {"mask_token": 0, "num_oov_indices": 2}
    modes = "int", "one_hot", "multi_hot", "count"
    layers = [
        keras.layers.IntegerLookup(vocabulary=[12, 36], output_mode=m, **settings) for m in modes
    ]
    network = keras.Model(x, [layer(x) for layer in layers])
    network.export(str(tmp_path), verbose=False)
    model, ids = onnx2jax.convert(tmp_path), np.array([[0, 36, 5], [12, 12, 4]])
    assert not model.buffers
    assert_close(jax.jit(model)(ids), network(ids))
