"""Weights in the form that an operator computes with, which a frozen model makes only once."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.numerics.spatial.conv import Filter

Function = TypeVar("Function", bound=Callable[..., Any])

HALVES = frozenset(map(np.dtype, (np.float16, jnp.bfloat16)))

ADAPTERS: dict[tuple[str | None, type], Callable[[Any, bool], Any]] = {}
"""By platform and type of prepared value, a traceable `adapt(value, may_copy)` of that type."""

WIDENING_PLATFORMS: set[str] = set()
"""The platforms that multiply in float32, and so make a wide copy of each 16-bit factor."""

MIN_LATE = 2**14
"""Weights with fewer entries than this may all be converted at the start of a call."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Prepared:
    """Stands in for a weight, and holds what a `preparation` made of it."""

    value: Any
    source: jax.ShapeDtypeStruct | None = field(default=None, metadata={"static": True})
    # The leaves' own types, if the leaves are kept in the narrower type of their product.
    types: tuple[Any, ...] | None = field(default=None, metadata={"static": True})
    # The type to which `dtype=` narrows the factors of its product.
    factor_type: Any = field(default=None, metadata={"static": True})
    # Each call converts or rearranges its leaves, which must wait for its node's turn.
    is_late: bool = field(default=False, metadata={"static": True})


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


@preparation
def as_it_is(w: Any) -> Any:
    """The preparation of a weight whose rule has none, so that it too can be converted late."""
    return w


def prepared(weight: Any, value: Any, dtype: np.dtype | None) -> Prepared:
    """The stand-in for `weight`, whose products narrow their factors to `dtype` if there is one."""
    first = jax.tree.leaves(weight)[0]
    return Prepared(value, jax.ShapeDtypeStruct(first.shape, first.dtype), factor_type=dtype)


def for_platform(x: Any, platform: str | None, may_copy: bool, origin: Any = None) -> Any:
    """A prepared value in the form that suits the platform's kernels. Others are unchanged.

    Unless `may_copy`, no second copy of a matrix is made just for the sake of its layout, nor for
    a type that the platform does not multiply in. `origin` is a type that holds all its entries.
    """
    if not isinstance(x, Prepared):
        return x
    widens, types = platform in WIDENING_PLATFORMS, tuple(a.dtype for a in jax.tree.leaves(x))
    dtype = origin if widens and not may_copy else x.factor_type
    if dtype is not None and all(t.kind == "f" and t.itemsize > dtype.itemsize for t in types):
        x = replace(jax.tree.map(lambda leaf: leaf.astype(dtype), x), types=types)
    elif adapt := ADAPTERS.get((platform, type(x.value))):
        x = replace(x, value=adapt(x.value, may_copy))
    large = [leaf for leaf in jax.tree.leaves(x) if widens and leaf.size >= MIN_LATE]
    is_narrowed = x.is_late or x.factor_type in HALVES
    is_converted = any(is_narrowed or leaf.dtype in HALVES for leaf in large)
    # A lone matrix is multiplied as it is. Filters and a recurrent layer's are first rearranged.
    is_rearranged = bool(large) and not may_copy and isinstance(x.value, Filter | list)
    return replace(x, is_late=is_converted or is_rearranged)
