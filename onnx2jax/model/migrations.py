"""Opens what users stored with an earlier format version: pickles, params, buffers and leaves.

Version 1 trained rotary frequencies and fillings. Versions 1 and 2 trained the statistics of most
spelled-out batch norms, took any very negative weight for a mask, and had one weight for equal
ones that PyTorch or TFLite had merged. The coefficients of classical models were no weights, and
`dtype="float32"` left 16-bit params as they were. A pickle lists its own params, and keeps them.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.errors import ModelError
from onnx2jax.graph.analysis import kind_of
from onnx2jax.graph.dtypes import Types, extremes, is_float
from onnx2jax.graph.graph import Graph
from onnx2jax.graph.roles.weights import Role, uses_of

VERSION = 3
"""The format that this release stores."""


def updated_options(options: Mapping[str, Any], version: int) -> Mapping[str, Any]:
    """The options of a pickle, as they give the same model today."""
    if version > VERSION:
        raise ModelError(
            f"the model was pickled in format version {version}, but this release of onnx2jax "
            f"reads up to {VERSION}; upgrade it"
        )
    return {"half_params": version < 3, **options}


@dataclass(frozen=True)
class History:
    """How a model's weights differ from those of the earlier versions.

    Orbax refuses a target that has more leaves than the checkpoint, but takes any shape for a NumPy
    leaf. So the weights that were one are still one leaf of a model, stacked along a last axis, and
    in a newly converted model that leaf is a NumPy array. Likewise the weights that are new follow
    an old float one in its leaf, all flat and in the widest of their types.
    """

    # The weights that were one weight, by its name.
    merged: Mapping[str, tuple[str, ...]]
    # The params that may have been buffers, and the reverse. The weights' values decided that, so
    # each conversion that shares a blueprint adds its own.
    moved: set[str] = field(default_factory=set)
    # The old weight whose leaf holds the new ones too, and their values in the source.
    host: str | None = None
    added: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def shares_leaves(self) -> bool:
        return bool(self.merged or self.added)

    def updated(
        self, given: Mapping[str, Any], wanted: Types, types: Types
    ) -> tuple[Mapping[str, Any], Types]:
        """Stored params or buffers under today's names, and the types of the weights they set."""
        merged, copies = self.merged, {}
        if all(n == old or n not in given for old, names in merged.items() for n in names):
            copies = {name: given[old] for old in merged if old in given for name in merged[old]}
            given = {name: x for name, x in given.items() if name not in merged} | copies
        either = {*self.moved, *copies}
        return given, {n: x for n, x in types.items() if n in (given if n in either else wanted)}

    def leaf_keys(self, weights: Types) -> tuple[str, ...]:
        shared = {name: old for old, names in self.merged.items() for name in names}
        return tuple(dict.fromkeys(shared.get(n, n) for n in weights if n not in self.added))

    def stacked(self, weights: Mapping[str, Any], xp: Any) -> dict[str, Any]:
        """The leaves that hold several weights, made by `numpy` or `jax.numpy`."""
        if self.host:
            parts = [weights[name].ravel() for name in (self.host, *self.added)]
            return {self.host: xp.concatenate([x.astype(_widest(parts)) for x in parts])}
        return {
            old: xp.stack([weights[n] for n in names], -1) for old, names in self.merged.items()
        }

    def unstacked(
        self, leaves: Mapping[str, Any], types: Types
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The weights by name, and the stacked leaves, which an old checkpoint has yet to get."""
        if self.host:
            leaf, held = leaves[self.host], {n: types[n] for n in (self.host, *self.added)}
            if isinstance(leaf, np.ndarray) and leaf.shape == held[self.host].shape:
                dtype = _widest(held.values())
                leaf = np.concatenate([leaf.ravel(), *self.added.values()], dtype=dtype)
            return {**leaves, **_pieces(leaf, held)}, {self.host: leaf}
        weights = {name: x for name, x in leaves.items() if name not in self.merged}
        stacks = {}
        for old, names in self.merged.items():
            leaf, shape = leaves[old], types[names[0]].shape
            if isinstance(leaf, np.ndarray) and leaf.shape == shape:
                leaf = np.stack([leaf] * len(names), -1)
            stacks[old] = leaf
            weights.update(zip(names, _parts(leaf, (*shape, len(names))), strict=True))
        return weights, stacks


def implied_copies(
    graph: Graph, roles: Mapping[str, Role], names: Collection[str]
) -> dict[str, str]:
    """If `names` are all the params of an earlier version, the original of each that it lacked."""
    merged = {name: old for name, old in graph.merged.items() if name in graph.weights}
    copies = {name: old for name, old in merged.items() if name != old}
    params = {name for name in graph.weights if roles[name] == "param"}
    # A param that was one weight with a buffer may have been a buffer.
    needed = params - {*copies, *(old for name, old in merged.items() if name not in params)}
    is_earlier = needed <= {*names} and params & {*copies} and copies.keys().isdisjoint(names)
    return {name: old for name, old in copies.items() if is_earlier and old in names}


def history_of(graph: Graph, roles: Mapping[str, Role], types: Types, format: str) -> History:
    groups: dict[str, list[str]] = {}
    for name, old in sorted(graph.merged.items()):
        if name in types and types[name] == types[groups.get(old, [name])[0]]:
            groups.setdefault(old, []).append(name)
    merged = {old: tuple(names) for old, names in sorted(groups.items()) if names != [old]}
    new = sorted(name for name in types if format == "onnx" and graph.trainable.get(name))
    moved = _moved_weights(graph, roles, format) | {*new}
    moved.update(*(names for names in merged.values() if len({*map(roles.get, names)}) > 1))
    floats = {n: x for n, x in types.items() if new and n not in new and is_float(x)}
    ranked = ((x.dtype != types[new[0]].dtype, x.size, name) for name, x in floats.items())
    host = min(ranked)[-1] if floats else None
    return History(merged, moved, host, {name: graph.weights[name] for name in new if host})


def _moved_weights(graph: Graph, roles: Mapping[str, Role], format: str) -> set[str]:
    used_as = uses_of(graph)
    params = {name for name, x in graph.weights.items() if roles[name] == "param" and is_float(x)}
    unlayered = (name for name in params - graph.trainable.keys() if "learnt" not in used_as[name])
    moved = {name for name in unlayered if not extremes(graph.weights[name]).min() > -1e4 / 1.01}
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


def _widest(arrays: Iterable[Any]) -> np.dtype:
    return max((x.dtype for x in arrays), key=lambda dtype: dtype.itemsize)


def _pieces(leaf: Any, types: Types) -> dict[str, Any]:
    """The weights in a flat leaf. A leaf of another kind or shape stands for each of them."""
    ends = list(accumulate(x.size for x in types.values()))
    is_array = isinstance(leaf, np.ndarray | jax.Array | jax.ShapeDtypeStruct)
    if not is_array or leaf.shape[-1:] != (ends[-1],):
        return dict.fromkeys(types, leaf)
    is_cast = leaf.dtype != _widest(types.values())
    full = {
        name: jax.ShapeDtypeStruct((*leaf.shape[:-1], *x.shape), leaf.dtype if is_cast else x.dtype)
        for name, x in types.items()
    }
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return full
    parts = zip(full.items(), jnp.split(jnp.asarray(leaf), ends[:-1], -1), strict=True)
    return {name: x.reshape(like.shape).astype(like.dtype) for (name, like), x in parts}


def _parts(leaf: Any, shape: tuple[int, ...]) -> Sequence[Any]:
    """The weights in a stacked leaf. A leaf of another kind or shape stands for each of them."""
    is_array = isinstance(leaf, np.ndarray | jax.Array | jax.ShapeDtypeStruct)
    if not is_array or leaf.shape[-len(shape) :] != shape:
        return [leaf] * shape[-1]
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return [jax.ShapeDtypeStruct(leaf.shape[:-1], leaf.dtype)] * shape[-1]
    if leaf.dtype == jax.dtypes.float0:
        return list(np.moveaxis(leaf, -1, 0))
    return jnp.unstack(jnp.asarray(leaf), axis=-1)
