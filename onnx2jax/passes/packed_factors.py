"""Hands a matrix product its quantised weights packed, where the graph decodes them for it."""

import dataclasses
from collections.abc import Callable
from functools import cache, partial

from onnx2jax.graph.graph import Graph, Node
from onnx2jax.graph.order import prune
from onnx2jax.graph.rewriter import rewrite, rule_of
from onnx2jax.graph.rule import FactTable, Rule

AS_FACTOR: FactTable[Rule] = {}
"""The rule that decodes blocks for a "matmul"'s right factor. Its result may be a packed matrix."""

TAKES_PACKED: FactTable[Callable[[Node, Node], bool]] = {}
"""Whether a node that is no "matmul" can take its second input packed, given the node that decodes
it. All such nodes share one factor, which is `Prepared` already."""


def keep_factors_packed(graph: Graph) -> Graph:
    decoding = (node for node in graph.walk() if rule_of(node).key in AS_FACTOR)
    decoders = {node.writes[0]: node for node in decoding if node.attributes.get("block_size")}
    unprepared = cache(partial(dataclasses.replace, prepare={}))

    def change(node: Node) -> list[Node]:
        rule, name = rule_of(node), node.writes[0]
        if name in decoders:
            shared = (f"{name} (packed)",)
            return [node, dataclasses.replace(node, outputs=shared, rule=AS_FACTOR[rule.key])]
        source = (
            decoders.get(node.inputs[1]) if rule.key in TAKES_PACKED and node.inputs[1:] else None
        )
        if source and TAKES_PACKED[rule.key](node, source):
            inputs = node.inputs[0], f"{node.inputs[1]} (packed)", *node.inputs[2:]
            return [dataclasses.replace(node, inputs=inputs, rule=unprepared(rule))]
        if rule.kind != "matmul" or node.inputs[1] not in decoders:
            return [node]
        decoder, factor = decoders[node.inputs[1]], f"{name} (factor)"
        return [
            dataclasses.replace(decoder, outputs=(factor,), rule=AS_FACTOR[rule_of(decoder).key]),
            dataclasses.replace(node, inputs=(node.inputs[0], factor)),
        ]

    return prune(rewrite(graph, change)) if decoders else graph
