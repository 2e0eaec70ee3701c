"""Rules for the primitives that combine whole axes: reductions, sorts, products, transforms."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

from onnx2jax.jax_support.equations import bind, shapes_of
from onnx2jax.jax_support.kernel import dimension_numbers
from onnx2jax.sizes.padder import Padder, Unbounded, neutral, rule
from onnx2jax.sizes.symbols import is_bounded


def _neutralised(padder: Padder, eqn: JaxprEqn, x: Array, axes: Sequence[int]) -> Array:
    return padder.masked(x, shapes_of(eqn.invars)[0], axes, neutral(eqn.primitive.name, x.dtype))


@rule("argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum reduce_xor")
def _reduce(padder: Padder, eqn: JaxprEqn, x: Array) -> Array:
    return bind(eqn, _neutralised(padder, eqn, x, eqn.params["axes"]))


@rule("cumlogsumexp cummax cummin cumprod cumsum")
def _accumulate(padder: Padder, eqn: JaxprEqn, x: Array) -> Array:
    """Masks in either direction, since a running product's derivative goes back over padding."""
    return bind(eqn, _neutralised(padder, eqn, x, [eqn.params["axis"]]))


@rule("top_k")
def _top_k(padder: Padder, eqn: JaxprEqn, x: Array) -> list[Array]:
    # Padding comes last, so it loses a tie. XLA ranks -NaN below all other floats.
    axis, shape = eqn.params.get("axis", x.ndim - 1), shapes_of(eqn.invars)[0]
    lowest = -np.nan if jnp.issubdtype(x.dtype, jnp.floating) else neutral("max", x.dtype)
    count = jax.core.min_dim(padder.sizes.capacity(eqn.params["k"]), x.shape[axis])
    return bind(eqn, padder.masked(x, shape, [axis], lowest), k=count)


@rule("sort")
def _sort(padder: Padder, eqn: JaxprEqn, *operands: Array) -> list[Array]:
    axis, shape = eqn.params["dimension"], shapes_of(eqn.invars)[0]
    is_padding = ~padder.within(operands[0].shape, axis, shape[axis])
    first_key = jnp.broadcast_to(is_padding, operands[0].shape)
    return bind(eqn, first_key, *operands, num_keys=eqn.params["num_keys"] + 1)[1:]


@rule("dot_general")
def masked_dot(padder: Padder, eqn: JaxprEqn, *factors: Array) -> Any:
    sides = zip(factors, shapes_of(eqn.invars), dimension_numbers(eqn)[0], strict=True)
    return bind(eqn, *(padder.masked(x, shape, axes, 0) for x, shape, axes in sides))


@rule("cholesky fft lu lu_pivots_to_permutation qr triangular_solve")
def _on_last_axes(_: Padder, eqn: JaxprEqn, *args: Array) -> Any:
    count = len(eqn.params.get("fft_lengths", "mn")) - ("permutation_size" in eqn.params)
    if any(is_bounded(dim) for shape in shapes_of(eqn.invars) for dim in shape[-count:]):
        raise Unbounded(f"{eqn.primitive.name} works along a bounded axis")
    return bind(eqn, *args)
