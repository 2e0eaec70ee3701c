"""Cuts an ONNX source down to the part that a converted graph computes."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto, helper

from onnx2jax.errors import ModelError
from onnx2jax.frontends.onnx.editor import Editor
from onnx2jax.frontends.onnx.functions import domain_of, nodes_in, subgraphs_of
from onnx2jax.frontends.onnx.specs import declaration
from onnx2jax.frontends.source import Source
from onnx2jax.graph.graph import Graph


def cut(
    source: Source, _: str | None, replaced: Any, part: Graph, constants: Mapping[str, np.ndarray]
) -> Source:
    """The source with the inputs and outputs of `part`, and only what lies between them."""
    editor = Editor(source, replaced)
    main, ends = editor.model.graph, (*part.inputs, *part.outputs)
    if hidden := [name for name in ends if name not in editor.places]:
        raise ModelError(
            f"the file cannot be cut at '{hidden[0]}', which lies inside a function or an "
            f"operator. Nothing was written; onnx.inliner inlines functions"
        )
    if any(_is_decided(node, part) for node in main.node):
        _rename(main, {}, {(id(graph), own): n for n, (graph, own) in editor.places.items()})
        _replace(main.node, list(_spliced(main, main, part)))

    given = {*part.inputs, *constants}
    for node in main.node:  # It may still be needed for another output.
        node.output[:] = [f"{name}.replaced" if name in given else name for name in node.output]
    _keep_needed(main, part.outputs, given)
    used = {*part.outputs, *(name for node in main.node for name in _reads(node))}
    for name in filter(used.__contains__, constants):
        editor.add(main, name, constants[name])

    declared = {value.name: value for value in (*main.value_info, *main.output, *main.input)}
    stored = {tensor.name for tensor in main.initializer} - given
    optional = [value for value in main.input if value.name in stored]
    inner = {*stored, *(name for node in main.node for name in node.output)} - {*ends}

    def declarations(names: tuple[str, ...]) -> list[ValueInfoProto]:
        return [declaration(part.spec(name), declared.get(name)) for name in dict.fromkeys(names)]

    inputs, outputs = declarations(part.inputs), declarations(part.outputs)
    _replace(main.input, [*inputs, *optional])
    _replace(main.output, outputs)
    _replace(main.value_info, [value for value in main.value_info if value.name in inner])
    notes = [note for note in main.quantization_annotation if note.tensor_name in used]
    _replace(main.quantization_annotation, notes)
    _keep_called_functions(editor.model)
    editor.model.ClearField("training_info")
    return editor.source()


def _is_decided(node: NodeProto, part: Graph) -> bool:
    """Whether the node is an If that `part` lacks, or has replaced by a branch."""
    kept = (part.producers[name] for name in node.output if name in part.producers)
    return node.op_type == "If" and not any(producer.subgraphs for producer in kept)


def _rename(graph: GraphProto, outer: Mapping[str, str], unique: Mapping[Any, str]) -> None:
    """Gives the tensors the names that they have in a converted graph, which do not clash."""
    names = {**outer, **{own: name for (at, own), name in unique.items() if at == id(graph)}}
    sparse = (tensor.values for tensor in graph.sparse_initializer)
    for item in (*graph.input, *graph.output, *graph.value_info, *graph.initializer, *sparse):
        item.name = names.get(item.name, item.name)  # type: ignore[attr-defined]
    for node in graph.node:
        for field in (node.input, node.output):
            field[:] = [names.get(name, name) for name in field]
        for subgraph in subgraphs_of(node):
            _rename(subgraph, names, unique)


def _spliced(graph: GraphProto, main: GraphProto, part: Graph) -> Iterator[NodeProto]:
    """The nodes, with both branches in place of each decided If, and its choice as aliases."""
    for node in graph.node:
        if not _is_decided(node, part):
            yield node
            continue
        for branch in subgraphs_of(node):
            main.initializer.extend(branch.initializer)
            main.sparse_initializer.extend(branch.sparse_initializer)
            yield from _spliced(branch, main, part)
        for name in filter(part.producers.__contains__, node.output):
            yield helper.make_node("Identity", part.producers[name].inputs, [name])


def _keep_needed(graph: GraphProto, outputs: tuple[str, ...], given: set[str]) -> None:
    producers = {name: i for i, node in enumerate(graph.node) for name in node.output if name}
    needed, kept, pending = set(), set(), list(outputs)
    while pending:
        if (name := pending.pop()) not in needed and name not in given:
            needed.add(name)
            if name in producers:
                kept.add(producers[name])
                pending += _reads(graph.node[producers[name]])
    _replace(graph.node, [graph.node[index] for index in sorted(kept)])
    _replace(graph.initializer, [x for x in graph.initializer if x.name in needed])
    sparse = [x for x in graph.sparse_initializer if x.values.name in needed]
    _replace(graph.sparse_initializer, sparse)


def _reads(node: NodeProto) -> Iterator[str]:
    """The node's inputs, and the outer tensors that its subgraphs use."""
    yield from node.input
    for graph in subgraphs_of(node):
        own = {item.name for item in (*graph.input, *graph.initializer)}  # type: ignore[attr-defined]
        own.update(name for inner in graph.node for name in inner.output)
        yield from {name for inner in graph.node for name in _reads(inner)} - own
        yield from {value.name for value in graph.output} - own


def _keep_called_functions(model: ModelProto) -> None:
    functions = {(domain_of(f), f.name, f.overload): f for f in model.functions}
    called: set[tuple[str, str, str]] = set()
    pending = list(nodes_in(model.graph))
    while pending:
        node = pending.pop()
        if (key := (domain_of(node), node.op_type, node.overload)) in functions.keys() - called:
            called.add(key)
            pending += nodes_in(functions[key])
    _replace(model.functions, [function for key, function in functions.items() if key in called])


def _replace(field: Any, items: list[Any]) -> None:
    """Sets a repeated field to messages, which may be among its own."""
    count = len(field)
    field.extend(items)
    del field[:count]
