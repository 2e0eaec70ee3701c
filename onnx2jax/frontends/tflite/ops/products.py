"""Matrix products."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from onnx2jax.frontends.tflite.registry import op
from onnx2jax.graph.dtypes import is_integer
from onnx2jax.numerics.dense import as_factor
from onnx2jax.numerics.preparation import preparation
from onnx2jax.numerics.quantized.packed_matrix import Packed, product
from onnx2jax.numerics.spatial.channels import with_bias


@preparation
def _columns(w: Array) -> Any:
    return w if isinstance(w, Packed) else as_factor(w, transposed=True)


@op("FULLY_CONNECTED", product=True, prepare={"w": _columns})
def fully_connected(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    keep_num_dims: bool = False,
    weights_format: str = "DEFAULT",
    quant_spec: tuple[int, ...] = (),
) -> Array:
    if quant_spec:
        raise ValueError("a quant_spec, which asks for 4-bit activations, is not supported")
    if weights_format != "DEFAULT":
        raise ValueError(f"the weights' format {weights_format} is not supported")
    w = _columns(w)
    rows = x if keep_num_dims else x.reshape(math.prod(x.shape) // w.shape[0], w.shape[0])
    y = product(rows, w)
    return with_bias(y, bias)


@preparation
def _right_factor(b: Array, *, adj_y: bool = False) -> Array:
    return b.mT if adj_y else b


@op("BATCH_MATMUL", product=True, prepare={"b": _right_factor})
def batch_matmul(
    a: Array, b: Array, *, adj_x: bool = False, adj_y: bool = False, dtype: np.dtype
) -> Array:
    """The batched product. Integers without scales are summed in the result's type."""
    if isinstance(b, Packed):
        return product(a.mT if adj_x else a, b)
    wide = dtype if is_integer(a) else None
    return jnp.matmul(
        a.mT if adj_x else a, _right_factor(b, adj_y=adj_y), preferred_element_type=wide
    )
