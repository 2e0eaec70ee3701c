"""`Preparer`: does the work on a model's weights alone, on the devices that hold them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import take_current_trace
from jax.sharding import AbstractMesh, AxisType, NamedSharding

from onnx2jax.graph.graph import Graph
from onnx2jax.graph.static import Env, is_traced, to_device
from onnx2jax.jax_support.faults import watched
from onnx2jax.numerics.preparation import for_platform
from onnx2jax.runtime import edges
from onnx2jax.runtime.context import Context, Setup, values_of
from onnx2jax.runtime.fault_policy import announced, spoilt
from onnx2jax.runtime.interpreter import evaluate, interpret
from onnx2jax.runtime.status_line import StatusLine
from onnx2jax.transforms.jaxprs import trace
from onnx2jax.transforms.x64 import with_own_types

Weights = Mapping[str, Any]

MAX_COPIED = 2**28
"""With more bytes of weights, a model's memory matters more than the layout of its matrices."""


class Preparer:
    """From a model's weights to the outputs of `early`, the part of its graph that they decide."""

    def __init__(self, early: Graph, setup: Setup) -> None:
        self._derive = jax.jit(partial(_derive, early, setup), static_argnums=1)

    def __call__(self, weights: Weights) -> dict[str, Any]:
        if is_traced(weights):
            return self._prepare(weights, None)
        # The result is kept, so it is computed outside the caller's jit and mesh.
        with _without_mesh(), jax.core.eval_context(), StatusLine("preparing weights").start():
            weights = {name: jnp.asarray(x) for name, x in weights.items()}
            platform = next((d.platform for x in weights.values() for d in x.devices()), None)
            return self._prepare(weights, platform)

    def _prepare(self, weights: Weights, platform: str | None) -> dict[str, Any]:
        # No rule states how it shards its result, so XLA chooses that.
        mesh = _explicit_mesh(weights) if platform else None
        automatic = mesh and mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))
        (places, new), found = self._derive(_moved(weights, automatic), platform)
        arrays = [*jax.tree.leaves(weights), *spoilt(_moved(new, mesh), announced(found))]
        return jax.tree.unflatten(places.structure, [arrays[i] for i in places.indices])


def _derive(early: Graph, setup: Setup, weights: Weights, platform: str | None) -> Any:
    """Computes `early`. Gives the place of each result, the newly made arrays, and the faults."""

    @watched
    def run() -> tuple[_Places, list[jax.Array]]:
        env: Env = {**early.weights, **edges.widened(early, weights)}  # type: ignore[dict-item]
        for node in early.nodes:
            evaluate(Context(node, env, setup, interpret))
        given = {id(x): x for x in jax.tree.leaves(weights)}
        may_copy = sum(x.nbytes for x in given.values()) <= MAX_COPIED
        results = {
            key: for_platform(to_device(x), platform, may_copy)
            for key, x in values_of(early.outputs, env).items()
        }
        leaves, structure = jax.tree.flatten(results)
        distinct = given | {id(x): x for x in leaves}
        places = {key: place for place, key in enumerate(distinct)}
        new = list(distinct.values())[len(given) :]
        return _Places(structure, tuple(places[id(x)] for x in leaves)), new

    with jax.enable_x64(True):
        function = trace(run)
    return with_own_types(setup.finish, function)


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Places:
    """Where each result is among the weights and the new arrays. `jax.jit` would copy them all."""

    structure: Any
    indices: tuple[int, ...]


def _without_mesh() -> Any:
    try:
        with take_current_trace():
            return jax.set_mesh(None)
    except ValueError:  # Inside `shard_map`, jax 0.10 lets only the abstract mesh change.
        return jax.sharding.use_abstract_mesh(AbstractMesh((), ()))


def _explicit_mesh(weights: Weights) -> Any:
    meshes = (x.sharding.mesh for x in weights.values() if isinstance(x.sharding, NamedSharding))
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def _moved(arrays: Any, mesh: Any) -> Any:
    """The same shards on a mesh whose axes have other types. With no mesh, the arrays."""

    def move(x: jax.Array) -> jax.Array:
        if not isinstance(x.sharding, NamedSharding):
            return x
        sharding, shards = x.sharding.update(mesh=mesh), [s.data for s in x.addressable_shards]
        return jax.make_array_from_single_device_arrays(x.shape, sharding, shards)

    return arrays if mesh is None else jax.tree.map(move, arrays)
