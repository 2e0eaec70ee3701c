"""Keeps the params, buffers and checkpoints of format versions 1 and 2 usable.

Version 1 trained rotary frequencies and fillings. Both trained the statistics of most spelled-out
batch norms, took any very negative weight for a mask, and had one weight for a fill that TFLite's
converter had merged. A pickle needs nothing from here: it lists its own params.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.graph.analysis import kind_of
from onnx2jax.graph.dtypes import is_float
from onnx2jax.graph.graph import Graph
from onnx2jax.graph.roles.weights import Role, uses_of

Types = Mapping[str, jax.ShapeDtypeStruct]


@dataclass(frozen=True)
class Changes:
    """How a model's weights differ from those of the earlier versions."""

    # The weights that were one, by the name of that.
    merged: Mapping[str, tuple[str, ...]]
    # The weights that may have had the other role. Values decided that, so each conversion that
    # shares a blueprint adds its own.
    moved: set[str] = field(default_factory=set)


def merged_weights(graph: Graph, leaves: Types) -> dict[str, tuple[str, ...]]:
    groups: dict[str, tuple[str, ...]] = {}
    for name in graph.merged.keys() & leaves.keys():
        groups[graph.merged[name]] = tuple(sorted((*groups.get(graph.merged[name], ()), name)))
    return {old: names for old, names in sorted(groups.items()) if names != (old,)}


def moved_weights(graph: Graph, roles: Mapping[str, Role], format: str) -> set[str]:
    used_as = uses_of(graph)
    params = {name for name, x in graph.weights.items() if roles[name] == "param" and is_float(x)}
    unlayered = (name for name in params - graph.trainable.keys() if "learnt" not in used_as[name])
    moved = {name for name in unlayered if not graph.weights[name].min() > -1e4 / 1.01}
    if format not in ("onnx", "tflite"):  # Any constant under a root was taken for a variance.
        rooted: set[str] = set()
        for node in reversed(list(graph.walk())):
            is_passed_on = node.rule and node.rule.folds and not rooted.isdisjoint(node.writes)
            if kind_of(node) in ("sqrt", "rsqrt") or is_passed_on:
                rooted.update(node.inputs[:1])
        moved |= (rooted & params) - graph.trainable.keys()
    # These are buffers only because of the nodes around them, which earlier versions overlooked.
    stated = {*graph.trainable, *graph.updates}
    return moved | {
        name
        for name, x in graph.weights.items()
        if roles[name] == "buffer" and is_float(x) and x.itemsize > 1
        if name not in stated and "buffer" not in used_as[name]
    }


def updated(
    given: Mapping[str, Any], wanted: Types, types: Types, changes: Changes
) -> tuple[Mapping[str, Any], Types]:
    """Stored params or buffers under today's names, and the types of the weights that they set."""
    merged, copies = changes.merged, {}
    if all(name == old or name not in given for old, names in merged.items() for name in names):
        copies = {name: given[old] for old in merged if old in given for name in merged[old]}
        given = {name: x for name, x in given.items() if name not in merged} | copies
    either = {*changes.moved, *copies}
    return given, {n: x for n, x in types.items() if n in (given if n in either else wanted)}


# Orbax refuses a target that has more leaves than the checkpoint, but takes any shape for a NumPy
# leaf. So the weights that were one are one leaf of a model, stacked along a last axis, and in a
# newly converted model that leaf is a NumPy array.


def stacked_on_host(graph: Graph, types: Types, changes: Changes) -> dict[str, np.ndarray]:
    return {
        old: np.stack([graph.weights[name] for name in names], -1).astype(types[names[0]].dtype)
        for old, names in changes.merged.items()
    }


def stacked(weights: Mapping[str, Any], changes: Changes) -> dict[str, jax.Array]:
    return {
        old: jnp.stack([weights[name] for name in names], -1)
        for old, names in changes.merged.items()
    }


def unstacked(
    leaves: Mapping[str, Any], types: Types, changes: Changes
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The weights by name, and the stacked leaves. A leaf of an old checkpoint is stacked first."""
    weights = {name: x for name, x in leaves.items() if name not in changes.merged}
    stacks = {}
    for old, names in changes.merged.items():
        leaf, shape = leaves[old], types[names[0]].shape
        if isinstance(leaf, np.ndarray) and leaf.shape == shape:
            leaf = np.stack([leaf] * len(names), -1)
        stacks[old] = leaf
        weights.update(zip(names, _parts(leaf, (*shape, len(names))), strict=True))
    return weights, stacks


def _parts(leaf: Any, shape: tuple[int, ...]) -> Sequence[Any]:
    """A leaf may be anything. Unless it ends in the stack's shape, it stands for each weight."""
    is_array = isinstance(leaf, np.ndarray | jax.Array | jax.ShapeDtypeStruct)
    if not is_array or leaf.shape[-len(shape) :] != shape:
        return [leaf] * shape[-1]
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return [jax.ShapeDtypeStruct(leaf.shape[:-1], leaf.dtype)] * shape[-1]
    if leaf.dtype == jax.dtypes.float0:
        return list(np.moveaxis(leaf, -1, 0))
    return jnp.unstack(jnp.asarray(leaf), axis=-1)
