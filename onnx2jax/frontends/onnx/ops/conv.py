"""Conv and ConvTranspose."""

from typing import Any

from jax import Array

from onnx2jax.frontends.onnx.domains import op
from onnx2jax.frontends.onnx.windows import kernel_last, place_transposed_window, place_window
from onnx2jax.numerics import conv as numerics
from onnx2jax.numerics.layout import channels_first, channels_last


@op("Conv", product=True, spatial=True)
def conv(x: Array, w: Array, b: Array | None = None, *, group: int = 1, **window: Any) -> Array:
    at = place_window(x.shape[2:], w.shape[2:], **window)
    _check_channels(x, w.shape[1] * group, w, group)
    y = numerics.conv(channels_last(x), kernel_last(w), groups=group, **at)
    return channels_first(y if b is None else y + b)


@op("ConvTranspose", product=True, spatial=True)
def conv_transpose(
    x: Array, w: Array, b: Array | None = None, *, group: int = 1, **window: Any
) -> Array:
    at = place_transposed_window(x.shape[2:], w.shape[2:], **window)
    _check_channels(x, w.shape[0], w, group)
    y = numerics.conv_transpose(channels_last(x), kernel_last(w), groups=group, **at)
    return channels_first(y if b is None else y + b)


def _check_channels(x: Array, expected: int, w: Array, group: int) -> None:
    if group < 1 or w.shape[0] % group:
        raise ValueError(f"the kernel's {w.shape[0]} rows do not divide into {group} groups")
    if x.shape[1] != expected:
        raise ValueError(f"the input has {x.shape[1]} channels, but the kernel takes {expected}")
