"""A choice among linear functions that can be batched first and transposed afterwards.

`jax.vmap` turns a `lax.cond` into something that JAX cannot transpose, and under
`jax.grad(jax.vmap(f))` it meets the tangent's `lax.cond` before the transposition does.
"""

from collections.abc import Callable, Sequence

from jax import Array, lax
from jax.extend.core import Primitive

from onnx2jax.jax_support.expansion import define_by_expansion

Branches = Sequence[Callable[..., list[Array]]]


def linear_choice(index: Array, branches: Branches, *args: Array) -> list[Array]:
    """`lax.switch` for branches that are linear in `args`."""
    return _choice_p.bind(index, *args, branches=tuple(branches))


def _one_branch(index: Array, *args: Array, branches: Branches) -> list[Array]:
    return lax.switch(index, branches, *args)


def _all_branches(index: Array, *args: Array, branches: Branches) -> list[Array]:
    results = zip(*(branch(*args) for branch in branches), strict=True)
    return [lax.select_n(index, *cases) for cases in results]


_choice_p = Primitive("linear_choice")
define_by_expansion(_choice_p, _one_branch, _all_branches)
