"""The positions of the largest or smallest entries. Among equals, the first one wins."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from numpy.lib.array_utils import normalize_axis_index

from onnx2jax.jax_support.kernel import Kernel
from onnx2jax.numerics.elementwise import widened


def top_k(x: Array, k: Any, axis: int = -1, largest: bool = True) -> tuple[Array, Array]:
    """The best `k` entries in order, and their positions. NaN counts as the largest number."""
    indices = _positions(TOP_K, x, k, axis, _Key(largest, skips_nan=False))
    return jnp.take_along_axis(x, indices, axis, mode="promise_in_bounds"), indices


def arg_best(
    x: Array, axis: int, largest: bool, *, last: bool = False, leading_nan_wins: bool = False
) -> Array:
    """The position of the best entry, or of the `last` one among equals. NaN is passed over."""
    key = _Key(largest, skips_nan=True)
    found = _positions(ARGMAX, jnp.flip(x, axis) if last else x, 1, axis, key).squeeze(axis)
    found = x.shape[axis] - 1 - found if last else found
    if last and jnp.issubdtype(x.dtype, jnp.floating):  # NaN ties with the worst number.
        is_tie = (jnp.isnan(x) | (x == (-jnp.inf if largest else jnp.inf))).all(axis)
        last_number = arg_best(jnp.isnan(x).astype(jnp.int8), axis, largest=False, last=True)
        found = jnp.where(is_tie, last_number, found)
    if leading_nan_wins:
        found = jnp.where(jnp.isnan(lax.index_in_dim(x, 0, axis, keepdims=False)), 0, found)
    return found


@dataclass(frozen=True)
class _Key:
    """Maps entries to keys, of which the best entry's is the largest in value and in its bits."""

    largest: bool
    skips_nan: bool

    def __call__(self, x: Array) -> Array:
        if not jnp.issubdtype(x.dtype, jnp.floating):
            keys = x if self.largest else ~x
            return keys.astype(jnp.float32) if keys.dtype.itemsize < 4 else keys
        keys, nan = (widened(x), jnp.nan) if self.largest else (-widened(x), -jnp.nan)
        # Zeros and NaNs lose their sign. `== 0` would also hold for subnormal numbers.
        bits = lax.bitcast_convert_type(keys, f"int{8 * keys.dtype.itemsize}")
        keys = jnp.where(bits == jnp.iinfo(bits.dtype).min, 0, keys)
        return jnp.where(jnp.isnan(x), -jnp.inf if self.skips_nan else nan, keys)


def _positions(kernel: Kernel, x: Array, k: Any, axis: int, key: _Key) -> Array:
    axis = normalize_axis_index(axis, x.ndim)
    # Along a bounded axis, only JAX's own primitives are kept from seeing the padding.
    is_fixed = not any(map(jax.export.is_symbolic_dim, (k, x.shape[axis])))
    x = lax.stop_gradient(x)
    if is_fixed and 0 < k <= x.shape[axis] and x.size != 0:
        return kernel(x, k=k, axis=axis, key=key)[0]
    return kernel.plain(x, k, axis, key)


def _top_k(x: Array, k: Any, axis: int, key: Callable[[Array], Array]) -> Array:
    return jnp.moveaxis(lax.top_k(jnp.moveaxis(key(x), axis, -1), k)[1], -1, axis)


def _argmax(x: Array, k: int, axis: int, key: Callable[[Array], Array]) -> Array:
    return jnp.expand_dims(lax.argmax(key(x), axis, jnp.int32), axis)


TOP_K, ARGMAX = Kernel("top_k", _top_k), Kernel("argmax", _argmax)
