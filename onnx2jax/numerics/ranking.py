"""The positions of the largest or smallest entries. Among equals, the first one wins."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from onnx2jax.numerics.elementwise import widened


def top_k(x: Array, k: Any, axis: int = -1, largest: bool = True) -> tuple[Array, Array]:
    """The best `k` entries in order, and their positions. NaN counts as the largest number."""
    keys = jnp.moveaxis(widened(lax.stop_gradient(x)), axis, -1)
    if jnp.issubdtype(keys.dtype, jnp.floating):
        keys, nan = (keys, jnp.nan) if largest else (-keys, -jnp.nan)
        # XLA ranks by bits, which tell zeros and NaNs apart by their sign. `== 0` would also
        # hold for subnormal numbers.
        bits = lax.bitcast_convert_type(keys, f"int{8 * keys.dtype.itemsize}")
        keys = jnp.where(
            jnp.isnan(keys), nan, jnp.where(bits == jnp.iinfo(bits.dtype).min, 0, keys)
        )
    elif not largest:
        keys = ~keys
    indices = jnp.moveaxis(lax.top_k(keys, k)[1], -1, axis)
    return jnp.take_along_axis(x, indices, axis, mode="promise_in_bounds"), indices


def arg_best(
    x: Array, axis: int, largest: bool, *, last: bool = False, leading_nan_wins: bool = False
) -> Array:
    """The position of the best entry, or of the `last` one among equals. NaN is passed over."""
    x = widened(x)
    if jnp.issubdtype(x.dtype, jnp.floating):
        contends = lax.broadcasted_iota(jnp.int32, x.shape, axis) < int(leading_nan_wins)
        x = jnp.where(jnp.isnan(x) & ~contends, -jnp.inf if largest else jnp.inf, x)
    found = (jnp.argmax if largest else jnp.argmin)(jnp.flip(x, axis) if last else x, axis)
    return x.shape[axis] - 1 - found if last else found
