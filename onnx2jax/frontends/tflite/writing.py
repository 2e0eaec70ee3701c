"""Writes a TFLite file back. All but its constants stays as it was, metadata included."""

import warnings
from pathlib import Path

import numpy as np

from onnx2jax import files
from onnx2jax.errors import InputError, ModelError
from onnx2jax.frontends.source import Source
from onnx2jax.frontends.tflite import reading, schema, state, tensors
from onnx2jax.frontends.tflite.extending import Extension
from onnx2jax.frontends.tflite.unmerging import is_fill


def write(source: Source, path: Path) -> None:
    if changed := state.changed(source.tensors):
        raise ModelError(
            f"a TFLite file cannot hold the state {changed}, which step has changed. Save the "
            f"model as it was before, with these params. Nothing was written"
        )
    _check_halves(source)
    data = (
        _filled(reading.merged_file(source), source) if _may_merge(source) else file_bytes(source)
    )
    with files.replacing(path) as stream:
        stream.write(data)


def file_bytes(source: Source) -> bytes:
    """The file with a tensor for each of the model's weights."""
    return _filled(reading.blanked_file(source), source)


def _may_merge(source: Source) -> bool:
    """Whether the file merged fills, and reading it would give their copies' values again."""
    pairs = [map(source.tensors.__getitem__, keys) for keys in reading.copied_fills(source).items()]
    return bool(pairs) and all(is_fill(fill) and np.array_equal(copy, fill) for copy, fill in pairs)


def _filled(data: bytearray, source: Source) -> bytes:
    file = schema.parse(data)
    filled: dict[int, bytes] = {}
    moved: dict[tuple[int, int], bytes] = {}
    for place, tensor in tensors.constants(file):
        contents = tensors.encode(tensor, source.tensors[tensors.key_of(tensor)])
        buffer = file.buffers[tensor.buffer]
        if len(contents) == buffer.size and filled.setdefault(tensor.buffer, contents) == contents:
            buffer[:] = np.frombuffer(contents, np.uint8)
        else:  # It shared a buffer with a tensor that it no longer equals.
            moved[place] = contents
    if not moved:
        return bytes(data)
    with schema.checking():
        extension = Extension(data)
        keys = {place: tensors.key_of(x) for place, x in tensors.constants(file) if place in moved}
        distinct = {key: moved[place] for place, key in keys.items()}
        buffers = {key: extension.add_buffer(contents) for key, contents in distinct.items()}
        for place, key in keys.items():
            extension.set_buffer(*place, buffers[key])
        return bytes(extension.finished())


def file_types(source: Source) -> dict[str, np.dtype]:
    """float16, for each tensor that the file stores so."""
    stored = tensors.constants(schema.parse(reading.blanked_file(source)))
    return {tensors.key_of(x): np.dtype(np.float16) for _, x in stored if x.type == "FLOAT16"}


def _check_halves(source: Source) -> None:
    """The model holds as float32 what the file stores as float16."""
    is_rounded = False
    for _, tensor in tensors.constants(schema.parse(reading.blanked_file(source))):
        if tensor.type == "FLOAT16":
            x = source.tensors[tensors.key_of(tensor)]
            with np.errstate(over="ignore"):
                half = x.astype(np.float16)
            if (np.isfinite(x) != np.isfinite(half)).any():
                raise InputError(
                    f"the weight '{tensor.name}' is too large for the file's float16. Nothing "
                    f"was written"
                )
            is_rounded |= not np.array_equal(x, half, equal_nan=True)
    if is_rounded:
        warnings.warn("the file stores float16, so the saved weights are rounded", stacklevel=5)
