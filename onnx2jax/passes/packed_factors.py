"""Hands a matrix product its quantised weights packed, where the graph decodes them for it."""

import dataclasses

from onnx2jax.graph.graph import Graph, Node
from onnx2jax.graph.order import prune
from onnx2jax.graph.rewriter import rewrite, rule_of
from onnx2jax.graph.rule import Rule


def keep_factors_packed(graph: Graph) -> Graph:
    decoders = {
        n.writes[0]: n
        for n in graph.walk()
        if rule_of(n).as_factor and n.attributes.get("block_size")
    }
    functions = {rule_of(node).as_factor for node in decoders.values()}
    rules = {function: Rule(function, typed=True) for function in functions if function}

    def change(node: Node) -> list[Node]:
        if rule_of(node).kind != "matmul" or node.inputs[1] not in decoders:
            return [node]
        decoder, factor = decoders[node.inputs[1]], f"{node.writes[0]} (factor)"
        return [
            dataclasses.replace(decoder, outputs=(factor,), rule=rules[rule_of(decoder).as_factor]),  # type: ignore[index]
            dataclasses.replace(node, inputs=(node.inputs[0], factor)),
        ]

    return prune(rewrite(graph, change)) if decoders else graph
