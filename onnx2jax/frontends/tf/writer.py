"""Writes a source back: a GraphDef as a file, and any other as the folder of a SavedModel."""

import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import text_format
from google.protobuf.message import EncodeError

from onnx2jax.errors import InputError, ModelError
from onnx2jax.frontends.files import replacing, write_together
from onnx2jax.frontends.source import Source
from onnx2jax.frontends.tf import protos, tensors
from onnx2jax.frontends.tf.checkpoints.checkpoint import INDEX, SHARDS, Checkpoint, sliced
from onnx2jax.frontends.tf.loading import assets, loading_nodes, saved_model
from onnx2jax.frontends.tf.marks import STARTED, UNSET, WRITABLE
from onnx2jax.frontends.tf.protos import Message
from onnx2jax.frontends.wire import spliced

_MAX_BYTES = 2**31 - 1
_TOO_LARGE = "the graph and its constants exceed the 2 GiB that TensorFlow can read"
_FILE_SUFFIXES = (".pb", ".pbtxt", ".onnx", ".keras", ".h5", ".tflite")
# Files of a replaced model that would misdescribe the new one if they stayed.
_REPLACED = (*assets.GRAPH_FILES, assets.KERAS_METADATA, "fingerprint.pb", INDEX, SHARDS)


def write(source: Source, path: Path) -> None:
    meta = protos.parse("MetaGraphDef", source.data)
    if WRITABLE not in meta.meta_info_def.tags:
        raise ModelError(
            "this model's pickle does not hold all of its source. Convert the source again, give "
            "it these weights with with_params, and save that"
        )
    arrays = _as_declared(meta.graph_def, source.tensors)
    if source.format == "graph_def":
        _write_graph(meta.graph_def, arrays, path)
        return
    if path.name in assets.GRAPH_FILES:
        path = path.parent
    elif path.suffix.lower() in _FILE_SUFFIXES and not path.is_dir():
        raise InputError(f"this model is saved as the folder of a SavedModel, not as {path.name}")
    if source.format == "function":
        saved, checkpoint = loading_nodes.as_saved_model(meta, arrays)
        files = {assets.BINARY_GRAPH: _serialised(saved)}
    else:
        files, checkpoint = _files(meta, arrays), _checkpoint(arrays)
    # The graph comes last, since it is what makes a folder a model.
    last = {name: [files.pop(name)] for name in assets.GRAPH_FILES if name in files}
    pieces = {name: [data] for name, data in files.items()}
    write_together(
        path, pieces | (checkpoint.files() if checkpoint.arrays else {}) | last, _REPLACED
    )


def _as_declared(graph: Message, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The arrays in the types that the graph declares. A pickle may hold them in others."""
    keys = (tensors.variable_key, tensors.default_key)
    nodes = {key(n.name): n for n in graph.node for key in keys} | dict(tensors.constants(graph))
    types = {key: tensors.dtype_of(nodes[key].attr["dtype"].type) for key in nodes.keys() & arrays}
    return {key: np.asarray(x, types.get(key)) for key, x in arrays.items()}


def _write_graph(graph: Message, arrays: Mapping[str, np.ndarray], path: Path) -> None:
    is_text, mark = path.suffix.lower() == ".pbtxt", secrets.token_bytes(16)
    contents: dict[bytes, Any] = {}

    def key_for(x: np.ndarray) -> bytes:
        if is_text or not x.size:
            return x.tobytes()
        key = b"%s%d" % (mark, len(contents))
        contents[key] = np.ascontiguousarray(x).reshape(-1).view(np.uint8).data
        return key

    tensors.put_constants(graph, arrays, key_for)
    loading_nodes.put_defaults(graph, arrays)
    for node in graph.node:
        node.attr.pop(STARTED, None)
        node.attr.pop(UNSET, None)
    if is_text:
        pieces = [text_format.MessageToString(graph).encode()]
    elif sum(map(len, pieces := spliced(_serialised(graph), mark, contents))) > _MAX_BYTES:
        raise ModelError(_TOO_LARGE)
    with replacing(path) as stream:
        stream.writelines(pieces)


def _checkpoint(arrays: Mapping[str, np.ndarray]) -> Checkpoint:
    checkpoint = Checkpoint.from_tensors(arrays)
    for key, parts in tensors.with_prefix(saved_model.PLACE, arrays).items():
        if key in checkpoint.arrays:
            whole = checkpoint.arrays[key] = checkpoint.arrays[key].copy()
            for target, slices in parts.tolist():
                sliced(whole, slices)[...] = arrays[target]
        else:
            checkpoint.arrays[key] = arrays[parts[-1, 0]]
    return checkpoint


def _files(meta: Message, arrays: Mapping[str, np.ndarray]) -> dict[str, bytes]:
    """A SavedModel's assets and graph. The graph keeps its bytes unless it holds a new value."""
    for name, reason in tensors.with_prefix(assets.UNREAD, arrays).items():
        raise ModelError(f"the model cannot be saved without '{name}': {reason.item()}")
    files = {name: x.tobytes() for name, x in tensors.with_prefix(assets.FILE, arrays).items()}
    (name,) = files.keys() & assets.GRAPH_FILES
    if is_text := name == assets.TEXT_GRAPH:
        saved = protos.parse_text(files[name].decode("utf-8-sig"))
    else:
        saved = protos.parse("SavedModel", files[name])
    serving = saved_model.serving_meta(saved)
    has_changed = _update_constants(saved, arrays)
    keys = {n.name: tensors.variable_key(n.name) for n in meta.graph_def.node if STARTED in n.attr}
    if started := {node: arrays[key] for node, key in keys.items() if key in arrays}:
        loading_nodes.assign_after_main_op(serving, started)
    if not has_changed and not started:
        return files
    if is_text and not all(map(_survives_text, saved.meta_graphs)):
        raise ModelError(f"its {name} cannot be changed. Convert the model in its binary form")
    del files[name]
    return files | {assets.BINARY_GRAPH: _serialised(saved)}


def _update_constants(saved: Message, arrays: Mapping[str, np.ndarray]) -> bool:
    """Writes changed constants into each graph that had the old value. Returns whether any did."""
    changed = {}
    for key, node in tensors.constants(saved_model.serving_meta(saved).graph_def):
        if key in arrays and arrays[key].dtype.kind != "T":
            old = tensors.decode(node.attr["value"].tensor)
            if old is not None and old.tobytes() != arrays[key].tobytes():
                changed[key] = node.attr["value"].SerializeToString()
    for meta in saved.meta_graphs:
        alike = {
            key: arrays[key]
            for key, node in tensors.constants(meta.graph_def)
            if key in changed and node.attr["value"].SerializeToString() == changed[key]
        }
        tensors.put_constants(meta.graph_def, alike)
    return bool(changed)


def _survives_text(meta: Message) -> bool:
    """Whether parsing text kept all of a graph. It drops most of objects and composite tensors."""
    sides = (side for x in meta.signature_def.values() for side in (x.inputs, x.outputs))
    is_dense = all(info.name for side in sides for info in side.values())
    return is_dense and not meta.HasField("object_graph_def")


def _serialised(message: Message) -> bytes:
    try:
        if len(data := message.SerializeToString(deterministic=True)) <= _MAX_BYTES:
            return data
    except (EncodeError, ValueError):
        pass
    raise ModelError(_TOO_LARGE)
