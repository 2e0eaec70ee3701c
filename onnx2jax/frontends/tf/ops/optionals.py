"""Optionals, in which a branch hands its inner values to the branch that differentiates it."""

from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import jax
import jax.numpy as jnp

from onnx2jax.frontends.tf.registry import op
from onnx2jax.graph.static import Value


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Optional:
    """An optional with a slot for each branch, since branches store values of different shapes."""

    slots: tuple[list[Value] | None, ...] = ()

    def merged(self, other: "Optional") -> "Optional":
        """This optional, with the other's contents in its empty slots."""
        return Optional(tuple(a or b for a, b in zip_longest(self.slots, other.slots)))

    def zeros(self) -> "Optional":
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), self)


@op("OptionalFromValue")
def from_value(*values: Value, branch: int = 0) -> Optional:
    return Optional((*[None] * branch, list(values)))


@op("OptionalNone")
def none() -> Optional:
    return Optional()


@op("OptionalGetValue")
def get_value(
    optional: Optional, *, output_types: tuple[Any, ...], branch: int | None = None
) -> tuple[Value, ...]:
    """The optional's contents. In the gradient of a branch, `branch` picks the slot."""
    slots = optional.slots if branch is None else optional.slots[branch : branch + 1]
    if len(filled := list(filter(None, slots))) != 1:
        raise ValueError("the optional is empty, or what it holds depends on data")
    return tuple(filled[0])
