"""The geometry of windows that slide over the spatial axes of `x[N, *S, C]`."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

Padding = Sequence[tuple[Any, Any]]
"""A (low, high) pair for each spatial axis. The sizes may be symbolic."""

PerAxis = Sequence[int]

MAX_TAPS = 64
"""More would make too long a program if each were a slice of its own."""


class Window(NamedTuple):
    """A window's size and placement, in a form that can be a static argument."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    padding: tuple[tuple[Any, Any], ...]
    dilations: tuple[int, ...]

    @classmethod
    def of(cls, shape: PerAxis, strides: PerAxis, padding: Padding, dilations: PerAxis) -> Self:
        pairs = tuple((low, high) for low, high in padding)
        return cls(tuple(shape), tuple(strides), pairs, tuple(dilations))

    @property
    def spans(self) -> list[int]:
        return spans(self.shape, self.dilations)

    @property
    def overlaps(self) -> int:
        """The most places of the window that cover one entry."""
        axes = zip(self.shape, self.spans, self.strides, strict=True)
        return math.prod(min(size, -(-span // stride)) for size, span, stride in axes)

    @property
    def is_tiling(self) -> bool:
        return self.shape == self.strides and max(self.dilations, default=1) == 1

    def positions(self, x: Array) -> list[Any]:
        """How many places the window takes along each spatial axis."""
        axes = zip(x.shape[1:-1], self.padding, self.spans, self.strides, strict=True)
        return [(size + sum(pair) - span) // stride + 1 for size, pair, span, stride in axes]

    def covered(self, y: Array) -> list[Any]:
        """The inverse of `positions`: the least spatial sizes of an input that gives `y`."""
        axes = zip(y.shape[1:-1], self.padding, self.spans, self.strides, strict=True)
        return [(count - 1) * stride + span - sum(pair) for count, pair, span, stride in axes]

    def leading_to(self, sizes: Sequence[Any]) -> "Window":
        """The window with its high padding cut to end at its last place on an input of `sizes`."""
        axes = zip(sizes, self.padding, self.spans, self.strides, strict=True)
        padding = [
            (low, high - (n + low + high - span) % step) for n, (low, high), span, step in axes
        ]
        return self._replace(padding=tuple(padding))

    def unpadded(self) -> "Window":
        """The same window, for an input that has been padded already."""
        return self._replace(padding=((0, 0),) * len(self.shape))

    def reversed(self) -> "Window":
        """The window of the transposed convolution, whose input is spread out by the strides."""
        axes = zip(self.spans, self.padding, strict=True)
        padding = tuple((span - 1 - low, span - 1 - high) for span, (low, high) in axes)
        return self._replace(strides=(1,) * len(padding), padding=padding)

    def along(self, axis: int) -> "Window":
        """The window along one spatial axis alone."""

        def only(values: Sequence[Any], neutral: Any) -> tuple[Any, ...]:
            return tuple(value if a == axis else neutral for a, value in enumerate(values))

        return Window(*map(only, self, (1, 1, (0, 0), 1)))

    def is_concrete_on(self, x: Array) -> bool:
        """Whether all sizes but the batch are plain numbers, and none is zero."""
        sizes = [*x.shape[1:], *self.positions(x)]
        return all(not jax.export.is_symbolic_dim(n) and n > 0 for n in sizes)

    def taps(self, x: Array) -> list[Array]:
        """For each entry of the window in turn, what it covers at all places."""
        counts, x = self.positions(x), pad(x, self.padding)
        if max(self.shape) > 1:  # XLA would compute `x` again for each tap.
            x = lax.optimization_barrier(x)
        lengths = [(n - 1) * stride + 1 for n, stride in zip(counts, self.strides, strict=True)]

        def tap(starts: Sequence[int]) -> Array:
            stops = [start + length for start, length in zip(starts, lengths, strict=True)]
            limits = (x.shape[0], *stops, x.shape[-1])
            return lax.slice(x, (0, *starts, 0), limits, (1, *self.strides, 1))

        offsets = map(range, itertools.repeat(0), self.spans, self.dilations)
        return [tap(starts) for starts in itertools.product(*offsets)]

    def reduced(self, x: Any, start: Any, combine: Callable[..., Any]) -> Any:
        """`lax.reduce_window` over the spatial axes of `x`."""
        shape, strides, _, dilations = ((1, *values, 1) for values in self)
        padding = (0, 0), *self.padding, (0, 0)
        return lax.reduce_window(x, start, combine, shape, strides, padding, None, dilations)

    def overlap_add(self, patches: Array) -> Array:
        """The transpose of `taps`: lays `patches[N, *places, *shape, C]` down, and adds them up."""
        rank, zero = len(self.shape), jnp.zeros((), patches.dtype)
        spans, counts = self.spans, patches.shape[1 : 1 + rank]

        def run(shifts: Sequence[int]) -> Array:
            """A patch is cut into runs of one stride. Its run `i` belongs `i` places further on."""
            taps, outer, inner = [], [], []
            for i, span, size, stride, _, dilation in zip(shifts, spans, *self, strict=True):
                first, stop = (min(-(-j * stride // dilation), size) for j in (i, i + 1))
                low, high = first * dilation - i * stride, (i + 1) * stride - (stop - 1) * dilation
                taps.append(slice(first, stop))
                outer.append((i, (span - 1) // stride - i, 0))
                inner.append((low, high - 1, dilation - 1))
            return lax.pad(patches[..., *taps, :], zero, [(0, 0, 0), *outer, *inner, (0, 0, 0)])

        axes = zip(spans, self.strides, self.dilations, strict=True)
        shifts = (sorted({at // stride for at in range(0, n, step)}) for n, stride, step in axes)
        y = reduce(lax.add, map(run, itertools.product(*shifts)))
        y = y.transpose(0, *(1 + a + side for a in range(rank) for side in (0, rank)), -1)
        crops = []
        for axis, (low, high) in enumerate(self.padding):
            y = lax.collapse(y, 1 + axis, 3 + axis)
            unused = y.shape[1 + axis] - (counts[axis] - 1) * self.strides[axis] - spans[axis]
            crops.append((-low, -high - unused))
        return pad(y, crops)


def pad(x: Array, padding: Padding, fill: ArrayLike = 0) -> Array:
    """Pads the spatial axes. A negative amount crops."""
    widths = [(low, high, 0) for low, high in [(0, 0), *padding, (0, 0)]]
    return lax.pad(x, jnp.asarray(fill, x.dtype), widths) if any(map(any, padding)) else x


def spread(x: Array, padding: Padding, spacing: PerAxis | None) -> Array:
    """`x` with zeros around its spatial axes, and between entries if a `spacing` is given."""
    steps = spacing or [1] * len(padding)
    widths = [(*pair, step - 1) for pair, step in zip(padding, steps, strict=True)]
    return lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *widths, (0, 0, 0)])


def spans(window: PerAxis, dilations: PerAxis) -> list[int]:
    """The lengths that a dilated window covers."""
    return [(size - 1) * dilation + 1 for size, dilation in zip(window, dilations, strict=True)]


def same_padding(
    sizes: Sequence[Any], window: PerAxis, strides: PerAxis, dilations: PerAxis, upper: bool = True
) -> Padding:
    """The padding that gives `ceil(size / stride)` results. An odd entry goes high if `upper`."""
    totals = [
        jax.core.max_dim(span - 1 - (size - 1) % stride, 0)
        for size, span, stride in zip(sizes, spans(window, dilations), strides, strict=True)
    ]
    return [split_padding(total, upper) for total in totals]


def split_padding(total: Any, upper: bool) -> tuple[Any, Any]:
    half = total // 2
    return (half, total - half) if upper else (total - half, half)
