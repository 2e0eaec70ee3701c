"""The bounded sizes of one call, and the arrays that they describe between stages."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from onnx2jax.graph.static import Value, is_traced, symbolic_type, to_host
from onnx2jax.sizes.padded import cut_or_padded
from onnx2jax.sizes.symbols import Bound, Sizes, Sum

BUCKETS = 7
"""The most capacities that one bounded dimension gets."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sized:
    """An array at its capacity. Its true shape is written in the sizes of an `Extents`."""

    array: Any
    shape: tuple[int | str | Sum, ...] = field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Extents:
    """The `true` value and the bound of each of a call's bounded sizes, by its number."""

    true: dict[int, Any] = field(default_factory=dict)
    bounds: tuple[Bound, ...] = field(default=(), metadata={"static": True})
    # Whether a size that is read between stages becomes a bounded one too.
    spreads: bool = field(default=False, metadata={"static": True})
    # Whether a node may assume more of the sizes. A caller who probes for refusals forbids it.
    guesses: bool = field(default=False, metadata={"static": True})
    # Whether a stage may keep a small count of entries as a bounded size, and not end to read it.
    counts: bool = field(default=False, metadata={"static": True})
    # False if the sizes are not as a stage had to assume.
    valid: Any = np.True_

    @property
    def varies(self) -> bool:
        """Whether some size does not come from `max_sizes=`, whose results stay padded."""
        return not all(bound.stays for bound in self.bounds)

    @property
    def may_break_assumptions(self) -> bool:
        """Whether a size is known to be 0, or two sizes with one range are known to differ."""
        if is_traced(self.true):
            return False
        sizes = {(self.bounds[index][:2], int(size)) for index, size in self.true.items()}
        return len(dict(sizes)) < len(sizes) or any(size == 0 for _, size in sizes)

    def adding(self, bound: Bound, size: Any) -> tuple["Extents", Sum]:
        index = len(self.bounds)
        more = dataclasses.replace(
            self, true={**self.true, index: size}, bounds=(*self.bounds, bound)
        )
        return more, Sum((index,))

    def bounding(self, read: Mapping[Hashable, Any]) -> tuple["Extents", dict[Hashable, Any]]:
        """Puts symbols in place of the integers that were read, where those could be sizes.

        Equal sizes share a symbol, since the model may rely on their being equal.
        """
        if not self.spreads:
            return self, dict(read)
        extents, read = self, dict(read)
        symbols = {int(n): Sum((i,)) for i, n in self.true.items() if self.bounds[i].low > 1}
        for key, x in read.items():
            if x.dtype.kind == "i" and x.size == 1 and 1 < (n := x.item()) < 2**24:
                if n not in symbols:
                    extents, symbols[n] = extents.adding(bucket(n), np.int32(n))
                read[key] = np.full(x.shape, symbols[n], symbolic_type(x.dtype))
        return extents, read

    def exact(self, dim: Any, padded: bool = False) -> Any:
        """The value of a size. If `padded`, one from `max_sizes=` counts as its bound."""
        if not isinstance(dim, str | Sum):
            return dim
        sizes = Sizes(self.bounds)
        true = {
            i: b.high if padded and b.stays else int(to_host(self.true.get(i, 0)))
            for i, b in enumerate(self.bounds)
        }
        return int(sizes.value(sizes.parse(dim), true, np))

    def trimmed(self, x: Value, padded: bool = False) -> Value:
        """The value with the shapes that `exact` gives."""
        if isinstance(x, list):
            return [self.trimmed(item, padded) for item in x]
        if not isinstance(x, Sized):
            return x
        return cut_or_padded(x.array, [self.exact(dim, padded) for dim in x.shape])

    def as_output(self, x: Value) -> Value:
        """The true entries, and zeros up to the bounds of `max_sizes=`."""
        if not isinstance(x, Sized):
            return self.trimmed(x)
        return cut_or_padded(self.trimmed(x), [self.exact(dim, padded=True) for dim in x.shape])


@functools.lru_cache(maxsize=4096)
def bucket(size: int, limit: int | None = None) -> Bound:
    """The range of the sizes that share a capacity with `size`, which must be at least 2."""
    if limit is None:
        tops = [2**n for n in range(3, max(size - 1, 7).bit_length() + 1)]
    else:
        least = max(limit / 2 ** (BUCKETS - 1), min(8, limit / 8), 2)
        tops = [min(_rounded_up(n), limit) for n in np.geomspace(least, limit, BUCKETS)]
    return Bound(max([1, *(n for n in tops if n < size)]) + 1, min(n for n in tops if n >= size))


def _rounded_up(size: float) -> int:
    """The next multiple of 8, which suits vector units, or of 2 for a small size."""
    step = 8 if size > 8.5 else 2
    return step * math.ceil(size / step - 1e-6)
