"""Random quantised operands, and a comparison for results that are rounded to codes."""

import jax
import numpy as np

import onnx2jax
from tests.helpers.onnx_models import run_onnxruntime


def codes(*shape, dtype=np.uint8, seed=0):
    info = np.iinfo(dtype)
    rng = np.random.default_rng([seed, *shape])
    return rng.integers(info.min, info.max, shape, dtype, endpoint=True)


def weight_codes(*shape, seed=0):
    """Seven bits wide: on some CPUs, onnxruntime's sums of uint8 x int8 products saturate."""
    return codes(*shape, dtype=np.int8, seed=seed) // 2


def scales(*shape, size=0.02, seed=0):
    return np.asarray(size * np.random.default_rng([seed, *shape]).uniform(0.5, 1.5, shape), "f4")


def assert_codes_match(proto, feeds):
    """Compares with onnxruntime, whose order of operations may round a few ties the other way."""
    model, (want,) = onnx2jax.convert(proto), run_onnxruntime(proto, feeds)
    assert len(np.unique(want)) > 4
    for got in model(feeds), jax.jit(lambda model, feeds: model(feeds))(model, feeds):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        errors = np.abs(np.asarray(got, int) - want)
        assert errors.max() <= 1
        assert errors.mean() < 0.02
