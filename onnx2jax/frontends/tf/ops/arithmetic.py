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

folding = functools.partial(op, folds=True, elementwise=True)
dividing = functools.partial(folding, checks=["y"])

# For each of these operators, the name of its function in both NumPy and JAX.
UNARY = {
    "Neg": "negative",
    "Square": "square",
    "Sqrt": "sqrt",
    "Ceil": "ceil",
    "Floor": "floor",
    "Rint": "rint",
    "Round": "round",
    "LogicalNot": "logical_not",
    "Invert": "invert",
}
BINARY = {
    "Add": "add",
    "AddV2": "add",
    "Sub": "subtract",
    "Mul": "multiply",
    "Greater": "greater",
    "GreaterEqual": "greater_equal",
    "Less": "less",
    "LessEqual": "less_equal",
    "LogicalAnd": "logical_and",
    "LogicalOr": "logical_or",
    "BitwiseAnd": "bitwise_and",
    "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor",
}


for _operator, _name in UNARY.items():
    folding(_operator)(shared.unary(_name))
for _operator, _name in BINARY.items():
    folding(_operator)(shared.binary(_name))

folding("Abs")(shared.abs_)
dividing("Div", "RealDiv")(shared.divide)
dividing("FloorDiv")(shared.floor_divide)
dividing("FloorMod")(shared.floor_mod)
dividing("TruncateDiv")(shared.truncate_divide)
dividing("Mod", "TruncateMod")(shared.truncate_mod)
folding("Pow", maybe_static=["y"])(shared.power)
folding("Maximum")(shared.maximum)
folding("Minimum")(shared.minimum)
op("Select", folds=True)(shared.select)
folding("SelectV2")(shared.select_v2)
folding("RightShift")(shared.right_shift)
op("Bitcast", folds=True)(shared.bitcast)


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
    if not incompatible_shape_error and not _can_broadcast(x, y):
        return np.False_
    return shared.are_equal(x, y)


@folding("NotEqual")
def not_equal(x: Tensor, y: Tensor, *, incompatible_shape_error: bool = True) -> Tensor:
    return ~equal(x, y, incompatible_shape_error=incompatible_shape_error)


def _can_broadcast(x: Tensor, y: Tensor) -> bool:
    return all(m == n or 1 in (m, n) for m, n in zip(x.shape[::-1], y.shape[::-1], strict=False))


@op("ApproximateEqual", elementwise=True)
def approximate_equal(x: Array, y: Array, *, tolerance: float = 1e-5) -> Array:
    return jnp.abs(x - y) < tolerance


@folding("LeftShift")
def left_shift(x: Tensor, y: Tensor) -> Tensor:
    return x << shared.shift_count(y)


@op("PopulationCount", elementwise=True)
def population_count(x: Array) -> Array:
    return lax.population_count(x).astype(np.uint8)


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
