"""Writes a TFLite file back. Everything but the constants stays as it was, metadata included."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from onnx2jax.errors import ModelError
from onnx2jax.frontends import files
from onnx2jax.frontends.source import Source
from onnx2jax.frontends.tflite import reader, schema, state, tensors
from onnx2jax.frontends.tflite.editor import Editor
from onnx2jax.frontends.tflite.schema import File, Subgraph
from onnx2jax.graph.dtypes import is_fill


def write(source: Source, path: Path) -> None:
    if changed := state.changed(source.tensors):
        raise ModelError(
            f"a TFLite file cannot hold the state {changed}, which step has changed. Save the "
            f"model as it was before, with these params. Nothing was written"
        )
    blank = reader.merged_file(source) if _may_merge(source) else reader.blanked_file(source)
    with files.replacing(path) as stream:
        stream.writelines(_filled(blank, source))


def file_bytes(source: Source) -> bytes:
    """The file with the current weights, and with each copy of a fill as a tensor of its own."""
    return b"".join(_filled(reader.blanked_file(source), source))


def _may_merge(source: Source) -> bool:
    """Whether the file had merged fills, and all their copies still equal them."""
    pairs = [map(source.tensors.__getitem__, keys) for keys in reader.copied_fills(source).items()]
    return bool(pairs) and all(is_fill(fill) and np.array_equal(copy, fill) for copy, fill in pairs)


def _filled(data: Any, source: Source) -> Iterator[Any]:
    """The pieces of a blanked file with its constants, each encoded only when it is due."""
    file = schema.parse(data)
    keys = {place: tensors.key_of(tensor) for place, tensor in tensors.constants(file)}
    distinct = {keys[place]: tensor for place, tensor in tensors.constants(file)}
    narrow = (key for key, tensor in distinct.items() if tensor.type == "FLOAT16")
    wide = {key for key in narrow if not _fits_float16(source.tensors[key])}

    def contents(key: str) -> bytes:
        x = source.tensors[key]
        return x.astype(np.float32).tobytes() if key in wide else tensors.encode(distinct[key], x)

    owners: dict[int, str] = {}
    moved: dict[str, bytes] = {}
    for key, tensor in distinct.items():
        own, owner = contents(key), owners.get(tensor.buffer)
        if len(own) == file.buffers[tensor.buffer].size and (not owner or contents(owner) == own):
            owners.setdefault(tensor.buffer, key)
        else:  # The tensor has grown, or shared a buffer with one that it no longer equals.
            moved[key] = own
    if moved:
        yield _head(data, file, keys, moved, wide)
    origin, end = np.frombuffer(data, np.uint8).ctypes.data, 0
    for start, key in sorted((file.buffers[i].ctypes.data - origin, x) for i, x in owners.items()):
        own = contents(key)
        yield from (data[end:start], memoryview(own)[max(end - start, 0) :])  # Buffers may overlap.
        end = max(end, start + len(own))
    yield data[end:]


def _head(
    data: Any, file: File, keys: dict[tuple[int, int], str], moved: dict[str, bytes], wide: set[str]
) -> bytes:
    """Points the `moved` constants at new buffers, and gives what then goes before `data`."""
    with schema.checking():
        editor = Editor(data)
        buffers = {key: editor.add_buffer(contents) for key, contents in moved.items()}
        for place, key in keys.items():
            if key in moved:
                editor.set_buffer(*place, buffers[key])
        for number, subgraph in enumerate(file.subgraphs):
            _widen(editor, number, subgraph, wide)
        return editor.head()


def _fits_float16(x: np.ndarray) -> bool:
    with np.errstate(over="ignore"):
        return np.array_equal(x, x.astype(np.float16), equal_nan=True)


def _widen(editor: Editor, number: int, subgraph: Subgraph, keys: Collection[str]) -> None:
    """Declares the float16 constants with these keys float32, and drops their DEQUANTIZEs."""
    wide = {i: i for i, x in enumerate(subgraph.tensors) if tensors.key_of(x) in keys}
    dropped: dict[int, int] = {}
    for at, operator in enumerate(subgraph.operators):
        for position, index in enumerate(operator.inputs):
            if index in dropped:
                editor.set_input(number, at, position, dropped[index])
            elif index in wide and operator.op == "DENSIFY":
                wide |= dict.fromkeys(operator.outputs, wide[index])
            elif index in wide and operator.op == "DEQUANTIZE":
                dropped |= dict.fromkeys(operator.outputs, index)
                editor.drop_operator(number, at)
            elif index in wide:
                raise _refusal(subgraph, wide[index], f"{operator.op} reads")
    for blocks in (x.quantization.blocks for x in subgraph.tensors if x.quantization):
        if blocks and blocks.scales in wide:
            raise _refusal(subgraph, blocks.scales, "a quantised tensor reads")
    for index in subgraph.outputs:
        if (source := dropped.get(index, index)) in wide:
            raise _refusal(subgraph, wide[source], "the file returns")
    for index in wide:
        editor.set_type(number, index, "FLOAT32")


def _refusal(subgraph: Subgraph, index: int, use: str) -> ModelError:
    return ModelError(
        f"{use} the weight '{subgraph.tensors[index].name}' from float16, which cannot hold its "
        f"new values. Nothing was written; round it with w.astype('float16') first"
    )
