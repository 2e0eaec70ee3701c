"""XLA's GPU compiler refuses some programs that lower well. This runs it for an H100.

pip install "jax[cuda13]" && JAX_PLATFORMS=cpu pytest -m slow tests/end_to_end/test_gpu_compiler.py
"""

import importlib.util
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import onnx2jax
from benchmarks import h100
from benchmarks.published import download
from benchmarks.traffic import traffic
from tests.backend.test_suite import FAILURES, NOT_IN_JIT, passing, with_floats_traced
from tests.end_to_end.test_published import CONSTANTS, FEEDS, tokens
from tests.helpers.onnx_models import normal, parse, single_node
from tests.numerics.quantized.test_packed_matrix import codes, nbits

pytestmark = [
    pytest.mark.slow,
    pytest.mark.optimised,
    pytest.mark.skipif(not importlib.util.find_spec("jax_plugins"), reason="needs jax[cuda13]"),
]

PUBLISHED = FEEDS | {
    "minilm_int8": tokens(2, 16),
    "whisper_encoder": {"input_features": normal(1, 80, 3000)},
    "whisper_encoder_int8": {"input_features": normal(1, 80, 3000)},
}


@pytest.mark.parametrize("case", passing(FAILURES, NOT_IN_JIT), ids=lambda case: case.name)
def test_node_case(case, x64):
    call, args = with_floats_traced(case)
    assert_compiles(call, *args)


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_model_and_its_gradient(name):
    model, feeds = onnx2jax.convert(download(name), constants=CONSTANTS.get(name)), PUBLISHED[name]

    def loss(params, floats, model):
        return jnp.sum(jax.tree.leaves(model.apply(params, feeds | floats))[0] ** 2)

    floats = {key: x for key, x in feeds.items() if x.dtype.kind == "f"}
    assert_compiles(lambda model, feeds: model.frozen()(feeds), model, feeds)
    assert_compiles(jax.grad(loss, (0, 1)), model.params, floats, model)


def assert_compiles(function, *args):
    assert h100.compiled(function, *args).out_tree == jax.tree.structure(
        jax.eval_shape(function, *args)
    )


@pytest.mark.parametrize("kind", ["float", "float16"])
@pytest.mark.parametrize("quotient", ["Div(x, d)", "Reciprocal(d)"])
def test_a_quotient_that_is_rounded_down_is_exact(kind, quotient):
    """A GPU's float32 division may be 2 units off in the last place, but its float64 one is not."""
    text = f"g ({kind}[8] x, {kind}[8] d) => (y) {{ q = {quotient}  y = Floor(q) }}"
    x = np.ones(8, np.float32)
    program = h100.compiled(onnx2jax.convert(parse(text)), x, x).as_text()
    assert set(re.findall(r"(\w+)\[8\]\S* divide\(", program)) == {"f64"}


def test_merging_the_heads_of_spelled_out_attention_needs_no_copy():
    """These are MiniLM's sizes. XLA splits the sum of a smaller last product, and then copies."""
    text = """g (float[8, 12, 128, 128] scores, float[8, 12, 128, 32] v) => (y) {
        weights = Softmax(scores)
        mixed = MatMul(weights, v)
        turned = Transpose<perm=[0, 2, 1, 3]>(mixed)
        merged = Reshape(turned, shape)
        y = MatMul(merged, w)
    }"""
    model = onnx2jax.convert(parse(text, shape=np.array([8, 128, 384]), w=normal(384, 384)))
    args = model.frozen(), normal(8, 12, 128, 128), normal(8, 12, 128, 32)
    assert h100.copies(h100.compiled(lambda f, *xs: f(*xs), *args)) == 0


@pytest.mark.parametrize(("rows", "columns"), [(1, 4096), (1, 14336), (8, 14336)])
@pytest.mark.parametrize(("bits", "block", "has_zeros"), [(4, 32, 0), (2, 16, 1), (8, 128, 1)])
def test_packed_weights_are_read_once(bits, block, has_zeros, rows, columns):
    proto, feeds = nbits(bits, block, has_zeros, (rows,), 4096, columns)
    model = onnx2jax.convert(proto)
    program = h100.compiled(lambda f, x: f(x), jax.eval_shape(onnx2jax.Model.frozen, model), feeds)
    assert traffic(program)[0] < 1.2 * sum(x.nbytes for x in model.buffers.values())


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_a_quantised_embedding_reads_only_its_rows(bits, has_zeros):
    rows, width, ids = 32000, 1024, np.arange(64)
    zeros = codes(rows, width // 32 * bits // 8) if has_zeros else None
    inputs = codes(rows, width * bits // 8), ids, normal(rows, width // 32), zeros
    how = {"domain": "com.microsoft", "bits": bits, "block_size": 32}
    proto, feeds = single_node("GatherBlockQuantized", inputs, stored=[0, 2, 3], **how)
    frozen = jax.eval_shape(onnx2jax.Model.frozen, onnx2jax.convert(proto))
    assert traffic(h100.compiled(lambda f, x: f(x), frozen, feeds))[0] < 2 * ids.size * width * 4


def test_a_prompt_does_not_transpose_its_cache():
    """These are SmolLM2's sizes. Transposing the keys and the values would make four copies."""
    q, kv, past = normal(8, 128, 576), normal(8, 128, 192), normal(8, 3, 0, 64)
    inputs = q, kv, kv, past, past, np.full(8, 127, np.int32), np.int32(128)
    settings = {"domain": "com.microsoft", "outputs": 3, "num_heads": 9, "kv_num_heads": 3}
    proto, feeds = single_node("GroupQueryAttention", inputs, stored=[6], **settings)
    assert h100.copies(h100.compiled(onnx2jax.convert(proto), feeds)) <= 2
