"""Loading and saving one file make at most one copy of its weights."""

import tracemalloc

import jax
import numpy as np
import pytest

import onnx2jax
from onnx2jax.frontends.tf import protos, tensors
from onnx2jax.model import preparer
from tests.helpers.tflite_files import normal, packed, schema

DEPTH, WIDTH = 24, 1024


def tflite_file(weights):
    """Dense layers that share one stored bias of zeros. A float16 weight is dequantised."""
    graph, buffers = schema.SubGraphT([], [0], [], []), [schema.BufferT()]

    def tensor(shape, x=None):
        buffers.extend([] if x is None else [schema.BufferT(x.ravel().view(np.uint8))])
        kind, buffer = (0, 0) if x is None else (int(x.dtype == "f2"), len(buffers) - 1)
        graph.tensors.append(schema.TensorT(list(shape), kind, buffer, f"t{len(graph.tensors)}"))
        return len(graph.tensors) - 1

    def apply(code, inputs, shape):
        graph.operators.append(schema.OperatorT(code, inputs, [tensor(shape)]))
        return len(graph.tensors) - 1

    x, bias = tensor([1, WIDTH]), tensor([WIDTH], np.zeros(WIDTH, "f4"))
    for w in weights:
        stored = tensor(w.shape, np.ascontiguousarray(w.T))
        x = apply(
            0, [x, apply(1, [stored], w.shape) if w.dtype == "f2" else stored, bias], [1, WIDTH]
        )
    graph.outputs = [x]
    numbers = schema.BuiltinOperator.FULLY_CONNECTED, schema.BuiltinOperator.DEQUANTIZE
    codes = [schema.OperatorCodeT(number, None, 1, number) for number in numbers]
    return packed(schema.ModelT(3, codes, [graph], None, buffers))


def graph_def_file(weights):
    graph = protos.parse("GraphDef")
    graph.node.add(name="x0", op="Placeholder").attr["dtype"].type = 1
    for i, w in enumerate(weights):
        node = graph.node.add(name=f"w{i}", op="Const")
        node.attr["value"].tensor.CopyFrom(tensors.encode(w))
        node.attr["dtype"].type = tensors.code_of(w)
        graph.node.add(name=f"c{i}", op="Cast", input=[f"w{i}"]).attr["DstT"].type = 1
        graph.node.add(name=f"x{i + 1}", op="MatMul", input=[f"x{i}", f"c{i}"])
    return graph.SerializeToString(deterministic=True)


def weights_in(dtype):
    return [(normal(WIDTH, WIDTH, seed=i) / 32).astype(dtype) for i in range(DEPTH)]


def peak_of(function):
    """The function's result, and the most bytes that Python and NumPy took for it."""
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("dtype", ["f4", "f2"])
@pytest.mark.parametrize("make", [tflite_file, graph_def_file])
def test_loading_and_saving(make, dtype, tmp_path):
    (path := tmp_path / "model").write_bytes(data := make(weights_in(dtype)))
    onnx2jax.convert(make([]) if make is tflite_file else make(weights_in(dtype)[:1]))  # Imports.
    model, peak = peak_of(lambda: onnx2jax.convert(path))
    assert peak < 2.4 * len(data)
    assert peak_of(lambda: model.save(path))[1] < 0.6 * len(data)
    assert path.read_bytes() == data


@pytest.mark.parametrize("make", [tflite_file, graph_def_file])
def test_a_large_model_computes_from_its_float16_weights(make, monkeypatch):
    monkeypatch.setattr(preparer, "MAX_COPIED", 0)
    jax.clear_caches()  # Models of one structure share their plans.
    weights, x = weights_in("f2")[:3], normal(1, WIDTH)
    model, want = onnx2jax.convert(make(weights)), np.linalg.multi_dot([x, *weights])
    params = jax.tree.map(np.array, model.params)
    np.testing.assert_allclose(model(x), want, atol=1e-4)
    assert sum(w.nbytes for w in jax.tree.leaves(model.frozen())) < 1.01 * np.array(weights).nbytes
    jax.tree.map(
        lambda a, b: np.testing.assert_array_equal(a, b, strict=True), model.params, params
    )
    if make is tflite_file:  # Its params are float32, and may get more digits.
        tuned = model.with_params(jax.tree.map(lambda w: w * 1.0001, params))
        np.testing.assert_allclose(tuned(x), want * 1.0001**3, atol=2e-5)
    jax.clear_caches()
