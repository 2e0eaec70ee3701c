"""Resize and Upsample."""

from collections.abc import Sequence
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.export import is_symbolic_dim
from numpy.lib.array_utils import normalize_axis_tuple

from onnx2jax.frontends.onnx.choices import check_choice, chosen
from onnx2jax.frontends.onnx.domains import op
from onnx2jax.graph.dtypes import is_float
from onnx2jax.graph.limits import MAX_HOST_ELEMENTS
from onnx2jax.graph.static import Tensor, ints, namespace
from onnx2jax.jax_support.kernel import materialized
from onnx2jax.numerics.elementwise import widened
from onnx2jax.numerics.spatial import resize as numerics
from onnx2jax.numerics.spatial.channels import channels_first, channels_last

CROP = "tf_crop_and_resize"
TRANSFORMS = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "align_corners",
    "asymmetric",
    CROP,
)
ROUNDINGS = {
    "round_prefer_floor": lambda x: namespace(x).ceil(x - 0.5),
    "round_prefer_ceil": lambda x: namespace(x).floor(x + 0.5),
    "floor": lambda x: namespace(x).floor(x),
    "ceil": lambda x: namespace(x).ceil(x),
}


class Change(NamedTuple):
    """What happens to one axis. The sizes may be symbolic, and the scale is then traced."""

    axis: int
    before: Any
    after: Any
    scale: Any


@op("Resize", since=11, static=["scales", "sizes"], maybe_static=["roi"], spatial=True)
def resize(
    x: Array,
    roi: Tensor = None,
    scales: np.ndarray | None = None,
    sizes: np.ndarray | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Array:
    transform = coordinate_transformation_mode
    check_choice("coordinate_transformation_mode", transform, TRANSFORMS)
    check_choice("mode", mode, ("nearest", "linear", "cubic"))
    rounding = chosen("nearest_mode", nearest_mode, ROUNDINGS)
    axes = normalize_axis_tuple(tuple(axes or range(x.ndim)), x.ndim)
    changes = _changes(x.shape, axes, scales, sizes, keep_aspect_ratio_policy)
    regions = _regions(roi if transform == CROP else None, len(axes))
    kernel = numerics.cubic(cubic_coeff_a) if mode == "cubic" else numerics.LINEAR
    interpolate = partial(
        numerics.interpolate, exclude_outside=exclude_outside > 0, reads_unweighted=not antialias
    )

    y = x if mode == "nearest" else _as_float(x)
    outside: Any = False
    steps = [
        (change, region)
        for change, region in zip(changes, regions, strict=True)
        if change.after != change.before or region is not None or not _is_one(change.scale)
    ]
    is_image = x.ndim > 2 and all(change.axis > 1 for change, _ in steps)
    # The last axes cost the most to gather, so they have their turn while the array is small.
    shrinks = antialias and any(_stretch(change) > 1 for change, _ in steps if mode != "nearest")
    is_image = is_image and not (shrinks and isinstance(x.shape[1], int) and x.shape[1] < 8)
    y = channels_last(y) if is_image else y
    if is_image and steps and not shrinks:  # XLA would compute a pixel again for each of its uses.
        y = materialized(y, firmly=True)
    for change, region in steps if shrinks else reversed(steps):
        axis = change.axis - is_image
        if mode == "nearest":
            # Which side of a tie a position falls on depends on rounding. Exporters use float32.
            where = _coordinates(change, transform, region, np.float32)
            y = numerics.nearest(y, axis, rounding(where))
        else:
            # A region that the device computes is not worth float64, which a TPU lacks.
            is_wide = namespace(region) is np or y.dtype == np.float64
            where = _coordinates(change, transform, region, np.float64 if is_wide else np.float32)
            stretch = _stretch(change) if antialias else 1.0
            y = interpolate(y, axis, where, kernel, stretch=stretch)
        if region is not None:
            beyond = (where < 0) | (where > change.before - 1)
            outside = outside | beyond.reshape(change.after, *[1] * (x.ndim - change.axis - 1))
    y = channels_first(y) if is_image else y
    if outside is not False:
        y = jnp.where(outside, jnp.asarray(extrapolation_value).astype(y.dtype), y)
    if is_float(y) and not jnp.issubdtype(x.dtype, jnp.inexact):
        y = jnp.round(y)  # XLA's conversion then saturates.
    return y.astype(x.dtype)


@op("Resize", since=10, static=["scales"])
@op("Upsample", since=9, static=["scales"])
def upsample(x: Array, scales: np.ndarray, *, mode: str = "nearest") -> Array:
    if mode != "nearest":
        mode = "linear" if mode == "bilinear" else mode
        return resize(x, None, scales, mode=mode, coordinate_transformation_mode="asymmetric")
    for change in _changes(x.shape, range(x.ndim), scales, None, "stretch"):
        if change.scale != 1:
            where = _coordinates(change, "asymmetric", None, np.float32)
            rounding = ROUNDINGS["ceil" if change.scale < 1 else "floor"]
            x = numerics.nearest(x, change.axis, rounding(where))
    return x


@op("Upsample")
def upsample_by_attributes(
    x: Array,
    *,
    scales: Sequence[float] = (),
    height_scale: float = 1.0,
    width_scale: float = 1.0,
    mode: str = "nearest",
) -> Array:
    return upsample(x, np.array(scales or (1, 1, height_scale, width_scale), np.float32), mode=mode)


def _changes(
    shape: Sequence[Any],
    axes: Sequence[int],
    scales: np.ndarray | None,
    sizes: np.ndarray | None,
    policy: str,
) -> list[Change]:
    check_choice("keep_aspect_ratio_policy", policy, ("stretch", "not_larger", "not_smaller"))
    given = [np.ravel(x) for x in (scales, sizes) if x is not None and x.size]
    if len(given) != 1 or len(given[0]) != len(axes):
        raise ValueError(f"it needs either scales or sizes, with {len(axes)} entries")
    before = [shape[axis] for axis in axes]
    if sizes is None or not sizes.size:
        factors = [float(scale) for scale in given[0]]
        after = list(map(_scaled, before, factors))
    else:
        after = list(ints(sizes))
        pairs = zip(before, after, strict=True)
        factors = [1.0 if new == old or old == 0 else new / old for old, new in pairs]
        if policy != "stretch":
            factors = [(min if policy == "not_larger" else max)(factors)] * len(axes)
            after = [int(factors[0] * size + 0.5) for size in before]
    for old, new in zip(before, after, strict=True):
        if not is_symbolic_dim(new) and not 0 <= new <= (0 if old == 0 else MAX_HOST_ELEMENTS):
            raise ValueError(f"an axis of size {old} cannot be resized to {new}")
    return list(map(Change, axes, before, after, factors))


def _scaled(size: Any, scale: float) -> Any:
    if not 0 < scale < np.inf:
        raise ValueError(f"scales must be positive, not {scale}")
    if not is_symbolic_dim(size):
        # In float32, as the scale is: 0.7 times 10 is meant to be 7.
        return size if scale == 1 else int(np.float32(scale) * np.float32(size))
    ratio = Fraction(scale)
    if ratio.denominator > 1024:
        raise ValueError(f"the symbolic size {size} cannot be scaled by {scale}; fix that size")
    return size * ratio.numerator // ratio.denominator


def _is_one(scale: Any) -> bool:
    return isinstance(scale, float) and scale == 1


def _stretch(change: Change) -> float:
    """How much wider the kernel must be against aliasing."""
    if not isinstance(change.scale, float):
        raise ValueError("antialiasing needs fixed sizes for the resized axes")
    return max(1 / change.scale, 1.0) if change.after != 0 else 1.0


def _regions(roi: Tensor, count: int) -> list[Tensor]:
    """The start and end for each axis, or `None` for the whole axis."""
    if roi is None or roi.size == 0:
        return [None] * count
    if roi.size != 2 * count:
        raise ValueError(f"roi must have {2 * count} entries")
    pairs = roi.reshape(2, count).T
    return [None if namespace(pair) is np and list(pair) == [0, 1] else pair for pair in pairs]


def _coordinates(change: Change, transform: str, region: Tensor, dtype: Any) -> Tensor:
    """Where in the input each output entry lies."""
    _, before, after, scale = change
    xp: Any = jnp if is_symbolic_dim(before) or is_symbolic_dim(after) else np
    index = xp.arange(after, dtype=dtype)
    before, last, scale = (xp.asarray(x, dtype) for x in (before, after - 1, scale))
    if transform == "asymmetric":
        return index / scale
    if transform == "align_corners":
        return index * (before - 1) / xp.maximum(last, 1)
    if transform == CROP:
        share = xp.where(last == 0, 0.5, index / xp.maximum(last, 1))
        if region is not None:
            start, end = region.astype(dtype)
            share = start * (1 - share) + end * share
        return share * (before - 1)
    centres = (index + 0.5) / scale
    if transform == "tf_half_pixel_for_nn":
        return centres
    if transform == "half_pixel_symmetric" and after != 0:
        return before / 2 * (1 - (last + 1) / (scale * before)) + centres - 0.5
    return xp.where((last == 0) & (transform == "pytorch_half_pixel"), 0, centres - 0.5)


def _as_float(x: Array) -> Array:
    if jnp.issubdtype(x.dtype, jnp.inexact):
        return widened(x)
    return x.astype(np.float64 if x.dtype.itemsize > 2 else np.float32)
