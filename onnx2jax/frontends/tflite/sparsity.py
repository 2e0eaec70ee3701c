"""Finds where the stored values of a sparse tensor belong."""

import math

import numpy as np

from onnx2jax.frontends.tflite.schema import Level, Sparsity


def places(shape: tuple[int, ...], sparsity: Sparsity, count: int) -> np.ndarray:
    """The flat index of each of `count` values. A malformed description raises `ValueError`.

    The values are the leaves of a tree. It has a level for each axis, and one more for each axis
    that is cut into blocks.
    """
    order, blocked, levels = sparsity
    rank = len(shape)
    if sorted(order) != list(range(rank + len(blocked))) or len(levels) != len(order):
        raise ValueError("its levels do not match its axes")
    if len(set(blocked)) < len(blocked) or not set(blocked) <= set(range(rank)):
        raise ValueError("its blocks do not match its axes")
    block = {axis: levels[order.index(rank + i)].size for i, axis in enumerate(blocked)}
    if any(size <= 0 or shape[axis] % size for axis, size in block.items()):
        raise ValueError("its blocks do not divide its axes")

    steps = [math.prod(shape[axis + 1 :]) for axis in range(rank)]
    sizes = [n // block.get(axis, 1) for axis, n in enumerate(shape)] + list(block.values())
    steps = [n * block.get(axis, 1) for axis, n in enumerate(steps)] + [steps[a] for a in blocked]
    most = max([count, *(len(x.segments) for x in levels if x.segments is not None)])
    found = np.zeros(1, np.int64)
    for axis, level in zip(order, levels, strict=True):
        children, indices = _children(level, len(found), sizes[axis], most)
        found = np.repeat(found, children) + indices * steps[axis]
    if len(found) != count or len(np.unique(found)) != count:
        raise ValueError(f"it does not have one place for each of its {count:,} values")
    return found.astype(np.int32)


def _children(level: Level, parents: int, size: int, most: int) -> tuple[np.ndarray, np.ndarray]:
    """How many children each parent has, and the index of each along an axis of `size`."""
    if level.segments is None or level.indices is None:
        if level.size != size or parents * size > most:
            raise ValueError("a dense level has the wrong size")
        return np.full(parents, size), np.tile(np.arange(size), parents)
    counts, indices = np.diff(level.segments), level.indices
    is_whole = len(counts) == parents and counts.sum() == len(indices) and (counts >= 0).all()
    if not is_whole or ((indices < 0) | (indices >= size)).any():
        raise ValueError("the indices of a level are out of range")
    return counts, indices
