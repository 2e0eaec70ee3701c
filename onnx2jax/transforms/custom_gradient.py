"""Gives values another gradient. Unlike `jax.custom_vjp`, this does not block forward mode."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from onnx2jax.jax_support.linear_map import linear_map
from onnx2jax.transforms.jaxprs import Closure

Leaves = Sequence[Array]


def with_gradient(results: Any, inputs: Any, backward: Closure) -> Any:
    """The `results`, whose cotangents reach only the `inputs`, and do so by `backward(cotangents)`.

    `backward` need not be linear. Forward mode follows its slope at zero.
    """
    (ys, structure), (function, captured) = jax.tree.flatten(results), backward.opened()
    types = [jax.typeof(y) for y in ys]

    def pull(captured: Leaves, dys: Leaves) -> Leaves:
        return jax.tree.leaves(function(captured, dys))

    def push(captured: Leaves, dxs: Leaves) -> Leaves:
        zeros = [jnp.zeros(y.shape, y.dtype) for y in types]
        return jax.vjp(lambda dys: pull(captured, dys), zeros)[1](list(dxs))[0]

    @jax.custom_jvp
    def marked(ys: Leaves, xs: Leaves, captured: Leaves) -> Leaves:
        return ys

    @marked.defjvp
    def _(primals: Any, tangents: Any) -> tuple[Leaves, Leaves]:
        return marked(*primals), linear_map(push, pull, primals[2], tangents[1])

    return jax.tree.unflatten(structure, marked(ys, jax.tree.leaves(inputs), list(captured)))
