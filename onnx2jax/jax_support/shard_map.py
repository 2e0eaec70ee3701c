"""What loops need in order to run under `jax.shard_map`."""

from typing import Any

import jax
from jax import lax


def vary_together(carry: Any, *others: Any) -> Any:
    """Marks a loop's first state as varying over every mesh axis that anything it uses does.

    Under `shard_map`, a constant first state would differ in type from the later ones.
    """
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return carry
    axes = frozenset().union(*map(_varying, jax.tree.leaves((carry, others))))
    return jax.tree.map(lambda x: lax.pcast(x, tuple(axes - _varying(x)), to="varying"), carry)


def _varying(x: Any) -> frozenset[Any]:
    return jax.typeof(x).manual_axis_type.varying


def replicated(x: Any) -> Any:
    """On a mesh with explicit axes, an array whose type is not sharded."""
    sharding = jax.typeof(x).sharding if isinstance(x, jax.Array) else None
    if sharding is None or not any(sharding.spec):
        return x
    return jax.sharding.reshard(x, sharding.update(spec=jax.sharding.PartitionSpec()))
