"""SavedModel folders and their checkpoints."""

import pickle
import shutil
import sys

import jax
import numpy as np
import pytest

import onnx2jax
from onnx2jax.errors import InputError, ModelError, OperatorError
from onnx2jax.frontends.tf.checkpoints.checkpoint import read_checkpoint
from onnx2jax.frontends.tf.checkpoints.checksum import masked_crc
from onnx2jax.frontends.wire import varint_bytes, varints
from tests.frontends.test_formats import LFS_POINTER
from tests.helpers.extras import import_or_skip
from tests.helpers.tf_programs import Affine, assert_close, normal, saved, tf, traced, v1

X = normal(4, 3)
INDEX, SHARD = "variables/variables.index", "variables/variables.data-00000-of-00001"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("affine")
    saved(folder, Affine(), X)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "modèle")


def test_variables_keep_their_names_and_flags(folder):
    for source in (folder, str(folder / "saved_model.pb")):
        model = onnx2jax.convert(source)
        assert (list(model.params), list(model.buffers)) == (["dense/kernel"], ["dense/shift"])
        assert [str(x) for x in (*model.inputs, *model.outputs)] == [
            "x: float32[?, 3]",
            "output_0: float32[?, 2]",
        ]
        assert_close(model(x=X), Affine()(X))


def test_a_pickle_needs_no_files_and_keeps_new_weights(folder):
    model = onnx2jax.convert(folder)
    model = model.with_params({"dense/kernel": normal(3, 2, seed=5)})
    shutil.rmtree(folder)
    assert_close(pickle.loads(pickle.dumps(model))(X), model(X))


def test_text_format(folder):
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    binary = folder / "saved_model.pb"
    (folder / "saved_model.pbtxt").write_text(str(SavedModel.FromString(binary.read_bytes())))
    binary.unlink()
    assert_close(onnx2jax.convert(folder)(X), Affine()(X))


def test_signatures_are_chosen_by_key_and_sorted(tmp_path):
    module = Affine()
    module.unused = tf.Variable(normal(9))
    pair = traced(lambda z, a: {"sum": z + a, "a": z - a, "less": module(z)}, X, X)
    tf.saved_model.save(module, tmp_path, {"pair": pair, "one": traced(lambda x: -x, X)})
    with pytest.raises(InputError, match=r"one of \['one', 'pair'\]"):
        onnx2jax.convert(tmp_path)
    assert not onnx2jax.convert(tmp_path, signature="one").params
    model = onnx2jax.convert(tmp_path, signature="pair")
    assert [x.name for x in model.inputs] == ["a", "z"]
    with pytest.warns(UserWarning, match=r"order \['a', 'z'\].*written for \['z', 'a'\]"):
        assert_close(model(X, X * 3), (X * 2, module(X * 3), X * 4))


@pytest.mark.filterwarnings("error:inputs by position")
@pytest.mark.parametrize("version", [1, 2])
def test_only_an_order_that_is_in_doubt_warns(tmp_path, version):
    if version == 2:
        tf.saved_model.save(tf.Module(), tmp_path, traced(lambda a, x, t: a + x - t, X, X, X))
    else:
        with tf.Graph().as_default(), v1.Session() as session:
            a, x, t = (v1.placeholder(tf.float32) for _ in range(3))
            inputs = {"a": a, "x": x, "t": t}
            v1.saved_model.simple_save(session, str(tmp_path), inputs, {"y": a + x - t})
    model = onnx2jax.convert(tmp_path)
    with pytest.warns(UserWarning, match=r"written for \['a', 'x', 't'\]"):
        assert_close(jax.jit(model.apply)(model.params, X, X, 2 * X), 2 * X)
    assert_close(model(X, x=2 * X, t=X), 2 * X)
    assert_close(onnx2jax.convert(tmp_path, inputs=["a", "t", "x"])(X, X, 2 * X), 2 * X)
    assert_close(onnx2jax.convert(tmp_path, constants={"t": X})(X, 2 * X), 2 * X)


def test_clashing_names_nested_functions_and_constants(tmp_path):
    class Module(tf.Module):
        def __init__(self):
            self.weights = [tf.Variable(normal(3, seed=seed)) for seed in range(3)]
            self.mean = tf.constant(normal(3, seed=7))

        @tf.function
        def layer(self, x, weight):
            values, _ = tf.math.top_k(x * weight + [1.0, 2.0, 3.0], 3)
            return tf.concat(tf.split(values, 3, axis=1)[::-1], 1)

        def __call__(self, x):
            for weight in self.weights:
                x = self.layer(x - self.mean, weight)
            return x

    model = saved(tmp_path, Module(), X)
    assert sorted(model.params) == ["Variable", "Variable_1", "Variable_2"]
    assert_close(model(X), Module()(X))


def test_sharded_checkpoint(tmp_path):
    module = Affine()
    module.kernel = tf.Variable(normal(3, 300))
    module.shift = tf.Variable(normal(300))
    policy = tf.train.experimental.MaxShardSizePolicy(1000)
    options = tf.saved_model.SaveOptions(experimental_sharding_callback=policy)
    tf.saved_model.save(module, tmp_path, traced(module.__call__, X), options)
    assert len(list(tmp_path.glob("variables/*.data-*"))) > 2
    assert_close(onnx2jax.convert(tmp_path)(X), module(X))


def test_every_type_in_an_index_of_several_blocks(tmp_path):
    arrays = {f"{i} {'long name ' * 30}": np.float32(i) for i in range(1500)}
    for dtype in ["bool", "int8", "uint16", "int64", "float16", "bfloat16", "float64", "complex64"]:
        arrays[dtype] = (normal(3, 5) * 9).astype(dtype)
    arrays |= {"empty": normal(0, 2), "text": np.array([b"", b"\xff" * 200], object)}
    tf.raw_ops.SaveV2(
        prefix=str(tmp_path / "variables/variables"),
        tensor_names=list(arrays),
        shape_and_slices=[""] * len(arrays),
        tensors=list(map(tf.constant, arrays.values())),
    )
    got = read_checkpoint(tmp_path / "saved_model.pb").arrays
    for key, x in arrays.items():
        np.testing.assert_array_equal(got[key], x, strict=True)


def compress(index, damage=lambda block: block):
    """Compresses the one block of entries, and gives the block that locates it its new size."""
    snappy, data = import_or_skip("cramjam").snappy, index.read_bytes()
    (filters, *_), _ = varints(data, len(data) - 48, 4)
    entries = damage(bytes(snappy.compress_raw(data[: filters - 5])))
    handle, restarts = varint_bytes(0, len(entries)), bytes(4) + (1).to_bytes(4, "little")
    blocks = [entries + b"\1", restarts + b"\0", bytes([0, 1, len(handle), 255]) + handle]
    blocks[2] += restarts + b"\0"
    body = b"".join(block + masked_crc(block).to_bytes(4, "little") for block in blocks)
    footer = varint_bytes(len(entries) + 5, 8, len(entries) + 18, len(blocks[2]) - 1)
    index.write_bytes(body + footer.ljust(40, b"\0") + data[-8:])


def test_a_compressed_index(folder, monkeypatch):
    compress(folder / INDEX)
    assert_close(
        onnx2jax.convert(folder)(X), tf.saved_model.load(folder).signatures["serving_default"](x=X)
    )
    monkeypatch.setitem(sys.modules, "cramjam", None)
    with pytest.raises(ModelError, match=r"pip install 'onnx2jax\[saved-model\]'"):
        onnx2jax.convert(folder)


@pytest.mark.parametrize("damage", [lambda x: x[:-3], lambda x: varint_bytes(2**32 - 1) + x])
def test_a_compressed_block_that_is_damaged(folder, damage):
    compress(folder / INDEX, damage)
    with pytest.raises(ModelError, match="corrupt: a block of its index"):
        onnx2jax.convert(folder)


@pytest.mark.parametrize("size", [0, 1, 4, 9, 64, 2**16, 2**16 + 4, 3 * 2**16 + 7])
def test_checksums_are_tensorflows(tmp_path, size):
    """A record's file ends with the same checksum as a checkpoint has."""
    data = np.random.default_rng(size).integers(0, 256, size, np.uint8)
    with tf.io.TFRecordWriter(str(tmp_path / "record")) as writer:
        writer.write(data.tobytes())
    assert masked_crc(data) == int.from_bytes((tmp_path / "record").read_bytes()[-4:], "little")


def test_a_checkpoint_is_never_read_or_written_without_its_checksums(folder, tmp_path, monkeypatch):
    stored = pickle.dumps(onnx2jax.convert(folder))
    monkeypatch.setitem(sys.modules, "google_crc32c", None)
    model = pickle.loads(stored)
    assert_close(model(X), Affine()(X))
    for attempt in (lambda: onnx2jax.convert(folder), lambda: model.save(tmp_path / "tuned")):
        with pytest.raises(ModelError, match=r"pip install 'onnx2jax\[saved-model\]'"):
            attempt()
    assert not (tmp_path / "tuned").exists()


def test_a_model_without_variables_runs_without_the_extra(tmp_path, monkeypatch):
    tf.saved_model.save(tf.Module(), tmp_path, traced(lambda x: tf.sin(x), X))
    monkeypatch.setitem(sys.modules, "google_crc32c", None)
    assert_close(onnx2jax.convert(tmp_path)(X), np.sin(X))


@pytest.mark.parametrize(("module", "salt"), [("farmhash", None), ("siphashc", [3, 4])])
def test_a_hash_names_the_extra_that_it_needs(monkeypatch, module, salt):
    def bucket(text):
        if salt:
            return tf.strings.to_hash_bucket_strong(text, 9, salt)
        return tf.strings.to_hash_bucket_fast(text, 9)

    model = onnx2jax.convert(traced(bucket, tf.constant(["fig"])))
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(OperatorError, match=r"pip install 'onnx2jax\[saved-model\]'"):
        model(np.array(["fig"]))


def flipped(position):
    return lambda data: data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        (SHARD, flipped(5), "fails its checksum"),
        (SHARD, flipped(100), "fails its checksum"),
        (SHARD, lambda data: data[:-1], "too short"),
        (SHARD, None, "data-00000-of-00001.* is missing"),
        (INDEX, flipped(30), "fails its checksum"),
        (INDEX, lambda data: data[:-1], "truncated"),
        (INDEX, None, "variables.index.* is missing"),
        (INDEX, lambda data: LFS_POINTER, "git lfs pull"),
        ("saved_model.pb", lambda data: LFS_POINTER, "git lfs pull"),
        ("saved_model.pb", lambda data: data[:-9], "truncated"),
        ("saved_model.pb", None, "no saved_model.pb"),
    ],
)
def test_a_damaged_folder_is_an_error(folder, name, change, cause):
    if change:
        (folder / name).write_bytes(change((folder / name).read_bytes()))
    else:
        (folder / name).unlink()
    with pytest.raises(ModelError, match=cause):
        onnx2jax.convert(folder)


def test_another_models_checkpoint_is_an_error(folder, tmp_path):
    other = Affine()
    other.kernel = tf.Variable(normal(3, 1))
    saved(tmp_path / "other", other, X)
    shutil.copytree(tmp_path / "other/variables", folder / "variables", dirs_exist_ok=True)
    with pytest.raises(ModelError, match=r"is stored as float32 \(3, 1\)"):
        onnx2jax.convert(folder)


def test_links_are_followed_only_as_far_as_the_models_own(folder, tmp_path):
    def move_to_blobs(name):
        (folder / name).symlink_to((folder / name).rename(tmp_path / "blobs" / name[-5:]))

    (tmp_path / "blobs").mkdir()
    move_to_blobs(SHARD)
    with pytest.raises(ModelError, match="outside the model's folder"):
        onnx2jax.convert(folder)
    move_to_blobs(INDEX)
    move_to_blobs("saved_model.pb")
    assert_close(onnx2jax.convert(folder)(X), Affine()(X))


def test_bytes_read_no_checkpoint(folder):
    with pytest.raises(ModelError, match="Pass its folder"):
        onnx2jax.convert((folder / "saved_model.pb").read_bytes())


def test_a_model_without_signatures_says_so(tmp_path):
    tf.saved_model.save(Affine(), tmp_path)
    with pytest.raises(ModelError, match="has no signature"):
        onnx2jax.convert(tmp_path)
