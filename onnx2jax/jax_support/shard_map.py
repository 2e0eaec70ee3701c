"""Gives arrays the types that `jax.shard_map` and meshes with explicit axes ask for."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
from jax import lax
from jax.extend.core import take_current_trace


def vary_together(carry: Any, *others: Any) -> Any:
    """`carry`, marked as varying over every mesh axis that any leaf of it or `others` does.

    Under `shard_map`, a loop's constant first state would differ in type from the later ones.
    """
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return carry
    axes = frozenset().union(*map(_varying, jax.tree.leaves((carry, others))))
    return jax.tree.map(lambda x: lax.pcast(x, tuple(axes - _varying(x)), to="varying"), carry)


def _varying(x: Any) -> frozenset[Any]:
    return jax.typeof(x).manual_axis_type.varying


@contextmanager
def outside_traces() -> Iterator[None]:
    """Leaves the caller's jit and mesh, to make arrays that are kept."""
    without_mesh: Any
    try:
        with take_current_trace():
            without_mesh = jax.set_mesh(None)
    except ValueError:  # Inside `shard_map`, jax 0.10 lets only the abstract mesh change.
        without_mesh = jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))
    with without_mesh, jax.core.eval_context():
        yield


def replicated(x: Any) -> Any:
    """`x` with a type that is not sharded, if it lies on a mesh with explicit axes."""
    sharding = jax.typeof(x).sharding if isinstance(x, jax.Array) else None
    if sharding is None or not any(sharding.spec):
        return x
    return jax.sharding.reshard(x, sharding.update(spec=jax.sharding.PartitionSpec()))
