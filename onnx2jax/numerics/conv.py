"""Convolutions of any rank, with channels last."""

from collections.abc import Sequence
from functools import partial

import jax
from jax import Array

from onnx2jax.numerics.cpu import conv as cpu
from onnx2jax.numerics.plain_conv import plain_conv, plain_conv_transpose
from onnx2jax.numerics.platforms import by_platform
from onnx2jax.numerics.windows import Padding, Window


def conv(
    x: Array,
    w: Array,
    *,
    strides: Sequence[int],
    padding: Padding,
    dilations: Sequence[int],
    groups: int,
) -> Array:
    """Correlates `x[N, *S, C]` with `w[*K, C / groups, M]`. Narrow integers give int32."""
    window = Window.of(w.shape[:-2], strides, padding, dilations)
    plain = partial(plain_conv, window=window, groups=groups)
    if not window.is_concrete_on(x) or not cpu.takes(x, w):
        return plain(x, w)
    return by_platform(x, w, cpu=partial(cpu.conv, window=window, groups=groups), default=plain)


def conv_transpose(
    x: Array,
    w: Array,
    *,
    strides: Sequence[int],
    padding: Padding,
    dilations: Sequence[int],
    groups: int,
) -> Array:
    """The transpose of `conv`, for `x[N, *S, C]` and `w[*K, M / groups, C]`.

    The padding is cropped from the full result, and a negative one adds zeros.
    """
    window = Window.of(w.shape[:-2], strides, padding, dilations)
    plain = partial(plain_conv_transpose, window=window, groups=groups)
    sizes = [*x.shape[1:], *window.covered(x)]
    if any(jax.export.is_symbolic_dim(n) or n <= 0 for n in sizes) or not cpu.takes(x, w):
        return plain(x, w)
    fast = partial(cpu.conv_transpose, window=window, groups=groups)
    return by_platform(x, w, cpu=fast, default=plain)
