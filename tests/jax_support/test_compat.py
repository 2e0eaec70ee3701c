"""JAX's coming defaults."""

import jax
import pytest

from onnx2jax import convert
from tests.helpers.onnx_models import assert_close, normal, parse, run_onnxruntime


@pytest.fixture
def scan3():
    before = jax.config.jax_scan3
    jax.config.update("jax_scan3", True)
    yield
    jax.config.update("jax_scan3", before)


def test_a_reversed_loop_is_right_under_scan3_and_the_flag_stays_on(scan3):
    text = """g (float[n, 2, 3] x) => (y) {
        y = RNN<hidden_size = 3, direction = "reverse">(x, w, r) }"""
    proto, x = parse(text, w=normal(1, 3, 3), r=normal(1, 3, 3, seed=1)), normal(4, 2, 3)
    assert_close(jax.vmap(convert(proto))(x[None])[0], run_onnxruntime(proto, {"x": x}))
    assert jax.config.jax_scan3
