"""Computes a function with symbolic sizes on arrays of fixed capacity, by `RULES`."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import max_dim
from jax.extend.core import JaxprEqn

from onnx2jax.jax_support.compat import primitive_of
from onnx2jax.jax_support.equations import all_eqns, bind, shapes_of
from onnx2jax.sizes.symbols import Dim, Sizes, is_bounded
from onnx2jax.transforms.jaxprs import Closure, Replay

RULES: dict[str, Callable[..., Any]] = {}
"""For the name of a primitive, its `rule(padder, eqn, *args)`. `sizes.primitives` fills this."""

Shape = Sequence[Dim]


class Unbounded(Exception):
    """A primitive has no form for arrays of fixed capacity."""


def rule(names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Registers a rule for the primitives with these space-separated names."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Padder:
    """The interpreter of padded arrays, with the steps that its rules are made of."""

    true: dict[int, Array]  # The true sizes by their number. These are the only leaves.
    sizes: Sizes = field(metadata={"static": True})
    # `finish(closure, *args)` calls the body of a loop that has a derivative of its own.
    finish: Replay = field(metadata={"static": True})

    def run(self, function: Closure, *args: Any) -> list[Array]:
        """The flat results of a function with symbolic sizes, for flat arguments."""
        return function.code.run([*function.captured, *args], self._apply)

    def replay(self, function: Closure, *args: Any) -> Any:
        """The results of a body that is traced apart, and so keeps the sizes that it finds."""
        return function.run(replace(self, true=dict(self.true))._apply, *args)

    def _apply(self, eqn: JaxprEqn, *args: Any) -> Any:
        if not any(map(_needs_rule, all_eqns([eqn]))):
            return bind(eqn, *args)
        name = primitive_of(eqn).name
        try:
            if name not in RULES:
                raise Unbounded(f"{name} is not defined on padded arrays")
            results = RULES[name](self, eqn, *args)
        except Unbounded as error:
            stack = eqn.source_info.name_stack.stack  # It also lists transformations, like vmap.
            node = "/".join(x.name for x in stack if type(x).__name__ == "Scope")
            raise Unbounded(f"node '{node}': {error}" if node else str(error)) from None
        listed = results if eqn.primitive.multiple_results else [results]
        fitted = list(map(self.fit, listed, shapes_of(eqn.outvars)))
        return fitted if eqn.primitive.multiple_results else fitted[0]

    def size(self, dim: Dim) -> Any:
        """The true size: a traced integer if it is bounded."""
        try:
            return self.sizes.value(dim, self.true, jnp) if is_bounded(dim) else dim
        except KeyError:
            raise Unbounded("a size that differs from trip to trip leaves its loop") from None

    def capacity(self, shape: Iterable[Dim]) -> tuple[Dim, ...]:
        return tuple(map(self.sizes.capacity, shape))

    def fit(self, x: Any, shape: Shape) -> Any:
        """`x` at the capacity of the true `shape`."""
        return with_capacity(x, self.capacity(shape)) if any(map(is_bounded, shape)) else x

    def within(self, like: Shape, axis: int, stop: Dim, start: Dim = 0) -> Array:
        """A mask that broadcasts to `like`, for the positions from `start` up to `stop`."""
        shape = [n if a == axis else 1 for a, n in enumerate(like)]
        positions = lax.broadcasted_iota(jnp.int32, shape, axis)
        inside = positions < self.size(stop)
        return inside if start == 0 else inside & (positions >= self.size(start))

    def masked(self, x: Array, shape: Shape, axes: Iterable[int], fill: Any) -> Array:
        """`x` with `fill` beyond its true `shape` along the axes."""
        for axis in axes:
            if is_bounded(shape[axis]):
                x = jnp.where(
                    self.within(x.shape, axis, shape[axis]), x, jnp.asarray(fill, x.dtype)
                )
        return x

    def window(self, x: Array, axis: int, start: Dim, length: Dim) -> Array:
        """`length` entries from `start` on. They may lie outside `x` on either side."""
        low, high = self.sizes.range(start)
        after = max_dim(high + length - x.shape[axis], 0)
        x = padded_along(x, axis, -low, after)
        if not is_bounded(start):
            return lax.slice_in_dim(x, 0, length, axis=axis)
        offset = self.size(start - low)
        return lax.dynamic_slice_in_dim(x, offset, length, axis, allow_negative_indices=False)

    def extended(self, x: Array, axis: int, size: Dim, widths: Sequence[Dim], fill: Any) -> Array:
        """The `size` true entries with `fill` around them. A negative width crops."""
        low, high = widths
        x = self.window(x, axis, -low, self.sizes.capacity(low + size + high))
        inside = self.within(x.shape, axis, low + size, low)
        return jnp.where(inside, x, jnp.asarray(fill, x.dtype))


def neutral(operation: str, dtype: Any) -> Any:
    """The neutral element of the operation in which a name ends, such as 0 for `reduce_sum`."""
    limits: Any = (False, True) if dtype == np.bool_ else (-np.inf, np.inf)
    if jnp.issubdtype(dtype, jnp.integer):
        limits = jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
    if operation.endswith(("max", "logsumexp", "top_k", "max_pool")):
        return np.array(limits[0], dtype)
    if operation.endswith("min"):
        return np.array(limits[1], dtype)
    if operation.endswith("and"):
        return ~np.zeros((), dtype)
    return np.array(operation.endswith(("prod", "mul")), dtype)


def padded_along(x: Array, axis: int, low: Dim, high: Dim) -> Array:
    """`x` padded with zeros along one axis. A negative width crops."""
    if low == high == 0:
        return x
    widths = [(low, high, 0) if a == axis else (0, 0, 0) for a in range(x.ndim)]
    return lax.pad(x, jnp.zeros((), x.dtype), widths)


def with_capacity(x: Array, shape: Shape) -> Array:
    """`x` in `shape`, with each axis cut or padded at its end."""
    if tuple(x.shape) == tuple(shape):
        return x
    widths = [(0, new - old, 0) for old, new in zip(x.shape, shape, strict=True)]
    return lax.pad(x, jnp.zeros((), x.dtype), widths)


def _needs_rule(eqn: JaxprEqn) -> bool:
    """Whether an equation has bounded sizes, or is an open loop, whose rule must finish it."""
    dims = (dim for shape in shapes_of([*eqn.invars, *eqn.outvars]) for dim in shape)
    if eqn.primitive is lax.while_p or any(map(is_bounded, dims)):
        return True
    return any(map(is_bounded, jax.tree.leaves(eqn.params)))
