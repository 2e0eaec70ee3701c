"""Reduces sliding windows by combining shifted slices, one axis after another."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import jax
from jax import Array, lax

from onnx2jax.jax_support.kernel import materialized
from onnx2jax.numerics.windows import Window, pad

RUN = 4
"""A window over twice as long is made of runs of this many, which its neighbours share."""


def suits(x: Array, window: Window) -> bool:
    """XLA has a good kernel of its own for large windows that tile the image."""
    return window.is_concrete_on(x) and not (window.is_tiling and sum(window.shape) > 4 * RUN)


def slide(combine: Callable[[Any, Any], Any], x: Any, fill: Any, window: Window) -> Any:
    """`x` is a pytree of arrays `[N, *S, C]`. Entries are combined in row-major order."""
    x = jax.tree.map(lambda x, fill: pad(x, window.padding, fill), x, fill)
    is_long = math.prod(window.shape) > 4 * RUN
    for axis in reversed(range(len(window.shape))):
        x = materialized(x, firmly=True) if is_long else x
        x = _along(
            combine, x, 1 + axis, window.shape[axis], window.strides[axis], window.dilations[axis]
        )
    # XLA stores what is padded, and would read that out of order for a transposition that follows.
    return materialized(x, firmly=is_long) if is_long or any(map(any, window.padding)) else x


def _along(
    combine: Callable[[Any, Any], Any], x: Any, axis: int, size: int, stride: int, dilation: int
) -> Any:
    starts = jax.tree.leaves(x)[0].shape[axis] - (size - 1) * dilation

    def cut(x: Any, start: int, length: int, step: int) -> Any:
        return jax.tree.map(lambda x: lax.slice_in_dim(x, start, start + length, step, axis), x)

    runs, terms = size // RUN if size > 2 * RUN else 0, []
    if runs:
        step = math.gcd(stride, RUN * dilation)
        shared = materialized(_along(combine, x, axis, RUN, step, dilation), firmly=True)
        whole = _along(combine, shared, axis, runs, stride // step, RUN * dilation // step)
        terms.append(cut(whole, 0, math.ceil(starts / stride), 1))
    terms += [cut(x, tap * dilation, starts, stride) for tap in range(runs * RUN, size)]
    return reduce(combine, terms)
