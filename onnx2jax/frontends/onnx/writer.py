"""Writes an ONNX source back to a file, so that a save that is cut short harms nothing."""

import os
import re
import secrets
from functools import partial
from mmap import ACCESS_READ, mmap
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from onnx import ModelProto, TensorProto, numpy_helper

from onnx2jax.frontends.files import creating, replacing
from onnx2jax.frontends.onnx.merged_params import remerged
from onnx2jax.frontends.onnx.reader import PARSE_ERRORS, format_of
from onnx2jax.frontends.onnx.tensors import arrays_of, bits_of, encode, holds, stored_tensors
from onnx2jax.frontends.source import Source
from onnx2jax.frontends.wire import spliced

MAX_INLINE_BYTES = 2**31 - 2**24
"""Protobuf refuses a message of 2 GiB, so a model near that size gets external data."""

_SMALL_BYTES = 1024  # Smaller tensors stay inline, where shape inference can read them.
_PAGE = 4096  # ONNX recommends offsets that can be mapped into memory.

_Contents = list[tuple[TensorProto, np.ndarray]]


def write(source: Source, path: Path) -> None:
    model, external, inline = _assemble(remerged(source))
    # The data gets a new name, since the old model needs the old data until it is replaced.
    old_data, name = _data_files(path), f"{path.name}.{secrets.token_hex(4)}.data"
    replaced, size = [path, *old_data], path.stat().st_size if old_data else 0
    note = {"new": [name] if external else [], "old": [x.name for x in old_data], "size": size}
    with replacing(path, replaced, partial(_remove_unused_data, path), note) as stream:
        if external:
            with creating(path.with_name(name), replaced) as data:
                for tensor, x in external:
                    _append(data, name, tensor, _raw_bytes(x))
        stream.writelines(_encoded(model, inline, format_of(path)))


def _encoded(model: ModelProto, inline: _Contents, format: str) -> list[Any]:
    """The file in pieces, with the `inline` tensors. In binary form they are not copied."""
    mark, contents = secrets.token_bytes(16), {}
    for index, (tensor, x) in enumerate(inline):
        if format == "protobuf":
            tensor.raw_data = key = b"%s%d" % (mark, index)
            contents[key] = _raw_bytes(x)
        else:
            tensor.raw_data = bytes(_raw_bytes(x))
    return spliced(onnx.serialization.registry.get(format).serialize_proto(model), mark, contents)


def _remove_unused_data(path: Path, draft: Path, note: Any) -> None:
    """Removes the new data if the draft never took the model's place, and otherwise the old."""
    for name in note["new" if draft.exists() else "old"] if note else ():
        is_ours = re.fullmatch(re.escape(path.name) + r"\.[0-9a-f]{8}\.data", name)
        if is_ours and (draft.exists() or not _is_needed(name, path, note["size"])):
            path.with_name(name).unlink(missing_ok=True)


def _data_files(path: Path) -> list[Path]:
    """The files of external data that the model at `path` refers to, if there is such a model."""
    if not os.path.isfile(path):
        return []
    try:
        model = onnx.load(path, format_of(path), load_external_data=False)
    except (OSError, *PARSE_ERRORS):
        return []
    tensors = [x for x in stored_tensors(model) if isinstance(x, TensorProto)]
    names = {e.value for tensor in tensors for e in tensor.external_data if e.key == "location"}
    return [path.parent / name for name in names if isinstance(name, str) and "\0" not in name]


def _is_needed(data: str, path: Path, size: int) -> bool:
    """Whether a model beside `path` refers to the file `data`.

    Any file of the replaced model's `size` counts as a model, since it may be a backup.
    """
    for file in path.parent.iterdir():
        is_model = onnx.serialization.registry.get_format_from_file_extension(file.suffix.lower())
        length = file.stat().st_size if file.is_file() else 0
        if length and (is_model or file == path or length == size):
            with file.open("rb") as stream, mmap(stream.fileno(), 0, access=ACCESS_READ) as content:
                if content.find(data[-len("12345678.data") :].encode()) >= 0:
                    return True
    return False


def _assemble(source: Source) -> tuple[ModelProto, _Contents, _Contents]:
    """The model with its small tensors put back, and the other tensors: external, and inline."""
    model = ModelProto.FromString(source.data)
    external: _Contents = []
    inline: _Contents = []
    too_large = len(source.data) + sum(x.nbytes for x in source.tensors.values()) > MAX_INLINE_BYTES
    places = stored_tensors(model)
    for place, x in zip(places, arrays_of(places, source.tensors), strict=True):
        if isinstance(place, TensorProto) and place.data_location == TensorProto.EXTERNAL:
            external.append((place, x))
        elif isinstance(place, TensorProto) and place.HasField("raw_data"):
            if x.nbytes < _SMALL_BYTES:
                place.raw_data = bytes(_raw_bytes(x))
            else:
                (external if too_large else inline).append((place, x))
        elif not holds(place, x):  # An unchanged tensor keeps its encoding.
            encode(place, x)
    return model, external, inline


def _raw_bytes(x: np.ndarray) -> memoryview:
    if bits_of(x.dtype) == 8 * x.itemsize:
        return np.ascontiguousarray(x).reshape(-1).view(np.uint8).data
    return memoryview(numpy_helper.from_array(x).raw_data)


def _append(stream: BinaryIO, name: str, tensor: TensorProto, data: memoryview) -> None:
    stream.write(bytes(-stream.tell() % _PAGE))
    tensor.ClearField("raw_data")
    tensor.ClearField("external_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in {"location": name, "offset": stream.tell(), "length": len(data)}.items():
        tensor.external_data.add(key=key, value=str(value))
    stream.write(data)
