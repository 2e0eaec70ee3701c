"""Random numbers. They match TensorFlow's in distribution, not in value."""

import warnings
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from onnx2jax.core.context import Context
from onnx2jax.core.dtypes import canonical
from onnx2jax.core.rule import Rule
from onnx2jax.core.static import Tensor, ints, is_symbolic, scalar, to_device
from onnx2jax.errors import printable
from onnx2jax.frontends.shared.reductions import INT64
from onnx2jax.frontends.tf.registry import op

FLOAT32, UINT64 = np.dtype(np.float32), np.dtype(np.uint64)
PHILOX = 1

Sampler = Callable[[Array, tuple[int, ...], np.dtype], Array]

stateless = partial(op, static=["shape", "count"], maybe_static=["seed", "key", "counter"])


def _node_key(ctx: Context, seed: int, seed2: int) -> Array:
    """Two zeros are TensorFlow's way to say that there is no seed."""
    if (seed or seed2) and ctx.ambient.rng is None:
        _warn_about_seed(ctx, ", and the same ones in every call. Pass rng= to choose them")
    return ctx.key(seed << 64 ^ seed2 if seed or seed2 else None)


def _warn_about_seed(ctx: Context, more: str) -> None:
    message = f"from its seed, node '{ctx.node.name}' draws other numbers than TensorFlow{more}"
    warnings.warn(printable(message), stacklevel=2)


def _reseed(ctx: Context, seed: Tensor, *, is_state: bool) -> Tensor:
    """A seed that is the model's state follows `rng=`. Equal seeds still give equal numbers."""
    if is_state and ctx.ambient.rng is not None:
        words = _words(seed)
        return words ^ jax.random.bits(ctx.ambient.rng, words.shape, words.dtype)
    advice = ", and the same ones until `step` advances it. Pass rng= to choose them"
    _warn_about_seed(ctx, advice if is_state else ", with the same distribution")
    return seed


RESEED = Rule(_reseed, maybe_static=["seed"])


def _words(x: Tensor) -> Array:
    """Integers as uint32. Those that need more bits have their upper half mixed in."""
    x = to_device(x) if is_symbolic(x) else x.ravel()
    if x.dtype.itemsize == 8:
        x = x ^ ((x >> 32) ^ (x >> 63)) * 0x9E3779B1
    return jnp.asarray(x.astype(np.uint32))


def _key_from(*seeds: Tensor) -> Array:
    key = jax.random.key(0)
    for word in jnp.concatenate(list(map(_words, seeds))):
        key = jax.random.fold_in(key, word)
    return key


def _truncated_normal(key: Array, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    return jax.random.truncated_normal(key, -2, 2, shape, dtype)


def _normal(key: Array, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """A narrow float has too few uniform values to reach the tails."""
    return jax.random.normal(key, shape, jnp.promote_types(dtype, np.float32)).astype(dtype)


def _full_range(key: Array, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    return jax.random.bits(key, shape, np.dtype(f"u{dtype.itemsize}")).view(dtype)


def _stateful(sample: Sampler) -> Callable[..., Array]:
    def rule(
        ctx: Context, shape: Tensor, *, dtype: np.dtype, seed: int = 0, seed2: int = 0
    ) -> Array:
        return sample(_node_key(ctx, seed, seed2), ints(shape), canonical(dtype))

    return rule


def _seeded(sample: Sampler, default: np.dtype = FLOAT32) -> Callable[..., Array]:
    def rule(shape: Tensor, seed: Tensor, *, dtype: np.dtype = default) -> Array:
        return sample(_key_from(seed), ints(shape), canonical(dtype))

    return rule


def _counted(sample: Sampler, default: np.dtype = FLOAT32) -> Callable[..., Array]:
    def rule(
        shape: Tensor, key: Tensor, counter: Tensor, alg: Array, *, dtype: np.dtype = default
    ) -> Array:
        return sample(_key_from(key, counter), ints(shape), canonical(dtype))

    return rule


op("RandomUniform", static=["shape"])(_stateful(jax.random.uniform))
op("RandomStandardNormal", static=["shape"])(_stateful(_normal))
op("TruncatedNormal", static=["shape"])(_stateful(_truncated_normal))
stateless("StatelessRandomUniform")(_seeded(jax.random.uniform))
stateless("StatelessRandomNormal")(_seeded(_normal))
stateless("StatelessTruncatedNormal")(_seeded(_truncated_normal))
stateless("StatelessRandomUniformFullInt")(_seeded(_full_range, UINT64))
stateless("StatelessRandomUniformV2")(_counted(jax.random.uniform))
stateless("StatelessRandomNormalV2")(_counted(_normal))
stateless("StatelessTruncatedNormalV2")(_counted(_truncated_normal))
stateless("StatelessRandomUniformFullIntV2")(_counted(_full_range, UINT64))


@op("StatelessRandomGetAlg", folds=True)
def get_algorithm() -> Tensor:
    return np.int32(PHILOX)


@stateless("StatelessRandomGetKeyCounter")
def get_key_counter(seed: Tensor) -> tuple[Array, Array]:
    words = jnp.pad(_words(seed), (0, 1)).astype(canonical(UINT64))
    return words[:1], words[1:]


@op("RandomUniformInt", static=["shape"])
def uniform_int(
    ctx: Context, shape: Tensor, low: Array, high: Array, *, seed: int = 0, seed2: int = 0
) -> Array:
    return jax.random.randint(_node_key(ctx, seed, seed2), ints(shape), low, high, low.dtype)


@stateless("StatelessRandomUniformInt")
def seeded_uniform_int(shape: Tensor, seed: Tensor, low: Array, high: Array) -> Array:
    return jax.random.randint(_key_from(seed), ints(shape), low, high, low.dtype)


@stateless("StatelessRandomUniformIntV2")
def counted_uniform_int(
    shape: Tensor, key: Tensor, counter: Tensor, alg: Array, low: Array, high: Array
) -> Array:
    return jax.random.randint(_key_from(key, counter), ints(shape), low, high, low.dtype)


def _categories(key: Array, logits: Array, count: Tensor, dtype: np.dtype) -> Array:
    wide = logits.astype(jnp.promote_types(logits.dtype, np.float32))
    shape = logits.shape[0], scalar(count)
    return jax.random.categorical(key, wide[:, None], shape=shape).astype(canonical(dtype))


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
    logits: Array, count: Tensor, seed: Tensor, *, output_dtype: np.dtype = INT64
) -> Array:
    return _categories(_key_from(seed), logits, count, output_dtype)


@op("RandomShuffle")
def shuffle(ctx: Context, x: Array, *, seed: int = 0, seed2: int = 0) -> Array:
    return jax.random.permutation(_node_key(ctx, seed, seed2), x) if x.ndim else x


@stateless("StatelessShuffle")
def counted_shuffle(x: Array, key: Tensor, counter: Tensor, alg: Array) -> Array:
    return jax.random.permutation(_key_from(key, counter), x) if x.ndim else x
