"""Support vector machines: kernels, and from pairwise contests to probabilities."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnx2jax.jax_support.shard_map import vary_together
from onnx2jax.numerics.loops import while_loop

HARMLESS_EXPONENT = 32
"""Terms up to this size may cancel in an exponent of a float32 kernel."""

MAX_SWEEPS = 100
TOLERANCE = 0.005


def radial_kernel(x: Array, vectors: np.ndarray, gamma: float) -> Array:
    """`exp(-gamma * distance**2)` between the rows of `x` and those of `vectors`."""
    centre = vectors.mean(0)
    norms = np.square(vectors - centre).sum(1)
    if abs(gamma) * norms.max() > HARMLESS_EXPONENT:
        return jnp.exp(-gamma * jnp.square(x[:, None] - vectors).sum(-1))
    products = jnp.matmul(x - centre, (vectors - centre).T, precision="highest")
    return jnp.exp(-gamma * (jnp.square(x - centre).sum(1, keepdims=True) + norms - 2 * products))


def couple(wins: Array) -> Array:
    """Class probabilities from `wins[i, j, sample]`, the chance that class i beats class j.

    The method is the second of Wu, Lin and Weng (2004). It stops where LIBSVM does, since the
    exact solution differs from what the model's authors saw in the third digit.
    """
    classes, _, batch = wins.shape
    eye = np.eye(classes, dtype=bool)[..., None]
    q = jnp.where(eye, jnp.square(wins).sum(0), -wins * wins.swapaxes(0, 1))

    def terms(q: Array, p: Array) -> tuple[Array, Array]:
        qp = (q * p).sum(1)
        return qp, (p * qp).sum(0)

    def is_unsettled(q: Array, p: Array) -> Array:
        qp, pqp = terms(q, p)
        return jnp.abs(qp - pqp).max(0) >= TOLERANCE / classes

    def sweep(q: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        def improve(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            p, qp = carry
            step = ((p * qp).sum(0) - qp[i]) / q[i, i]
            return p.at[i].add(step) / (1 + step), (qp + step * q[i]) / (1 + step)

        count, p = state
        better, _ = lax.fori_loop(0, classes, improve, vary_together((p, terms(q, p)[0])))
        return count + 1, jnp.where(is_unsettled(q, p), better, p)

    def goes_on(q: Array, state: tuple[Array, Array]) -> Array:
        return (state[0] < MAX_SWEEPS) & is_unsettled(q, state[1]).any()

    uniform = jnp.full((classes, batch), 1 / classes, wins.dtype)
    _, p = while_loop(goes_on, sweep, q, (jnp.zeros((), np.int32), uniform))
    return jnp.where(jnp.isnan(wins).any((0, 1)), jnp.nan, p).T
