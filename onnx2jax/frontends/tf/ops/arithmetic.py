"""Arithmetic, comparisons, logic and casts: the elementwise operators that sizes are made with."""

import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnx2jax.core.dtypes import STRING, X64_ADVICE, canonical, is_integer
from onnx2jax.core.static import Tensor, cast, is_static, is_symbolic, namespace, to_device
from onnx2jax.frontends.tf.ops.lists import Unwritten
from onnx2jax.frontends.tf.ops.optionals import Optional
from onnx2jax.frontends.tf.registry import op
from onnx2jax.numerics import elementwise

folding = functools.partial(op, folds=True, elementwise=True)

# The operators that are functions of NumPy and JAX alike, with the names of those.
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
    "Mod": "fmod",
    "TruncateMod": "fmod",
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


def _unary(name: str) -> Callable[[Tensor], Tensor]:
    return lambda x: getattr(namespace(x), name)(x)


def _binary(name: str) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda x, y: getattr(namespace(x, y), name)(x, y)


for _operator, _name in UNARY.items():
    folding(_operator)(_unary(_name))
for _operator, _name in BINARY.items():
    folding(_operator)(_binary(_name))


@folding("AddN", "AccumulateNV2")
def add_n(*terms: Tensor) -> Tensor:
    """Gradients also sum lists and optionals."""
    given = [x for x in terms if x is not None and not isinstance(x, Unwritten)] or terms[:1]
    if isinstance(given[0], Optional):
        slots = itertools.zip_longest(*(x.slots for x in given))
        return Optional(tuple(add_n(*contents) for contents in slots))
    if any(isinstance(x, list) for x in given):
        return [add_n(*items) for items in zip(*given, strict=True)]
    return functools.reduce(namespace(*given).add, given)


@folding("Abs")
def abs_(x: Tensor) -> Tensor:
    return np.abs(x) if is_static(x) else elementwise.absolute(x)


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


@folding("Div", "RealDiv")
def divide(x: Tensor, y: Tensor) -> Tensor:
    return truncate_divide(x, y) if is_integer(x) else x / y


@folding("FloorDiv")
def floor_divide(x: Tensor, y: Tensor) -> Tensor:
    """Floats round their quotient first, so `1 // 0.1` is 10 and not NumPy's 9."""
    return x // y if is_integer(x) else namespace(x, y).floor(x / y)


@folding("FloorMod")
def floor_mod(x: Tensor, y: Tensor) -> Tensor:
    if is_integer(x) or namespace(x, y) is np:
        return x % y
    return _float_mod(*jnp.broadcast_arrays(x, y))


@jax.custom_jvp
def _float_mod(x: Array, y: Array) -> Array:
    return x % y


_float_mod.defjvps(lambda dx, *_: dx, lambda dy, _, x, y: -dy * floor_divide(x, y))


@folding("TruncateDiv")
def truncate_divide(x: Tensor, y: Tensor) -> Tensor:
    xp = namespace(x, y)
    if not is_integer(x):
        return xp.trunc(x / y)
    if is_symbolic(x) or is_symbolic(y):
        return np.where((x < 0) == (y < 0), x // y, -(-x // y))
    return (x - xp.fmod(x, y)) // y


@folding("Pow", maybe_static=["y"])
def power(x: Tensor, y: Tensor) -> Tensor:
    if namespace(x, y) is np:
        return np.power(x, y)
    if is_static(y) and y.shape == () and y.item() in range(-8, 9) and not is_integer(x):
        return lax.integer_pow(x, int(y.real))
    if is_static(y) or is_integer(x) or x.dtype.kind == "c":
        return x ** to_device(y)
    # Where the base has no logarithm, TensorFlow gives the exponent no gradient.
    return jnp.where(x > 0, jnp.where(x > 0, x, 1) ** y, x ** lax.stop_gradient(y))


@folding("Maximum")
def maximum(x: Tensor, y: Tensor) -> Tensor:
    if is_symbolic(x) or is_symbolic(y):
        return np.frompyfunc(jax.core.max_dim, 2, 1)(x, y)
    return np.maximum(x, y) if namespace(x, y) is np else elementwise.maximum(x, y)


@folding("Minimum")
def minimum(x: Tensor, y: Tensor) -> Tensor:
    if is_symbolic(x) or is_symbolic(y):
        return np.frompyfunc(jax.core.min_dim, 2, 1)(x, y)
    return np.minimum(x, y) if namespace(x, y) is np else elementwise.minimum(x, y)


@folding("ClipByValue")
def clip_by_value(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    below = minimum(x, high)
    return maximum(np.asarray(below) if namespace(x, high) is np else below, low)


@folding("Equal")
def equal(x: Tensor, y: Tensor, *, incompatible_shape_error: bool = True) -> Tensor:
    if not incompatible_shape_error and not _can_broadcast(x, y):
        return np.False_
    if is_symbolic(x) or is_symbolic(y):
        # On symbols `==` says False when it cannot tell. These raise, and XLA decides.
        return np.frompyfunc(lambda a, b: not (a < b or a > b), 2, 1)(x, y) == np.True_
    return x == y


@folding("NotEqual")
def not_equal(x: Tensor, y: Tensor, *, incompatible_shape_error: bool = True) -> Tensor:
    return ~equal(x, y, incompatible_shape_error=incompatible_shape_error)


def _can_broadcast(x: Tensor, y: Tensor) -> bool:
    return all(m == n or 1 in (m, n) for m, n in zip(x.shape[::-1], y.shape[::-1], strict=False))


@op("ApproximateEqual", elementwise=True)
def approximate_equal(x: Array, y: Array, *, tolerance: float = 1e-5) -> Array:
    return jnp.abs(x - y) < tolerance


@op("Select", folds=True)
def select(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """A vector of conditions chooses whole rows."""
    return select_v2(condition.reshape(condition.shape + (1,) * (x.ndim - condition.ndim)), x, y)


@folding("SelectV2")
def select_v2(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return namespace(condition, x, y).where(condition, x, y)


@folding("LeftShift")
def left_shift(x: Tensor, y: Tensor) -> Tensor:
    return x << _shift_count(y)


@folding("RightShift")
def right_shift(x: Tensor, y: Tensor) -> Tensor:
    return x >> _shift_count(y)


def _shift_count(y: Tensor) -> Tensor:
    return namespace(y).clip(y, 0, 8 * y.dtype.itemsize - 1)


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


@op("Bitcast", folds=True)
def bitcast(x: Tensor, *, type: np.dtype) -> Tensor:
    if is_static(x):
        flat = np.ascontiguousarray(x).reshape(-1).view(type)
        if type.itemsize > x.dtype.itemsize:
            return flat.reshape(x.shape[:-1])
        parts = x.dtype.itemsize // type.itemsize
        return flat.reshape(x.shape + (parts,) * (parts > 1))
    if canonical(type) != type:
        raise ValueError(f"the bits of a {type} do not fit in 32 bits; {X64_ADVICE}")
    if x.dtype.kind == "c":
        return bitcast(jnp.stack([x.real, x.imag], -1), type=type)
    if type.kind == "c":
        parts = bitcast(x, type=jnp.finfo(type).dtype)
        return lax.complex(parts[..., 0], parts[..., 1])
    return lax.bitcast_convert_type(x, type)
