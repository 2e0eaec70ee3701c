"""What the rules for tensor operators share: axes, bounds, and where to compute."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import max_dim, min_dim
from numpy.lib.array_utils import normalize_axis_tuple

from onnx2jax.graph.static import Tensor, ints, is_static, namespace, namespace_for, to_device

Ints = np.ndarray | Sequence[int]
"""Integers that are an attribute at early opsets and a static input at later ones."""


def axes_of(axes: Ints, rank: int) -> tuple[int, ...]:
    """Axes counted from the front. One that repeats or is out of range is an error."""
    return normalize_axis_tuple(ints(axes), rank)


def cut(x: Tensor, axis: int, start: Any, stop: Any, step: Any = 1) -> Tensor:
    """The entries between two positions, if any. A negative step starts at the back."""
    stop, stride = max_dim(start, stop), min_dim(max_dim(step, -step), 2**31 - 1)
    if step < 0:
        x, start, stop = namespace(x).flip(cut(x, axis, start, stop), axis), 0, stop - start
    if is_static(x):
        return x[(*[slice(None)] * axis, slice(start, stop, stride))]
    return lax.slice_in_dim(x, start, stop, stride, axis)


def placed(shape: Sequence[Any], *values: Tensor) -> tuple[Any, ...]:
    """The namespace that should compute a result of `shape`, then the values, ready for it."""
    if any(isinstance(size, int) and size < 0 for size in shape):
        raise ValueError(f"the result would have the shape {tuple(shape)}, with a negative size")
    xp = namespace_for(shape, *values)
    return xp, *(map(to_device, values) if xp is jnp else values)
