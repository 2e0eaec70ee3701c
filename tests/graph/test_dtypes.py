import jax.numpy as jnp
import numpy as np
import pytest

from onnx2jax.graph.dtypes import extremes


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16, np.float32])
@pytest.mark.parametrize(
    "values",
    [
        [3, 1, 2],
        [-3, -1, -2],
        [-2, 5, -7, 1],
        [0, -0.0],
        [-np.inf, 1],
        [-1, np.nan],
        [-np.nan, 1],
    ],
)
def test_the_extremes_hold_the_least_and_the_largest_entry(dtype, values):
    found = extremes(np.array(values, dtype)).astype(float)
    np.testing.assert_array_equal([found.min(), found.max()], [np.min(values), np.max(values)])
