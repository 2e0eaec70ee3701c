"""Reads a GraphDef, a SavedModel or a live TensorFlow object into a `Source`.

The source's data is always a MetaGraphDef. Its tensors are the values of the constants, the
variables and the tables, and whatever else is needed to write a SavedModel again.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from onnx2jax.errors import InputError, ModelError
from onnx2jax.frontends.source import Source, bytes_of
from onnx2jax.frontends.tf import keras_files, live, protos, tensors
from onnx2jax.frontends.tf.handlers import lookup_tables
from onnx2jax.frontends.tf.loading import assets, initializers, saved_model
from onnx2jax.frontends.tf.marks import WRITABLE
from onnx2jax.frontends.tf.protos import Message


def read_bytes(content: memoryview, path: Path | None) -> Source | None:
    """A Keras file, a binary GraphDef or a binary SavedModel."""
    if (network := keras_files.load(bytes_of(content), path)) is not None:
        if loaded := read_live(network):
            return loaded
        raise ModelError(f"this Keras file holds a {type(network).__name__}, which is no model")
    for kind in ("GraphDef", "SavedModel"):
        try:
            message = protos.parse(kind, bytes_of(content))
        except DecodeError:
            continue
        if loaded := _from_file(message, path, assets.BINARY_GRAPH, content):
            return loaded
        del message  # It holds a copy of the file.
    return None


def read_text(text: str, path: Path | None) -> Source | None:
    return _from_file(protos.parse_text(text), path, assets.TEXT_GRAPH, memoryview(text.encode()))


def read_live(source: Any) -> Source | None:
    """A GraphDef, graph, function or Keras model in memory, or `None` for anything else."""
    if graph := live.graph_def(source):
        return _from_graph(graph)
    if function := live.traced(source):
        return _source("function", *function)
    return None


def read_for_training(source: Any, path: Path | None = None) -> Source:
    """A Keras model, in memory or as the bytes of its file, as it is called in training."""
    is_file = isinstance(source, memoryview)
    network = keras_files.load(bytes_of(source), path) if is_file else source
    if live.is_keras(network) and (function := live.traced(network, training=True)):
        return _source("function", *function)
    raise InputError(
        "training=True needs a Keras model or its .keras or .h5 file, or ONNX. Any other source "
        "was traced already, and stays in the mode that it had then"
    )


def _from_file(message: Message, path: Path | None, name: str, data: memoryview) -> Source | None:
    """A parsed file as a source, or `None` if it has no nodes. `data` is saved back as `name`."""
    if message.DESCRIPTOR.name == "GraphDef":
        if not any(node.op for node in message.node):
            return None
        data.release()  # Otherwise the file, the message and the arrays would all be held at once.
        return _from_graph(message)
    if not any(meta.graph_def.node for meta in message.meta_graphs):
        return None
    meta, values = saved_model.serving_graph(message, path)
    values[assets.FILE + name] = np.frombuffer(bytes_of(data), np.uint8)
    return _source("saved_model", meta, values)


def _from_graph(graph: Message) -> Source:
    constants = tensors.take_constants(graph)
    for node, key in tensors.defaults(graph):
        if key in constants:
            constants[tensors.default_key(node.name)] = constants[key]
    meta = protos.parse("MetaGraphDef")
    meta.graph_def.CopyFrom(graph)
    # An immutable table can only hold what its initialiser writes, so that is run now.
    fixed = {node.name for node in graph.node if node.op in ("HashTable", "HashTableV2")}
    if fixed:
        writers = (node for node in graph.node if node.op in lookup_tables.WRITES)
        writes = [node.name for node in writers if fixed & set(node.input[:1])]
        constants = initializers.started(meta, constants, writes, fixed)
    return _source("graph_def", meta, constants)


def _source(format: str, meta: Message, arrays: Mapping[str, np.ndarray]) -> Source:
    if format != "graph_def":  # A bare graph is saved from this data, debugging notes and all.
        meta.DiscardUnknownFields()
    meta.meta_info_def.tags.append(WRITABLE)
    return Source(format, meta.SerializeToString(deterministic=True), arrays)
