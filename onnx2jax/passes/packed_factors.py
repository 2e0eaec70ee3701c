"""Hands a matrix product its quantised weights packed, where the graph decodes them for it."""

import dataclasses

from onnx2jax.graph.graph import Graph, Node
from onnx2jax.graph.order import prune
from onnx2jax.graph.rewriter import rewrite, rule_of
from onnx2jax.graph.rule import FactTable, Rule

AS_FACTOR: FactTable[Rule] = {}
"""The rule that decodes blocks for a "matmul"'s right factor. Its result may be a packed matrix."""


def keep_factors_packed(graph: Graph) -> Graph:
    decoding = (node for node in graph.walk() if rule_of(node).key in AS_FACTOR)
    decoders = {node.writes[0]: node for node in decoding if node.attributes.get("block_size")}

    def change(node: Node) -> list[Node]:
        if rule_of(node).kind != "matmul" or node.inputs[1] not in decoders:
            return [node]
        decoder, factor = decoders[node.inputs[1]], f"{node.writes[0]} (factor)"
        return [
            dataclasses.replace(decoder, outputs=(factor,), rule=AS_FACTOR[rule_of(decoder).key]),
            dataclasses.replace(node, inputs=(node.inputs[0], factor)),
        ]

    return prune(rewrite(graph, change)) if decoders else graph
