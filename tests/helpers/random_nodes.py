"""Random operands for the tensor operators, and a check of both their static and traced forms."""

import jax
import numpy as np

import onnx2jax
from tests.helpers.onnx_cases import Case, combine
from tests.helpers.onnx_models import assert_close, run_onnxruntime


def random_shape(rng, lowest_rank=1, empty=0.15):
    shape = rng.integers(1, 5, rng.integers(lowest_rank, 5))
    if shape.size and rng.random() < empty:
        shape[rng.integers(shape.size)] = 0
    return tuple(shape.tolist())


def random_array(rng, shape, dtypes=(np.float32, np.float32, np.int64)):
    dtype = dtypes[rng.integers(len(dtypes))]
    return np.asarray(3 * rng.normal(size=shape)).astype(dtype)


def random_axes(rng, rank, fewest=1, negative=True):
    axes = rng.permutation(rank)[: rng.integers(min(fewest, rank), rank + 1)]
    return axes - rank * rng.integers(0, 1 + negative, axes.size)


def assert_nodes_match(nodes, opset, oracle=None, tolerance=1e-5):
    """Checks `(op, inputs, attributes)` triples with all operands traced, and with all static.

    The oracle is onnxruntime, or a function of a triple.
    """
    model, feeds = combine([Case(*node) for node in nodes], opset)
    want = [oracle(*node) for node in nodes] if oracle else run_onnxruntime(model, feeds)
    for got in (onnx2jax.convert(model)(feeds), onnx2jax.convert(model, constants=feeds)()):
        for node, a, b in zip(nodes, jax.tree.leaves(got), want, strict=True):
            try:
                assert_close(a, b, tolerance)
            except AssertionError as error:
                error.add_note(f"in {Case(*node)}")
                raise
