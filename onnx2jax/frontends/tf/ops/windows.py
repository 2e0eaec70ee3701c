"""How TensorFlow spells data formats and sliding windows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from onnx2jax.frontends.shared.shapes import pairs
from onnx2jax.frontends.shared.windows import named_padding

CHANNELS_FIRST = ("NCHW", "NCDHW", "CHANNELS_FIRST")
CHANNELS_LAST = ("NHWC", "NDHWC", "CHANNELS_LAST")


@dataclass(frozen=True)
class Layout:
    """Translates between a `data_format` and channels last, which the numerics use."""

    data_format: str

    def __post_init__(self) -> None:
        if self.data_format not in CHANNELS_FIRST + CHANNELS_LAST:
            raise ValueError(f"the data format '{self.data_format}' is not supported")

    @property
    def channel_axis(self) -> int:
        return 1 if self.data_format in CHANNELS_FIRST else -1

    def to_last(self, x: Array) -> Array:
        return jnp.moveaxis(x, self.channel_axis, -1)

    def from_last(self, x: Array) -> Array:
        return jnp.moveaxis(x, -1, self.channel_axis)

    def ordered(self, per_axis: Sequence[Any]) -> tuple[Any, ...]:
        """A list with an entry for each axis, with the channels' entry last."""
        if self.channel_axis == 1 and per_axis:
            return (per_axis[0], *per_axis[2:], per_axis[1])
        return tuple(per_axis)

    def spatial(self, per_axis: Sequence[Any], neutral: Any = 1) -> tuple[Any, ...]:
        """The entries for the spatial axes. The other two must be `neutral`."""
        batch, *spatial, channels = self.ordered(per_axis)
        if not batch == channels == neutral:
            raise ValueError(f"{list(per_axis)} must be {neutral} for the batch and the channels")
        return tuple(spatial)


def padding_pairs(
    padding: str,
    sizes: Sequence[Any],
    window: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    explicit: Sequence[int],
    layout: Layout,
) -> list[tuple[Any, Any]]:
    """The (low, high) padding of each spatial axis."""
    if padding == "EXPLICIT":
        return list(layout.spatial(pairs(explicit), (0, 0)))
    return named_padding(padding, sizes, window, strides, dilations)


def patches(
    x: Array,
    window: Sequence[int],
    strides: Sequence[int],
    rates: Sequence[int],
    padding: str,
    fill: float,
) -> Array:
    """Every window of images [N, H, W, C], as [N, rows, columns, window entries, C]."""
    widths = named_padding(padding, x.shape[1:3], window, strides, rates)
    x = jnp.pad(x, [(0, 0), *widths, (0, 0)], constant_values=fill)
    for axis in (2, 1):
        size, stride, rate = window[axis - 1], strides[axis - 1], rates[axis - 1]
        starts = jnp.arange(0, x.shape[axis] - (size - 1) * rate, stride)
        x = jnp.take(x, starts[:, None] + rate * jnp.arange(size), axis, mode="clip")
    x = x.swapaxes(2, 3)
    return x.reshape(*x.shape[:3], window[0] * window[1], x.shape[-1])
