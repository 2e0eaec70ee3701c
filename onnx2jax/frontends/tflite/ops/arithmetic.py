"""Arithmetic, comparisons, logic and casts."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnx2jax.frontends.shared import arithmetic as shared
from onnx2jax.frontends.tflite.registry import op
from onnx2jax.graph.static import Tensor, cast, ints, namespace

folding = functools.partial(op, folds=True, elementwise=True)

for _name in ["ceil", "floor", "logical_not", "round", "sign", "sqrt", "square"]:
    folding(_name.upper())(shared.unary(_name))
for _name in ["greater", "greater_equal", "less", "less_equal"]:
    folding(_name.upper())(shared.binary(_name))
for _name in ["bitwise_xor", "logical_and", "logical_or"]:
    folding(_name.upper())(shared.binary(_name))
for _name in ["cos", "exp", "imag", "log", "real", "sin"]:
    op(_name.upper(), elementwise=True)(shared.unary(_name))

folding("ADD")(shared.binary("add"))
folding("SUB")(shared.binary("subtract"))
folding("MUL")(shared.binary("multiply"))
folding("DIV", checks=["y"])(shared.divide)
folding("FLOOR_DIV", typed=True, checks=["y"])(shared.floor_divide)
folding("FLOOR_MOD", checks=["y"])(shared.floor_mod)
folding("POW", maybe_static=["y"])(shared.power)
folding("MAXIMUM")(shared.maximum)
folding("MINIMUM")(shared.minimum)
folding("NEG")(shared.unary("negative"))
folding("ABS", "COMPLEX_ABS")(shared.abs_)
folding("SQUARED_DIFFERENCE")(lambda x, y: (x - y) ** 2)
folding("RIGHT_SHIFT")(shared.right_shift)
folding("EQUAL")(shared.are_equal)
folding("NOT_EQUAL")(lambda x, y: ~shared.are_equal(x, y))
folding("SELECT_V2")(shared.select_v2)
op("SELECT", folds=True)(shared.select)
op("ATAN2", elementwise=True)(shared.binary("arctan2"))
op("RSQRT", elementwise=True)(lambda x: lax.rsqrt(x))


@folding("ADD_N")
def add_n(*terms: Tensor) -> Tensor:
    return functools.reduce(namespace(*terms).add, terms)


@folding("CAST", casts_to=lambda attributes: attributes["dtype"])
def cast_(x: Tensor, *, dtype: np.dtype) -> Tensor:
    return cast(x.real if x.dtype.kind == "c" and dtype.kind != "c" else x, dtype)


@op("BITCAST", folds=True, typed=True)
def bitcast(x: Tensor, *, dtype: np.dtype) -> Tensor:
    return shared.bitcast(x, type=dtype)


@op("RFFT2D", static=["lengths"])
def rfft_2d(x: Array, lengths: Tensor) -> Array:
    return jnp.fft.rfft2(x, ints(lengths))
