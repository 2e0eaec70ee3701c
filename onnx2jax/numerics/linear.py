"""A linear map whose transpose is written by hand, for every JAX transformation.

`jax.custom_vjp` would block forward mode. Used in the tangent of a `jax.custom_jvp`, this does not.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Map = Callable[[Sequence[Array], Sequence[Array]], Sequence[Array]]
"""From fixed arrays and linear ones to a list that is linear in the latter."""


def linear_map(
    forward: Map, transpose: Map, fixed: Sequence[Array], linear: Sequence[Array]
) -> list[Array]:
    """Computes `forward(fixed, linear)`. Neither map may close over a traced value."""
    return _linear_p.bind(
        *fixed, *linear, forward=jax.jit(forward), transpose=jax.jit(transpose), split=len(fixed)
    )


def _run(*args: Array, forward: Map, transpose: Map, split: int) -> list[Array]:
    return list(forward(args[:split], args[split:]))


def _result_types(*types: Any, **params: Any) -> list[Any]:
    return jax.make_jaxpr(partial(_run, **params))(*types).out_avals


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def run(*moved: Array) -> list[Array]:
        args = dict(enumerate(primals)) | dict(zip(moving, moved, strict=True))
        return _run(*args.values(), **params)

    return jax.jvp(run, [primals[i] for i in moving], [tangents[i] for i in moving])


def _transpose(
    cotangents: Sequence[Any], *args: Any, forward: Map, transpose: Map, split: int
) -> list[Array | None]:
    cotangents = [ad.instantiate_zeros(cotangent) for cotangent in cotangents]
    results = [None] * split + linear_map(transpose, forward, args[:split], cotangents)
    return [r if ad.is_undefined_primal(x) else None for r, x in zip(results, args, strict=True)]


def _batch(
    args: Sequence[Array], axes: Sequence[int | None], *, forward: Map, transpose: Map, split: int
) -> tuple[list[Array], list[int]]:
    size = next(x.shape[axis] for x, axis in zip(args, axes, strict=True) if axis is not None)
    # All linear arrays get a batch axis, so that the two maps stay each other's transpose.
    linear = map(batching.bdim_at_front, args[split:], axes[split:], [size] * len(args))
    batched = partial(jax.vmap, in_axes=(tuple(axes[:split]), 0))
    results = linear_map(batched(forward), batched(transpose), args[:split], list(linear))
    return results, [0] * len(results)


_linear_p = Primitive("linear_map")
_linear_p.multiple_results = True
_linear_p.def_impl(_run)
_linear_p.def_abstract_eval(_result_types)
mlir.register_lowering(_linear_p, mlir.lower_fun(_run, multiple_results=True))
ad.primitive_jvps[_linear_p] = _jvp
ad.primitive_transposes[_linear_p] = _transpose
batching.primitive_batchers[_linear_p] = _batch
