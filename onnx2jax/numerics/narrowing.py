"""Replays a traced function with the factors of its products in a narrower float type."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, primitives

from onnx2jax.numerics.jaxprs import Rules, bind, result_type
from onnx2jax.numerics.kernels import kernel_p
from onnx2jax.numerics.quantization import with_slope_of


def everywhere(dtype: np.dtype) -> Rules:
    return {primitives.dot_general_p: partial(_dot, dtype), kernel_p: partial(_kernel, dtype)}


def on_gpus(dtype: np.dtype) -> Rules:
    """Other devices would only widen the factors again."""

    def choose(narrowed: Callable[..., Any], eqn: JaxprEqn, *args: Array) -> Any:
        gpu = partial(narrowed, eqn)
        return lax.platform_dependent(*args, cuda=gpu, rocm=gpu, default=partial(bind, eqn))

    return {primitive: partial(choose, rule) for primitive, rule in everywhere(dtype).items()}


def _is_wider(x: Array, dtype: np.dtype) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize > dtype.itemsize


def _dot(dtype: np.dtype, eqn: JaxprEqn, a: Array, b: Array) -> Array:
    """The sums stay wide. The gradient's products are narrow too."""
    if not (_is_wider(a, dtype) and _is_wider(b, dtype)):
        return bind(eqn, a, b)
    a, b = a.astype(dtype), b.astype(dtype)
    y = bind(eqn, a, b, preferred_element_type=np.dtype(np.float32))
    narrow = partial(bind, eqn, preferred_element_type=dtype)
    return with_slope_of(narrow, lax.stop_gradient(y).astype(result_type(eqn).dtype), a, b)


def _kernel(dtype: np.dtype, eqn: JaxprEqn, *args: Array) -> list[Array]:
    if not (eqn.params["call"].kernel.is_bilinear and _is_wider(args[0], dtype)):
        return bind(eqn, *args)
    return [y.astype(args[0].dtype) for y in bind(eqn, *(x.astype(dtype) for x in args))]
