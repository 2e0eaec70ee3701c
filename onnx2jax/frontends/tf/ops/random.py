"""Random numbers. Stateless ones equal TensorFlow's, and the others match in distribution."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from onnx2jax.errors import warn
from onnx2jax.frontends.shared.dtypes import FLOAT32, INT64, UINT64
from onnx2jax.frontends.tf.registry import op
from onnx2jax.graph.rule import Rule
from onnx2jax.graph.static import Tensor, ints, scalar, to_device
from onnx2jax.jax_support.faults import require
from onnx2jax.numerics import philox
from onnx2jax.numerics.philox import Stream
from onnx2jax.runtime.context import Context

PHILOX, AUTOMATIC = 1, 3

Sampler = Callable[[Any, tuple[int, ...], np.dtype], Array]
"""From a JAX key or a `Stream`, a shape and a type to the numbers."""

stateless = partial(op, static=["shape", "count"], checks=["alg", "low", "high"])


def _node_key(ctx: Context, seed: int, seed2: int) -> Array:
    """A stateful node's random key. Two zeros are TensorFlow's way to say that it has no seed."""
    if (seed or seed2) and ctx.ambient.rng is None:
        _warn_about_seed(ctx, ", and the same ones in every call. Pass rng= to choose them")
    return ctx.key(seed << 64 ^ seed2 if seed or seed2 else None)


def _warn_about_seed(ctx: Context, more: str) -> None:
    warn(f"from its seed, node '{ctx.node.name}' draws other numbers than TensorFlow{more}")


def _reseed(ctx: Context, seed: Array) -> Array:
    """A seed from the model's state, mixed with `rng=`. Equal seeds still give equal numbers."""
    if ctx.ambient.rng is None:
        advice = "until `step` advances its seed. Pass rng= to choose them"
        warn(f"node '{ctx.node.name}' draws the same numbers in every call {advice}")
        return seed
    return seed ^ jax.random.bits(ctx.ambient.rng, seed.shape, np.uint32).astype(seed.dtype)


RESEED = Rule(_reseed)


def _stream(key: Array, counter: Array, alg: Tensor) -> Stream:
    require((alg == PHILOX) | (alg == AUTOMATIC), "its algorithm is {}, and not Philox", alg)
    return Stream(key, counter)


def _bounds(low: Tensor, high: Tensor) -> tuple[Array, Array]:
    require(low < high, "there is no integer from {} to below {}", low, high)
    return to_device(low), to_device(high)


def _truncated_normal(key: Array, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    return jax.random.truncated_normal(key, -2, 2, shape, dtype)


def _normal(key: Array, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """Normal numbers drawn in at least 32 bits, since fewer would not reach the tails."""
    return jax.random.normal(key, shape, jnp.promote_types(dtype, np.float32)).astype(dtype)


def _stateful(sample: Sampler) -> Callable[..., Array]:
    def rule(
        ctx: Context, shape: Tensor, *, dtype: np.dtype, seed: int = 0, seed2: int = 0
    ) -> Array:
        return sample(_node_key(ctx, seed, seed2), ints(shape), dtype)

    return rule


def _seeded(sample: Sampler, default: np.dtype = FLOAT32) -> Callable[..., Array]:
    def rule(shape: Tensor, seed: Array, *, dtype: np.dtype = default) -> Array:
        return sample(Stream.seeded(seed), ints(shape), dtype)

    return rule


def _counted(sample: Sampler, default: np.dtype = FLOAT32) -> Callable[..., Array]:
    def rule(
        shape: Tensor, key: Array, counter: Array, alg: Tensor, *, dtype: np.dtype = default
    ) -> Array:
        return sample(_stream(key, counter, alg), ints(shape), dtype)

    return rule


op("RandomUniform", static=["shape"])(_stateful(jax.random.uniform))
op("RandomStandardNormal", static=["shape"])(_stateful(_normal))
op("TruncatedNormal", static=["shape"])(_stateful(_truncated_normal))
stateless("StatelessRandomUniform")(_seeded(philox.uniform))
stateless("StatelessRandomNormal")(_seeded(philox.normal))
stateless("StatelessTruncatedNormal")(_seeded(philox.truncated_normal))
stateless("StatelessRandomUniformFullInt")(_seeded(philox.bits, UINT64))
stateless("StatelessRandomUniformV2")(_counted(philox.uniform))
stateless("StatelessRandomNormalV2")(_counted(philox.normal))
stateless("StatelessTruncatedNormalV2")(_counted(philox.truncated_normal))
stateless("StatelessRandomUniformFullIntV2")(_counted(philox.bits, UINT64))
stateless("StatelessRandomGetKeyCounter")(lambda seed: tuple(Stream.seeded(seed)))
op("StatelessRandomGetAlg", folds=True)(lambda: np.int32(PHILOX))


@op("RandomUniformInt", static=["shape"], checks=["low", "high"])
def uniform_int(
    ctx: Context, shape: Tensor, low: Tensor, high: Tensor, *, seed: int = 0, seed2: int = 0
) -> Array:
    key = _node_key(ctx, seed, seed2)
    return jax.random.randint(key, ints(shape), *_bounds(low, high), low.dtype)


@stateless("StatelessRandomUniformInt")
def seeded_uniform_int(shape: Tensor, seed: Array, low: Tensor, high: Tensor) -> Array:
    return philox.integers(Stream.seeded(seed), ints(shape), *_bounds(low, high))


@stateless("StatelessRandomUniformIntV2")
def counted_uniform_int(
    shape: Tensor, key: Array, counter: Array, alg: Tensor, low: Tensor, high: Tensor
) -> Array:
    return philox.integers(_stream(key, counter, alg), ints(shape), *_bounds(low, high))


def _categories(key: Array, logits: Array, count: Tensor, dtype: np.dtype) -> Array:
    wide = logits.astype(jnp.promote_types(logits.dtype, np.float32))
    shape = logits.shape[0], scalar(count)
    return jax.random.categorical(key, wide[:, None], shape=shape).astype(dtype)


@op("Multinomial", static=["count"])
def multinomial(
    ctx: Context,
    logits: Array,
    count: Tensor,
    *,
    seed: int = 0,
    seed2: int = 0,
    output_dtype: np.dtype = INT64,
) -> Array:
    return _categories(_node_key(ctx, seed, seed2), logits, count, output_dtype)


@stateless("StatelessMultinomial")
def seeded_multinomial(
    ctx: Context, logits: Array, count: Tensor, seed: Array, *, output_dtype: np.dtype = INT64
) -> Array:
    """Draws that match TensorFlow's only in distribution. Its own differ between its devices."""
    _warn_about_seed(ctx, ", with the same distribution")
    key = jax.random.wrap_key_data(Stream.seeded(seed).key.view(np.uint32), impl="threefry2x32")
    return _categories(key, logits, count, output_dtype)


@op("RandomShuffle")
def shuffle(ctx: Context, x: Array, *, seed: int = 0, seed2: int = 0) -> Array:
    return jax.random.permutation(_node_key(ctx, seed, seed2), x) if x.ndim else x


@stateless("StatelessShuffle")
def counted_shuffle(x: Array, key: Array, counter: Array, alg: Tensor) -> Array:
    stream = _stream(key, counter, alg)
    return x[philox.permutation(stream, x.shape[0])] if x.ndim and x.size != 0 else x
