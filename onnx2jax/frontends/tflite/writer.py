"""Writes a TFLite file back. Everything but the constants stays as it was, metadata included."""

from pathlib import Path

import numpy as np

from onnx2jax.errors import ModelError
from onnx2jax.frontends import files
from onnx2jax.frontends.source import Source
from onnx2jax.frontends.tflite import float16_weights, reader, schema, state, tensors
from onnx2jax.frontends.tflite.editor import Editor
from onnx2jax.frontends.tflite.merged_fills import is_fill


def write(source: Source, path: Path) -> None:
    if changed := state.changed(source.tensors):
        raise ModelError(
            f"a TFLite file cannot hold the state {changed}, which step has changed. Save the "
            f"model as it was before, with these params. Nothing was written"
        )
    data = _filled(reader.merged_file(source), source) if _may_merge(source) else file_bytes(source)
    with files.replacing(path) as stream:
        stream.write(data)


def file_bytes(source: Source) -> bytes:
    """The file with the current weights, and with each copy of a fill as a tensor of its own."""
    return _filled(reader.blanked_file(source), source)


def _may_merge(source: Source) -> bool:
    """Whether the file had merged fills, and all their copies still equal them."""
    pairs = [map(source.tensors.__getitem__, keys) for keys in reader.copied_fills(source).items()]
    return bool(pairs) and all(is_fill(fill) and np.array_equal(copy, fill) for copy, fill in pairs)


def _filled(data: bytearray, source: Source) -> bytes:
    file = schema.parse(data)
    keys = {place: tensors.key_of(tensor) for place, tensor in tensors.constants(file)}
    distinct = {keys[place]: tensor for place, tensor in tensors.constants(file)}
    narrow = (key for key, tensor in distinct.items() if tensor.type == "FLOAT16")
    wide = {key for key in narrow if not float16_weights.fits(source.tensors[key])}
    filled: dict[int, bytes] = {}
    moved: dict[str, bytes] = {}
    for key, tensor in distinct.items():
        x, buffer = source.tensors[key], file.buffers[tensor.buffer]
        contents = x.astype(np.float32).tobytes() if key in wide else tensors.encode(tensor, x)
        if len(contents) == buffer.size and filled.setdefault(tensor.buffer, contents) == contents:
            buffer[:] = np.frombuffer(contents, np.uint8)
        else:  # The tensor has grown, or shared a buffer with one that it no longer equals.
            moved[key] = contents
    if not moved:
        return bytes(data)
    with schema.checking():
        editor = Editor(data)
        buffers = {key: editor.add_buffer(contents) for key, contents in moved.items()}
        for place, key in keys.items():
            if key in moved:
                editor.set_buffer(*place, buffers[key])
        for number, subgraph in enumerate(file.subgraphs):
            float16_weights.widen(editor, number, subgraph, wide)
        return bytes(editor.finished())
