"""Lets a node assume what JAX cannot prove of its bounded sizes, as a U-Net's skips need."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, combinations, zip_longest
from typing import Any

import jax
from jax.core import max_dim
from jax.extend.core import Primitive

from onnx2jax.graph.static import Value, from_dims, is_static, is_symbolic, type_of
from onnx2jax.sizes.padder import rule
from onnx2jax.sizes.symbols import Dim, Sizes, is_bounded

Guess = Mapping[Dim, Dim]
"""For a size, another expression that is assumed to have the same value."""


def guesses(sizes: Sizes, inputs: Sequence[Value]) -> Iterator[Guess]:
    """What a node that failed on these inputs may need of their sizes, the likeliest first."""
    shapes = [getattr(x, "shape", ()) for x in inputs]
    shapes += [x.tolist() for x in inputs if is_static(x) and x.ndim == 1 and x.dtype.kind in "iO"]
    ranges = {dim: sizes.range(dim) for dim in chain(*shapes) if is_bounded(dim)}
    dims = [dim for dim, ends in ranges.items() if not any(map(jax.export.is_symbolic_dim, ends))]
    dims.sort(key=lambda dim: (ranges[dim][0], len(str(dim))))

    def merged(group: Sequence[Dim]) -> Guess:
        first, *rest = [dim for dim in dims if dim in group] or [0]
        return {dim: first for dim in rest if math.prod(sizes.range(dim - first)) <= 0}

    # A size that was padded to a multiple is written as one.
    yield {dim: dim // k * k for dim in dims if (k := sizes.factor(dim)) > 1}
    # JAX is told the least value of each size.
    yield {dim: max_dim(dim, ranges[dim][0]) for dim in dims}
    # Sizes are equal along some axes, as broadcasting aligns them, or in any two places.
    axes = list(filter(None, map(merged, zip_longest(*map(reversed, shapes)))))
    aligned = [{old: new for axis in some for old, new in axis.items()} for some in _few(axes)]
    yield from (equal := [*aligned, *filter(None, map(merged, combinations(dims, 2)))])
    # No size is 0 either, since JAX cannot index an axis that may be empty.
    if any(ranges[dim][0] == 0 and not sizes.stays(dim) for dim in dims):
        yield from ({dim: max_dim(same.get(dim, dim), 1) for dim in dims} for same in [{}, *equal])
    # Sizes are multiples of a factor of some fixed size.
    fixed = {n for n in chain(*shapes) if isinstance(n, int) and 1 < n <= 1024}
    factors = sorted({k for n in fixed for k in range(2, n + 1) if n % k == 0})
    yield from ({dim: dim // k * k for dim in some} for some in _few(dims) for k in factors)


def _few(items: Sequence[Any]) -> Iterator[Sequence[Any]]:
    return (some for count in (1, 2, 3) for some in combinations(items, count))


def assuming(guess: Guess, x: Value) -> Value:
    """The same value, with the guess's expressions for the sizes in its shape or its entries."""
    if is_symbolic(x):
        return from_dims([guess.get(dim, dim) for dim in x.flat], type_of(x)).reshape(x.shape)
    if isinstance(x, jax.Array) and any(dim in guess for dim in x.shape):
        return _retype_p.bind(x, shape=tuple(guess.get(dim, dim) for dim in x.shape))
    return x


_retype_p = Primitive("retype")
_retype_p.def_abstract_eval(lambda x, *, shape: x.update(shape=shape))
rule("retype")(lambda padder, eqn, x: x)
