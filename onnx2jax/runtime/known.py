"""Static values in a hashable form, so that a stage can be compiled for them."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from onnx2jax.graph.dtypes import STRING
from onnx2jax.graph.static import Env, from_dims, type_of
from onnx2jax.sizes.symbols import is_bounded

Known = tuple[tuple[Hashable, np.dtype, tuple[int, ...], Hashable], ...]
"""For each value its key, dtype, shape and contents."""


def as_known(values: Env) -> Known:
    """A bounded size becomes text, since each stage has its own symbols."""

    def contents(x: np.ndarray) -> Hashable:
        if x.dtype == object:
            return tuple(str(dim) if is_bounded(dim) else dim for dim in x.flat)
        return tuple(x.flat) if x.dtype == STRING else x.tobytes()

    return tuple((key, type_of(x), x.shape, contents(x)) for key, x in values.items())


def from_known(known: Known, parse: Callable[[Any], Any] | None) -> Env:
    """`parse` makes a size of each such text."""

    def array(data: Any, dtype: np.dtype) -> np.ndarray:
        if isinstance(data, bytes):
            return np.frombuffer(data, dtype)
        if dtype == STRING:
            return np.array(data, dtype)
        return from_dims(list(map(parse, data)) if parse else data, dtype)

    return {key: array(data, dtype).reshape(shape) for key, dtype, shape, data in known}
