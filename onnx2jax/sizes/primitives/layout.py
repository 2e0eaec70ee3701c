"""Rules for the primitives that make arrays, or map or move entries without combining them."""

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import max_dim
from jax.extend.core import JaxprEqn

from onnx2jax.jax_support.equations import ELEMENTWISE, bind, result_type, shapes_of
from onnx2jax.sizes.padder import Padder, Shape, Unbounded, padded_along, rule
from onnx2jax.sizes.symbols import indices_in, is_bounded


@rule(" ".join(ELEMENTWISE))
@rule("bitcast_convert_type routed squeeze stack transpose unstack")
def _unaffected(_: Padder, eqn: JaxprEqn, *args: Array) -> Any:
    return bind(eqn, *args)


@rule("broadcast_in_dim empty iota")
def _with_shape(padder: Padder, eqn: JaxprEqn, *args: Array) -> Array:
    return bind(eqn, *args, shape=padder.capacity(eqn.params["shape"]))


@rule("dim_as_value")
def _size(padder: Padder, eqn: JaxprEqn) -> Array:
    dtype = result_type(eqn).dtype  # A multiple of a size may need all 64 bits.
    used = indices_in(eqn.params["dim"])
    true = {index: size.astype(dtype) for index, size in padder.true.items() if index in used}
    return replace(padder, true=true).size(eqn.params["dim"])


@rule("random_bits")
def _random_bits(padder: Padder, eqn: JaxprEqn, key: Array) -> Any:
    """The draws of the true shape. A draw depends on its flat position, so they are made flat."""
    shape = eqn.params["shape"]
    flat = bind(eqn, key, shape=padder.capacity([math.prod(shape)]))
    old, new = (*key.shape, math.prod(shape)), (*key.shape, *shape)
    return jax.tree.map(lambda bits: _reshaped(padder, bits, old, new), flat)


@rule("reshape")
def _reshape(padder: Padder, eqn: JaxprEqn, x: Array) -> Array:
    old, new = shapes_of([*eqn.invars, *eqn.outvars])
    # JAX does not compare symbolic sizes here. A quotient may be exact for the sizes that occur.
    gap = math.prod(old) - math.prod(new)
    if padder.sizes.range(gap) != (0, 0):
        if not re.search("floordiv|mod", str(gap)):
            raise Unbounded("a reshape fits only some of the sizes")
        padder.sizes.zeros.append(gap)
    if order := eqn.params["dimensions"]:
        x, old = x.transpose(order), [old[axis] for axis in order]
    return _reshaped(padder, x, old, new)


def _reshaped(padder: Padder, x: Array, old: Shape, new: Shape) -> Array:
    """`x` from the true shape `old` in `new`. Each group of axes is flattened, then split."""
    if 0 in new:
        return jnp.zeros(padder.capacity(new), x.dtype)
    groups, done = list(_groups(old, new)), 0
    x = x.reshape([math.prod(padder.capacity(before)) for before, _ in groups])
    for before, after in groups:
        wanted = padder.capacity(after)
        if _is_contiguous(before) and _is_contiguous(after):
            x = padded_along(x, done, 0, math.prod(wanted) - x.shape[done])
            x = x.reshape(*x.shape[:done], *wanted, *x.shape[done + 1 :])
        else:
            x = jnp.take(x, _sources(padder, before, after), done, mode="clip")
        done += len(after)
    return x


def _groups(old: Shape, new: Shape) -> Iterator[tuple[Shape, Shape]]:
    """The shortest runs of axes that have equally many entries before and after."""
    for i, j in sorted(itertools.product(range(len(old) + 1), range(len(new) + 1)), key=sum)[1:]:
        if math.prod(old[:i]) == math.prod(new[:j]) and math.prod(old[i:]) == math.prod(new[j:]):
            yield old[:i], new[:j]
            yield from _groups(old[i:], new[j:])
            return
    if old or new:  # JAX knows them to be equal, but writes them differently.
        yield old, new


def _is_contiguous(shape: Shape) -> bool:
    """Whether all the padding comes after all the true entries."""
    return not any(map(is_bounded, shape[1:]))


def _sources(padder: Padder, old: Shape, new: Shape) -> Array:
    """For each position of the new shape, the flat one in the old shape's capacity."""
    flat: Any = 0
    for axis, dim in enumerate(new):
        flat = flat * padder.size(dim) + lax.broadcasted_iota(jnp.int32, padder.capacity(new), axis)
    source, stride = 0, 1
    for dim, capacity in zip(old[:0:-1], padder.capacity(old[:0:-1]), strict=True):
        size = jnp.maximum(padder.size(dim), 1)
        source, flat, stride = source + flat % size * stride, flat // size, stride * capacity
    return source + flat * stride


@rule("slice")
def _slice(padder: Padder, eqn: JaxprEqn, x: Array) -> Array:
    counts = padder.capacity(shapes_of(eqn.outvars)[0])
    strides = eqn.params["strides"] or [1] * x.ndim
    for axis, start in enumerate(eqn.params["start_indices"]):
        if is_bounded(strides[axis]):
            raise Unbounded("the step of a slice is bounded")
        x = padder.window(x, axis, start, max_dim((counts[axis] - 1) * strides[axis] + 1, 0))
    return lax.slice(x, [0] * x.ndim, x.shape, strides)


@rule("split")
def _split(padder: Padder, eqn: JaxprEqn, x: Array) -> list[Array]:
    sizes, axis = eqn.params["sizes"], eqn.params["axis"]
    starts = itertools.accumulate(sizes, initial=0)
    pieces = zip(starts, padder.capacity(sizes), strict=False)
    return [padder.window(x, axis, start, length) for start, length in pieces]


@rule("concatenate")
def _concatenate(padder: Padder, eqn: JaxprEqn, *parts: Array) -> Array:
    axis = eqn.params["dimension"]
    sizes = [shape[axis] for shape in shapes_of(eqn.invars)]
    if not any(map(is_bounded, sizes[:-1])):
        return bind(eqn, *parts)
    starts = list(itertools.accumulate(sizes[:-1], initial=0))
    room = parts[0].shape[axis]
    for start, part in zip(starts, parts, strict=True):
        room = max_dim(room, padder.sizes.range(start)[1] + part.shape[axis])
    y = padded_along(parts[0], axis, 0, room - parts[0].shape[axis])
    for start, part in zip(starts[1:], parts[1:], strict=True):
        at = padder.size(start)
        y = lax.dynamic_update_slice_in_dim(y, part, at, axis, allow_negative_indices=False)
    return y


@rule("pad")
def _pad(padder: Padder, eqn: JaxprEqn, x: Array, fill: Array) -> Array:
    shape, config = shapes_of(eqn.invars)[0], eqn.params["padding_config"]
    if any(is_bounded(interior) for _, _, interior in config):
        raise Unbounded("the gaps between entries are bounded")
    moving = [a for a, widths in enumerate(config) if any(map(is_bounded, (shape[a], *widths)))]
    x = lax.pad(x, fill, [(0, 0, w[2]) if a in moving else w for a, w in enumerate(config)])
    for axis in moving:
        low, high, interior = config[axis]
        if not low == high == 0:
            size = max_dim(shape[axis] * (interior + 1) - interior, 0)
            x = padder.extended(x, axis, size, (low, high), fill)
    return x


@rule("rev")
def _reverse(padder: Padder, eqn: JaxprEqn, x: Array) -> Array:
    x, shape = bind(eqn, x), shapes_of(eqn.invars)[0]
    for axis in eqn.params["dimensions"]:
        x = padder.window(x, axis, x.shape[axis] - shape[axis], x.shape[axis])
    return x


@rule("tile")
def _tile(padder: Padder, eqn: JaxprEqn, x: Array) -> Array:
    old, new = shapes_of([*eqn.invars, *eqn.outvars])
    for axis, capacity in enumerate(padder.capacity(new)):
        if old[axis] != new[axis]:
            sources = jnp.arange(capacity) % jnp.maximum(padder.size(old[axis]), 1)
            x = jnp.take(x, sources, axis, mode="clip")
    return x
