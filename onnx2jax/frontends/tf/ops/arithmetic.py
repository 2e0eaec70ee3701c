"""Arithmetic, comparisons, logic and casts: the elementwise operators that sizes are made with."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnx2jax.frontends.shared import arithmetic as shared
from onnx2jax.frontends.tf.ops.lists import Unwritten
from onnx2jax.frontends.tf.ops.optionals import Optional
from onnx2jax.frontends.tf.registry import op
from onnx2jax.graph.dtypes import STRING
from onnx2jax.graph.static import Tensor, cast, namespace, to_device
from onnx2jax.numerics.indices.ranges import require_divisor

folding = functools.partial(op, folds=True, elementwise=True)

folding("Rint")(shared.unary("rint"))
folding("Invert")(shared.unary("invert"))
folding("BitwiseAnd")(shared.binary("bitwise_and"))
folding("BitwiseOr")(shared.binary("bitwise_or"))
folding("LeftShift")(lambda x, y: x << shared.shift_count(y))
op("PopulationCount", elementwise=True)(lambda x: lax.population_count(x).astype(np.uint8))
# A quotient that is rounded to a whole number depends on how it was rounded before.
folding("TruncateDiv", checks=["y"], typed=True)(shared.truncate_divide)


@folding("Mod", "TruncateMod", checks=["y"])
def truncate_mod(x: Tensor, y: Tensor) -> Tensor:
    require_divisor(y)
    return namespace(x, y).fmod(x, y)


@folding("AddN", "AccumulateNV2")
def add_n(*terms: Tensor) -> Tensor:
    """The sum of tensors, or in a gradient of lists or optionals."""
    given = [x for x in terms if x is not None and not isinstance(x, Unwritten)] or terms[:1]
    if isinstance(given[0], Optional):
        slots = itertools.zip_longest(*(x.slots for x in given))
        return Optional(tuple(add_n(*contents) for contents in slots))
    if any(isinstance(x, list) for x in given):
        return [add_n(*items) for items in zip(*given, strict=True)]
    return functools.reduce(namespace(*given).add, given)


@folding("Sign")
def sign(x: Tensor) -> Tensor:
    xp = namespace(x)
    if x.dtype.kind != "c":
        return xp.sign(x)
    x = x if xp is np else lax.stop_gradient(x)  # TensorFlow gives a complex sign no slope either.
    nonzero = xp.where(x == 0, 1, x)
    return xp.where(x == 0, 0, nonzero / xp.abs(nonzero))


@folding("SquaredDifference")
def squared_difference(x: Tensor, y: Tensor) -> Tensor:
    if x.dtype.kind != "c":
        return (x - y) ** 2
    return (x - y) * (x - y).conj() if namespace(x, y) is np else _squared_modulus(x - y)


@jax.custom_jvp
def _squared_modulus(z: Array) -> Array:
    return z * z.conj()


# TensorFlow's gradient is the true one only for a real incoming gradient.
_squared_modulus.defjvps(lambda dz, _, z: 2 * z.conj() * dz)


@folding("ClipByValue")
def clip_by_value(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    below = shared.minimum(x, high)
    return shared.maximum(np.asarray(below) if namespace(x, high) is np else below, low)


@folding("Equal")
def equal(x: Tensor, y: Tensor, *, incompatible_shape_error: bool = True) -> Tensor:
    sizes = zip(x.shape[::-1], y.shape[::-1], strict=False)
    if not incompatible_shape_error and not all(m == n or 1 in (m, n) for m, n in sizes):
        return np.False_
    return shared.are_equal(x, y)


@folding("NotEqual")
def not_equal(x: Tensor, y: Tensor, *, incompatible_shape_error: bool = True) -> Tensor:
    return ~equal(x, y, incompatible_shape_error=incompatible_shape_error)


@op("ApproximateEqual", elementwise=True)
def approximate_equal(x: Array, y: Array, *, tolerance: float = 1e-5) -> Array:
    return jnp.abs(x - y) < tolerance


@folding("Cast", casts_to=lambda attributes: attributes["DstT"])
def cast_(x: Tensor, *, DstT: np.dtype, Truncate: bool = False) -> Tensor:
    if STRING in (x.dtype, DstT) and x.dtype != DstT:
        raise ValueError("TensorFlow does not cast between strings and numbers")
    if x.dtype.kind == "c" and DstT.kind != "c":
        x = x.real
    if Truncate and all(jnp.issubdtype(t, jnp.floating) for t in (x.dtype, DstT)):
        x = _without_low_bits(to_device(x), jnp.finfo(DstT).nmant)
    return cast(x, DstT)


def _without_low_bits(x: Array, kept: int) -> Array:
    dropped = max(jnp.finfo(x.dtype).nmant - kept, 0)
    fixed = lax.stop_gradient(x)
    cut = (fixed.view(f"u{x.dtype.itemsize}") >> dropped << dropped).view(x.dtype)
    return x - jnp.where(jnp.isfinite(x), fixed - cut, 0)
