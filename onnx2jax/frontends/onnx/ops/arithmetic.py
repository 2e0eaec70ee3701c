"""Arithmetic, comparisons and logic on two or more broadcast tensors."""

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import max_dim, min_dim
from numpy.lib.array_utils import normalize_axis_index

from onnx2jax.frontends.onnx.choices import check_choice
from onnx2jax.frontends.onnx.domains import op
from onnx2jax.frontends.shared.arithmetic import are_equal, select_v2
from onnx2jax.graph.dtypes import is_float, is_integer
from onnx2jax.graph.static import Tensor, is_static, is_symbolic, namespace, scalar, to_device
from onnx2jax.numerics.elementwise import clamp, widened
from onnx2jax.numerics.indices.ranges import require_divisor

Binary = Callable[[Tensor, Tensor], Tensor]
elementwise = partial(op, folds=True, elementwise=True)


def binary(name: str, **facts: Any) -> Callable[[Binary], Binary]:
    """Registers an operator with NumPy's broadcasting, and the explicit kind before opset 7."""

    def register(function: Binary) -> Binary:
        @op(name, folds=True)
        def aligned(a: Tensor, b: Tensor, *, broadcast: int = 0, axis: int | None = None) -> Tensor:
            if broadcast and axis is not None and b.size != 1:
                trailing = a.ndim - b.ndim - normalize_axis_index(axis, a.ndim)
                if trailing < 0:
                    raise ValueError(f"the second input does not fit the first from axis {axis} on")
                b = b.reshape(*b.shape, *[1] * trailing)
            return function(a, b)

        return elementwise(name, since=7, **facts)(function)

    return register


binary("Add")(operator.add)
binary("Sub")(operator.sub)
binary("Mul")(operator.mul)
binary("Equal")(are_equal)
binary("Greater")(operator.gt)
binary("Less")(operator.lt)
binary("And")(operator.and_)
binary("Or")(operator.or_)
binary("Xor")(operator.xor)
elementwise("GreaterOrEqual")(operator.ge)
elementwise("LessOrEqual")(operator.le)
elementwise("BitwiseAnd")(operator.and_)
elementwise("BitwiseOr")(operator.or_)
elementwise("BitwiseXor")(operator.xor)
elementwise("Where")(select_v2)


@binary("Div", maybe_static=["b"])
def divide(a: Tensor, b: Tensor) -> Tensor:
    """The quotient, which for integers is rounded towards zero."""
    require_divisor(b)
    b = b if is_static(a) else to_device(b)
    if not (is_integer(a) and is_integer(b)):
        return a / b
    if is_symbolic(a) or is_symbolic(b):
        return np.frompyfunc(_divide_dims, 2, 1)(a, b)
    if is_static(a):
        return (a - np.fmod(a, b)) // b
    return lax.div(*jnp.broadcast_arrays(a, b.astype(a.dtype)))


def _divide_dims(a: Any, b: Any) -> Any:
    return _divide_dims(-a, -b) if b < 0 else max_dim(a, 0) // b - max_dim(-a, 0) // b


@elementwise("Mod", checks=["b"])
def modulo(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    check_choice("fmod", fmod, (0, 1))
    require_divisor(b)
    xp = namespace(a, b)
    if fmod:
        return a - divide(a, b) * b if is_symbolic(a) or is_symbolic(b) else xp.fmod(a, b)
    return _zero_signed_like(a % b, b) if xp is jnp and is_float(a) else a % b


@jax.custom_jvp
def _zero_signed_like(x: Array, sign: Array) -> Array:
    return jnp.where(x == 0, jnp.copysign(x, sign), x)


_zero_signed_like.defjvps(lambda dx, *_: dx, None)


@binary("Pow", maybe_static=["exponent"])
def power(x: Tensor, exponent: Tensor) -> Tensor:
    """`x ** exponent` in the type of `x`, whatever the exponent's type."""
    if not is_static(x):
        if is_static(exponent) and exponent.size == 1 and scalar(exponent) in range(9):
            shape = jnp.broadcast_shapes(x.shape, exponent.shape)
            return lax.integer_pow(widened(x), int(scalar(exponent))).astype(x.dtype).reshape(shape)
        exponent = to_device(exponent)
    xp = namespace(x, exponent)
    if is_symbolic(x) or is_symbolic(exponent):
        is_polynomial = exponent.dtype.kind in "iu" and (exponent >= 0).all()
        return x**exponent if is_polynomial else power(to_device(x), to_device(exponent))
    if is_integer(x) and is_integer(exponent):
        whole = x ** abs(exponent).astype(x.dtype)
        return xp.where((exponent < 0) & (abs(x) != 1), xp.zeros_like(whole), whole)
    wide = widened(x).dtype if is_float(x) and exponent.dtype != np.float64 else np.float64
    return (x.astype(wide) ** exponent.astype(wide)).astype(x.dtype)


@elementwise("BitShift")
def bit_shift(x: Tensor, amount: Tensor, *, direction: str) -> Tensor:
    check_choice("direction", direction, ("LEFT", "RIGHT"))
    return x << amount if direction == "LEFT" else x >> amount


@elementwise("Sum")
def total(*inputs: Tensor) -> Tensor:
    return reduce(operator.add, inputs)


@op("Mean", elementwise=True)
def mean(*inputs: Array) -> Array:
    return (total(*map(widened, inputs)) / len(inputs)).astype(inputs[0].dtype)


def _extreme(on_device: Binary, on_host: Binary, of_sizes: Binary, *inputs: Tensor) -> Tensor:
    if namespace(*inputs) is jnp:
        return reduce(on_device, map(to_device, inputs))
    symbolic = any(map(is_symbolic, inputs))
    return np.asarray(reduce(np.frompyfunc(of_sizes, 2, 1) if symbolic else on_host, inputs))


smallest = partial(_extreme, jnp.minimum, np.minimum, min_dim)
largest = partial(_extreme, jnp.maximum, np.maximum, max_dim)
elementwise("Min", maybe_static=["inputs"])(smallest)
elementwise("Max", maybe_static=["inputs"])(largest)


@elementwise("Clip", since=11, maybe_static=["low", "high"])
def clip(x: Tensor, low: Tensor = None, high: Tensor = None) -> Tensor:
    # A bound is a scalar, though exporters also write it with one dimension.
    low, high = (b.reshape(()) if b is not None and b.size == 1 else b for b in (low, high))
    if is_static(x):
        x = x if low is None else largest(x, low)
        return x if high is None else smallest(x, high)
    return clamp(x, *(None if b is None else to_device(b).astype(x.dtype) for b in (low, high)))


_FLOAT_MAX = float(np.finfo(np.float32).max)


@elementwise("Clip")
def clip_to_attributes(x: Tensor, *, min: float = -_FLOAT_MAX, max: float = _FLOAT_MAX) -> Tensor:
    wide = widened(x)
    return clip(wide, np.array(min, wide.dtype), np.array(max, wide.dtype)).astype(x.dtype)
