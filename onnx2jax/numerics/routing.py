"""Multiplies each row by the matrix of its own expert, and reads no matrix that is not chosen.

`lax.ragged_dot` multiplies every row by every matrix on a CPU, and cannot take packed weights.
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
from onnx2jax.jax_support.settings import Settings
from onnx2jax.jax_support.shard_map import vary_together

Product = Callable[..., Array]
"""`product(x[rows, K], factors, *codes)` for one expert. It is linear in `x` and in `factors`."""

MAX_TILE = 256

Side = Literal["x", "factors", "y"]
_SIDES: tuple[Side, ...] = ("x", "factors", "y")


def routed(product: Product, experts: Array, x: Array, factors: Array, *codes: Array) -> Array:
    """`product` for each row of `x[..., K]`, with the entries `experts[...]` of the weights."""
    form = _Form(product, "y", x.shape[-1], _one(factors), len(factors), Settings.current())
    return _routed_p.bind(*vary_together((x, factors, experts, *codes)), form=form)[0]


class _Form(NamedTuple):
    """The sum of `y * product(x, factors)` is linear in all three. A call takes two of them, and
    gives the slope for the `wanted` one. So its transposes are such calls too."""

    product: Product
    wanted: Side
    width: int  # That of `x`.
    factors: jax.ShapeDtypeStruct  # Those of one expert.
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
    return jax.linear_transpose(linear, zeros)(cotangent)[0]


def _one(weights: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(weights.shape[1:], weights.dtype)


def _tile_size(rows: Any, experts: int) -> int:
    """Room for a usual expert's rows, since each tile reads and decodes a whole matrix."""
    if jax.export.is_symbolic_dim(rows):
        return 16
    return (
        1 if 2 * rows <= experts else min(2 ** math.ceil(math.log2(2 * rows / experts)), MAX_TILE)
    )


def _run(a: Array, b: Array, experts: Array, *codes: Array, form: _Form) -> list[Array]:
    """Sorts the rows by expert, and walks over them in tiles that each have one expert."""
    shape, size = experts.shape, experts.size
    tile = _tile_size(size, form.experts)
    experts = jnp.clip(experts.ravel(), 0, form.experts - 1).astype(jnp.int32)
    experts, order = lax.sort_key_val(experts, jnp.arange(size, dtype=jnp.int32))
    experts, order = (jnp.pad(x, (0, tile), constant_values=-1) for x in (experts, order))

    def part(start: Array) -> tuple[Array, Array, Array]:
        """The tile's expert, its rows (-1 for none), and its result."""
        own, rows = (lax.dynamic_slice_in_dim(x, start, tile) for x in (experts, order))
        rows = jnp.where(own == own[0], rows, -1)

        def read(side: Side, x: Array) -> Array:
            if side == "factors":
                return lax.dynamic_index_in_dim(x, own[0], keepdims=False)
            if size == 0:
                return jnp.zeros((tile, x.shape[-1]), x.dtype)
            found = x.reshape(size, x.shape[-1]).at[rows]
            return found.get(mode="fill", fill_value=0, wrap_negative_indices=False)

        operands = map(read, (*form.given, *["factors"] * len(codes)), (a, b, *codes))  # type: ignore[arg-type]
        return own[0], rows, form.of_tile(*operands)

    def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
        start, total = state
        expert, rows, new = part(start)
        if form.wanted == "factors":
            total = lax.dynamic_update_index_in_dim(total, total[expert] + new, expert, 0)
        else:
            total = total.at[rows].set(new, mode="drop", wrap_negative_indices=False)
        return start + (rows >= 0).sum(dtype=jnp.int32), total

    with form.settings.restored():
        like = jax.eval_shape(part, jnp.int32(0))[2]
        is_rows = form.wanted != "factors"
        total = jnp.zeros(
            (size, like.shape[1]) if is_rows else (form.experts, *like.shape), like.dtype
        )
        first = vary_together((jnp.int32(0), total), a)
        total = lax.while_loop(lambda state: state[0] < size, step, first)[1]
    return [total.reshape(*shape, like.shape[1]) if is_rows else total]


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, form: _Form) -> Any:
    (a, b, *fixed), bind = primals, partial(_routed_p.bind, form=form)
    results = bind(*primals)
    pairs = [
        pair for pair in ((tangents[0], b), (a, tangents[1])) if ad.Zero not in map(type, pair)
    ]
    slopes = [bind(*pair, *fixed)[0] for pair in pairs]
    return results, [sum(slopes[1:], slopes[0]) if slopes else jnp.zeros_like(results[0])]


def _transpose(cotangents: Sequence[Any], *args: Any, form: _Form) -> list[Array | None]:
    index = 0 if ad.is_undefined_primal(args[0]) else 1
    known = dict(zip(form.given, args, strict=False))
    known[form.wanted] = ad.instantiate_zeros(cotangents[0])
    form = form._replace(wanted=form.given[index])
    (result,) = _routed_p.bind(*(known[side] for side in form.given), *args[2:], form=form)
    return [result if i == index else None for i in range(len(args))]


def _batch(args: Sequence[Array], axes: Sequence[int | None], *, form: _Form) -> list[Array]:
    """A batch of inputs is more rows, and a batch of weights is more experts."""
    size = next(x.shape[axis] for x, axis in zip(args, axes, strict=True) if axis is not None)
    weights = [i for i in range(len(args)) if i > 2 or (i < 2 and form.given[i] == "factors")]
    are_shared = form.wanted != "factors" and all(axes[i] is None for i in weights)
    args = [
        x if are_shared and i in weights else batching.bdim_at_front(x, axes[i], size)
        for i, x in enumerate(args)
    ]
    if are_shared:
        return _routed_p.bind(*args, form=form)
    args = [lax.collapse(x, 0, 2) if i in weights else x for i, x in enumerate(args)]
    firsts = form.experts * lax.broadcasted_iota(args[2].dtype, args[2].shape, 0)
    args[2] = firsts + jnp.clip(args[2], 0, form.experts - 1)
    (y,) = _routed_p.bind(*args, form=form._replace(experts=size * form.experts))
    return [y.reshape(size, form.experts, *y.shape[1:]) if form.wanted == "factors" else y]


_routed_p = Primitive("routed")
define_by_expansion(_routed_p, _run, _run)
ad.primitive_jvps[_routed_p] = _jvp
ad.primitive_transposes[_routed_p] = _transpose
compat.define_batching(_routed_p, _batch)
