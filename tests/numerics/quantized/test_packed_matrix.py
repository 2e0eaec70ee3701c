"""Weights of a few bits stay packed, and give onnxruntime's products."""

import jax
import ml_dtypes
import numpy as np
import pytest

import onnx2jax
from onnx2jax.numerics.quantized.packed_matrix import PACKED_PRODUCT
from tests.helpers.onnx_models import assert_close, assert_matches, normal, parse, single_node

K, N = 200, 24


def codes(*shape, high=256):
    return np.random.default_rng(shape).integers(0, high, shape, np.uint8)


def nbits(bits, block, has_zeros, rows, k=K, n=N):
    blocks = -(-k // block)
    zeros = codes(n, -(-blocks * bits // 8)) if has_zeros else None
    weights = [codes(n, blocks, block * bits // 8), normal(n, blocks) / 2**bits, zeros]
    how = {"K": k, "N": n, "bits": bits, "block_size": block, "domain": "com.microsoft"}
    return single_node("MatMulNBits", [normal(*rows, k), *weights], stored=[1, 2, 3], **how)


def held(model):
    return sum(x.nbytes for x in jax.tree.leaves(model.frozen()))


@pytest.mark.sampled(5)
@pytest.mark.parametrize("rows", [(1,), (1, 3), (2, 5)])
@pytest.mark.parametrize(
    ("bits", "block", "has_zeros"), [(4, 32, 0), (4, 128, 1), (8, 16, 1), (8, 64, 0), (2, 16, 1)]
)
def test_values_and_input_gradients(bits, block, has_zeros, rows):
    proto, feeds = nbits(bits, block, has_zeros, rows)
    model = assert_matches(proto, feeds, tolerance=1e-4)
    assert held(model) < K * N * (bits + 6) / 8  # The rest are scales.
    slopes, weights = jax.vjp(model, feeds["x0"])[1], normal(*rows, N)
    direction = normal(*rows, K, seed=1)
    assert_close(np.vdot(slopes(weights)[0], direction), np.vdot(weights, model(direction)), 1e-3)
    assert_close(jax.jvp(model, [feeds["x0"]], [direction])[1], model(direction), 1e-4)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, np.int8])
def test_a_product_with_blocks_that_the_graph_decodes(dtype, has_zeros):
    weights = {"w": codes(K, N).astype(dtype), "s": normal(7, N) / 99}
    weights |= {"z": codes(7, N).astype(dtype)} if has_zeros else {}
    text = f"""g (float[m, {K}] x) => (y) {{
        d = DequantizeLinear<axis = 0, block_size = 32>({", ".join(weights)})
        y = MatMul(x, d) }}"""
    for rows in (1, 9):
        model = assert_matches(parse(text, **weights), {"x": normal(rows, K)}, tolerance=1e-4)
    assert held(model) < 1.5 * K * N


@pytest.mark.long
@pytest.mark.parametrize("rows", [1, 9])
def test_neither_a_loop_nor_a_gradient_keeps_the_layers_decoded(rows):
    proto, feeds = nbits(4, 32, False, (rows,), 512, 512)
    layers = [onnx2jax.convert(proto).frozen() for _ in range(8)]

    def network(x, layers):
        for layer in layers:
            x = jax.numpy.tanh(layer(x))
        return x

    def loop(x, layers):
        return jax.lax.fori_loop(0, 9, lambda _, x: network(x, layers), x)

    for function in (loop, jax.grad(lambda x, layers: network(x, layers).sum())):
        memory = jax.jit(function).lower(feeds["x0"], layers).compile().memory_analysis()
        assert memory.temp_size_in_bytes < 3 * 4 * 512**2


@pytest.mark.parametrize("rows", [(), (2, 3)])
@pytest.mark.parametrize(
    ("bits", "block", "has_zeros"), [(4, 32, 0), (4, 128, 1), (8, 16, 1), (2, 16, 1)]
)
def test_the_form_for_a_gpu_in_either_layout(bits, block, has_zeros, rows, monkeypatch):
    monkeypatch.setitem(PACKED_PRODUCT._lowered, "cpu", PACKED_PRODUCT._lowered["cuda"])
    proto, feeds = nbits(bits, block, has_zeros, rows)
    model = assert_matches(proto, feeds, tolerance=1e-4)
    assert_close(jax.jit(model.apply)(model.params, feeds), model(feeds), 1e-5)


@pytest.mark.parametrize("columns", [4104, 4107])
def test_a_large_matrix_with_columns_that_do_and_do_not_fill_vectors(columns):
    for rows in (2, 9):
        assert_matches(*nbits(4, 32, True, (rows,), 512, columns), tolerance=1e-4)


def test_a_batch_is_more_rows_of_one_product():
    proto, feeds = nbits(4, 32, True, (2,))
    model, batch = assert_matches(proto, feeds, tolerance=1e-4).frozen(), normal(2, 3, K)
    assert_close(jax.vmap(model, 1)(batch), np.stack([*map(model, batch.swapaxes(0, 1))]), 1e-5)
    assert "packed_product" in str(jax.make_jaxpr(jax.vmap(model, 1))(batch))
