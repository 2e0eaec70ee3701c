"""Running totals on a CPU, which XLA does not vectorise however many stand side by side."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from onnx2jax.jax_support.shard_map import vary_together
from onnx2jax.numerics.reductions import RUNNING


def _row_by_row(x: Array, total: Callable[..., Array], axis: int, reverse: bool) -> Array:
    combine, neutral = {lax.cumsum: (lax.add, 0), lax.cumprod: (lax.mul, 1)}[total]
    rows = jnp.moveaxis(x, axis, 0)
    start = vary_together(jnp.full(rows.shape[1:], neutral, x.dtype), x)
    _, totals = lax.scan(lambda *pair: (combine(*pair),) * 2, start, rows, reverse=reverse)
    return jnp.moveaxis(totals, 0, axis)


RUNNING.register("cpu", _row_by_row)
