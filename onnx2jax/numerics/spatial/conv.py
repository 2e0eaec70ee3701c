"""Convolutions of any rank, with channels last."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike

from onnx2jax.jax_support.absorbing import absorbing_multiply
from onnx2jax.jax_support.expansion import jvp_of_some
from onnx2jax.jax_support.kernel import Kernel
from onnx2jax.numerics.spatial.windows import Padding, PerAxis, Window, spread

Convolution = Callable[[Array, Array, Window, int], Array]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Filter:
    """The weights of a convolution, and the settings that do not depend on its input."""

    weights: Array
    strides: tuple[int, ...] = field(metadata={"static": True})
    dilations: tuple[int, ...] = field(metadata={"static": True})
    groups: int = field(metadata={"static": True})
    transposed: bool = field(default=False, metadata={"static": True})
    ready: Any = None  # What a platform has made of the weights in advance.

    def window(self, padding: Padding) -> Window:
        return Window.of(self.weights.shape[:-2], self.strides, padding, self.dilations)


def convolve(x: Array, filter: Filter, padding: Padding) -> Array:
    """Correlates `x[N, *S, C]` with weights `[*K, C / groups, M]`. Narrow integers give int32.

    A transposed filter has weights `[*K, M / groups, C]`. Its padding is cropped from the full
    result, and a negative one adds zeros.
    """
    kernel = CONV_TRANSPOSE if filter.transposed else CONV
    window = filter.window(padding)
    return kernel(x, filter.weights, filter.ready, window=window, groups=filter.groups)[0]


def plain_conv(
    x: Array, w: Array, window: Window, groups: int, spacing: PerAxis | None = None
) -> Array:
    """The convolution as XLA's own operation, after setting the entries of `x` `spacing` apart."""
    if not jnp.issubdtype(x.dtype, jnp.integer):
        return _xla_conv(x, w, window, groups, spacing)
    how: dict[str, Any] = {"window": window, "groups": groups, "spacing": spacing}
    gpu = partial(patch_product, **how)
    return lax.platform_dependent(x, w, cuda=gpu, rocm=gpu, default=partial(_xla_conv, **how))


def _xla_conv(x: Array, w: Array, window: Window, groups: int, spacing: PerAxis | None) -> Array:
    if any(jax.export.is_symbolic_dim(width) for pair in window.padding for width in pair):
        x, window, spacing = spread(x, window.padding, spacing), window.unpadded(), None
    last = x.ndim - 1
    layout = (0, last, *range(1, last))
    numbers = lax.ConvDimensionNumbers(layout, (last, last - 1, *range(last - 1)), layout)
    _, strides, padding, dilations = window
    conv = partial(lax.conv_general_dilated, preferred_element_type=_result_type(x))
    return conv(x, w, strides, padding, spacing, dilations, numbers, feature_group_count=groups)


def patch_product(
    x: Array, w: Array, window: Window, groups: int, spacing: PerAxis | None = None
) -> Array:
    """The convolution as a matrix product, since a GPU has no exact convolution of integers."""
    x, rank, outputs = spread(x, window.padding, spacing), len(window.shape), w.shape[-1]
    counts = [jax.core.max_dim(n, 0) for n in window.unpadded().positions(x)]
    if 0 in (*counts, *w.shape):
        return jnp.zeros((x.shape[0], *counts, outputs), _result_type(x))
    for axis in reversed(range(rank)):
        starts = jnp.arange(counts[axis]) * window.strides[axis]
        places = starts[:, None] + jnp.arange(window.shape[axis]) * window.dilations[axis]
        x = jnp.moveaxis(jnp.take(x, places, 1 + axis, mode="clip"), 2 + axis, 1 + rank)
    taps, inputs = math.prod(window.shape), w.shape[-2]
    x = x.reshape(x.shape[0], *counts, taps, groups, inputs)
    w = w.reshape(taps, inputs, groups, outputs // groups)
    y = jnp.einsum("...tgc,tcgm->...gm", x, w, preferred_element_type=_result_type(x))
    return y.reshape(x.shape[0], *counts, outputs)


def _result_type(x: Array) -> DTypeLike | None:
    return jnp.int32 if jnp.issubdtype(x.dtype, jnp.integer) and x.dtype.itemsize < 4 else None


def plain_conv_transpose(x: Array, w: Array, window: Window, groups: int) -> Array:
    return plain_conv(x, reversed_weights(w, groups), window.reversed(), groups, window.strides)


def reversed_weights(w: Array, groups: int) -> Array:
    """The weights that send each tap back: mirrored, with inputs and outputs exchanged."""
    *shape, outputs, inputs = w.shape
    w = jnp.flip(w, range(len(shape))).reshape(*shape, outputs, groups, inputs // groups)
    return jnp.swapaxes(w, -1, -3).reshape(*shape, inputs // groups, groups * outputs)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2, 3))
def absorbing_conv(
    convolve: Convolution, is_transposed: bool, window: Window, groups: int, x: Array, w: Array
) -> Array:
    """`convolve(x, w, window, groups)`, with an unused NaN in `x` kept out of `w`'s gradient."""
    return convolve(x, w, window, groups)


@partial(absorbing_conv.defjvp, symbolic_zeros=True)
def _absorbing_jvp(
    convolve: Any, is_transposed: bool, window: Window, groups: int, primals: Any, tangents: Any
) -> tuple[Array, Array]:
    product = partial(absorbing_conv, convolve, is_transposed, window, groups)
    plain = partial(convolve, window=window, groups=groups)

    @partial(jax.checkpoint, prevent_cse=False)  # The backward pass keeps only `x`.
    def weigh(x: Array, dw: Array) -> Array:
        is_finite = jnp.isfinite(x)
        slope = plain(jnp.where(is_finite, x, 0), dw)
        is_odd = ~is_finite.reshape(*x.shape[:-1], groups, x.shape[-1] // groups).all(-1)
        reach = (window.reversed(), window.strides) if is_transposed else (window, None)
        is_spoilt = jnp.repeat(_any_in_window(is_odd, *reach), slope.shape[-1] // groups, -1)
        return absorbing_multiply(slope, jnp.where(is_spoilt, jnp.nan, 1).astype(slope.dtype))

    (x, _), (dx, dw) = primals, tangents
    terms = [] if isinstance(dx, SymbolicZero) else [jvp_of_some(plain, primals, {0: dx})[1]]
    terms += [] if isinstance(dw, SymbolicZero) else [weigh(x, dw)]
    return product(*primals), reduce(lax.add, terms)


def _any_in_window(flags: Array, window: Window, spacing: PerAxis | None) -> Array:
    """Whether each window holds one of `flags[N, *S, C]`, which lie `spacing` apart."""
    return window.unpadded().reduced(spread(flags, window.padding, spacing), False, lax.bitwise_or)


def _kernel(name: str, plain: Callable[..., Array], is_transposed: bool) -> Kernel:
    """A kernel of `x`, the weights, and the ready-made weights that only a platform reads."""
    return Kernel(
        name,
        lambda x, w, _, **how: plain(x, w, **how),
        transformable=lambda x, w, _, **how: absorbing_conv(plain, is_transposed, x=x, w=w, **how),
        guards_first=True,
        is_bilinear=True,
    )


CONV = _kernel("conv", plain_conv, False)
CONV_TRANSPOSE = _kernel("conv_transpose", plain_conv_transpose, True)
