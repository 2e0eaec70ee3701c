"""A linear map whose transpose is written by hand, for every JAX transformation.

`jax.custom_vjp` would block forward mode. Used in the tangent of a `jax.custom_jvp`, this does not.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from onnx2jax.jax_support import compat
from onnx2jax.jax_support.expansion import define_by_expansion
from onnx2jax.jax_support.settings import Settings

Map = Callable[[Sequence[Array], Sequence[Array]], Sequence[Array]]
"""`map(fixed, linear)` gives a list of arrays that is linear in `linear`."""


def linear_map(
    forward: Map, transpose: Map, fixed: Sequence[Array], linear: Sequence[Array]
) -> list[Array]:
    """Computes `forward(fixed, linear)`. Neither map may close over a traced value."""
    forward, transpose = (jax.jit(Settings.current().restored()(f)) for f in (forward, transpose))
    return _linear_p.bind(*fixed, *linear, forward=forward, transpose=transpose, split=len(fixed))


def _run(*args: Array, forward: Map, transpose: Map, split: int) -> list[Array]:
    return list(forward(args[:split], args[split:]))


def _transpose(
    cotangents: Sequence[Any], *args: Any, forward: Map, transpose: Map, split: int
) -> list[Array | None]:
    cotangents = [ad.instantiate_zeros(cotangent) for cotangent in cotangents]
    results = [None] * split + linear_map(transpose, forward, args[:split], cotangents)
    return [r if ad.is_undefined_primal(x) else None for r, x in zip(results, args, strict=True)]


def _batch(
    args: Sequence[Array], axes: Sequence[int | None], *, forward: Map, transpose: Map, split: int
) -> list[Array]:
    size = next(x.shape[axis] for x, axis in zip(args, axes, strict=True) if axis is not None)
    # All linear arrays get a batch axis, so that the two maps stay each other's transpose.
    linear = map(batching.bdim_at_front, args[split:], axes[split:], [size] * len(args))
    batched = partial(jax.vmap, in_axes=(tuple(axes[:split]), 0))
    return linear_map(batched(forward), batched(transpose), args[:split], list(linear))


_linear_p = Primitive("linear_map")
define_by_expansion(_linear_p, _run, _run)
ad.primitive_transposes[_linear_p] = _transpose
compat.define_batching(_linear_p, _batch)
