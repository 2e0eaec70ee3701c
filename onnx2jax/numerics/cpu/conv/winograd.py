"""Convolution with fewer multiplications (Toom-Cook, known in this use as Winograd's).

Along an axis, `m` results of an `r`-tap filter need only `m + r - 1` products: tiles of the input
and the weights are evaluated as polynomials at that many points, multiplied, and interpolated.
"""

import math
from collections.abc import Container, Sequence
from functools import cache, partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnx2jax.jax_support.compat import firm_barrier
from onnx2jax.jax_support.settings import is_highest
from onnx2jax.numerics.cpu.conv import repair
from onnx2jax.numerics.cpu.conv.groups import MIN_GROUP, grouped_product
from onnx2jax.numerics.cpu.conv.magnitudes import largest_magnitude, magnitude
from onnx2jax.numerics.spatial.windows import Window, pad

POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)
"""With infinity, the points that lose the fewest digits."""


class Tile(NamedTuple):
    """A tile along one axis. A window longer than `taps` is cut into pieces one tile apart."""

    results: int
    taps: int

    @property
    def points(self) -> int:
        return self.results + self.taps - 1

    def pieces(self, size: int) -> int:
        return math.ceil(size / self.taps)

    def reach(self, size: int) -> int:
        """The taps of a window, with the zeros that fill its last piece."""
        return self.pieces(size) * self.taps

    def covering(self, results: int, dilation: int) -> int:
        """How many tiles give that many results, in each phase of the dilation."""
        return math.ceil(results / (self.results * dilation))


Tiles = tuple[Tile, ...]

MAX_RATIO, LARGEST = np.float32(2**8), np.float32(2.0**100)
"""An entry may be `MAX_RATIO` times the largest of a window in its tile, and at most `LARGEST`."""

MAX_READY = 2**24
"""Transformed weights with more elements than this are not kept, but made in each call."""


def choices(w: Array, window: Window, groups: int) -> list[Tiles]:
    """The tiles that may suit the weights, for small images and for large ones."""
    long_axes = sum(size > 1 for size in window.shape)
    if w.dtype != jnp.float32 or long_axes not in (1, 2) or max(window.strides) > 1:
        return []
    longest = 3 if long_axes == 2 else 5 if groups > 1 else math.inf
    if min(w.shape[-2] * groups, w.shape[-1]) < MIN_GROUP or max(window.shape) > longest:
        return []
    return [
        tuple(Tile(1, 1) if n == 1 else Tile(m, n if n <= 5 else m) for n in window.shape)
        for m in (2, 4)
    ]


def ready_weights(w: Array, choices: Sequence[Tiles]) -> dict[Tiles, Array]:
    def size(tiles: Tiles) -> int:
        growth = (t.points * t.pieces(n) for t, n in zip(tiles, w.shape, strict=False))
        return math.prod([*growth, *w.shape[-2:]])

    return {tiles: weights_at_points(w, tiles) for tiles in choices if size(tiles) <= MAX_READY}


def plan(x: Array, w: Array, window: Window, groups: int, made: Container[Tiles]) -> Tiles | None:
    """The tiles that are estimated to be fastest, or `None` if a direct product is."""
    is_exact = is_highest(jax.default_matmul_precision.value)
    if is_exact or not (candidates := choices(w, window, groups)):
        return None  # The transforms cost about one decimal digit.
    batch = 1 if jax.export.is_symbolic_dim(x.shape[0]) else x.shape[0]
    counts, weights = window.positions(x), max(w.shape[-2], MIN_GROUP) * w.shape[-1]
    # In units of one multiply-add: to read a weight, to make one, and to transform an activation.
    reading, making, transforming = 30, 50, 40

    def cost(tiles: Tiles) -> float:
        axes = list(zip(tiles, counts, window.shape, window.dilations, strict=True))
        rows = batch * math.prod(d * t.covering(n, d) for t, n, _, d in axes)
        pieces = math.prod(t.pieces(size) for t, _, size, _ in axes)
        products = pieces * weights * (rows + reading + making * (tiles not in made))
        moves = transforming * rows * (x.shape[-1] + pieces * w.shape[-1])
        return math.prod(t.points for t in tiles) * (products + moves)

    best = min(candidates, key=cost)
    rows, taps = batch * math.prod(counts), math.prod(window.shape)
    unfolding = transforming * rows * x.shape[-1] if w.shape[-2] < x.shape[-1] else 0
    direct = taps * (weights * (rows + reading) + unfolding)
    return best if cost(best) < 0.9 * direct else None


def conv(
    x: Array, w: Array, u: Array, groups: int, window: Window, tiles: Tiles, is_tangent: bool
) -> Array:
    """The convolution of `x` with `w`, given `u`, which is `weights_at_points` of `w` in `groups`.

    All of a tile's entries enter each of its results, and then cancel. So what is not finite would
    spread, and so would the rounding error of an entry that dwarfs a window beside it. Such an
    input is convolved again directly. The repair cannot be transposed, so a tangent skips it.
    """
    sizes = window.positions(x)
    x, window = _padded(x, window, tiles), window.unpadded()
    v = _input_at_points(x, window.dilations, tiles)
    y = grouped_product(v.reshape(len(v), -1, groups, v.shape[-1] // groups), u)
    y = _along_second_axis(y.reshape(*v.shape[:-1], -1), window.shape, tiles)
    if is_tangent:
        return _results(y, np.False_, tiles[0])[:, *map(slice, sizes)]

    def in_place_of_points(results: Array) -> Array:
        # The repair writes into `y`, which XLA stores anyway. It fuses the results with later work.
        tiled = results.reshape(*y.shape[1:3], tiles[0].results, *y.shape[3:])
        unused = [(0, len(y) - tiles[0].results)] + [(0, 0)] * (y.ndim - 1)
        return jnp.pad(jnp.moveaxis(tiled, 2, 0), unused)

    is_uneven, is_blank = _survey(x, window, tiles)
    # XLA is quickest if the loop takes `y` in the shape that it was stacked in.
    run = [tiles[1].results, window.dilations[1] * y.shape[-1]] if tiles[1:] else y.shape[-1:]
    rows, counts = y.reshape(-1, *run), is_blank.shape[1:-1]
    y = repair.conv(is_uneven, rows, x, w, window, counts, in_place_of_points).reshape(y.shape)
    return jnp.where(is_blank, 0, _results(y, is_uneven, tiles[0]))[:, *map(slice, sizes)]


def _padded(x: Array, window: Window, tiles: Tiles) -> Array:
    """`x` with the window's padding, and with as much more as fills whole tiles."""
    padding = []
    for axis, (tile, count) in enumerate(zip(tiles, window.positions(x), strict=True)):
        dilation, (low, _) = window.dilations[axis], window.padding[axis]
        length = tile.covering(count, dilation) * tile.results + tile.reach(window.shape[axis]) - 1
        padding.append((low, length * dilation - low - x.shape[1 + axis]))
    return lax.optimization_barrier(pad(x, padding))


@partial(jax.jit, static_argnums=(1, 2))
def _survey(x: Array, window: Window, tiles: Tiles) -> tuple[Array, Array]:
    """Whether some tile would spoil a result, and which windows hold only zeros."""
    own = near = largest_magnitude(x)
    for axis, (tile, size) in enumerate(zip(tiles, window.shape, strict=True)):
        dilation = window.dilations[axis]
        length = x.shape[1 + axis] - (tile.reach(size) - 1) * dilation
        own = _running_max(own, 1 + axis, size, dilation, length)
        near = _running_max(near, 1 + axis, tile.reach(size), dilation, length)
    own = firm_barrier(own)
    near = own if all(n == t.reach(n) for n, t in zip(window.shape, tiles, strict=True)) else near
    shape = [x.shape[0]]
    for tile, length, dilation in zip(tiles, own.shape[1:], window.dilations, strict=True):
        shape += [length // (tile.results * dilation), tile.results, dilation]
    within = range(2, len(shape), 3)
    top = near.reshape(shape).max(within)
    least = jnp.where(own > 0, own, magnitude(LARGEST)).reshape(shape).min(within)
    gap = magnitude(MAX_RATIO) - magnitude(np.float32(1))
    is_uneven = (top > magnitude(LARGEST)) | (top - least > gap)
    return is_uneven.any(), (own == 0)[..., None]


def _running_max(x: Array, axis: int, size: int, dilation: int, length: int) -> Array:
    """The largest of each `size` entries that lie `dilation` apart, for `length` starts."""
    starts = range(0, size * dilation, dilation)
    return reduce(lax.max, (lax.slice_in_dim(x, i, i + length, axis=axis) for i in starts))


@partial(jax.jit, static_argnums=(1, 2))
def _input_at_points(x: Array, dilations: tuple[int, ...], tiles: Tiles) -> Array:
    """The transformed input: [points, N, *(tile, phase of the dilation) per axis, channels]."""
    shape = [n for size, d in zip(x.shape[1:-1], dilations, strict=True) for n in (size // d, d)]
    v = x.reshape(1, x.shape[0], *shape, x.shape[-1])
    places = range(2, v.ndim - 1, 2)
    for place, tile in zip(places, tiles, strict=True):
        length = v.shape[place] - tile.points + 1
        parts = [
            lax.slice_in_dim(v, i, i + length, tile.results, place) for i in range(tile.points)
        ]
        v = jnp.concatenate(_combine(_matrices(tile).inputs, parts))
    return v


@partial(jax.jit, static_argnums=(1, 2))
def _along_second_axis(y: Array, shape: tuple[int, ...], tiles: Tiles) -> Array:
    """Interpolates along the second axis, if any: [points, N, tile, phase, places, channels]."""
    for axis, pieces in enumerate(map(Tile.pieces, tiles, shape)):
        count = y.shape[2 + 2 * axis] - pieces + 1
        shifts = enumerate(jnp.split(y, pieces, -1) if pieces > 1 else [y])
        y = reduce(lax.add, (lax.slice_in_dim(p, i, i + count, 1, 2 + 2 * axis) for i, p in shifts))
    if len(tiles) == 1:
        return y
    points = y.reshape(tiles[1].points, -1, y.shape[-2] * y.shape[-1])
    rows = jnp.stack(_combine(_matrices(tiles[1]).results, jnp.unstack(points)), 1)
    return rows.reshape(tiles[0].points, *y.shape[1:4], -1, y.shape[-1])


@partial(jax.jit, static_argnums=2)
def _results(y: Array, is_repaired: Array, tile: Tile) -> Array:
    """Interpolates along the first axis, unless the first points hold the results already."""
    points = jnp.unstack(y)
    pairs = zip(points, _combine(_matrices(tile).results, points), strict=False)
    return lax.collapse(jnp.stack([jnp.where(is_repaired, *pair) for pair in pairs], 2), 1, 4)


def weights_at_points(w: Array, tiles: Tiles) -> Array:
    """The transformed weights: [points, inputs, pieces * outputs]."""
    matrix = np.ones((1, 1, 1))
    for tile, size in zip(tiles, w.shape, strict=False):
        count = tile.pieces(size)
        # From the taps of this axis to its points and pieces. The later axes' points come first.
        own = _matrices(tile).weights @ np.eye(count * tile.taps, size).reshape(count, -1, size)
        matrix = np.einsum("abc,epf->paebcf", matrix, own)
        matrix = matrix.reshape(np.prod(np.reshape(matrix.shape, (3, 2)), 1))
    rows = matrix.reshape(-1, matrix.shape[-1]).astype(w.dtype)
    u = jnp.matmul(rows, w.reshape(rows.shape[1], -1), precision="highest")
    return lax.collapse(u.reshape(len(matrix), -1, *w.shape[-2:]).swapaxes(1, 2), 2)


def _combine(matrix: np.ndarray, arrays: Sequence[Array]) -> list[Array]:
    """The product of a small matrix and a list of arrays, as sums that XLA fuses into one loop."""

    def combined(row: np.ndarray) -> Array:
        terms = [(float(factor), x) for factor, x in zip(row, arrays, strict=True) if factor]
        (factor, total), *others = sorted(terms, key=lambda term: term[0] != 1)
        total = total if factor == 1 else total * factor
        for factor, x in others:
            total = total + x if factor == 1 else total - x if factor == -1 else total + x * factor
        return total

    return list(map(combined, matrix))


class _Matrices(NamedTuple):
    inputs: np.ndarray
    weights: np.ndarray
    results: np.ndarray


@cache
def _matrices(tile: Tile) -> _Matrices:
    """For one axis: `results @ ((weights @ w) * (inputs @ x))` correlates `x` with `w`."""
    points = np.array(POINTS[: tile.points - 1], float)

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    # Lagrange's polynomials. Their divisors go to the weights, so that other factors are exact.
    roots = [*(np.delete(points, i) for i in range(len(points))), points]
    inputs = np.zeros((tile.points, tile.points))
    for row, own in zip(inputs, roots, strict=True):
        row[: len(own) + 1] = np.polynomial.polynomial.polyfromroots(own)
    divisors = [*(np.prod(p - own) for p, own in zip(points, roots, strict=False)), 1]
    return _Matrices(inputs, evaluation(tile.taps) / np.c_[divisors], evaluation(tile.results).T)
