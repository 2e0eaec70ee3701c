"""Reads an ONNX file and its external data into a `Source`."""

import re
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path

import numpy as np
import onnx
from google.protobuf import json_format, message, text_format
from onnx import ModelProto, SparseTensorProto, TensorProto

from onnx2jax.errors import ModelError, summary
from onnx2jax.frontends.external_files import ExternalFiles
from onnx2jax.frontends.onnx.merged_params import unmerged
from onnx2jax.frontends.onnx.tensors import Stored, bits_of, decode, dtype_of, stored_tensors
from onnx2jax.frontends.source import Source, bytes_of
from onnx2jax.graph.limits import check_expansion, check_nesting, check_node_count, element_count

PARSE_ERRORS = (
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


def read_bytes(content: memoryview, path: Path | None) -> Source | None:
    try:
        model = ModelProto.FromString(bytes_of(content))
    except PARSE_ERRORS:
        return None
    if not model.HasField("graph"):
        return None
    content.release()  # Otherwise the file, the message and the arrays would all be held at once.
    return _split(model, path)


def read_text(text: str, path: Path | None) -> Source | None:
    """The model in any of ONNX's text formats. A suffix only chooses which error to report."""
    # TensorFlow uses .pbtxt too.
    promised = format_of(path) if path and path.suffix.lower() != ".pbtxt" else None
    failure = None
    for format, parse in _TEXT_PARSERS.items():
        model = ModelProto()
        try:
            parse(text, model)
        except (*PARSE_ERRORS, ModelError) as error:
            if format == promised or model.ListFields():
                failure = f"this is no ONNX model in {format} format: {summary(error)}"
        else:
            if model.HasField("graph"):
                return _split(model, path)
    if failure:
        raise SyntaxError(failure)
    return None


def _parse_onnx_syntax(text: str, model: ModelProto) -> None:
    # The onnx package's parser recurses without a limit, and can crash.
    brackets = re.findall(r'[^"#(){}]++|"(?:[^"\\]++|\\.)*+"?|#[^\n]*|(.)', text, re.DOTALL)
    check_nesting(max(accumulate(1 if x in "({" else -1 for x in brackets if x), default=0))
    model.CopyFrom(onnx.parser.parse_model(text))


_TEXT_PARSERS: dict[str, Callable[[str, ModelProto], object]] = {
    "textproto": text_format.Parse,
    "json": json_format.Parse,
    "onnxtxt": _parse_onnx_syntax,
}


def read_message(model: object) -> Source | None:
    if not isinstance(model, ModelProto):
        return None
    if not model.HasField("graph"):
        raise ModelError("the ModelProto has no graph")
    copy = ModelProto()
    copy.CopyFrom(model)
    return _split(copy, None)


def _split(model: ModelProto, path: Path | None) -> Source:
    """The model as a source. The tensors' bytes move out of `model`, so as to be held once."""
    check_node_count(len(model.graph.node))
    tensors, read_external, expanded = {}, _external_reader(path), 0
    for index, place in enumerate(stored_tensors(model)):
        try:
            if isinstance(place, SparseTensorProto):
                expanded += element_count(place.dims)
                check_expansion(expanded)
            tensors[str(index)] = _take(place, read_external)
        except (ValueError, TypeError, LookupError, OverflowError) as error:
            shape = list(getattr(place, "dims", []))
            raise ModelError(
                f"the data of tensor '{getattr(place, 'name', '')}' does not match its type and "
                f"shape {shape}: {summary(error)}"
            ) from None
    return unmerged(Source("onnx", model.SerializeToString(), tensors), model)


def _take(place: Stored, read_external: Callable[[TensorProto], np.ndarray]) -> np.ndarray:
    """The array that `place` holds or refers to. Raw data is cleared from `place`."""
    if not isinstance(place, TensorProto):
        return decode(place)
    if place.data_location == TensorProto.EXTERNAL:
        return read_external(place)
    array = decode(place)
    if place.HasField("raw_data"):
        place.raw_data = b""
    return array


def _external_reader(path: Path | None) -> Callable[[TensorProto], np.ndarray]:
    folder = ExternalFiles(path) if path else None
    ranges: dict[tuple[str, int, int], np.ndarray] = {}  # Tied weights may share their bytes.

    def read(tensor: TensorProto) -> np.ndarray:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        file, content = entries.get("location", ""), f"the external data of tensor '{tensor.name}'"
        if folder is None:
            raise ModelError(
                f"{content} is in '{file}'. Pass the model's path, since a model in memory reads "
                f"no files"
            )
        dtype = dtype_of(tensor.data_type)
        bits = bits_of(dtype)
        offset = int(entries.get("offset", 0))
        length = int(entries.get("length", -(-element_count(tensor.dims) * bits // 8)))
        if (file, offset, length) not in ranges:
            ranges[file, offset, length] = folder.read(file, content, offset, length)
        data = ranges[file, offset, length]
        if bits == 8 * dtype.itemsize:
            return data.view(dtype).reshape(tensor.dims)
        packed = TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data.tobytes())
        return decode(packed)

    return read
