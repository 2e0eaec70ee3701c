"""Slices and padding."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnx2jax.core.context import Context
from onnx2jax.core.static import Tensor, ints, is_static, namespace_for, to_device
from onnx2jax.frontends.tf.ops.shapes import items_of
from onnx2jax.frontends.tf.registry import op


@op("Slice", static=["size"], maybe_static=["begin"], folds=True)
def slice_(ctx: Context, x: Tensor, begin: Tensor, size: Tensor) -> Tensor:
    starts, sizes = items_of(ctx, 1), ints(size)
    if not len(starts) == len(sizes) == x.ndim:
        raise ValueError(f"it needs a beginning and a size for each of {x.ndim} axes")
    if any(n == -1 and is_traced(start) for start, n in zip(starts, sizes, strict=True)):
        starts = read_items(ctx, starts)
    lengths = [
        whole - at if n == -1 else n for at, n, whole in zip(starts, sizes, x.shape, strict=True)
    ]
    for at, n, whole in zip(starts, lengths, x.shape, strict=True):
        if all(isinstance(v, int) for v in (at, n, whole)) and not 0 <= at <= at + n <= whole:
            raise ValueError(f"{n} entries from {at} on do not fit in an axis of {whole}")
    if any(map(is_traced, starts)):
        # Unlike `dynamic_slice`, a gather does not move a window that sticks out.
        axes = tuple(range(x.ndim))
        return lax.gather(
            x, begin, lax.GatherDimensionNumbers(axes, (), axes), lengths, mode="fill"
        )
    stops = [at + n for at, n in zip(starts, lengths, strict=True)]
    return x[tuple(map(slice, starts, stops))] if is_static(x) else lax.slice(x, starts, stops)


def is_traced(item: Any) -> bool:
    return isinstance(item, jax.Array)


def read_items(ctx: Context, items: Sequence[Any]) -> list[Any]:
    """The items, with the value of each traced one."""
    traced = jnp.stack(list(filter(is_traced, items)))
    values = iter(ints(ctx.read(traced, "takes a slice whose size depends on data")))
    return [next(values) if is_traced(item) else item for item in items]


@op("Pad", "PadV2", static=["paddings"], folds=True)
def pad(x: Tensor, paddings: Tensor, value: Tensor = None) -> Tensor:
    widths = pairs(paddings)
    if len(widths) != x.ndim or any(isinstance(n, int) and n < 0 for n in ints(paddings)):
        raise ValueError(f"it needs two widths of 0 or more for each axis, not {widths}")
    value = np.zeros((), x.dtype) if value is None else value.reshape(())
    shape = [n + low + high for n, (low, high) in zip(x.shape, widths, strict=True)]
    if namespace_for(shape, x, value) is np:
        return np.pad(x, widths, constant_values=value) if widths else x
    return lax.pad(to_device(x), to_device(value), [(*width, 0) for width in widths])


@op("MirrorPad", static=["paddings"])
def mirror_pad(x: Array, paddings: Tensor, *, mode: str) -> Array:
    if mode not in ("REFLECT", "SYMMETRIC"):
        raise ValueError(f"the mode '{mode}' is neither REFLECT nor SYMMETRIC")
    for size, width in zip(x.shape, pairs(paddings), strict=True):
        if isinstance(size, int) and any(width) and max(width) > size - (mode == "REFLECT"):
            raise ValueError(f"an axis of {size} is too short to mirror {max(width)} entries")
    return jnp.pad(x, pairs(paddings), mode.lower())


def pairs(widths: Any) -> list[tuple[Any, Any]]:
    """The (low, high) pairs in a static value or an attribute."""
    flat = ints(widths)
    return list(zip(flat[::2], flat[1::2], strict=True))
