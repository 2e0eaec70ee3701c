"""Reads an ONNX file and its external data into a `Source`."""

import math
import os
from pathlib import Path

import numpy as np
import onnx
from google.protobuf import json_format, message, text_format
from onnx import ModelProto, TensorProto

from onnx2jax.errors import ModelError, summary
from onnx2jax.frontends.onnx.tensors import Stored, decode, dtype_of, stored_tensors
from onnx2jax.frontends.source import Source, aligned_buffer

_PARSE_ERRORS = (
    message.DecodeError,
    text_format.ParseError,
    json_format.ParseError,
    onnx.parser.ParseError,
    ValueError,
    RecursionError,
)


def format_of(path: Path) -> str:
    """The onnx package's name for the serialisation that a file's suffix stands for."""
    return (
        onnx.serialization.registry.get_format_from_file_extension(path.suffix.lower())
        or "protobuf"
    )


def read_bytes(data: bytes, path: Path | None) -> Source | None:
    """The model in `data`, or `None` if that is no ONNX. `path` locates its external data."""
    format = format_of(path) if path else "protobuf"
    try:
        content = data if format == "protobuf" else data.decode("utf-8-sig")
        model = onnx.load_model_from_string(content, format)
    except _PARSE_ERRORS as error:
        if format == "protobuf" or (path and path.suffix.lower() == ".pbtxt"):  # Or TensorFlow's.
            return None
        raise ModelError(f"this is no ONNX model in {format} format: {summary(error)}") from None
    return _split(model, path) if model.HasField("graph") else None


def read_message(model: ModelProto) -> Source:
    if not model.HasField("graph"):
        raise ModelError("the ModelProto has no graph")
    copy = ModelProto()
    copy.CopyFrom(model)
    return _split(copy, None)


def _split(model: ModelProto, path: Path | None) -> Source:
    """Moves the tensors' bytes out of `model`, so that they are held once."""
    tensors = {}
    for index, place in enumerate(stored_tensors(model)):
        try:
            tensors[str(index)] = _take(place, path)
        except (ValueError, TypeError, KeyError, IndexError, OverflowError, MemoryError) as error:
            shape = list(getattr(place, "dims", []))
            raise ModelError(
                f"the data of tensor '{getattr(place, 'name', '')}' does not match its type and "
                f"shape {shape}: {summary(error)}"
            ) from None
    return Source("onnx", model.SerializeToString(), tensors)


def _take(place: Stored, path: Path | None) -> np.ndarray:
    if not isinstance(place, TensorProto):
        return decode(place)
    if place.data_location == TensorProto.EXTERNAL:
        return _read_external(place, path)
    array = decode(place)
    if place.HasField("raw_data"):
        place.raw_data = b""
    return array


def _read_external(tensor: TensorProto, path: Path | None) -> np.ndarray:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    file = _locate(entries.get("location", ""), tensor.name, path)
    dtype, offset = dtype_of(tensor.data_type), int(entries.get("offset", 0))
    full = math.prod(tensor.dims) * dtype.itemsize
    packed = len(onnx.numpy_helper.from_array(np.zeros(8, dtype)).raw_data)
    length = int(entries.get("length", -(-math.prod(tensor.dims) * packed // 8)))
    if offset < 0 or length < 0 or offset + length > file.stat().st_size:
        raise ModelError(
            f"the external data file '{file.name}' is too short for tensor '{tensor.name}': it has "
            f"{file.stat().st_size:,} bytes, not {offset + length:,}. Download it again"
        )
    buffer = aligned_buffer(length)
    with file.open("rb") as stream:
        stream.seek(offset)
        stream.readinto(buffer.data)
    if length == full and packed == 8 * dtype.itemsize:
        return buffer.view(dtype).reshape(tensor.dims)
    return decode(
        TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=buffer.tobytes())
    )


def _locate(location: str, name: str, path: Path | None) -> Path:
    """The external data file, which must lie under the model's folder or the one its link leads to."""
    subject = f"tensor '{name}' is stored in the external data file '{location}'"
    if path is None:
        raise ModelError(
            f"{subject}. Pass the model's path, since a model in memory reads no files"
        )
    folders = [Path(os.path.realpath(path.parent)), Path(os.path.realpath(path)).parent]
    for candidate in (Path(os.path.realpath(folder / location)) for folder in folders):
        if not any(candidate.is_relative_to(folder) for folder in folders):
            raise ModelError(f"{subject}, which is outside the model's folder and so is not read")
        if candidate.is_file():
            return candidate
    raise ModelError(f"{subject}, which is missing. Put it beside the model")
