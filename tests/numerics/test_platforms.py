"""A platform plugs its own forms into a kernel, and no other platform sees them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from onnx2jax.jax_support.kernel import Kernel

# The forms differ on purpose, so that a lowering shows which one was taken.
WAVE = Kernel("wave", jnp.sin)
WAVE.register("cuda", jnp.tanh, transformable=jnp.exp)


def operations(function, platform):
    traced = jax.jit(function).trace(np.ones(3, np.float32))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    return [name for name in ("sine", "tanh", "exponential") if f"stablehlo.{name} " in text]


@pytest.mark.parametrize(
    ("platform", "lowered", "transformed"),
    [("cuda", "tanh", "exponential"), ("cpu", "sine", "sine"), ("tpu", "sine", "sine")],
)
def test_each_platform_gets_its_own_forms(platform, lowered, transformed):
    assert operations(WAVE, platform) == [lowered]
    assert operations(jax.vmap(WAVE), platform) == [transformed]
    assert operations(WAVE.inlined, platform) == [transformed]
