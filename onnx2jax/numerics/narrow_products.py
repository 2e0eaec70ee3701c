"""Matrix products whose factors have a narrower float type than their sums."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from jax import Array, lax

from onnx2jax.jax_support.kernel import Kernel
from onnx2jax.numerics.quantized.linear import with_slope_of

Platforms = tuple[str, ...] | None

MAX_WIDENED = 2**21
"""A matrix with more entries than this is widened or decoded a few columns at a time."""


def narrow_on(
    platforms: Platforms, narrow: Callable[..., Any], wide: Callable[..., Any], *args: Array
) -> Any:
    """`narrow(*args)` on those platforms, or with `None` on all. Elsewhere `wide(*args)`."""
    if platforms is None:
        return narrow(*args)
    return lax.platform_dependent(*args, **dict.fromkeys(platforms, narrow), default=wide)


def _product(
    a: Array, b: Array, *, dtype: np.dtype, platforms: Platforms, **how: Any
) -> list[Array]:
    """A matrix product with narrow factors and wide sums. Its gradient's factors are narrow too."""
    wide: Callable[..., Array] = partial(lax.dot_general, **how)

    def narrow(a: Array, b: Array) -> Array:
        factors = a.astype(dtype), b.astype(dtype)
        y = wide(*factors, preferred_element_type=np.float32)
        y = y.astype(how.get("preferred_element_type") or a.dtype)
        return with_slope_of(partial(wide, preferred_element_type=dtype), y, *factors)

    return [narrow_on(platforms, narrow, wide, a, b)]


def _with_stored(a: Array, b: Array, **how: Any) -> Array:
    return _product(a, b.astype(a.dtype), **how)[0]


NARROWED_PRODUCT = Kernel("narrowed_product", _product, is_bilinear=True)

STORED_PRODUCT = Kernel("stored_product", _with_stored, is_bilinear=True)
"""The same, of float32 rows and a stored matrix of over `MAX_WIDENED` entries."""
