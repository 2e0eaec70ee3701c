"""Work on weights alone is done once, shared between shapes, and changes no result."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from onnx2jax.core.hoisting import FixedWeights, Hoisted
from onnx2jax.numerics.platforms import is_plain_call

W = np.arange(6, dtype=np.float32).reshape(2, 3)


def dense(weights, x):
    return x @ (jnp.exp(weights["w"]).T * np.float32([1, 2])) + weights["b"].reshape(1, 2)


def fixed(scale=1.0):
    return FixedWeights({"w": jnp.asarray(W * scale), "b": jnp.ones(2)})


def test_one_derived_value_serves_every_shape_and_transformation():
    weights, stages = fixed(), [Hoisted(dense), Hoisted(dense)]
    for rows, stage in enumerate(stages, 1):
        x = np.ones((rows, 3), np.float32)
        want = dense(weights, x)
        np.testing.assert_allclose(stage(weights, x), want, 1e-6)
        np.testing.assert_allclose(jax.jit(lambda x, f=stage: f(weights, x))(x), want, 1e-6)
    slope = jax.grad(lambda x: stages[1](weights, x).sum())(x)
    np.testing.assert_allclose(slope, jax.grad(lambda x: dense(weights, x).sum())(x), 1e-6)
    (derived,) = weights.derived.values()
    np.testing.assert_allclose(derived, np.exp(W).T * [1, 2], 1e-6)


def test_other_weights_and_other_constants_are_not_confused():
    x, weights = np.ones((1, 3), np.float32), fixed()
    stage = Hoisted(dense)
    for own in (weights, fixed(0.5)):
        np.testing.assert_allclose(stage(own, x), dense(own, x), 1e-6)
    stages = {k: Hoisted(lambda w, x, k=k: x + w["w"] * np.full(3, k, np.float32)) for k in (2, 3)}
    for k, stage in stages.items():
        np.testing.assert_array_equal(stage(weights, x), x + W * k)


def test_a_value_that_dwarfs_its_weight_is_not_kept():
    weights, stage = fixed(), Hoisted(lambda w, x: x * jnp.tile(-w["b"], 500))
    np.testing.assert_array_equal(stage(weights, np.float32(2)), np.full(1000, -2))
    assert [x.size for x in weights.derived.values()] == [2]


def test_derived_values_go_with_their_last_stage():
    weights, stage = fixed(), Hoisted(dense)
    stage(weights, np.ones((1, 3), np.float32))
    derived = weakref.ref(*weights.derived.values())
    del stage
    gc.collect()
    assert derived() is None


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap, jax.jacfwd])
def test_only_a_call_on_concrete_values_is_plain(transform):
    seen = []

    def stage(weights, x):
        seen.append((is_plain_call(), jax.default_matmul_precision.value))
        return x * weights["b"].sum()

    weights, hoisted, x = fixed(), Hoisted(stage), jnp.ones(1)
    hoisted(weights, x)
    hoisted(weights, x)
    transform(lambda x: hoisted(weights, x))(x)
    with jax.default_matmul_precision("highest"):
        hoisted(weights, x)
    assert seen == [(True, None), (False, None), (True, "highest")]
