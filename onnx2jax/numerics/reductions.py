"""Reductions along axes that need more care than `jax.numpy` takes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import max_dim

from onnx2jax.jax_support.kernel import Kernel
from onnx2jax.numerics.elementwise import widened

_NEUTRAL: dict[Callable[..., Array], float] = {
    lax.cumsum: 0,
    lax.cumprod: 1,
    lax.cumlogsumexp: -math.inf,
}
RUNNING = Kernel("running", lambda x, total, **how: total(x, **how))


def running(
    total: Callable[..., Array], x: Array, axis: int, exclusive: bool = False, reverse: bool = False
) -> Array:
    """One of `lax`'s running totals. An `exclusive` one leaves each entry out of its own total."""
    # As a kernel, many sums or products side by side can advance together.
    is_fixed = all(isinstance(n, int) for n in x.shape[axis:])
    if is_fixed and math.prod(x.shape[axis + 1 :]) >= 16 and total is not lax.cumlogsumexp:
        (y,) = RUNNING(widened(x), total=total, axis=axis, reverse=reverse)
    else:
        y = total(widened(x), axis, reverse)
    y = y.astype(x.dtype)
    if not exclusive or x.size == 0:
        return y
    shift = (-1, 1, 0) if reverse else (1, -1, 0)
    widths = [shift if a == axis else (0, 0, 0) for a in range(x.ndim)]
    return lax.pad(y, jnp.asarray(_NEUTRAL[total], x.dtype), widths)


def extreme(x: Any, axes: Sequence[int], largest: bool, keepdims: bool = False) -> Any:
    """The maximum or minimum, on the host or the device. With no entries, the opposite limit."""
    initial = None
    if x.size == 0:
        limits: Any = (False, True) if x.dtype == bool else (-np.inf, np.inf)
        if jnp.issubdtype(x.dtype, jnp.integer):
            limits = jnp.iinfo(x.dtype).min, jnp.iinfo(x.dtype).max
        initial = np.array(limits, x.dtype)[0 if largest else 1]
    return (x.max if largest else x.min)(axes, keepdims=keepdims, initial=initial)


def mean(x: Array, axes: Sequence[int], keepdims: bool = False) -> Array:
    """The mean in the type of `x`. A mean of integers is rounded toward zero."""
    if not jnp.issubdtype(x.dtype, jnp.integer):
        return widened(x).mean(axes, keepdims=keepdims).astype(x.dtype)
    sums, count = x.sum(axes, keepdims=keepdims), math.prod(x.shape[axis] for axis in axes)
    return lax.div(sums, jnp.asarray(max_dim(count, 1), sums.dtype)).astype(x.dtype)


def softmax(x: Array, axis: int = -1) -> Array:
    """A softmax with no custom derivative, so that it can be replayed on a block of rows."""
    weights = jnp.exp(x - lax.stop_gradient(x).max(axis, keepdims=True, initial=-jnp.inf))
    return weights * (1 / weights.sum(axis, keepdims=True))


def log_softmax(x: Array, axis: int = -1) -> Array:
    """A log-softmax that sums without the largest term, so a near-certain class keeps digits."""
    shifted = x - lax.stop_gradient(x).max(axis, keepdims=True, initial=-jnp.inf)
    ones = (shifted == 0).astype(x.dtype)
    rest = (jnp.exp(shifted) - ones).sum(axis, keepdims=True)
    return shifted - jnp.log1p(rest + (ones.sum(axis, keepdims=True) - 1))
