"""Writes a TFLite file back. All but its constants stays as it was, metadata included."""

import warnings
from pathlib import Path

import numpy as np

from onnx2jax import files
from onnx2jax.errors import InputError, ModelError
from onnx2jax.frontends.source import Source
from onnx2jax.frontends.tflite import reading, schema, state, tensors
from onnx2jax.frontends.tflite.extending import with_buffers


def write(source: Source, path: Path) -> None:
    if changed := state.changed(source.tensors):
        raise ModelError(
            f"a TFLite file cannot hold the state {changed}, which step has changed. Save the "
            f"model as it was before, with these params. Nothing was written"
        )
    _check_halves(source)
    data = file_bytes(source)
    with files.replacing(path) as stream:
        stream.write(data)


def file_bytes(source: Source) -> bytes:
    data = reading.blanked_file(source)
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
    return with_buffers(data, moved) if moved else bytes(data)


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
