"""Gives a TFLite source weights of other shapes, or cuts it, by writing its tables anew."""

import io
import zipfile
import zlib
from collections.abc import Collection
from typing import Any

import numpy as np

from onnx2jax.errors import InputError, ModelError
from onnx2jax.frontends.source import Arrays, Redeclare, Source
from onnx2jax.frontends.tflite import builder, call_graph, reader, schema, tensors
from onnx2jax.graph.dtypes import is_float
from onnx2jax.graph.graph import Graph, Shape

_ALIGNMENT = 64


def with_weights(source: Source, signature: str | None, replaced: Any, arrays: Arrays) -> Source:
    """The source with other weights. Floats may replace the codes of a layer that takes floats."""
    draft, graph = _Draft(source), builder.build(source, signature, replaced, False)
    for name, x in arrays.items():
        key, old = graph.origins[name], graph.weights[name]
        if (x.shape, x.dtype) == (old.shape, old.dtype):
            draft.values[key] = x
            continue
        places = [
            at for at, tensor in tensors.constants(draft.file) if tensors.key_of(tensor) == key
        ]
        if not places or draft.file.subgraphs[places[0][0]].tensors[places[0][1]].sparsity:
            raise InputError(f"'{name}' is state or a sparse tensor, and must keep its shape")
        for number, index in places if is_float(x) and not is_float(old) else ():
            _unquantize(draft, number, index, name)
        draft.store(places, x)
    return draft.source()


def _unquantize(draft: "_Draft", number: int, index: int, name: str) -> None:
    subgraph, table = draft.file.subgraphs[number], draft.model.subgraphs[number].tensors[index]
    users = [operator for operator in subgraph.operators if index in operator.inputs]
    results = {subgraph.tensors[i].type for operator in users for i in operator.outputs}
    layers = {"BATCH_MATMUL", "CONV_2D", "DEPTHWISE_CONV_2D", "EMBEDDING_LOOKUP", "FULLY_CONNECTED"}
    is_hybrid = results == {"FLOAT32"} and layers.issuperset(operator.op for operator in users)
    if not (is_hybrid and subgraph.tensors[index].quantization):
        raise InputError(
            f"weights['{name}'] holds floats, but its layer computes with integers, whose scales "
            f"were calibrated for the old values. Convert the model's float version"
        )
    table.type, table.quantization = schema.package().TensorType.FLOAT32, None


def with_shapes(source: Source, signature: str | None, redeclare: Redeclare) -> Source:
    """The source with other shapes for the computed tensors of a signature's subgraph."""
    draft, built = _Draft(source), builder.built(source, signature)
    subgraph = draft.file.subgraphs[built.subgraph]
    for name, index in built.indices.items():
        tensor = subgraph.tensors[index]
        old = tensors.spec_of(name, tensor).shape
        is_computed = not (tensor.buffer and draft.file.buffers[tensor.buffer].size)
        if is_computed and old is not None and (new := redeclare(name, old)) != old:
            _declare(draft.model.subgraphs[built.subgraph].tensors[index], new)
    return draft.source()


def cut(
    source: Source, signature: str | None, replaced: Any, part: Graph, constants: Arrays
) -> Source:
    """The source with the inputs and outputs of `part`, and only what lies between them."""
    draft, built = _Draft(source), builder.built(source, signature, replaced)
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
            _declare(table.tensors[index], shape)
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


def _declare(tensor: Any, shape: Shape) -> None:
    """Sets a tensor's shape. A free axis starts at its old size."""
    old = [] if tensor.shape is None else list(tensor.shape)
    sizes = zip(shape, old if len(old) == len(shape) else [1] * len(shape), strict=True)
    tensor.shape = [dim if isinstance(dim, int) else size for dim, size in sizes]
    signature = [dim if isinstance(dim, int) else -1 for dim in shape]
    tensor.shapeSignature, tensor.hasRank = signature if -1 in signature else None, True


class _Draft:
    """A source's tables as objects that can be changed. Their constants are blank."""

    def __init__(self, source: Source) -> None:
        self._data = reader.blanked_file(source)
        self.file, self.values = schema.parse(self._data), dict(source.tensors)
        self.model = schema.package().ModelT.InitFromPackedBuf(self._data)
        self._contents: list[Any] = list(self.file.buffers)
        self._stored: dict[int, np.ndarray] = {}

    def store(self, places: Collection[tuple[int, int]], x: np.ndarray) -> None:
        """Makes some tensors, each given by its subgraph and its index, one new constant."""
        for number, index in places:
            table = self.model.subgraphs[number].tensors[index]
            table.buffer = len(self._contents)
            _declare(table, x.shape)
            old = self.file.subgraphs[number].tensors[index]
        is_plain = is_float(x) and table.type == schema.package().TensorType.FLOAT32
        size = x.nbytes if is_plain else len(tensors.encode(old, x))
        self._stored[len(self._contents)] = x.astype(np.float32) if x.dtype == np.float16 else x
        self._contents.append(np.zeros(size, np.uint8))

    def source(self) -> Source:
        data = self._packed()
        stored = {tensors.key_of(x): x.buffer for _, x in tensors.constants(schema.parse(data))}
        values = {
            k: self._stored[i] if i in self._stored else self.values[k] for k, i in stored.items()
        }
        state = {key: x for key, x in self.values.items() if not key[0].isdigit()}
        return Source("tflite", zlib.compress(data, 1), values | state)

    def _packed(self) -> bytes:
        import flatbuffers

        model, writer = self.model, flatbuffers.Builder()
        used = {tensor.buffer for subgraph in model.subgraphs for tensor in subgraph.tensors or ()}
        used.update(note.buffer for note in model.metadata or ())
        used.update(() if model.metadataBuffer is None else model.metadataBuffer)
        model.buffers = [_Buffer(x if i in used else ()) for i, x in enumerate(self._contents)]
        for operator in (x for subgraph in model.subgraphs for x in subgraph.operators or ()):
            if (start := operator.largeCustomOptionsOffset) > 1:
                size, operator.largeCustomOptionsOffset = operator.largeCustomOptionsSize, 0
                operator.customOptions = np.frombuffer(self._data, np.uint8, size, start)
        try:
            writer.Finish(model.Pack(writer), schema.IDENTIFIER)
        except flatbuffers.builder.BuilderSizeError:
            raise ModelError("a TFLite file of over 2 GiB cannot be cut or reshaped") from None
        return _with_attachments(writer.Output(), self._data)


class _Buffer:
    """Stands for the schema's `BufferT`, which does not align its contents."""

    def __init__(self, contents: Any) -> None:
        self._contents = contents

    def Pack(self, writer: Any) -> int:
        package, vector = schema.package(), 0
        if len(self._contents):
            writer.Prep(_ALIGNMENT, len(self._contents))
            vector = writer.CreateNumpyVector(self._contents)
        package.BufferStart(writer)
        package.BufferAddData(writer, vector)
        return package.BufferEnd(writer)


def _with_attachments(data: bytearray, old: Any) -> bytes:
    """The file with the archive that follows the `old` one, which holds labels and the like."""
    stream = io.BytesIO(data)
    try:
        with zipfile.ZipFile(io.BytesIO(old)) as files, zipfile.ZipFile(stream, "a") as copy:
            for entry in files.infolist():
                copy.writestr(entry, files.read(entry))
    except zipfile.BadZipFile:
        return bytes(data)
    return stream.getvalue()
