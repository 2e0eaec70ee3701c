"""Switches the batch norms and dropouts of an ONNX graph to training, or to inference."""

from dataclasses import replace
from itertools import cycle
from typing import Any

import numpy as np
from jax import Array
from onnx import ModelProto, NodeProto

from onnx2jax.errors import InputError
from onnx2jax.frontends.onnx.domains import op
from onnx2jax.frontends.onnx.functions import nodes_in
from onnx2jax.frontends.onnx.ops.random import dropout, dropout_unless_test
from onnx2jax.frontends.onnx.scopes import is_fused_with_norm
from onnx2jax.frontends.source import Source
from onnx2jax.graph.graph import Graph, Node
from onnx2jax.graph.registry import alias
from onnx2jax.graph.rewriter import rewrite
from onnx2jax.graph.rule import Rule
from onnx2jax.graph.static import Tensor
from onnx2jax.runtime.context import Context

_HOW_TO_EXPORT = (
    "PyTorch's exporters fold them away by default: pass optimize=False to torch.onnx.export, or "
    "with dynamo=False pass do_constant_folding=False. Or tune the file as it is, without "
    "training=True"
)


def in_mode(source: Source, graph: Graph, training: bool) -> Graph:
    """The graph with batch statistics and dropout, or without. Users' own rules are left alone."""
    if not training:
        return rewrite(graph, _for_inference)
    if not any(node.operator in ("BatchNormalization", "Dropout") for node in graph.walk()):
        raise InputError(
            f"training=True finds no BatchNormalization or Dropout to switch. {_HOW_TO_EXPORT}"
        )
    nodes = nodes_in(ModelProto.FromString(source.data).graph)
    if folded := next(filter(_holds_a_norm, nodes), None):
        raise InputError(
            f"training=True cannot switch all batch norms, since one is a part of the weights of "
            f"the node '{folded.name}'. {_HOW_TO_EXPORT}"
        )
    return rewrite(graph, _for_training)


def _holds_a_norm(node: NodeProto) -> bool:
    """Whether an exporter folded a batch norm into the node. TorchScript's renames both weights."""
    renamed = [name for name in node.input[1:3] if str(name).startswith("onnx::Conv_")]
    return is_fused_with_norm(node) or (node.op_type == "Conv" and len(renamed) == 2)


def _for_training(node: Node) -> list[Node]:
    def kept(*names: str) -> dict[str, Any]:
        return {name: x for name, x in node.attributes.items() if name in names}

    if node.rule is None or node.rule.foreign:
        return [node]
    if node.operator == "BatchNormalization":
        attributes = kept("epsilon", "momentum") | {"training_mode": 1}
        return [replace(node, attributes=attributes, rule=op.find(node.op, 14))]
    if node.operator == "Dropout":  # A seed would draw the same mask at every step.
        rule = _DROPOUT if (node.version or 1) >= 10 else _DROPOUT_WITH_FLOAT_MASK
        return [replace(node, inputs=node.inputs[:2], attributes=kept("ratio"), rule=rule)]
    return [node]


def _for_inference(node: Node) -> list[Node]:
    if node.rule is None or node.rule.foreign:
        return [node]
    if node.operator == "BatchNormalization":
        attributes = {name: x for name, x in node.attributes.items() if name == "epsilon"}
        rule, (y, *statistics) = op.find(node.op, 14), node.outputs
        kept = [alias(x, stored) for x, stored in zip(statistics, cycle(node.inputs[3:])) if x]
        return [replace(node, outputs=(y,), attributes=attributes, rule=rule), *kept]
    if node.operator == "Dropout":
        rule = op.find(node.op, 10 if (node.version or 1) >= 10 else 7)
        return [replace(node, inputs=node.inputs[:1], attributes={}, rule=rule)]
    return [node]


def _dropout(ctx: Context, x: Array, ratio: Tensor = 0.5) -> tuple[Array, Array]:
    ratio = np.array(ratio, np.float32) if isinstance(ratio, float | int) else ratio
    return dropout(ctx, x, ratio, np.array(True))


_DROPOUT = Rule(_dropout, maybe_static=["ratio"], buffers=["ratio"])
_DROPOUT_WITH_FLOAT_MASK = Rule(dropout_unless_test)
