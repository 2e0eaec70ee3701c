"""What the rules for tensor operators share: axes, bounds, and where to compute."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from onnx2jax.core.dtypes import saturate
from onnx2jax.core.static import Tensor, ints, is_static, is_symbolic, namespace_for, to_device

Ints = np.ndarray | Sequence[int]
"""Integers that are an attribute at early opsets and a static input at later ones."""


def axes_of(axes: Ints, rank: int) -> tuple[int, ...]:
    """Axes counted from the front. One that repeats or is out of range is an error."""
    return normalize_axis_tuple(ints(axes), rank)


def element_type(x: Tensor) -> np.dtype:
    return np.dtype(np.int64) if is_symbolic(x) else x.dtype


def placed(shape: Sequence[Any], *values: Tensor) -> tuple[Any, ...]:
    """The namespace that should compute a result of `shape`, then the values, ready for it."""
    if any(isinstance(size, int) and size < 0 for size in shape):
        raise ValueError(f"the result would have the shape {tuple(shape)}, with a negative size")
    xp = namespace_for(shape, *values)
    return xp, *(map(to_device, values) if xp is jnp else values)


def as_bound(x: Tensor, upper: bool) -> Tensor:
    """Hands a limit over to JAX. One too loose for 32 bits limits nothing, and still does so."""
    if is_static(x) and not is_symbolic(x):
        x = np.where(x > 0 if upper else x < 0, saturate(np.asarray(x)), x)
    return to_device(x)
