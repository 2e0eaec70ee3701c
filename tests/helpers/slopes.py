"""A check of derivatives against finite differences that compiles a single program."""

import jax
import jax.numpy as jnp
import numpy as np

STEP, TOLERANCE = 1e-6, 1e-5


def assert_slopes(function, point, jit=True):
    """Compares both modes with a finite difference in a random direction. Needs x64."""
    rng = np.random.default_rng(0)
    direction = jax.tree.map(lambda x: rng.normal(size=x.shape), point)

    def floats(point):
        outputs = jax.tree.leaves(function(point))
        wide = [y for y in outputs if isinstance(y, jax.Array) and y.dtype == np.float64]
        # Masked attention scores and empty reductions are infinite wherever the inputs are.
        return [jnp.where(jnp.isinf(y), 0, y) for y in wide]

    def derivatives(point):
        values, tangents = jax.jvp(floats, [point], [direction])
        return values, tangents, jax.vjp(floats, point)[1](_weights(values))

    run = jax.jit(derivatives) if jit else derivatives
    (values, tangents, gradients), (after, *_), (before, *_) = (
        run(jax.tree.map(lambda x, d, step=step: np.asarray(x + step * d), point, direction))
        for step in (0, STEP, -STEP)
    )
    weights = _weights(values)
    slope = (_dot(after, weights) - _dot(before, weights)) / (2 * STEP)
    assert values and np.isfinite(slope)
    both_modes = [_dot(tangents, weights), _dot(gradients, direction)]
    np.testing.assert_allclose(both_modes, slope, TOLERANCE, TOLERANCE)


def _weights(values):
    rng = np.random.default_rng(1)
    return [rng.normal(size=y.shape) for y in values]


def _dot(a, b):
    return sum(map(np.vdot, jax.tree.leaves(a), jax.tree.leaves(b)))
