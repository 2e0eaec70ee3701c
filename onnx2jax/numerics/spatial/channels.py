"""Moves the channels of `[N, C, *S]` arrays to the end, where convolutions want them."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array


def channels_last(x: Array) -> Array:
    return x.transpose(0, *range(2, x.ndim), 1)


def channels_first(x: Array) -> Array:
    return x.transpose(0, x.ndim - 1, *range(1, x.ndim - 1))


def with_channels_last(function: Callable[..., Any], *operands: Any) -> Any:
    """Applies an elementwise function channels-last, so that XLA cancels the moves around it."""
    rank = max(x.ndim for x in operands if x is not None)
    if rank < 3:
        return function(*operands)

    def moved(x: Any) -> Any:
        if x is None or x.ndim == 0:
            return x
        return channels_last(x.reshape(*[1] * (rank - x.ndim), *x.shape))

    return jax.tree.map(channels_first, function(*map(moved, operands)))


def with_bias(y: Array, bias: Array | None) -> Array:
    """`y` plus an entry for each channel, along its last axis. No runtime broadcasts a bias."""
    if bias is not None and bias.size != y.shape[-1]:
        raise ValueError(f"the bias has {bias.size} entries for {y.shape[-1]} channels")
    return y if bias is None else y + bias
