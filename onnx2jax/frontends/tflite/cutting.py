"""Cuts a TFLite source down to the part that a converted graph computes."""

from collections.abc import Collection
from typing import Any

from onnx2jax.errors import ModelError
from onnx2jax.frontends.source import Arrays, Source
from onnx2jax.frontends.tflite import builder, call_graph, schema
from onnx2jax.frontends.tflite.draft import Draft, declare_shape
from onnx2jax.graph.graph import Graph


def cut(
    source: Source, signature: str | None, replaced: Any, part: Graph, constants: Arrays
) -> Source:
    """The source with the inputs and outputs of `part`, and only what lies between them."""
    draft, built = Draft(source), builder.built(source, signature, replaced)
    if hidden := [n for n in (*part.inputs, *part.outputs, *constants) if n not in built.indices]:
        raise ModelError(
            f"the file cannot be cut at '{hidden[0]}', which lies inside a subgraph or an "
            f"operator. Nothing was written"
        )
    package, number = schema.package(), built.subgraph
    subgraph, table = draft.file.subgraphs[number], draft.model.subgraphs[number]
    inputs, outputs = ({n: built.indices[n] for n in ends} for ends in (part.inputs, part.outputs))
    table.inputs, table.outputs = list(inputs.values()), list(outputs.values())
    for index in table.inputs:
        table.tensors[index].buffer = 0
    for name, index in (inputs | outputs).items():
        if (shape := part.spec(name).shape) is not None:
            declare_shape(table.tensors[index], shape)
    for name, x in constants.items():
        draft.store([(number, built.indices[name])], x)

    given = {*table.inputs, *map(built.indices.__getitem__, constants)}
    kept, needed = _needed(subgraph, table.outputs, given)
    table.operators = [table.operators[at] for at in kept]
    for operator in table.operators:  # It may still be needed for another output.
        operator.outputs = [_spare(table, i) if i in given else i for i in operator.outputs]
    for index in set(range(len(subgraph.tensors))) - needed - {*table.inputs}:
        table.tensors[index] = package.TensorT(shape=[0], name="")  # Others keep their indices.

    called, pending = {number}, [subgraph.operators[at] for at in kept]
    while pending:
        for callee in set(call_graph.callees(draft.file, pending.pop())) - called:
            called.add(callee)
            pending += draft.file.subgraphs[callee].operators
    empty = package.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[])
    others = {i: draft.model.subgraphs[i] for i in called - {number}}
    draft.model.subgraphs = [
        table,
        *(others.get(i, empty) for i in range(1, max([0, *others]) + 1)),
    ]
    if built.signature is not None:
        sides = ([package.TensorMapT(*pair) for pair in x.items()] for x in (inputs, outputs))
        draft.model.signatureDefs = [package.SignatureDefT(*sides, built.signature, 0)]
    if (inputs.keys(), outputs.keys()) != ({*built.graph.inputs}, {*built.graph.outputs}):
        notes = draft.model.metadata or ()  # This one describes the old inputs and outputs.
        draft.model.metadata = [note for note in notes if note.name != b"TFLITE_METADATA"]
    return draft.source()


def _needed(
    subgraph: schema.Subgraph, outputs: Collection[int], given: Collection[int]
) -> tuple[list[int], set[int]]:
    """The operators and tensors that the outputs need, and those that set the state they read."""
    kept: set[int] = set()
    needed, count = set(outputs), -1
    while count < len(kept):
        count = len(kept)
        state = {index for index in needed if subgraph.tensors[index].type == "RESOURCE"}
        for at, operator in reversed(list(enumerate(subgraph.operators))):
            sets_state = state and not operator.outputs and state.issuperset(operator.inputs[:1])
            if sets_state or any(i in needed and i not in given for i in operator.outputs):
                kept.add(at)
                needed.update(operator.inputs, operator.outputs, operator.intermediates)
                needed.discard(-1)
    found = (subgraph.tensors[index].quantization for index in needed)
    return sorted(kept), needed | {i for x in found if x and x.blocks for i in x.blocks[:2]}  # type: ignore[misc]


def _spare(subgraph: Any, index: int) -> int:
    """A new tensor that is like another."""
    spare = schema.package().TensorT()
    vars(spare).update(vars(subgraph.tensors[index]), name=f"replaced {index}", buffer=0)
    subgraph.tensors.append(spare)
    return len(subgraph.tensors) - 1
