"""Reads the attributes with which ONNX places a sliding window, for convolutions and pools.

The results are keywords for `conv` and `pool` in `numerics.spatial`.
"""

import math
from collections.abc import Sequence
from typing import Any, TypedDict

import jax
import jax.numpy as jnp
from jax import Array

from onnx2jax.frontends.onnx.choices import check_choice
from onnx2jax.jax_support.faults import require
from onnx2jax.numerics.indices.ranges import is_ordered
from onnx2jax.numerics.spatial.windows import Padding, same_padding, spans, split_padding

AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


class Placement(TypedDict):
    strides: Sequence[int]
    padding: Padding
    dilations: Sequence[int]


def kernel_last(w: Array) -> Array:
    """ONNX's kernel [A, B, *K] as the [*K, B, A] that both kinds of convolution take."""
    if math.prod(w.shape[2:]) == 1:  # XLA folds a matrix's transpose into the product.
        return w.reshape(w.shape[:2]).T.reshape(*w.shape[2:], w.shape[1], w.shape[0])
    return w.transpose(*range(2, w.ndim), 1, 0)


def place_window(
    sizes: Sequence[Any],
    window: Sequence[int],
    *,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    **stated: Sequence[int],
) -> Placement:
    """Where a window slides over the spatial `sizes`. `ceil_mode` adds to the high padding."""
    at = _as_stated(len(sizes), window, auto_pad, **stated)
    if auto_pad.startswith("SAME"):
        upper = auto_pad == "SAME_UPPER"
        at["padding"] = same_padding(sizes, window, at["strides"], at["dilations"], upper)
        return at
    axes = list(zip(sizes, spans(window, at["dilations"]), at["strides"], strict=True))
    if ceil_mode:
        at["padding"] = [_rounded_up(*a, *p) for a, p in zip(axes, at["padding"], strict=True)]
    for (size, span, _), pair in zip(axes, at["padding"], strict=True):
        padded = size + sum(pair)
        message = f"its window covers {span} entries, but an axis has only {{}}"
        if is_ordered(padded, span - 1):
            raise ValueError(message.format(padded))
        if not is_ordered(span, padded):  # The size is symbolic, and may be too small.
            require(jnp.asarray(padded) >= span, message, padded)
    return at


def place_transposed_window(
    sizes: Sequence[Any],
    window: Sequence[int],
    *,
    auto_pad: str = "NOTSET",
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    **stated: Sequence[int],
) -> Placement:
    """The placement of a transposed convolution, whose padding is cropped from its result."""
    rank = len(sizes)
    at = _as_stated(rank, window, auto_pad, **stated)
    extras = per_axis("output_padding", output_padding, rank, least=0)
    if len(output_shape) == rank + 2:  # Some exporters include the batch and the channels.
        output_shape = output_shape[2:]
    targets = per_axis("output_shape", output_shape, rank, least=0)
    padding = []
    for axis, span in enumerate(spans(window, at["dilations"])):
        size, stride, (low, high) = sizes[axis], at["strides"][axis], at["padding"][axis]
        if output_shape or auto_pad.startswith("SAME"):
            full = stride * (size - 1) + extras[axis] + span
            total = full - (targets[axis] if output_shape else size * stride)
            # A result that is too short grows at its end, as with `output_padding`.
            low = jax.core.max_dim(split_padding(total, auto_pad == "SAME_UPPER")[0], 0)
            high = total - low
        padding.append((low, high - extras[axis]))
    at["padding"] = padding
    return at


def _as_stated(
    rank: int,
    window: Sequence[int],
    auto_pad: str,
    dilations: Sequence[int] = (),
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Placement:
    check_choice("auto_pad", auto_pad or "NOTSET", AUTO_PADS)
    if len(window) != rank or any(size < 1 for size in window):
        raise ValueError(f"a kernel of shape {list(window)} does not suit {rank} spatial axes")
    if kernel_shape and tuple(kernel_shape) != tuple(window):
        raise ValueError(f"kernel_shape is {list(kernel_shape)}, but the kernel is {list(window)}")
    pads = per_axis("pads", () if auto_pad == "VALID" else pads, 2 * rank, least=0)
    return Placement(
        strides=per_axis("strides", strides, rank, least=1),
        padding=list(zip(pads[:rank], pads[rank:], strict=True)),
        dilations=per_axis("dilations", dilations, rank, least=1),
    )


def per_axis(name: str, values: Sequence[int], count: int, least: int) -> tuple[int, ...]:
    if values and (len(values) != count or min(values) < least):
        raise ValueError(f"{name} must be {count} numbers of at least {least}, not {list(values)}")
    return tuple(values) or (least,) * count


def _rounded_up(size: Any, span: int, stride: int, low: int, high: int) -> tuple[Any, Any]:
    """Padding for one more, partial window, unless it would start beyond the data."""
    last = jax.core.min_dim(-((span - size - low - high) // stride), (size + low - 1) // stride)
    return low, jax.core.max_dim(last * stride + span - size - low, 0)
