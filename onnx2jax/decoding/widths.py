"""Keeps a model's 64-bit types in the code around it, whatever JAX's x64 setting."""

from collections.abc import Callable
from typing import Any

import jax

from onnx2jax.transforms.jaxprs import Closure, trace
from onnx2jax.transforms.x64 import with_own_types


def in_x64(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, computed in the types that it has with x64 on."""
    if jax.enable_x64.value:
        return function(*args)
    with jax.enable_x64(True):
        traced = trace(function, *args)
    return with_own_types(Closure.__call__, traced, *args)
