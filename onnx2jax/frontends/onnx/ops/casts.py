"""Conversions between element types."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from onnx import TensorProto

from onnx2jax.frontends.onnx.domains import op
from onnx2jax.frontends.onnx.tensors import dtype_of
from onnx2jax.graph import static
from onnx2jax.graph.dtypes import STRING, check_supported, is_float
from onnx2jax.graph.graph import Node
from onnx2jax.graph.static import Tensor, is_static, to_device, type_of
from onnx2jax.numerics.quantized.casts import saturating_cast, to_power_of_two

_TYPES = {key: code for name, code in TensorProto.DataType.items() if code for key in (name, code)}


def _makes_strings(node: Node) -> bool:
    return node.attributes.get("to") in (TensorProto.STRING, "STRING")


def _stated_type(attributes: Mapping[str, Any]) -> np.dtype | None:
    """The type that Cast gives, or `None` for an unknown one, which a call of the rule reports."""
    code = _TYPES.get(attributes["to"])
    return None if code is None else dtype_of(code)


@op("Cast", folds=True, elementwise=True, host=_makes_strings, casts_to=_stated_type)
def cast(x: Tensor, *, to: int | str, saturate: int = 1, round_mode: str = "up") -> Tensor:
    code = TensorProto.DataType.Value(to) if isinstance(to, str) else to
    return _converted(x, dtype_of(code), bool(saturate), round_mode)


@op("CastLike", folds=True)
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return _converted(x, type_of(like), bool(saturate), round_mode)


def _converted(x: Tensor, dtype: np.dtype, saturate: bool, round_mode: str) -> Tensor:
    if x.dtype == dtype:
        return x
    if dtype == STRING:
        return _printed(x)
    if x.dtype == STRING:
        x = _parsed(x, dtype)
    if is_static(x) and dtype.isbuiltin == 1:
        return static.cast(x, dtype)
    check_supported(dtype)
    x = to_device(x)
    if dtype == jnp.float8_e8m0fnu:
        return to_power_of_two(x, round_mode, saturate)
    if is_float(x) and dtype.itemsize < 4 and jnp.issubdtype(dtype, jnp.integer):
        # Out of range is undefined. As in NumPy, it wraps, or gives 0 for less than a byte.
        x, info = x.astype(jnp.int32), jnp.iinfo(dtype)
        x = x if info.bits >= 8 else jnp.where((x < info.min) | (x > info.max), 0, x)
    return saturating_cast(x, dtype, saturate)


def _printed(x: np.ndarray) -> np.ndarray:
    if not is_float(x):
        return (x if x.dtype.kind in "iu" else x.astype(np.int64)).astype(STRING)
    special = {"nan": "NaN", "inf": "INF", "-inf": "-INF"}
    wide = x if x.dtype.isbuiltin == 1 else x.astype(np.float32)
    texts = (np.format_float_positional(value, trim="-") for value in wide.flat)
    return np.array([special.get(text, text) for text in texts], STRING).reshape(x.shape)


def _parsed(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Strings as 64-bit numbers of the kind that `dtype` is."""
    if not jnp.issubdtype(dtype, jnp.integer):
        return x.astype(np.float64)
    wide = np.uint64 if dtype == np.uint64 else np.int64
    return np.array([_whole_number(text) for text in x.flat], wide).reshape(x.shape)


def _whole_number(text: str) -> int:
    """A string as an integer, parsed as a decimal since a float cannot hold all 64 bits."""
    try:
        if abs(number := Decimal(text)) < 2**64:
            return int(number)
    except ArithmeticError:
        pass
    raise ValueError(f"the string {text!r} is no 64-bit number")


@op("BitCast", elementwise=True)
def bit_cast(x: Array, *, to: int) -> Array:
    dtype = dtype_of(to)
    if dtype.itemsize != x.dtype.itemsize:
        raise ValueError(f"{x.dtype} and {dtype} differ in width")
    if bool in (x.dtype, dtype) or "c" in (x.dtype.kind, dtype.kind):
        return x[..., None].view(dtype)[..., 0]
    return lax.bitcast_convert_type(x, dtype)
