"""Conv and ConvTranspose."""

from collections.abc import Callable, Sequence
from typing import Any

from jax import Array

from onnx2jax.frontends.onnx import windows
from onnx2jax.frontends.onnx.domains import op
from onnx2jax.numerics.preparation import preparation
from onnx2jax.numerics.spatial.channels import channels_first, channels_last, with_bias
from onnx2jax.numerics.spatial.conv import Filter, convolve
from onnx2jax.numerics.spatial.windows import Padding


def _filter_maker(transposed: bool) -> Callable[..., Filter]:
    @preparation
    def make(
        w: Array, *, group: int = 1, strides: Sequence[int] = (), dilations: Sequence[int] = ()
    ) -> Filter:
        if group < 1 or w.shape[0] % group:
            raise ValueError(f"the kernel's {w.shape[0]} rows do not divide into {group} groups")
        strides = windows.per_axis("strides", strides, w.ndim - 2, least=1)
        dilations = windows.per_axis("dilations", dilations, w.ndim - 2, least=1)
        return Filter(windows.kernel_last(w), strides, dilations, group, transposed)

    return make


as_filter, _as_transposed_filter = _filter_maker(False), _filter_maker(True)


@op("Conv", product=True, spatial=True, prepare={"w": as_filter})
def conv(x: Array, w: Array, b: Array | None = None, *, group: int = 1, **window: Any) -> Array:
    filter = as_filter(w, group=group, **_steps(window))
    *shape, channels, _ = filter.weights.shape
    at = windows.place_window(x.shape[2:], shape, **window)
    return _filtered(x, filter, b, channels * group, at["padding"])


@op("ConvTranspose", product=True, spatial=True, prepare={"w": _as_transposed_filter})
def conv_transpose(
    x: Array, w: Array, b: Array | None = None, *, group: int = 1, **window: Any
) -> Array:
    filter = _as_transposed_filter(w, group=group, **_steps(window))
    *shape, _, channels = filter.weights.shape
    at = windows.place_transposed_window(x.shape[2:], shape, **window)
    return _filtered(x, filter, b, channels, at["padding"])


def _steps(window: dict[str, Any]) -> dict[str, Any]:
    return {name: window.get(name, ()) for name in ("strides", "dilations")}


def _filtered(x: Array, filter: Filter, b: Array | None, channels: int, padding: Padding) -> Array:
    if x.shape[1] != channels:
        raise ValueError(f"the input has {x.shape[1]} channels, but the kernel takes {channels}")
    y = convolve(channels_last(x), filter, padding)
    return channels_first(with_bias(y, b))
