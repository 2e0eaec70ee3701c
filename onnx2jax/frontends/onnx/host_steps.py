"""Prepares the nodes of ai.onnx.ml that touch strings or maps, so that the rest stays in JAX."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from onnx import GraphProto

from onnx2jax.frontends.onnx.specs import spec_of
from onnx2jax.graph.dtypes import STRING
from onnx2jax.graph.graph import Graph, Node
from onnx2jax.graph.rule import Rule

_INTEGER_LABELS = {
    "LinearClassifier": "classlabels_ints",
    "SVMClassifier": "classlabels_ints",
    "TreeEnsembleClassifier": "classlabels_int64s",
}


def separate_host_steps(graph: Graph, proto: GraphProto) -> Graph:
    """Splits string labels off classifiers, and marks the encoders that give strings."""
    if not any(node.domain == "ai.onnx.ml" for node in graph.walk()):
        return graph
    taken = {*graph.inputs, *graph.weights, *(n for node in graph.walk() for n in node.writes)}
    maps = {
        value.name: spec_of(value.name, value.type.map_type.value_type).dtype
        for value in proto.input
        if value.type.HasField("map_type")
    }

    def rewritten(graph: Graph) -> Graph:
        steps = (step for node in graph.nodes for step in steps_of(node.with_subgraphs(rewritten)))
        return graph.replace(nodes=tuple(steps))

    def steps_of(node: Node) -> list[Node]:
        if node.domain != "ai.onnx.ml" or node.rule is None:
            return [node]
        if node.op in _INTEGER_LABELS and node.attributes.get("classlabels_strings"):
            return _split_classifier(node, taken)
        if node.op == "LabelEncoder" and _gives_strings(node):
            return [replace(node, rule=replace(node.rule, host=True))]
        if node.op == "DictVectorizer" and node.inputs:
            # A Python dict does not tell how wide its numbers are.
            attributes = {**node.attributes, "dtype": maps.get(node.inputs[0])}
            return [replace(node, attributes=attributes)]
        return [node]

    return rewritten(graph)


def _gives_strings(node: Node) -> bool:
    tensor = node.attributes.get("values_tensor")
    return "values_strings" in node.attributes or (tensor is not None and tensor.dtype == STRING)


def _split_classifier(node: Node, taken: set[str]) -> list[Node]:
    """A classifier that numbers its classes, and a node that turns the number into the name."""
    attributes = dict(node.attributes)
    names = attributes.pop("classlabels_strings")
    attributes[_INTEGER_LABELS[node.op]] = tuple(range(len(names)))
    label, *scores = node.outputs
    if not label:
        return [replace(node, attributes=attributes)]
    index = f"{label}.index"
    while index in taken:
        index += "#"
    taken.add(index)
    return [
        replace(node, outputs=(index, *scores), attributes=attributes),
        replace(node, inputs=(index,), outputs=(label,), attributes={"names": names}, rule=_NAMING),
    ]


def _name_classes(index: np.ndarray, *, names: Sequence[str]) -> np.ndarray:
    return np.array(names, STRING)[index]


_NAMING = Rule(_name_classes, host=True)
