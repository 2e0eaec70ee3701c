"""Searches along axes that are long enough to go by blocks, against NumPy's stable sort."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from onnx2jax.numerics.indices.ranking import arg_best, top_k


def with_ties(dtype, n):
    """Columns whose best entries are many, rare, last, or as bad as can be."""
    rng = np.random.default_rng(n)
    x = np.stack(
        [rng.integers(0, 3, n), rng.normal(50, 9, n), np.arange(n) // (n - 2), np.zeros(n)], 1
    )
    x = x.astype(dtype)
    if jnp.issubdtype(dtype, jnp.floating):
        x[::2, 0] *= -1
        x[rng.integers(1, n, 2), 1], x[:, 3], x[5, 3] = [np.nan, -np.nan], -np.inf, np.nan
    else:
        x[:, 3] = jnp.iinfo(dtype).min
    return x


TYPES = [np.float32, np.int32, np.float64, np.uint8, np.int64, jnp.bfloat16, np.uint32, np.float16]


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.sampled(8)
def test_top_k(dtype, x64):
    x = with_ties(dtype, 3101)
    for largest, axis in [(True, 0), (False, 1)]:
        wide = x.astype(float) * (-1 if largest else 1)
        want = np.argsort(np.where(np.isnan(wide) & largest, -1e9, wide), 0, stable=True)[:3]
        search = jax.jit(partial(top_k, k=3, axis=axis, largest=largest))
        values, indices = (np.moveaxis(y, axis, 0) for y in search(np.moveaxis(x, 0, axis)))
        np.testing.assert_array_equal(indices, want)
        assert values.tobytes() == np.take_along_axis(x, want, 0).tobytes()


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.sampled(8)
def test_arg_best(dtype, x64):
    x = with_ties(dtype, 1201)
    first = jax.jit(partial(arg_best, axis=0, largest=True))(x)
    np.testing.assert_array_equal(first, np.fmax(x.astype(float), -np.inf).argmax(0))
    last = jax.jit(jax.vmap(partial(arg_best, axis=-1, largest=False, last=True)))(x.T)
    np.testing.assert_array_equal(last, 1200 - np.fmin(x[::-1].astype(float), np.inf).argmin(0))
