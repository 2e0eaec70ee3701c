import jax
import jax.numpy as jnp
import numpy as np
import pytest

from onnx2jax.numerics import loops
from tests.helpers.onnx_models import assert_close

pytestmark = pytest.mark.usefixtures("x64")
X, RATE = np.array([0.3, -0.7]), np.float64(1e-5)


def step(rate, x):
    return x + rate * jnp.sin(3 * x[::-1]) * x


def looped(x, rate, trips):
    return loops.repeat(jnp.asarray(trips), lambda rate, _, x: step(rate, x), rate, x).sum()


def in_python(x, rate, trips):
    for _ in range(trips):
        x = step(rate, x)
    return x.sum()


def gradient_by_hand(x, rate, trips):
    """Carries the Jacobian along in a Python loop, with no help from JAX."""
    by_x, by_rate = np.eye(2), np.zeros(2)
    for _ in range(trips):
        sine, cosine = np.sin(3 * x[::-1]), np.cos(3 * x[::-1])
        own, other = 1 + rate * sine, 3 * rate * cosine * x
        jacobian = np.array([[own[0], other[0]], [other[1], own[1]]])
        by_x, by_rate, x = jacobian @ by_x, jacobian @ by_rate + sine * x, own * x
    return by_x.sum(0), by_rate.sum()


gradient = jax.jit(jax.grad(looped, (0, 1)))


@pytest.mark.parametrize("trips", [0, 1, 513, 200_000])
@pytest.mark.sampled(2)
def test_gradient_matches_a_python_loop(trips):
    assert_close(gradient(X, RATE, trips), gradient_by_hand(X, RATE, trips), 1e-8)


@pytest.mark.long
def test_gradient_with_many_levels_and_beyond_them(monkeypatch):
    monkeypatch.setattr(loops, "CHECKPOINT_BYTES", 1)
    monkeypatch.setattr(loops, "LINEAR_TRIPS", 512)
    function = jax.jit(jax.grad(lambda *args: looped(*args), (0, 1)))
    for trips in (7, 8, 65, 512, 1500):
        assert_close(function(X, 1e-3, trips), gradient_by_hand(X, 1e-3, trips), 1e-8)


@pytest.mark.parametrize(
    "transform",
    [jax.jacfwd, jax.hessian, lambda f: jax.grad(lambda *args: jax.grad(f)(*args)[0])],
    ids=["jacfwd", "hessian", "grad of grad"],
)
@pytest.mark.long
def test_other_derivatives(transform):
    assert_close(jax.jit(transform(looped))(X, 0.2, 3), transform(in_python)(X, 0.2, 3), 1e-9)


@pytest.mark.long
def test_vmap_over_trip_counts_in_both_orders():
    trips = np.array([0, 1, 200_000])
    want = np.stack([gradient(X, RATE, n)[0] for n in trips])
    assert_close(jax.jit(jax.vmap(jax.grad(looped), (None, None, 0)))(X, RATE, trips), want, 1e-9)
    total = jax.grad(lambda x: jax.vmap(looped, (None, None, 0))(x, RATE, trips).sum())
    assert_close(jax.jit(total)(X), want.sum(0), 1e-9)


@pytest.mark.long
def test_gradient_lowers_for_other_platforms():
    exported = jax.export.export(gradient, platforms=["cpu", "cuda", "tpu"])(X, RATE, 5)
    assert_close(exported.call(X, RATE, 5), gradient_by_hand(X, RATE, 5), 1e-9)
