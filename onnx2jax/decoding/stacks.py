"""Holds the equal caches of many layers as one array, so that a step's code suits any depth.

Each layer reads its part where it lies, and gives only its new tokens.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnx2jax.decoding.wiring import Pair, Wiring
from onnx2jax.graph.graph import Graph, Node, TensorSpec
from onnx2jax.graph.rewriter import internal, redirected
from onnx2jax.graph.rule import Rule
from onnx2jax.graph.runs import LEAST_BLOCKS


def stacked_pairs(wiring: Wiring) -> tuple[Pair, ...]:
    """The wiring's pairs, with one stack in place of many that are alike."""
    groups = defaultdict(list)
    for pair in wiring.pairs:
        kind = replace(pair, past=re.sub(r"\d+", "", pair.past), present="")
        groups[kind if pair.grows and pair.is_appended else pair].append(pair)

    def joined(layers: Sequence[Pair]) -> Sequence[Pair]:
        if len(layers) < LEAST_BLOCKS:
            return layers
        pair = layers[0]
        past, present = (internal(name, "all layers") for name in (pair.past, pair.present))
        # With an axis of its own for the layers, XLA would copy each part that it reshapes.
        shape = len(layers) * pair.shape[0], *pair.shape[1:]
        return [replace(pair, past=past, present=present, shape=shape, layers=tuple(layers))]

    pairs = tuple(pair for layers in groups.values() for pair in joined(layers))
    return pairs if len(pairs) < len(wiring.pairs) else wiring.pairs


def stacked_names(names: Sequence[str], stacks: Sequence[Pair], side: str) -> tuple[str, ...]:
    """The names of inputs or outputs, with each stack's "past" or "present" for its layers'."""
    gone = {getattr(layer, side) for stack in stacks for layer in stack.layers}
    return *(name for name in names if name not in gone), *(getattr(x, side) for x in stacks)


def with_stacks(graph: Graph, stacks: Sequence[Pair], ids: str) -> Graph:
    """The graph that takes the stacks, and gives a stack of the new tokens for each."""
    places = {x.past: (stack, i) for stack in stacks for i, x in enumerate(stack.layers)}

    def reading(number: int, node: Node) -> Iterator[Node]:
        # Each reader has a node of its own for that, so that the layers stay alike.
        parts = {name: internal(name, f"read {number}") for name in node.reads if name in places}
        for name, part in parts.items():
            stack = places[name][0]
            inputs = stack.past, internal(name, "layer")
            yield Node(name, "Layer", inputs, (part,), {"count": len(stack.layers)}, _LAYER)
        yield from redirected(Graph((node,), (), ()), parts).nodes if parts else [node]

    def writing(stack: Pair) -> Iterator[Node]:
        parts = {layer.present: internal(layer.present, "new tokens") for layer in stack.layers}
        for name, part in parts.items():
            inputs, attributes = (name, stack.past, ids), {"pair": stack.layers[0]}
            yield Node(name, "NewTokens", inputs, (part,), attributes, _NEW_TOKENS)
        yield Node(stack.present, "Stack", tuple(parts.values()), (stack.present,), rule=_STACK)

    nodes = [*map(reading, range(len(graph.nodes)), graph.nodes), *map(writing, stacks)]
    indices = {internal(name, "layer"): np.array(i, np.int32) for name, (_, i) in places.items()}
    return graph.replace(
        nodes=tuple(node for some in nodes for node in some),
        inputs=stacked_names(graph.inputs, stacks, "past"),
        outputs=stacked_names(graph.outputs, stacks, "present"),
        weights={**graph.weights, **indices},
        specs={**graph.specs, **{x.past: TensorSpec(x.past, x.dtype) for x in stacks}},
    )


def _layer(stack: Array, index: Array, *, count: int) -> Array:
    size = len(stack) // count
    return lax.dynamic_slice_in_dim(stack, index * size, size, allow_negative_indices=False)


def _new_tokens(present: Array, stack: Array, ids: Array, *, pair: Pair) -> Array:
    held = stack.shape[pair.axis]
    if present.shape != pair.shape_for(held + ids.shape[1]):
        raise ValueError("it may not hold just the old tokens and the new ones")
    return lax.slice_in_dim(present, held, held + ids.shape[1], axis=pair.axis)


_LAYER = Rule(_layer, typed=True)
_NEW_TOKENS = Rule(_new_tokens, typed=True)
_STACK = Rule(lambda *layers: lax.collapse(jnp.stack(layers), 0, 2), typed=True)
