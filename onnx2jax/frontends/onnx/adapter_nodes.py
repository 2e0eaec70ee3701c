"""Adds nodes to an ONNX source, for the adapters that cannot be merged into its weights."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, helper

from onnx2jax.errors import ModelError
from onnx2jax.frontends.onnx.editor import Editor
from onnx2jax.frontends.onnx.functions import opsets_of
from onnx2jax.frontends.source import Source
from onnx2jax.graph.dense_sites import Addition, Repetition, Site
from onnx2jax.graph.graph import Graph

Places = Mapping[str, tuple[GraphProto, str]]

LEAST_OPSET = 10
"""The opset of the added nodes, in a model that imports only other domains."""

_LINEAR_IN = {"Conv": 1, "ConvTranspose": 1, "Gather": 0}
"""The input that each operator is linear in, once a bias is left out."""


def with_additions(
    source: Source, replaced: Any, find: Callable[[Graph], Iterable[Addition | Repetition]]
) -> Source:
    editor = Editor(source, replaced)
    model, graph, places = editor.model, editor.graph, editor.places
    taken = {name for _, name in places.values()}
    for addition in find(graph):
        if isinstance(addition, Addition):
            site = addition.site
            node, y, read = site.node, site.y.name, {site.x.name, *site.x.grid, *site.y.grid}
            values = {"down": addition.down, "up": addition.up}
            values = {label: np.asarray(x, site.dtype) for label, x in values.items()}
        else:
            node, y, read = addition.node, addition.node.writes[0], set()
            values = {"change": addition.change}
        if not places.keys() >= {y, *read}:
            raise ModelError(
                f"{node} is inside a function, where an adapter cannot be saved. Nothing was "
                f"written; inline the source's functions first, with onnx.inliner"
            )
        prefix = f"{y}/lora"
        while f"{prefix}/base" in taken:  # The source was tuned and saved before.
            prefix += "_"
        taken.add(f"{prefix}/base")
        for label, x in values.items():
            editor.add(model.graph, f"{prefix}/{label}", np.ascontiguousarray(x))
        proto, result = places[y]
        index = next(index for index, node in enumerate(proto.node) if result in node.output[:1])
        if isinstance(addition, Addition):
            added = _low_rank_nodes(addition.site, places, prefix)
        else:
            added = _repeated(addition, proto.node[index], prefix)
        proto.node[index].output[0] = f"{prefix}/base"
        for offset, new in enumerate(added, index + 1):
            proto.node.insert(offset, new)
    if "" not in opsets_of(model.opset_import):
        model.opset_import.append(helper.make_opsetid("", LEAST_OPSET))
    return editor.source()


def _repeated(repetition: Repetition, original: NodeProto, prefix: str) -> list[NodeProto]:
    """A copy of the node, applied to the weight's change, and an Add of the two results."""
    node, weight, _ = repetition
    index = _LINEAR_IN.get(node.operator)
    if index is None or node.inputs[index] != weight or node.inputs.count(weight) > 1:
        raise ModelError(
            f"the weight '{weight}' is too narrow to hold its adapter's change, and {node} has no "
            f"place for one beside it. Nothing was written; pickle the model, or store its params"
        )
    inputs = [f"{prefix}/change" if i == index else x for i, x in enumerate(original.input[:2])]
    name = f"{prefix}/{original.op_type}"
    copy = helper.make_node(original.op_type, inputs, [name], name)
    copy.attribute.extend(original.attribute)
    terms = f"{prefix}/base", name
    return [copy, helper.make_node("Add", terms, original.output[:1], f"{prefix}/Add")]


def _low_rank_nodes(site: Site, places: Places, prefix: str) -> list[NodeProto]:
    """The nodes that add `x @ down @ up` to a dense layer's result."""
    nodes: list[NodeProto] = []

    def add(op: str, *inputs: str, **attributes: Any) -> str:
        name = f"{prefix}/{op}_{len(nodes)}"
        nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    x_grid, y_grid = ([places[name][1] for name in z.grid] for z in (site.x, site.y))
    x, y = places[site.x.name][1], f"{prefix}/base"
    x = add("DequantizeLinear", x, *x_grid) if x_grid else x
    y = add("DequantizeLinear", y, *y_grid) if y_grid else y
    if site.dense.x_transposed and site.node.domain:  # FusedMatMul may transpose a batch.
        x = add("FusedMatMul", x, f"{prefix}/down", transA=1, domain=site.node.domain)
    else:
        x = add("MatMul", add("Transpose", x) if site.dense.x_transposed else x, f"{prefix}/down")
    y = add("Add", y, add("MatMul", x, f"{prefix}/up"))
    if y_grid:
        add("QuantizeLinear", y, *y_grid)
    nodes[-1].output[0] = places[site.y.name][1]
    return nodes
