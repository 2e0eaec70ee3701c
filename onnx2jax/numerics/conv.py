"""Convolutions of any rank, with channels last."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
from jax import Array

from onnx2jax.jax_support.kernel import Kernel
from onnx2jax.numerics.absorbing_conv import absorbing_conv
from onnx2jax.numerics.cpu import conv as cpu
from onnx2jax.numerics.plain_conv import plain_conv, plain_conv_transpose
from onnx2jax.numerics.windows import Padding, Window


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Filter:
    """The weights of a convolution, with all about it that does not depend on its input."""

    weights: Array
    strides: tuple[int, ...] = field(metadata={"static": True})
    dilations: tuple[int, ...] = field(metadata={"static": True})
    groups: int = field(metadata={"static": True})
    transposed: bool = field(default=False, metadata={"static": True})
    forms: Any = None  # The weights as a platform's kernels would otherwise have to make them.

    def window(self, padding: Padding) -> Window:
        return Window.of(self.weights.shape[:-2], self.strides, padding, self.dilations)

    def for_cpu(self, may_copy: bool) -> "Filter":
        make = cpu.transposed_forms if self.transposed else partial(cpu.forms, may_copy=may_copy)
        window = self.window([(0, 0)] * len(self.strides))
        return dataclasses.replace(self, forms=make(self.weights, window, self.groups))


def convolve(x: Array, filter: Filter, padding: Padding) -> Array:
    """Correlates `x[N, *S, C]` with weights `[*K, C / groups, M]`. Narrow integers give int32.

    A transposed filter has weights `[*K, M / groups, C]`. Its padding is cropped from the full
    result, and a negative one adds zeros.
    """
    kernel = _CONV_TRANSPOSE if filter.transposed else _CONV
    window = filter.window(padding)
    return kernel(x, filter.weights, filter.forms, window=window, groups=filter.groups)[0]


def conv(
    x: Array,
    w: Array,
    *,
    strides: Sequence[int],
    padding: Padding,
    dilations: Sequence[int],
    groups: int,
) -> Array:
    return convolve(x, Filter(w, tuple(strides), tuple(dilations), groups), padding)


_CONV = Kernel(
    "conv",
    lambda x, w, _, **how: [plain_conv(x, w, **how)],
    cpu=lambda x, w, forms, **how: [cpu.conv(x, w, forms=forms or {}, **how)],
    cpu_transformable=lambda x, w, _, **how: [cpu.conv(x, w, **how)],
    transformable=lambda x, w, _, **how: [absorbing_conv(plain_conv, False, x=x, w=w, **how)],
    guards_first=True,
    is_bilinear=True,
)
_CONV_TRANSPOSE = Kernel(
    "conv_transpose",
    lambda x, w, _, **how: [plain_conv_transpose(x, w, **how)],
    cpu=lambda x, w, forms, **how: [cpu.conv_transpose(x, w, forms=forms or {}, **how)],
    cpu_transformable=lambda x, w, _, **how: [cpu.conv_transpose(x, w, **how)],
    transformable=lambda x, w, _, **how: [
        absorbing_conv(plain_conv_transpose, True, x=x, w=w, **how)
    ],
    guards_first=True,
    is_bilinear=True,
)
