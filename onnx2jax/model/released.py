"""`Released`: a weight that a model holds only in its prepared form, until someone asks for it."""

import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import numpy as np

from onnx2jax.jax_support.shard_map import outside_traces

MIN_RELEASED = 2**16
"""A weight of fewer bytes is not worth making again, unless it has under 8 bits for an entry."""


class Released:
    """Stands for the array `x`, whose values `compute` gives, and does not keep it alive."""

    def __init__(self, x: jax.Array, compute: Callable[[], np.ndarray]) -> None:
        self._compute, self._sharding, self._is_committed = compute, x.sharding, x.committed
        self._find: Callable[[], jax.Array | None] = weakref.ref(x)

    def on_host(self) -> np.ndarray:
        x = self._find()
        return np.ascontiguousarray(self._compute() if x is None or x.is_deleted() else x)

    def on_device(self) -> jax.Array:
        """The array, where it was. From now on it is kept."""
        if (x := self._find()) is None:
            sharding, device = self._sharding, next(iter(self._sharding.device_set))
            with outside_traces(), jax.enable_x64(True), jax.default_device(device):
                x = jax.device_put(self.on_host(), sharding if self._is_committed else None)
        self._find, self._compute = (lambda: x), partial(np.asarray, x)
        return x


def may_release(x: Any) -> bool:
    """Whether a weight is large enough to let go, and can be made again just as it was."""
    is_plain = isinstance(x, jax.Array) and x.is_fully_addressable and not x.weak_type
    return is_plain and (x.nbytes >= MIN_RELEASED or jax.dtypes.itemsize_bits(x.dtype) < 8)


def at_hand(x: Any) -> Any:
    """A weight as an array."""
    return x.on_device() if type(x) is Released else x


def all_at_hand(weights: Mapping[str, Any]) -> dict[str, Any]:
    return {name: at_hand(x) for name, x in weights.items()}
