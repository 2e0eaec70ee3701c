"""Mixtures of experts on a GPU, where each trip of an open-ended loop waits for the host."""

import jax
import jax.numpy as jnp
from jax import Array

from onnx2jax.numerics.experts import ROUTED, Plan

FEW_ROWS = 16
"""With more rows, many share an expert, whose weights a loop reads once for them all."""


def _routed(x: Array, factors: Array, experts: Array, *codes: Array, plan: Plan) -> list[Array]:
    """For few rows, one product in which each reads its own expert's weights where they lie."""
    if not (plan.wanted == "y" and isinstance(experts.size, int) and 0 < experts.size <= FEW_ROWS):
        return ROUTED.plain(x, factors, experts, *codes, plan=plan)
    with plan.settings.restored():
        weights = [jnp.take(w, experts.ravel(), 0, mode="clip") for w in (factors, *codes)]
        y = jax.vmap(plan.product)(x.reshape(-1, 1, x.shape[-1]), *weights)
    return [y.reshape(*experts.shape, -1)]


ROUTED.register("cuda", _routed)
