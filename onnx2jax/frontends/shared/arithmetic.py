"""Elementwise operators, also on static values and symbolic sizes."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnx2jax.frontends.shared.registry import both
from onnx2jax.graph.dtypes import is_integer
from onnx2jax.graph.static import Tensor, is_static, is_symbolic, namespace, to_device
from onnx2jax.jax_support.faults import require
from onnx2jax.numerics import elementwise
from onnx2jax.numerics.indices.ranges import require_divisor

folding = functools.partial(both, folds=True, elementwise=True)


def unary(name: str) -> Callable[[Tensor], Tensor]:
    """The function that NumPy and JAX both have under `name`."""
    return lambda x: getattr(namespace(x), name)(x)


@functools.cache
def binary(name: str) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda x, y: getattr(namespace(x, y), name)(x, y)


folding("Neg", "NEG", kind="negate")(unary("negative"))
folding("Square", "SQUARE", kind="power")(unary("square"))
folding("Sqrt", "SQRT", kind="sqrt")(unary("sqrt"))
folding("Ceil", "CEIL")(unary("ceil"))
folding("Floor", "FLOOR")(unary("floor"))
folding("Round", "ROUND")(unary("round"))
folding("LogicalNot", "LOGICAL_NOT")(unary("logical_not"))
folding("Add AddV2", "ADD", kind="add")(binary("add"))
folding("Sub", "SUB", kind="subtract")(binary("subtract"))
folding("Mul", "MUL", kind="multiply")(binary("multiply"))
folding("Greater", "GREATER")(binary("greater"))
folding("GreaterEqual", "GREATER_EQUAL")(binary("greater_equal"))
folding("Less", "LESS")(binary("less"))
folding("LessEqual", "LESS_EQUAL")(binary("less_equal"))
folding("LogicalAnd", "LOGICAL_AND")(binary("logical_and"))
folding("LogicalOr", "LOGICAL_OR")(binary("logical_or"))
folding("BitwiseXor", "BITWISE_XOR")(binary("bitwise_xor"))
folding("RightShift", "RIGHT_SHIFT")(lambda x, y: x >> shift_count(y))


@folding("Abs", "ABS COMPLEX_ABS")
def abs_(x: Tensor) -> Tensor:
    return np.abs(x) if is_static(x) else elementwise.absolute(x)


@folding("Div RealDiv", "DIV", checks=["y"], kind="divide")
def divide(x: Tensor, y: Tensor) -> Tensor:
    return truncate_divide(x, y) if is_integer(x) else x / y


@folding("FloorDiv", "FLOOR_DIV", checks=["y"], typed=True)
def floor_divide(x: Tensor, y: Tensor) -> Tensor:
    """The floor of the rounded quotient, so that `1 // 0.1` is 10 and not NumPy's 9."""
    require_divisor(y)
    return x // y if is_integer(x) else namespace(x, y).floor(x / y)


@folding("FloorMod", "FLOOR_MOD", checks=["y"])
def floor_mod(x: Tensor, y: Tensor) -> Tensor:
    require_divisor(y)
    if is_integer(x) or namespace(x, y) is np:
        return x % y
    return _float_mod(*jnp.broadcast_arrays(x, y))


@jax.custom_jvp
def _float_mod(x: Array, y: Array) -> Array:
    return x % y


_float_mod.defjvps(lambda dx, *_: dx, lambda dy, _, x, y: -dy * floor_divide(x, y))


def truncate_divide(x: Tensor, y: Tensor) -> Tensor:
    xp = namespace(x, y)
    if not is_integer(x):
        return xp.trunc(x / y)
    require_divisor(y)
    if is_symbolic(x) or is_symbolic(y):
        return np.where((x < 0) == (y < 0), x // y, -(-x // y))
    return (x - xp.fmod(x, y)) // y


@folding("Pow", "POW", maybe_static=["y"], kind="power")
def power(x: Tensor, y: Tensor) -> Tensor:
    if namespace(x, y) is np:
        return np.power(x, y)
    if y.dtype.kind == "i":
        require(y >= 0, "it raises an integer to the negative power {}", y.min(initial=0))
    if is_static(y) and y.shape == () and y.item() in range(-8, 9) and not is_integer(x):
        return lax.integer_pow(x, int(y.real))
    if is_static(y) or is_integer(x) or x.dtype.kind == "c":
        return x ** to_device(y)
    # Where the base has no logarithm, TensorFlow gives the exponent no gradient.
    return jnp.where(x > 0, jnp.where(x > 0, x, 1) ** y, x ** lax.stop_gradient(y))


@folding("Maximum", "MAXIMUM")
def maximum(x: Tensor, y: Tensor) -> Tensor:
    if is_symbolic(x) or is_symbolic(y):
        return np.frompyfunc(jax.core.max_dim, 2, 1)(x, y)
    return np.maximum(x, y) if namespace(x, y) is np else elementwise.maximum(x, y)


@folding("Minimum", "MINIMUM")
def minimum(x: Tensor, y: Tensor) -> Tensor:
    if is_symbolic(x) or is_symbolic(y):
        return np.frompyfunc(jax.core.min_dim, 2, 1)(x, y)
    return np.minimum(x, y) if namespace(x, y) is np else elementwise.minimum(x, y)


@both("Select", "SELECT", folds=True)
def select(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """`where`, except that a vector of conditions chooses whole rows."""
    return select_v2(condition.reshape(condition.shape + (1,) * (x.ndim - condition.ndim)), x, y)


@folding("SelectV2", "SELECT_V2")
def select_v2(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return namespace(condition, x, y).where(condition, x, y)


def shift_count(y: Tensor) -> Tensor:
    return namespace(y).clip(y, 0, 8 * y.dtype.itemsize - 1)


@both("Bitcast", "BITCAST", folds=True, typed=True, kind="bitcast")
def bitcast(x: Tensor, *, type: np.dtype) -> Tensor:
    if is_static(x):
        flat = np.ascontiguousarray(x).reshape(-1).view(type)
        if type.itemsize > x.dtype.itemsize:
            return flat.reshape(x.shape[:-1])
        parts = x.dtype.itemsize // type.itemsize
        return flat.reshape(x.shape + (parts,) * (parts > 1))
    if x.dtype.kind == "c":
        return bitcast(jnp.stack([x.real, x.imag], -1), type=type)
    if type.kind == "c":
        parts = bitcast(x, type=jnp.finfo(type).dtype)
        return lax.complex(parts[..., 0], parts[..., 1])
    return lax.bitcast_convert_type(x, type)


def are_equal(x: Tensor, y: Tensor) -> Tensor:
    if is_symbolic(x) or is_symbolic(y):
        # On symbols `==` says False when it cannot tell. `<` raises, and XLA then decides.
        return np.frompyfunc(lambda a, b: not (a < b or a > b), 2, 1)(x, y) == np.True_
    return x == y
