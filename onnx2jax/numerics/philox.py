"""TensorFlow's stateless random numbers, which come from the generator Philox4x32-10.

Each entry is computed from its own flat position, so the sizes may be symbolic.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_MULTIPLIERS = np.array([0xD2511F53, 0xCD9E8D57], np.uint64)
_KEY_STEPS = np.array([0x9E3779B9, 0xBB67AE85], np.uint32)
_SEEDING_KEY = np.array([0x02461E29_3EC8F720], np.uint64)
_CANDIDATES = 16
"""Among this many normal numbers, the chance that under 4 lie within 2 of the mean is 2e-15."""


class Stream(NamedTuple):
    """A sequence of random words, in blocks of four."""

    key: Array  # uint64[1]
    counter: Array  # uint64[2], with the low half first.

    @classmethod
    def seeded(cls, seed: Array) -> "Stream":
        """The stream for two integers."""
        words = cls(jnp.asarray(_SEEDING_KEY), seed.astype(np.uint64)).block(np.uint64(0))
        key, high = _joined(*words[:2]), _joined(*words[2:])
        return cls(key[None], jnp.stack([jnp.zeros_like(high), high]))

    def block(self, number: Any) -> list[Array]:
        low = self.counter[0] + number
        (a, b), (c, d) = _halves(low), _halves(self.counter[1] + (low < number))
        first, second = _halves(self.key[0])
        for _ in range(10):
            a_low, a_high = _halves(a * _MULTIPLIERS[0])
            c_low, c_high = _halves(c * _MULTIPLIERS[1])
            a, b, c, d = c_high ^ b ^ first, c_low, a_high ^ d ^ second, a_low
            first, second = first + _KEY_STEPS[0], second + _KEY_STEPS[1]
        return [a, b, c, d]

    def words(self, index: Array, count: int) -> list[Array]:
        """The `index`-th run of `count` words, for a count of 1, 2 or 4."""
        block, run = self.block(index // (4 // count)), (index % (4 // count)).astype(np.int32)
        return [lax.select_n(run, *block[place::count]) for place in range(count)]


def bits(stream: Stream, shape: Sequence[Any], dtype: np.dtype) -> Array:
    """Integers of 32 or 64 bits, from their whole range."""
    words = stream.words(_positions(shape), dtype.itemsize // 4)
    return lax.bitcast_convert_type(_joined(*words) if len(words) > 1 else words[0], dtype)


def integers(stream: Stream, shape: Sequence[Any], low: Array, high: Array) -> Array:
    unsigned = np.dtype(f"u{low.dtype.itemsize}")
    offsets = bits(stream, shape, unsigned) % (high - low).astype(unsigned)
    return low + offsets.astype(low.dtype)


def uniform(stream: Stream, shape: Sequence[Any], dtype: np.dtype) -> Array:
    return _fraction(stream.words(_positions(shape), 2 if dtype == np.float64 else 1), dtype)


def normal(stream: Stream, shape: Sequence[Any], dtype: np.dtype) -> Array:
    return _normal_at(stream, _positions(shape), dtype).astype(dtype)


def truncated_normal(stream: Stream, shape: Sequence[Any], dtype: np.dtype) -> Array:
    """Normal numbers within 2 of the mean. Each group takes the first such of its own stretch."""
    group, stretch = (2, 256) if dtype == np.float64 else (4, 1024)
    index = _positions(shape)[..., None]
    places = index // group * stretch + np.arange(_CANDIDATES, dtype=np.uint64)
    candidates = _normal_at(stream, places, dtype)
    is_kept = jnp.abs(candidates) < 2
    is_chosen = is_kept & (jnp.cumsum(is_kept, -1, np.uint64) == index % group + 1)
    return jnp.where(is_chosen, candidates, 0).sum(-1).astype(dtype)


def permutation(stream: Stream, size: Any) -> Array:
    """The order in which Fisher and Yates's shuffle leaves `size` entries."""

    def swap(order: Array, pair: tuple[Array, Array]) -> tuple[Array, None]:
        i, j = pair
        return order.at[i].set(order[j]).at[j].set(order[i]), None

    steps = jnp.arange(size, dtype=np.int64)
    others = steps + bits(stream, [size], np.dtype(np.uint32)) % (size - steps)
    return lax.scan(swap, steps, (steps, others))[0]


def _positions(shape: Sequence[Any]) -> Array:
    index = jnp.zeros(shape, np.uint64)
    for axis, size in enumerate(shape):
        index = index * jnp.asarray(size, np.uint64) + lax.broadcasted_iota(np.uint64, shape, axis)
    return index


def _normal_at(stream: Stream, index: Array, dtype: np.dtype) -> Array:
    """The normal number at each index, by Box and Muller's transform of a pair of fractions."""
    wide, count = (np.float64, 2) if dtype == np.float64 else (np.float32, 1)
    words = stream.words(index // 2, 2 * count)
    radius = jnp.sqrt(-2 * jnp.log(jnp.maximum(_fraction(words[:count], wide), 1e-7)))
    angle = 2 * math.pi * _fraction(words[count:], wide)
    return radius * jnp.where(index % 2 == 0, jnp.sin(angle), jnp.cos(angle))


def _fraction(words: Sequence[Array], dtype: Any) -> Array:
    """A number in [0, 1) whose digits are the lowest bits of the words, the highest word first."""
    digits = jnp.finfo(dtype).nmant
    whole = _joined(*words[::-1]) if len(words) > 1 else words[0]
    return (whole & (2**digits - 1)).astype(dtype) * 2.0**-digits


def _halves(x: Array) -> tuple[Array, Array]:
    return x.astype(np.uint32), (x >> 32).astype(np.uint32)


def _joined(low: Array, high: Array) -> Array:
    return low.astype(np.uint64) | high.astype(np.uint64) << 32
