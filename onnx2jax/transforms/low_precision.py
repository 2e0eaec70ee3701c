"""Rules that compute from narrower floats than a function was traced with."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from onnx2jax.jax_support.equations import bind
from onnx2jax.jax_support.kernel import dimension_numbers, kernel_p
from onnx2jax.numerics.narrow_products import (
    NARROWED_PRODUCT,
    STORED_PRODUCT,
    Platforms,
    narrow_on,
)
from onnx2jax.numerics.quantized.linear import straight_through
from onnx2jax.transforms.jaxprs import Rules

Stored = Mapping[int, Array]
"""By the `id` of a float32 array, the weight or table that it stands for, in its stored type."""


def narrowed(dtype: np.dtype, platforms: Platforms = None, stored: Stored | None = None) -> Rules:
    """The rules that cast factors to `dtype`: on those `platforms`, or by default on all.

    A right factor that is among `stored` reaches its product in its stored type.
    """

    def dot(eqn: JaxprEqn, a: Array, b: Array) -> Any:
        is_kernel = eqn.primitive is kernel_p
        how = {"dimension_numbers": dimension_numbers(eqn)} if is_kernel else eqn.params
        if stored and id(b) in stored and _is_by_matrix(a, b, how["dimension_numbers"]):
            y = STORED_PRODUCT(a, stored[id(b)], dtype=dtype, platforms=platforms, **how)
        elif _is_wider(a, dtype) and _is_wider(b, dtype):
            y = NARROWED_PRODUCT(a, b, dtype=dtype, platforms=platforms, **how)
        else:
            return bind(eqn, a, b)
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

        return narrow_on(platforms, narrow, wide, *args)

    return {lax.dot_general_p: dot, kernel_p: kernel}


def moving_first(stored: Stored) -> Rules:
    """The rules that gather from a table among `stored`, or transpose it, before they widen it.

    XLA would lift the widening of the whole table out of a loop.
    """

    def move(eqn: JaxprEqn, table: Array, *indices: Array) -> Array:
        wide = bind(eqn, table, *indices)
        if id(table) not in stored:
            return wide
        return straight_through(bind(eqn, stored[id(table)], *indices).astype(wide.dtype), wide)

    return {lax.gather_p: move, lax.transpose_p: move}


def _is_wider(x: Array, dtype: np.dtype) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize > dtype.itemsize


def _is_by_matrix(a: Array, b: Array, numbers: Any) -> bool:
    (summed, _), (batch, _) = numbers
    return a.dtype == b.dtype and b.ndim == 2 and tuple(summed) == (a.ndim - 1,) and not batch
