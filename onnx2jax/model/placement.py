"""Moves a model's weights from its file to the devices."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from onnx2jax.errors import InputError, nearest, summary
from onnx2jax.graph.dtypes import narrow
from onnx2jax.graph.graph import Graph
from onnx2jax.model.names import find

Shardings = Mapping[str, Sharding] | Callable[[str, tuple[int, ...]], Sharding | None]


def placed(graph: Graph, names: Sequence[str], shardings: Shardings | None) -> dict[str, jax.Array]:
    """The named weights on their devices. Each device gets its shard, or else a whole copy."""
    weights = {name: graph.weights[name] for name in names}
    chosen = {} if shardings is None else _chosen(graph, weights, shardings)
    meshes = (x.mesh for x in chosen.values() if isinstance(x, NamedSharding))
    default = next((NamedSharding(mesh, PartitionSpec()) for mesh in meshes), None)

    def place(name: str, x: np.ndarray) -> jax.Array:
        if (sharding := chosen.get(name) or default) is None:
            return jax.device_put(narrow(x), may_alias=True)
        try:
            if x.ndim < _rank(sharding):
                raise ValueError(f"it is for {_rank(sharding)} axes, and the weight has {x.ndim}")
            sharding.shard_shape(x.shape)
            return jax.make_array_from_callback(x.shape, sharding, partial(_shard, x))
        except (AttributeError, IndexError, ValueError) as error:
            raise InputError(
                f"the weight '{name}' of shape {x.shape} cannot have the sharding {sharding}: "
                f"{summary(error)}"
            ) from None

    with jax.core.eval_context():  # Even under the caller's jit, the weights must be concrete.
        return {name: place(name, x) for name, x in weights.items()}


def _rank(sharding: Sharding | None) -> int:
    """How many axes a weight needs to have this sharding."""
    return len(sharding.spec) if isinstance(sharding, NamedSharding) else 0


def _shard(x: np.ndarray, place: Any) -> np.ndarray:
    return narrow(np.asarray(x[place]))


def _chosen(
    graph: Graph, weights: Mapping[str, np.ndarray], shardings: Shardings
) -> dict[str, Sharding | None]:
    if callable(shardings):
        return {name: shardings(name, x.shape) for name, x in weights.items()}
    if not isinstance(shardings, Mapping):
        raise InputError(f"shardings takes a dict or a function, not {type(shardings).__name__}")
    chosen: dict[str, Sharding | None] = {}
    for glob, sharding in shardings.items():
        names = find(graph, weights, glob).weights
        if not names:
            close = nearest(glob, weights)
            raise InputError(f"shardings names {glob!r}, but the closest weights are {close}")
        # A sharding for a layer's matrix leaves out its bias.
        names = [name for name in names if weights[name].ndim >= _rank(sharding)] or names
        chosen = dict.fromkeys(names, sharding) | chosen  # The first match holds.
    return chosen
