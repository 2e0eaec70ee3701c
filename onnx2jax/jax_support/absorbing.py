"""A product and a quotient that are zero if a factor is, also once JAX has transposed them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad

from onnx2jax.jax_support.expansion import binary_primitive
from onnx2jax.jax_support.shard_map import vary_together


def absorbing_multiply(a: Array, b: Array) -> Array:
    """`a * b`, or 0 if either is 0. They have one type, and one rank unless one is a scalar."""
    return _multiply_p.bind(*vary_together((a, b)))


def absorbing_divide(a: Array, b: Array) -> Array:
    """`a / b`, or 0 if `a` is 0."""
    return _divide_p.bind(*vary_together((a, b)))


def _multiply(a: Array, b: Array) -> Array:
    return jnp.where((a == 0) | (b == 0), 0, a * b)


def _divide(a: Array, b: Array) -> Array:
    return jnp.where(a == 0, 0, a / b)


def _summed_to(x: Array, operand: Any) -> Array:
    """`x` summed to the shape of `operand`, which is the transpose of broadcasting."""
    shape = operand.aval.shape
    if not shape:
        return x.sum()
    return x.sum([a for a, n in enumerate(shape) if n != x.shape[a]], keepdims=True)


def _transpose(operation: Callable[..., Array], cotangent: Any, a: Any, b: Any) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [None, None]
    if ad.is_undefined_primal(a):
        return [_summed_to(operation(cotangent, b), a), None]
    return [None, _summed_to(operation(a, cotangent), b)]


_multiply_p = binary_primitive("absorbing_multiply", _multiply)
ad.primitive_transposes[_multiply_p] = partial(_transpose, absorbing_multiply)
ad.defjvp(
    _multiply_p,
    lambda da, _, b: absorbing_multiply(da, b),
    lambda db, a, _: absorbing_multiply(a, db),
)

_divide_p = binary_primitive("absorbing_divide", _divide)
ad.primitive_transposes[_divide_p] = partial(_transpose, absorbing_divide)
ad.defjvp2(
    _divide_p,
    lambda da, _, __, b: absorbing_divide(da, b),
    lambda db, y, _, b: absorbing_multiply(lax.neg(db), absorbing_divide(y, b)),
)
