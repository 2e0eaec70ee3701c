"""The paddings SAME and VALID, and the number of a convolution's groups."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from onnx2jax.numerics.spatial.conv import Filter
from onnx2jax.numerics.spatial.windows import same_padding


def named_padding(
    padding: str,
    sizes: Sequence[Any],
    window: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
) -> list[tuple[Any, Any]]:
    """The (low, high) padding of each spatial axis."""
    if padding == "VALID":
        return [(0, 0)] * len(sizes)
    if padding == "SAME":
        return list(same_padding(sizes, window, strides, dilations))
    raise ValueError(f"the padding '{padding}' is not one that this operator knows")


def grouped(filter: Filter, channels: int) -> Filter:
    """The filter with as many groups as an input of `channels` needs."""
    groups, rest = divmod(channels, filter.weights.shape[-2])
    if rest:
        raise ValueError(
            f"a filter for {filter.weights.shape[-2]} channels does not fit {channels}"
        )
    is_same = groups == filter.groups
    return filter if is_same else dataclasses.replace(filter, groups=groups, ready=None)
