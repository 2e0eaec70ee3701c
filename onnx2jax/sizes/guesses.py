"""Lets a node assume what JAX cannot prove of its bounded sizes, as a U-Net's skips need."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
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
    dims = list(dict.fromkeys(filter(is_bounded, itertools.chain(*shapes))))

    def merged(group: Sequence[Dim]) -> Guess:
        first, *rest = sorted(
            filter(is_bounded, group), key=lambda dim: (sizes.range(dim)[0], len(str(dim)))
        ) or [0]
        return {
            dim: first for dim in rest if dim != first and math.prod(sizes.range(dim - first)) <= 0
        }

    # A size that was padded to a multiple is written as one.
    yield {dim: dim // k * k for dim in dims if (k := sizes.factor(dim)) > 1}
    # Sizes are equal along some axes, as broadcasting aligns them, or in any two places.
    axes = list(filter(None, map(merged, itertools.zip_longest(*map(reversed, shapes)))))
    aligned = [{k: v for axis in some for k, v in axis.items()} for some in _few(axes)]
    equal = list(filter(None, [*aligned, *map(merged, itertools.combinations(dims, 2))]))
    yield from equal
    # No size is 0 either, since JAX cannot index an axis that may be empty.
    if any(sizes.range(dim)[0] == 0 and not sizes.stays(dim) for dim in dims):
        yield from ({dim: max_dim(same.get(dim, dim), 1) for dim in dims} for same in [{}, *equal])
    # Sizes are multiples of a number that the node has.
    fixed = {n for n in itertools.chain(*shapes) if isinstance(n, int) and 1 < n <= 1024}
    factors = [k for k in range(2, max(fixed, default=0) + 1) if any(n % k == 0 for n in fixed)]
    yield from ({dim: dim // k * k for dim in some} for some in _few(dims) for k in factors)


def _few(items: Sequence[Any]) -> Iterator[Sequence[Any]]:
    return (some for count in (1, 2, 3) for some in itertools.combinations(items, count))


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
