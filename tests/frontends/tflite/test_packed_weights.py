"""Weights of a few bits, by channel and by block, which a model keeps packed."""

import gc
import pickle

import jax
import ml_dtypes
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import onnx2jax
from benchmarks.tflite_files import litert
from tests.helpers.tflite_files import (
    PLAIN,
    Blocked,
    Fed,
    Scaled,
    assert_close,
    assert_matches,
    followed_by,
    normal,
    one_operator,
    packed,
)

X, IDS = normal(3, 64), np.int32([7, 0, 3, 3])


def codes(kind, *shape):
    info = ml_dtypes.iinfo(dtype := getattr(ml_dtypes, kind, kind))
    least = max(info.min, -127)  # LiteRT's kernels get -128 wrong, which the format forbids.
    return np.random.default_rng(0).integers(least, info.max + 1, shape).astype(dtype)


def scales(*shape):
    return np.float16(0.02 + np.abs(normal(*shape)) / 20)


def by_channel(kind, *shape, axis=0, zero_point=0):
    return Scaled(codes(kind, *shape), np.float32(scales(shape[axis])), zero_point, axis)


def by_block(kind, rows, columns, block=32):
    return Blocked(codes(kind, rows, columns), scales(rows, columns // 32), block)


def dense(w, x=X, asymmetric=False):
    options = schema.FullyConnectedOptionsT(asymmetricQuantizeInputs=asymmetric)
    y = normal(len(x), len(w.codes))
    return one_operator("FULLY_CONNECTED", [Fed(x), w, normal(len(w.codes))], [y], options)


def lookup(w):
    return one_operator("EMBEDDING_LOOKUP", [Fed(IDS), w], [normal(4, w.codes.shape[1])])


def convolution(w):
    inputs = [Fed(normal(1, 5, 5, w.codes.shape[-1])), w, normal(len(w.codes))]
    y = normal(1, 5, 5, len(w.codes))
    return one_operator("CONV_2D", inputs, [y], schema.Conv2DOptionsT(0, 1, 1))


def decoded_for(op, w, x, options):
    """A DEQUANTIZE of the weight, and a product with its result."""
    file, _ = one_operator("DEQUANTIZE", [w, Fed(x)], [np.float32(w.codes)])
    operator = file.subgraphs[0].operators[0]
    (*operator.inputs, fed), (real,) = operator.inputs, operator.outputs
    inputs = [fed, real, -1] if op == "FULLY_CONNECTED" else [fed, real]
    return followed_by(file, op, inputs, normal(len(x), 8), options), [x]


FILES = {
    "2 bits": lambda: dense(by_channel("int2", 8, 64)),
    "2 bits, rows that end inside a byte": lambda: dense(by_channel("int2", 8, 7), X[:, :7]),
    "a block size": lambda: dense(by_block("int4", 8, 64)),
    "a block shape": lambda: dense(by_block("int4", 8, 64, [1, 32])),
    "a block shape, asymmetric": lambda: dense(by_block("int2", 8, 64, [1, 32]), asymmetric=True),
    "8 bits by block": lambda: dense(by_block("int8", 8, 64, [1, 32])),
    "a large matrix of 8 bits": lambda: dense(by_channel("int8", 4100, 64)),
    "a table by block": lambda: lookup(by_block("int4", 8, 64)),
    "a table of 2 bits": lambda: lookup(by_channel("int2", 8, 64)),
    "a filter": lambda: convolution(by_channel("int4", 4, 3, 3, 2)),
    "zero points": lambda: decoded_for(
        "FULLY_CONNECTED",
        by_channel("int4", 8, 64, zero_point=np.arange(-4, 4)),
        X,
        schema.FullyConnectedOptionsT(),
    ),
    "unsigned codes": lambda: decoded_for(
        "BATCH_MATMUL", by_channel("uint4", 64, 8, axis=1, zero_point=5), X, None
    ),
    "scales along the summed axis": lambda: decoded_for(
        "BATCH_MATMUL", by_channel("int4", 64, 8), X, None
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_results_match_and_the_file_is_saved_as_it_was(name, tmp_path):
    file, args = FILES[name]()
    model = assert_matches(data := packed(file), *args, tolerance=1e-4)
    pickle.loads(pickle.dumps(model)).save(tmp_path / "saved.tflite")
    assert (tmp_path / "saved.tflite").read_bytes() == data


@pytest.mark.parametrize("block", [[1, 16], [4, 24]])
def test_blocks_with_zero_points_have_the_values_and_slopes_of_their_floats(block):
    grid = 8 // block[0], -(-64 // block[1])
    w = Blocked(codes("int4", 8, 64), scales(*grid), block, np.int32(codes("int4", *grid)))
    zeros, steps = (np.kron(g, np.ones(block))[:, :64] for g in (w.zero_points, w.scales))
    real = np.float32((np.float32(w.codes) - zeros) * steps)
    model = onnx2jax.convert(packed(decoded_for("FULLY_CONNECTED", w, X, None)[0]))
    assert_close(model(X), [X @ real.T])
    assert_close(jax.grad(lambda x: model(x)[0].sum())(X)[0], [real.sum(0)])


@pytest.mark.parametrize(
    ("layer", "w", "wider"),
    [
        (convolution, by_channel("int2", 4, 3, 3, 2), np.int8),
        (dense, by_block("int2", 8, 64), ml_dtypes.int4),
    ],
)
def test_2_bits_that_litert_cannot_run_mean_what_wider_codes_do(layer, w, wider):
    (narrow, args), (wide, _) = layer(w), layer(w._replace(codes=np.int8(w.codes).astype(wider)))
    assert_close(onnx2jax.convert(packed(narrow))(*args), litert(packed(wide), **PLAIN)(*args))
    assert onnx2jax.check(packed(narrow))


def tied():
    file, args = lookup(by_block("int4", 2048, 256))
    table, rows = file.subgraphs[0].operators[0].inputs[1], file.subgraphs[0].outputs[0]
    return followed_by(file, "FULLY_CONNECTED", [rows, table, -1], normal(4, 2048)), args


@pytest.mark.parametrize(
    "make",
    [
        tied,
        lambda: convolution(by_channel("int4", 128, 3, 3, 64)),
        lambda: dense(by_channel("int8", 1024, 512), normal(3, 512)),
    ],
)
def test_a_called_model_holds_little_more_than_its_file(make, tmp_path):
    def held():
        gc.collect()
        return sum(x.nbytes for x in jax.live_arrays())

    (file, args), before = make(), held()
    model = onnx2jax.convert(data := packed(file))
    assert_close(model(*args), litert(data, **PLAIN)(*args), 1e-4)
    assert held() - before < 1.25 * len(data)
    model.save(tmp_path / "saved.tflite")
    assert (tmp_path / "saved.tflite").read_bytes() == data


def test_an_id_outside_a_packed_table_is_a_fault():
    model = onnx2jax.convert(packed(lookup(by_block("int4", 8, 64))[0]))
    with pytest.raises(onnx2jax.Onnx2JaxError, match="out of range"):
        model(IDS + 1)


def test_scales_are_buffers_that_must_stay_float16(tmp_path):
    model = onnx2jax.convert(packed(dense(by_block("int4", 8, 64))[0]))
    assert (list(model.params), sorted(model.buffers)) == (["x2"], ["x1", "x1 scales"])

    def scaled(factor):
        return jax.tree.map(lambda w: w * factor if w.shape == (8, 2) else w, model)

    scaled(2).save(path := tmp_path / "saved.tflite")
    assert_close(scaled(2)(X), litert(path.read_bytes(), **PLAIN)(X), 1e-4)
    with pytest.raises(onnx2jax.Onnx2JaxError, match="'x1 scales' from float16"):
        scaled(1.0001).save(path)


def test_an_adapter_beside_a_packed_matrix_learns():
    model = onnx2jax.convert(packed(dense(by_block("int4", 8, 64))[0]))
    adapted = model.with_lora(["x1"], rank=2)
    assert_close(adapted(X), [np.asarray(model(X))])
    grads = jax.grad(lambda p: adapted.apply(p, X).sum())(adapted.params)
    assert any(np.any(g) for g in jax.tree.leaves(grads))


@pytest.mark.parametrize("kind", ["float8_e4m3fn", "float8_e5m2"])
def test_floats_of_8_bits_are_read(kind):
    w = normal(8, 64).astype(getattr(ml_dtypes, kind))
    file, _ = one_operator("DEQUANTIZE", [w], [np.float32(w)])
    assert_close(onnx2jax.convert(packed(file))(), [np.float32(w)])
