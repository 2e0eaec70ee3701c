"""The ranges of integers: the types that hold them, and faults for values out of range."""

from itertools import pairwise
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.errors import InconclusiveDimensionOperation

from onnx2jax.jax_support.faults import require

Integers = Array | np.ndarray
"""A NumPy array is checked while tracing, and costs nothing at run time if it is in range."""

_INT32 = np.iinfo(np.int32)


def is_ordered(*sizes: Any) -> bool:
    """Whether each size is certain to be at most the next, whatever its symbols stand for."""
    try:
        return all(a <= b for a, b in pairwise(sizes))
    except InconclusiveDimensionOperation:
        return False


def index_type(largest: Any) -> np.dtype:
    """int32 if it is certain to hold the numbers up to `largest`, and else int64."""
    return np.dtype(np.int32 if is_ordered(largest, _INT32.max) else np.int64)


def counting(size: Any) -> Array:
    """The positions along an axis of that size, in their `index_type`."""
    return jnp.arange(size, dtype=index_type(size))


def narrowest(x: Any) -> Any:
    """Known int64 values as int32, if all of them fit. Anything else is unchanged."""
    if not isinstance(x, np.ndarray | np.generic) or x.dtype != np.int64:
        return x
    return x.astype(np.int32) if np.all(x.astype(np.int32) == x) else x


def signed(x: Integers, largest: Any) -> Any:
    """The integers in a signed type that also holds `largest`."""
    if x.dtype == np.uint64:
        x = x.clip(max=np.uint64(np.iinfo(np.int64).max)).astype(np.int64)
    return x.astype(np.promote_types(x.dtype, index_type(largest)))


def require_between(x: Integers, low: Any, high: Any, message: str, *sizes: Any) -> None:
    """Reports a fault unless `low <= x <= high`. The message gets a culprit, then the `sizes`."""
    if x.size == 0:
        return
    if not isinstance(x, Array) and is_ordered(low, int(x.min()), int(x.max()), high):
        return
    x = jnp.asarray(signed(x, high))
    limits = jnp.iinfo(x.dtype)
    least, most = x.min(initial=limits.max), x.max(initial=limits.min)
    low, high, *shown = (jnp.asarray(n, x.dtype) for n in (low, high, *sizes))
    require((least >= low) & (most <= high), message, jnp.where(most > high, most, least), *shown)


def require_lengths(lengths: Integers, steps: Any) -> None:
    """Reports a fault unless each length is between 0 and `steps`."""
    require_between(lengths, 0, steps, "the length {} is not between 0 and {}", steps)


def require_divisor(x: Any) -> None:
    """Reports a fault if `x` is of integers, and one of them is zero."""
    if x.dtype.kind in "iu":
        require(x != 0, "it divides an integer by zero")
