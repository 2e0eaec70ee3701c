"""Multiplies each row by the matrix of its own expert, and reads no matrix that is not chosen.

`lax.ragged_dot` cannot take packed weights, and on some platforms multiplies by every matrix.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from onnx2jax.jax_support import compat
from onnx2jax.jax_support.expansion import define_by_expansion
from onnx2jax.jax_support.kernel import Kernel
from onnx2jax.jax_support.settings import Settings
from onnx2jax.jax_support.shard_map import vary_together

Product = Callable[..., Array]
"""`product(x[rows, K], factors, *codes)` for one expert. It is linear in `x` and in `factors`."""

MAX_TILE = 256

Side = Literal["x", "factors", "y"]
_SIDES: tuple[Side, ...] = ("x", "factors", "y")


def routed(product: Product, experts: Array, x: Array, factors: Array, *codes: Array) -> Array:
    """`product` for each row of `x[..., K]`, with the entries `experts[...]` of the weights."""
    one = jax.ShapeDtypeStruct(factors.shape[1:], factors.dtype)
    plan = Plan(product, "y", x.shape[-1], one, len(factors), Settings.current())
    return _routed_p.bind(*vary_together((x, factors, experts, *codes)), plan=plan)[0]


class Plan(NamedTuple):
    """What one call of the primitive computes: the product, or one of its two transposes.

    `(y * product(x, factors)).sum()` is linear in each of its three sides. A call takes two sides,
    and gives the slope of that sum for the `wanted` one.
    """

    product: Product
    wanted: Side
    width: int  # The length of a row of `x`.
    factors: jax.ShapeDtypeStruct  # The type of one expert's factors.
    experts: int
    settings: Settings

    @property
    def given(self) -> list[Side]:
        return [side for side in _SIDES if side != self.wanted]

    def of_tile(self, a: Array, b: Array, *codes: Array) -> Array:
        if self.wanted == "y":
            return self.product(a, b, *codes)
        if self.wanted == "x":
            x = jax.ShapeDtypeStruct((len(b), self.width), b.dtype)
            return _pulled_back(lambda x: self.product(x, a, *codes), x, b)
        a = jnp.where((b == 0).all(1, keepdims=True), 0, a)  # A row that is not used may be NaN.
        return _pulled_back(lambda factors: self.product(a, factors, *codes), self.factors, b)


def _pulled_back(linear: Callable[[Array], Array], like: Any, cotangent: Array) -> Array:
    zeros = vary_together(jnp.zeros(like.shape, like.dtype), cotangent)
    return jax.vjp(linear, zeros)[1](cotangent)[0]


def _tile_size(rows: Any, experts: int) -> int:
    """Enough rows for a typical expert, since each tile reads and decodes a whole matrix."""
    if jax.export.is_symbolic_dim(rows):
        return 16
    return min(2 ** math.ceil(math.log2(max(2 * rows / experts, 1))), MAX_TILE)


def _run(a: Array, b: Array, experts: Array, *codes: Array, plan: Plan) -> list[Array]:
    """Sorts the rows by expert, and walks over them in tiles that each have one expert."""
    shape, size = experts.shape, experts.size
    tile = _tile_size(size, plan.experts)
    experts = jnp.clip(experts.ravel(), 0, plan.experts - 1).astype(jnp.int32)
    experts, order = lax.sort_key_val(experts, jnp.arange(size, dtype=jnp.int32))
    experts, order = (jnp.pad(x, (0, tile), constant_values=-1) for x in (experts, order))

    def part(start: Array) -> tuple[Array, Array, Array]:
        """The tile's expert, its rows (-1 for none), and its result."""
        own, rows = (lax.dynamic_slice_in_dim(x, start, tile) for x in (experts, order))
        rows = jnp.where(own == own[0], rows, -1)

        def read(side: str, x: Array) -> Array:
            if side == "factors":
                return lax.dynamic_index_in_dim(x, own[0], keepdims=False)
            if size == 0:
                return jnp.zeros((tile, x.shape[-1]), x.dtype)
            found = x.reshape(size, x.shape[-1]).at[rows]
            return found.get(mode="fill", fill_value=0, wrap_negative_indices=False)

        operands = map(read, (*plan.given, *["factors"] * len(codes)), (a, b, *codes))
        return own[0], rows, plan.of_tile(*operands)

    def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
        start, total = state
        expert, rows, new = part(start)
        if plan.wanted == "factors":
            total = lax.dynamic_update_index_in_dim(total, total[expert] + new, expert, 0)
        else:
            total = total.at[rows].set(new, mode="drop", wrap_negative_indices=False)
        return start + (rows >= 0).sum(dtype=jnp.int32), total

    with plan.settings.restored():
        like = jax.eval_shape(part, jnp.int32(0))[2]
        is_rows = plan.wanted != "factors"
        whole = (size, like.shape[1]) if is_rows else (plan.experts, *like.shape)
        first = vary_together((jnp.int32(0), jnp.zeros(whole, like.dtype)), a)
        total = lax.while_loop(lambda state: state[0] < size, step, first)[1]
    return [total.reshape(*shape, like.shape[1]) if is_rows else total]


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, plan: Plan) -> Any:
    (a, b, *fixed), bind = primals, partial(_routed_p.bind, plan=plan)
    results = bind(*primals)
    pairs = (tangents[0], b), (a, tangents[1])
    slopes = [bind(*pair, *fixed)[0] for pair in pairs if ad.Zero not in map(type, pair)]
    return results, [sum(slopes[1:], slopes[0]) if slopes else jnp.zeros_like(results[0])]


def _transpose(cotangents: Sequence[Any], *args: Any, plan: Plan) -> list[Array | None]:
    index = 0 if ad.is_undefined_primal(args[0]) else 1
    known = dict(zip(plan.given, args, strict=False))
    known[plan.wanted] = ad.instantiate_zeros(cotangents[0])
    plan = plan._replace(wanted=plan.given[index])
    (result,) = _routed_p.bind(*(known[side] for side in plan.given), *args[2:], plan=plan)
    return [result if i == index else None for i in range(len(args))]


def _batch(args: Sequence[Array], axes: Sequence[int | None], *, plan: Plan) -> list[Array]:
    """A batch of inputs is more rows, and a batch of weights is more experts."""
    size = next(x.shape[axis] for x, axis in zip(args, axes, strict=True) if axis is not None)
    weights = [i for i in range(len(args)) if i > 2 or (i < 2 and plan.given[i] == "factors")]
    are_shared = plan.wanted != "factors" and all(axes[i] is None for i in weights)
    args = [
        x if are_shared and i in weights else batching.bdim_at_front(x, axes[i], size)
        for i, x in enumerate(args)
    ]
    if are_shared:
        return _routed_p.bind(*args, plan=plan)
    args = [lax.collapse(x, 0, 2) if i in weights else x for i, x in enumerate(args)]
    firsts = plan.experts * lax.broadcasted_iota(args[2].dtype, args[2].shape, 0)
    args[2] = firsts + jnp.clip(args[2], 0, plan.experts - 1)
    (y,) = _routed_p.bind(*args, plan=plan._replace(experts=size * plan.experts))
    return [y.reshape(size, plan.experts, *y.shape[1:]) if plan.wanted == "factors" else y]


ROUTED = Kernel("routed", _run)
_routed_p = Primitive("routed")
define_by_expansion(_routed_p, ROUTED, _run)
ad.primitive_jvps[_routed_p] = _jvp
ad.primitive_transposes[_routed_p] = _transpose
compat.define_batching(_routed_p, _batch)
