"""Reads a GraphDef, a SavedModel or a live TensorFlow object into a `Source`.

Its data is always a MetaGraphDef. Its tensors are the values of the constants, the variables and
the tables, and whatever else it takes to write a SavedModel again.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import message, text_format

from onnx2jax.errors import InputError, ModelError, summary
from onnx2jax.frontends.source import Source
from onnx2jax.frontends.tf import (
    assets,
    initializers,
    keras_files,
    live,
    lookup_tables,
    protos,
    saved_model,
    tensors,
)
from onnx2jax.frontends.tf.parser import WRITABLE
from onnx2jax.frontends.tf.protos import Message

_TEXT_FIELD = re.compile(rb"^(node|meta_graphs)\s*:?\s*[{<]", re.MULTILINE)


def saved_model_file(folder: Path) -> Path:
    for name in assets.GRAPH_FILES:
        if (folder / name).is_file():
            return folder / name
    raise ModelError(
        "this folder has no saved_model.pb. Pass a model's file, or the folder of a SavedModel"
    )


def read_bytes(data: bytes, path: Path | None) -> Source | None:
    """The model in `data`, or `None` if it is not TensorFlow's. `path` locates its variables."""
    if (network := keras_files.load(data)) is not None:
        if loaded := read_live(network):
            return loaded
        raise ModelError(f"this Keras file holds a {type(network).__name__}, which is no model")
    graph = _parse("GraphDef", data, b"node")
    if graph and any(node.op for node in graph.node):
        return _from_graph(graph)
    saved = parse_saved_model(data)
    if saved and any(meta.graph_def.node for meta in saved.meta_graphs):
        meta, values = saved_model.serving_graph(saved, path)
        is_text = b"\0" not in data[:65536] and _TEXT_FIELD.search(data[:65536])
        values[assets.FILE + assets.GRAPH_FILES[bool(is_text)]] = np.frombuffer(data, np.uint8)
        return _source("saved_model", meta, values)
    return None


def parse_saved_model(data: bytes) -> Message:
    return _parse("SavedModel", data, b"meta_graphs")


def read_live(source: Any) -> Source | None:
    """A GraphDef, graph, function or Keras model in memory, or `None` for anything else."""
    if graph := live.graph_def(source):
        return _from_graph(graph)
    if function := live.traced(source):
        return _source("function", *function)
    return None


def read_for_training(source: Any, path: Path | None = None) -> Source:
    """A Keras model, in memory or as the bytes of its file, as it is called in training."""
    network = keras_files.load(source) if isinstance(source, bytes) else source
    if live.is_keras(network) and (function := live.traced(network, training=True)):
        return _source("function", *function)
    raise InputError(
        "training=True needs a Keras model or its .keras or .h5 file. Any other source was traced "
        "already, and stays in the mode that it had then"
    )


def _parse(kind: str, data: bytes, main_field: bytes) -> Message | None:
    """The message in its binary or text form. Text that starts as one may raise `SyntaxError`."""
    try:
        return protos.parse(kind, data)
    except message.DecodeError:
        head = data[:65536]
        field = None if b"\0" in head else _TEXT_FIELD.search(head)
    if not field or field[1] != main_field:
        return None
    try:
        text = data.decode("utf-8-sig")
        return text_format.Parse(
            text, protos.parse(kind), allow_unknown_field=True, descriptor_pool=protos.POOL
        )
    except (text_format.Error, ValueError, RecursionError) as error:
        raise SyntaxError(f"this is no {kind} in text format: {summary(error)}") from None


def _from_graph(graph: Message) -> Source:
    constants = tensors.take_constants(graph)
    for node, key in tensors.defaults(graph):
        if key in constants:
            constants[tensors.default_key(node.name)] = constants[key]
    meta = protos.parse("MetaGraphDef")
    meta.graph_def.CopyFrom(graph)
    # A table that is filled only once holds what its initialiser says, whoever runs that.
    fixed = {node.name for node in graph.node if node.op in ("HashTable", "HashTableV2")}
    if fixed:
        writes = [
            n.name for n in graph.node if n.op in lookup_tables.WRITES and fixed & set(n.input[:1])
        ]
        constants = initializers.started(meta, constants, writes, fixed)
    return _source("graph_def", meta, constants)


def _source(format: str, meta: Message, arrays: Mapping[str, np.ndarray]) -> Source:
    if format != "graph_def":  # Only that is written again from its data, debugging notes and all.
        meta.DiscardUnknownFields()
    meta.meta_info_def.tags.append(WRITABLE)
    return Source(format, meta.SerializeToString(deterministic=True), arrays)
