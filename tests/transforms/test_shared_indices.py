"""Repeated integers and masks are computed once, and only those that are the same."""

import jax.numpy as jnp
import numpy as np

from onnx2jax.transforms.jaxprs import trace
from onnx2jax.transforms.shared_indices import with_shared_indices
from tests.helpers.onnx_models import assert_close


def test_only_equal_masks_are_shared():
    def function(x, n):
        masks = [jnp.arange(4) < n + k for k in (0, 1, 0, 1)]
        return masks, [x * 2, x * 2], [n.astype(t) for t in (np.int8, np.int16)]

    args = np.float32([1, 2]), np.int32(2)
    shared = with_shared_indices(trace(function, *args))
    names = [eqn.primitive.name for eqn in shared.code.eqns]
    assert [names.count(name) for name in ("iota", "lt", "mul")] == [1, 2, 2]
    assert_close(shared(*args), function(*map(jnp.asarray, args)))
