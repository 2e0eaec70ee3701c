"""Moves the channels of `[N, C, *S]` arrays to the end, where convolutions want them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def channels_last(x: Array) -> Array:
    return jnp.moveaxis(x, 1, -1)


def channels_first(x: Array) -> Array:
    return jnp.moveaxis(x, -1, 1)


def with_channels_last(function: Callable[..., Any], *operands: Any) -> Any:
    """Applies an elementwise function in that layout, so that XLA cancels the moves around it."""
    rank = max(x.ndim for x in operands if x is not None)
    if rank < 3:
        return function(*operands)

    def moved(x: Any) -> Any:
        if x is None or x.ndim == 0:
            return x
        return x.reshape(*[1] * (rank - x.ndim), *x.shape).transpose(0, *range(2, rank), 1)

    return jax.tree.map(channels_first, function(*map(moved, operands)))
