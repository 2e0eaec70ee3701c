"""Arithmetic, comparisons, logic and casts."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnx2jax.frontends.shared import arithmetic as shared
from onnx2jax.frontends.tflite.registry import op
from onnx2jax.graph.static import Tensor, cast, ints, namespace

folding = functools.partial(op, folds=True, elementwise=True)

for _name in ["cos", "exp", "imag", "log", "real", "sin"]:
    op(_name.upper(), elementwise=True)(shared.unary(_name))
folding("SIGN")(shared.unary("sign"))
folding("SQUARED_DIFFERENCE")(lambda x, y: (x - y) ** 2)
folding("EQUAL")(shared.are_equal)
folding("NOT_EQUAL")(lambda x, y: ~shared.are_equal(x, y))
op("ATAN2", elementwise=True)(shared.binary("arctan2"))
op("RSQRT", elementwise=True)(lambda x: lax.rsqrt(x))


@folding("ADD_N")
def add_n(*terms: Tensor) -> Tensor:
    return functools.reduce(namespace(*terms).add, terms)


@folding("CAST", casts_to=lambda attributes: attributes["dtype"])
def cast_(x: Tensor, *, dtype: np.dtype) -> Tensor:
    return cast(x.real if x.dtype.kind == "c" and dtype.kind != "c" else x, dtype)


@op("RFFT2D", static=["lengths"])
def rfft_2d(x: Array, lengths: Tensor) -> Array:
    return jnp.fft.rfft2(x, ints(lengths))
