"""Weights in the form that an operator computes with, which a frozen model makes only once."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

Function = TypeVar("Function", bound=Callable[..., Any])

ADAPTERS: dict[tuple[str | None, type], Callable[[Any, bool], Any]] = {}
"""By platform and type of prepared value, a traceable `adapt(value, may_copy)` of that type."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Prepared:
    """Stands in for a weight, and holds what a `preparation` made of it."""

    value: Any
    source: jax.ShapeDtypeStruct | None = field(default=None, metadata={"static": True})
    # The leaves' own types, if the leaves are kept in the narrower type of their product.
    types: tuple[Any, ...] | None = field(default=None, metadata={"static": True})


def preparation(function: Function) -> Function:
    """Marks `function(weight, ...)` as work that is skipped if the weight is `Prepared`."""

    @functools.wraps(function)
    def unless_prepared(weight: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(weight, Prepared):
            return function(weight, *args, **kwargs)
        leaves, structure = jax.tree.flatten(weight.value)
        # XLA drops this cast together with the product's.
        return jax.tree.unflatten(
            structure, map(jnp.astype, leaves, weight.types) if weight.types else leaves
        )

    return cast(Function, unless_prepared)


def prepared(weight: Any, value: Any, dtype: np.dtype | None) -> Prepared:
    """The stand-in for `weight`, with `value` narrowed if its products have a narrower `dtype`."""
    first, types = jax.tree.leaves(weight)[0], tuple(x.dtype for x in jax.tree.leaves(value))
    source = jax.ShapeDtypeStruct(first.shape, first.dtype)
    if dtype is None or not all(t.kind == "f" and t.itemsize > dtype.itemsize for t in types):
        return Prepared(value, source)
    return Prepared(jax.tree.map(lambda x: x.astype(dtype), value), source, types)


def for_platform(x: Any, platform: str | None, may_copy: bool) -> Any:
    """A prepared value in the form that suits the platform's kernels. Others are unchanged.

    Unless `may_copy`, no second copy of a matrix is made just for the sake of its layout.
    """
    if not isinstance(x, Prepared) or x.types:
        return x
    adapt = ADAPTERS.get((platform, type(x.value)))
    return Prepared(adapt(x.value, may_copy), x.source) if adapt else x
