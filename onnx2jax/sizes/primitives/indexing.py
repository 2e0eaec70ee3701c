"""Rules for reading and writing at computed positions: dynamic slices, gathers and scatters."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.core import max_dim
from jax.extend.core import JaxprEqn

from onnx2jax.jax_support.equations import bind, shapes_of
from onnx2jax.sizes.padder import Padder, Shape, neutral, rule, with_capacity
from onnx2jax.sizes.symbols import Dim, is_bounded

Mode = lax.GatherScatterMode


def _with_room(padder: Padder, x: Array, shape: Shape, window: Shape) -> Array:
    """`x` with room for a padded window at any true start, so that XLA does not move one."""
    pairs = zip(shape, window, x.shape, strict=True)
    ends = ((padder.sizes.range(n - w)[1] + padder.sizes.capacity(w), old) for n, w, old in pairs)
    return with_capacity(x, [max_dim(*pair) for pair in ends])


def _clamped(padder: Padder, starts: Sequence[Array], shape: Shape, window: Shape) -> list[Array]:
    lasts = (padder.size(n - w) for n, w in zip(shape, window, strict=True))
    return [jnp.clip(i, 0, last).astype(i.dtype) for i, last in zip(starts, lasts, strict=True)]


@rule("dynamic_slice")
def _dynamic_slice(padder: Padder, eqn: JaxprEqn, x: Array, *starts: Array) -> Array:
    shape, window = shapes_of(eqn.invars)[0], eqn.params["slice_sizes"]
    x, at = _with_room(padder, x, shape, window), _clamped(padder, starts, shape, window)
    return bind(eqn, x, *at, slice_sizes=padder.capacity(window))


@rule("dynamic_update_slice")
def _dynamic_update(padder: Padder, eqn: JaxprEqn, x: Array, new: Array, *starts: Array) -> Array:
    shape, window, *_ = shapes_of(eqn.invars)
    x, at = _with_room(padder, x, shape, window), _clamped(padder, starts, shape, window)
    for axis, dim in enumerate(window):
        if is_bounded(dim) and dim != shape[axis]:
            old = lax.dynamic_slice(x, at, new.shape)
            new = jnp.where(padder.within(new.shape, axis, dim), new, old)
    return bind(eqn, x, new, *at)


def _checked(padder: Padder, indices: Array, lasts: Sequence[Dim], mode: Any) -> Array:
    """The indices, with those beyond the last true start clipped, or -1 if `mode` drops them."""
    if not any(map(is_bounded, lasts)):
        return indices
    indices = indices if indices.dtype == jnp.int64 else indices.astype(jnp.int32)
    limits = jnp.stack([jnp.asarray(padder.size(last), indices.dtype) for last in lasts])
    return jnp.where(indices > limits, -1 if mode == Mode.FILL_OR_DROP else limits, indices)


@rule("gather")
def _gather(padder: Padder, eqn: JaxprEqn, x: Array, indices: Array) -> Array:
    shape, window = shapes_of(eqn.invars)[0], eqn.params["slice_sizes"]
    lasts = [shape[axis] - window[axis] for axis in eqn.params["dimension_numbers"].start_index_map]
    indices = _checked(padder, indices, lasts, eqn.params["mode"])
    promises = {"unique_indices": False, "indices_are_sorted": False}
    x = _with_room(padder, x, shape, window)
    return bind(eqn, x, indices, slice_sizes=padder.capacity(window), **promises)


@rule("scatter scatter-add scatter-max scatter-min scatter-mul scatter-sub")
def _scatter(padder: Padder, eqn: JaxprEqn, x: Array, indices: Array, updates: Array) -> Array:
    (shape, grid, written), numbers = shapes_of(eqn.invars), eqn.params["dimension_numbers"]
    x, indices, updates = map(jnp.asarray, (x, indices, updates))  # A literal may be a bool.
    single = {*numbers.inserted_window_dims, *numbers.operand_batching_dims}
    spanned = dict(
        zip((a for a in range(x.ndim) if a not in single), numbers.update_window_dims, strict=True)
    )
    window = [written[spanned[axis]] if axis in spanned else 1 for axis in range(x.ndim)]
    lasts = [shape[axis] - window[axis] for axis in numbers.scatter_dims_to_operand_dims]
    if eqn.params["mode"] == Mode.CLIP:
        indices = jnp.clip(indices, 0, jnp.stack([jnp.asarray(padder.size(n)) for n in lasts]))
    indices = _checked(padder, indices, lasts, Mode.FILL_OR_DROP)
    indices = padder.masked(indices.astype(int), grid, range(len(grid) - 1), -1)
    x = _with_room(padder, x, shape, window)

    def scattered(x: Array, updates: Array) -> Array:
        return bind(eqn, x, indices, updates, mode=Mode.FILL_OR_DROP, indices_are_sorted=False)

    # A window that is shorter than its axis has padding that lies on true entries.
    short = [spanned[axis] for axis in spanned if window[axis] != shape[axis]]
    if eqn.primitive.name != "scatter" or not any(is_bounded(written[axis]) for axis in short):
        fill = neutral(eqn.primitive.name, updates.dtype)
        return scattered(x, padder.masked(updates, written, short, fill))
    is_true = padder.masked(jnp.ones(updates.shape, bool), written, short, False)
    return jnp.where(scattered(jnp.zeros(x.shape, bool), is_true), scattered(x, updates), x)
