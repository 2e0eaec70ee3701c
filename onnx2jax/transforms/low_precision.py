"""Rules that compute products and convolutions from factors in a narrower float type."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from onnx2jax.jax_support.equations import bind
from onnx2jax.jax_support.kernel import Kernel, dimension_numbers, kernel_p
from onnx2jax.numerics.quantized.linear import with_slope_of
from onnx2jax.transforms.jaxprs import Rules

Platforms = tuple[str, ...] | None


def narrowed(dtype: np.dtype, platforms: Platforms = None) -> Rules:
    """The rules that cast factors to `dtype`: on those `platforms`, or by default on all."""

    def dot(eqn: JaxprEqn, a: Array, b: Array) -> Any:
        if not (_is_wider(a, dtype) and _is_wider(b, dtype)):
            return bind(eqn, a, b)
        is_kernel = eqn.primitive is kernel_p
        how = {"dimension_numbers": dimension_numbers(eqn)} if is_kernel else eqn.params
        y = _PRODUCT(a, b, dtype=dtype, platforms=platforms, **how)
        return y if is_kernel else y[0]

    def kernel(eqn: JaxprEqn, *args: Array) -> list[Array]:
        if dimension_numbers(eqn):
            return dot(eqn, *args)
        kernel, wide = eqn.params["call"].kernel, partial(bind, eqn)
        if not ((kernel.is_bilinear or kernel.is_packed) and _is_wider(args[0], dtype)):
            return wide(*args)

        def narrow(x: Array, *rest: Array) -> list[Array]:
            others = rest if kernel.is_packed else [w.astype(dtype) for w in rest]
            return [y.astype(x.dtype) for y in wide(x.astype(dtype), *others)]

        return _choose(platforms, narrow, wide, *args)

    return {lax.dot_general_p: dot, kernel_p: kernel}


def _is_wider(x: Array, dtype: np.dtype) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize > dtype.itemsize


def _choose(
    platforms: Platforms, narrow: Callable[..., Any], wide: Callable[..., Any], *args: Array
) -> Any:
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

    return [_choose(platforms, narrow, wide, a, b)]


_PRODUCT = Kernel("narrowed_product", _product, is_bilinear=True)
