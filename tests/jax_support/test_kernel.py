import jax
import numpy as np
import pytest

from onnx2jax.numerics.dense import Matrix
from tests.helpers.onnx_models import assert_close, normal


@pytest.mark.parametrize("axis", [0, 2])
def test_a_batch_for_shared_weights_is_more_rows_of_one_kernel(axis):
    x, w = normal(3, 2, 4, 4), normal(5, 4, seed=1)
    mapped = jax.vmap(lambda x, w: x @ Matrix(w, True), (axis, None))
    assert "transposed_product" in str(jax.make_jaxpr(mapped)(x, w))
    assert_close(jax.jit(mapped)(x, w), np.moveaxis(x, axis, 0) @ w.T)
    slopes = jax.grad(lambda w: mapped(x, w).sum())(w)
    assert_close(slopes, np.tile(x.sum((0, 1, 2)), (5, 1)))
