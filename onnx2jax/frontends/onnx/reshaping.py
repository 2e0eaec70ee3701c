"""Puts weights of other shapes into an ONNX source, and declares the shapes that follow."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, ValueInfoProto, helper

from onnx2jax.errors import InputError
from onnx2jax.frontends.onnx.editor import Editor
from onnx2jax.frontends.onnx.functions import nodes_in, subgraphs_of
from onnx2jax.frontends.onnx.specs import declare_shape, spec_of
from onnx2jax.frontends.source import Redeclare, Source, refuse_floats_for_codes

_REPEATED: Mapping[str, tuple[int, str, Callable[[tuple[int, ...]], Any]]] = {
    **dict.fromkeys(["Conv", "ConvInteger", "ConvTranspose"], (1, "kernel_shape", lambda s: s[2:])),
    **dict.fromkeys(["GRU", "LSTM", "RNN"], (2, "hidden_size", lambda s: s[-1])),
    "QLinearConv": (3, "kernel_shape", lambda s: s[2:]),
    "MatMulNBits": (1, "N", lambda s: s[0]),
}
"""The attributes that only repeat a weight's shape: its position, their name, and their value."""


def with_weights(
    source: Source, _: str | None, replaced: Any, arrays: Mapping[str, np.ndarray]
) -> Source:
    """The source with other weights. One that was an Identity of another is now stored itself."""
    editor = Editor(source, replaced)
    graph = editor.graph
    for name, x in arrays.items():
        if name in graph.origins:
            refuse_floats_for_codes(name, x, graph.weights[name])
            editor.set(editor.stored[int(graph.origins[name])], x)
        if name not in editor.places:
            if name in graph.origins:
                continue
            raise InputError(f"weights cannot name '{name}', which a function computes")
        proto, own = editor.places[name]
        if name not in graph.weights:
            proto.node.remove(next(node for node in proto.node if own in node.output))
            editor.add(proto, own, x)
        for value in (*proto.input, *proto.value_info):
            if value.name == own:
                declare_shape(value, x.shape)
        for node in nodes_in(proto):
            index, key, value_for = _REPEATED.get(node.op_type, (0, "", len))
            for attribute in node.attribute if own in node.input[index : index + 1] else ():
                if attribute.name == key and x.ndim > 2:
                    attribute.CopyFrom(helper.make_attribute(key, value_for(x.shape)))
    return editor.source()


def with_shapes(source: Source, _: str | None, redeclare: Redeclare) -> Source:
    """The source with other declared shapes. Subgraphs and functions declare no sizes any more."""
    model = ModelProto.FromString(source.data)

    def change(value: ValueInfoProto, name: str | None) -> None:
        old = spec_of(value.name, value.type).shape
        if old is not None and (new := redeclare(name, old)) != old:
            declare_shape(value, new)

    for value in _declarations(model.graph):
        change(value, value.name)
    nodes = (node for body in (model.graph, *model.functions) for node in nodes_in(body))
    inner = [value for node in nodes for x in subgraphs_of(node) for value in _declarations(x)]
    for value in (*inner, *(value for body in model.functions for value in body.value_info)):
        change(value, None)
    return Source(source.format, model.SerializeToString(), source.tensors)


def _declarations(graph: GraphProto) -> tuple[ValueInfoProto, ...]:
    return *graph.input, *graph.output, *graph.value_info
