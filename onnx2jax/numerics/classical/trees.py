"""Ensembles of decision trees. All samples walk down many trees at once, one level at a step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnx2jax.jax_support.shard_map import vary_together
from onnx2jax.numerics.indices.lookup import positions

LESS, EQUAL, GREATER, MISSING = 1, 2, 4, 8
"""How a feature compares with a threshold. A node's test is the sum of the outcomes that pass."""

WALKS = 2**16
"""About this many pairs of a sample and a tree advance together, which bounds the memory."""


@dataclass(frozen=True)
class Forest:
    """Trees as tables with one row for each node. A leaf is both of its own children."""

    roots: np.ndarray
    children: np.ndarray  # Where a failed test leads, and where a passed one does.
    features: np.ndarray
    thresholds: np.ndarray
    tests: np.ndarray
    # A leaf adds each of its `weights` to the matching one of its `targets`, unless that is -1.
    targets: np.ndarray
    weights: np.ndarray
    # For tests of membership: each node's set or -1, the sorted values that occur in any set, and
    # for each set a row of packed bits, one for each such value and a last one that is never set.
    sets: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None


def predict(
    forest: Forest, x: Array, count: int, combine: Literal["add", "min", "max"] = "add"
) -> Array:
    """Combines the leaves that the rows of `x` reach into `count` targets, 0 by default."""
    if forest.features.max(initial=-1) >= x.shape[1]:
        raise ValueError(f"a tree tests feature {forest.features.max()}, which the input lacks")
    x, batch = lax.stop_gradient(x), x.shape[0]
    if not len(forest.roots) or batch == 0:
        return jnp.zeros((batch, count), x.dtype)

    # The last block is filled up with trees whose results are dropped.
    trees, width = len(forest.roots), 64 if jax.export.is_symbolic_dim(batch) else WALKS // batch
    blocks = -(-trees // max(width, 1))
    filler = (0, -trees % blocks)
    depths = np.pad(_heights(forest.children)[forest.roots], filler).reshape(blocks, -1).max(1)
    roots = np.pad(forest.roots, filler).astype(np.int32).reshape(blocks, -1)
    is_real = (np.arange(roots.size) < trees).reshape(roots.shape)

    descend = _descent(forest, x)
    targets, weights = forest.targets.astype(np.int32), forest.weights.astype(x.dtype)
    rows = jnp.arange(batch)[:, None]

    def add_block(totals: Array, block: tuple[Any, ...]) -> tuple[Array, None]:
        roots, is_real, depth = block
        nodes = vary_together(jnp.broadcast_to(roots[:, None], (len(roots), batch)), x)
        leaves = lax.fori_loop(0, depth, lambda _, nodes: descend(nodes), nodes)
        columns = jnp.where(is_real[:, None, None], _at(targets, leaves), -1)
        # Adding in the order of the trees keeps equal votes equal, which a reduction may not.
        update = getattr(totals.at[rows, columns], combine)
        return update(_at(weights, leaves), mode="drop", wrap_negative_indices=False), None

    start = {"add": 0.0, "min": np.inf, "max": -np.inf}[combine]
    totals = vary_together(jnp.full((batch, count), start, x.dtype), x)
    totals, _ = lax.scan(add_block, totals, (roots, is_real, depths))
    return totals if combine == "add" else jnp.where(totals == start, 0, totals)


def _descent(forest: Forest, x: Array) -> Callable[[Array], Array]:
    """The function that moves `nodes[tree, sample]` down one level."""
    # A feature and its test share a word, since each look-up costs more than unpacking does.
    questions = jnp.asarray((forest.features * 16 + forest.tests).astype(np.int32))
    thresholds = jnp.asarray(forest.thresholds.astype(x.dtype))
    children = jnp.asarray(forest.children.astype(np.int32).ravel())
    rows = jnp.arange(x.shape[0])
    if forest.sets:
        set_ids, members, bits = forest.sets
        ranks = positions(members, x)
        ranks = jnp.where(ranks < 0, len(members), ranks)

    def descend(nodes: Array) -> Array:
        question = _at(questions, nodes)
        value, threshold = _at(x, rows, question >> 4), _at(thresholds, nodes)
        outcome = jnp.where(value < threshold, LESS, jnp.where(value == threshold, EQUAL, GREATER))
        if forest.sets:
            set_id, rank = _at(set_ids.astype(np.int32), nodes), _at(ranks, rows, question >> 4)
            is_member = (_at(bits, jnp.maximum(set_id, 0), rank >> 3) << (rank & 7)) & 128 != 0
            outcome = jnp.where(set_id < 0, outcome, jnp.where(is_member, EQUAL, LESS))
        passed = question & jnp.where(jnp.isnan(value), MISSING, outcome) != 0
        return _at(children, 2 * nodes + passed)

    return descend


def _at(table: Array | np.ndarray, *index: Array) -> Array:
    return jnp.asarray(table).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _heights(children: np.ndarray) -> np.ndarray:
    """The steps from each node to its deepest leaf."""
    is_branch = (children != np.arange(len(children))[:, None]).any(1)
    parents = np.bincount(children[is_branch].ravel(), minlength=len(children))
    level, levels = np.flatnonzero(is_branch & (parents == 0)), []
    while level.size:
        levels.append(level)
        below, counts = np.unique(children[level], return_counts=True)
        parents[below] -= counts
        level = below[is_branch[below] & (parents[below] == 0)]
    if parents.any():
        raise ValueError("a tree has a cycle, so it never reaches a leaf")
    heights = np.zeros(len(children), np.int32)
    for level in reversed(levels):
        heights[level] = heights[children[level]].max(1) + 1
    return heights
