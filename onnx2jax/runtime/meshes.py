"""Lets a stage run on a mesh with explicit axes, though no rule says how it shards its result."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax.sharding import AbstractMesh, PartitionSpec


def partitioned_by_xla(stage: Callable[..., Any]) -> Callable[..., Any]:
    """Makes explicit axes automatic inside `stage(task, weights, inputs, ...)`."""

    def partitioned(task: Any, weights: Any, inputs: Any, *rest: Any) -> Any:
        types = [jax.typeof(x) for x in jax.tree.leaves((weights, inputs))]
        mesh = next((t.sharding.mesh for t in types if any(t.sharding.spec)), None)
        if mesh is None:
            return stage(task, weights, inputs, *rest)
        with jax.sharding.use_abstract_mesh(mesh):
            automatic = jax.sharding.auto_axes(
                jax.jit(partial(stage, task)), axes=mesh.explicit_axes
            )
            shapes = jax.eval_shape(
                lambda: automatic(weights, inputs, *rest, out_sharding=PartitionSpec())
            )
            specs = jax.tree.map(lambda y: _spec_of(y.shape, mesh, weights, inputs), shapes)
            return automatic(weights, inputs, *rest, out_sharding=specs)

    return partitioned


def _spec_of(
    shape: tuple[int, ...], mesh: AbstractMesh, weights: Any, inputs: Any
) -> PartitionSpec:
    """A guess at a result's sharding.

    An axis is sharded like an input's axis of the same size. Failing that, an axis of features is
    sharded like a weight's axis of its size.

    A type must state its sharding before XLA has chosen one. A poor guess costs only communication.
    """
    spec: list[Any] = [None] * len(shape)
    free, axes = set(mesh.explicit_axes), range(len(shape))
    features = [*axes[-1:], *axes[1:2]]  # They come last, or as channels after the batch.
    for tree, candidates in ((inputs, axes), (weights, features)):
        for x in jax.tree.leaves(tree):
            for axis, entry in enumerate(jax.typeof(x).sharding.spec):
                names = set(entry) if isinstance(entry, tuple) else {entry}
                fitting = [d for d in candidates if shape[d] == x.shape[axis] and spec[d] is None]
                if fitting and names <= free:
                    spec[axis if axis in fitting else fitting[0]] = entry
                    free -= names
    return PartitionSpec(*spec)
