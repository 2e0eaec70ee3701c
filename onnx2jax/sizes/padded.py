"""`Padded`: an array of fixed capacity, with the true sizes of some axes."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from numpy.lib.array_utils import normalize_axis_index

from onnx2jax.errors import InputError
from onnx2jax.graph.static import describe, is_abstract, to_host


@jax.tree_util.register_pytree_node_class
class Padded:
    """`Padded(array, {axis: n})` says that only the first `n` entries along the axis are true.

    `n` may be traced. The other entries may hold anything, and reach no result and no gradient.
    """

    __slots__ = ("array", "sizes")

    def __init__(self, array: Any, sizes: Mapping[int, Any]) -> None:
        self.array = array if hasattr(array, "shape") else np.asarray(array)
        try:
            self.sizes = {normalize_axis_index(a, self.array.ndim): n for a, n in sizes.items()}
        except (AttributeError, TypeError, ValueError, IndexError):
            raise InputError(
                f"Padded takes a dict from axes of {describe(self.array)} to sizes, not {sizes!r}"
            ) from None

    def trim(self) -> Any:
        """The true entries. It needs the sizes' values, so it does not work inside `jax.jit`."""
        if any(is_abstract(n) or np.ndim(n) for n in self.sizes.values()):
            raise InputError(
                "trim needs one known size for each axis; use .array inside jax.jit, and trim "
                "the examples of a batch one at a time"
            )
        sizes = {axis: operator.index(to_host(n)) for axis, n in self.sizes.items()}
        return cut_or_padded(self.array, [sizes.get(a, n) for a, n in enumerate(self.array.shape)])

    def tree_flatten(self) -> tuple[list[Any], tuple[int, ...]]:
        axes = tuple(sorted(self.sizes))
        return [self.array, *map(self.sizes.get, axes)], axes

    @classmethod
    def tree_unflatten(cls, axes: tuple[int, ...], leaves: Sequence[Any]) -> "Padded":
        padded = object.__new__(cls)
        padded.array, padded.sizes = leaves[0], dict(zip(axes, leaves[1:], strict=True))
        return padded

    def __repr__(self) -> str:
        return f"Padded({self.array!r}, {self.sizes!r})"


def cut_or_padded(x: Any, shape: Sequence[int]) -> Any:
    """Cuts or pads each axis at its end. NumPy does so where it can, since JAX would compile."""
    if tuple(x.shape) == tuple(shape):
        return x
    kept = tuple(map(slice, map(min, x.shape, shape)))
    with jax.enable_x64(True):  # Between stages, a value may be 64 bits wide.
        if isinstance(x, jax.core.Tracer):
            widths = [(0, n - m, 0) for m, n in zip(x.shape, shape, strict=True)]
            return lax.pad(x, np.zeros((), x.dtype), widths)
        y = true = np.asarray(x)[kept]
        # A JAX array never changes, so a large part of it needs no copy.
        if isinstance(x, np.ndarray) or y.shape != tuple(shape) or 2 * y.size < x.size:
            y = np.zeros(shape, x.dtype)
            y[kept] = true
        if isinstance(x, np.ndarray):
            return y
        is_placed = x.committed and x.sharding.num_devices == 1
        return jax.device_put(y, x.sharding if is_placed else None)
