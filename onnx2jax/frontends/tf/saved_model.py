"""Reduces a SavedModel to what its signatures need, and finds the values of their variables."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError

from onnx2jax.errors import ModelError, summary
from onnx2jax.frontends.tf import inlining, protos, tensors
from onnx2jax.frontends.tf.checkpoint import read_checkpoint, region
from onnx2jax.frontends.tf.operations import reachable, ref_of
from onnx2jax.frontends.tf.parsing import SOURCE_NAME, TRAINABLE, Parser, needed_nodes
from onnx2jax.frontends.tf.protos import Message
from onnx2jax.frontends.tf.scope import Scope, Store
from onnx2jax.frontends.tf.variables import DECLARATIONS

_OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"


def serving_graph(saved: Message, path: Path | None) -> tuple[Message, dict[str, np.ndarray]]:
    """The MetaGraphDef for serving, and its tensors. `path` is that of saved_model.pb."""
    meta = max(saved.meta_graphs, key=_fitness_for_serving)
    for key in [key for key in meta.signature_def if key.startswith("__saved_model_")]:
        del meta.signature_def[key]
    if not meta.signature_def:
        raise ModelError(
            "the SavedModel has no signature. Save it with tf.saved_model.save(..., signatures=), "
            "or convert the function itself"
        )
    graph, needed = meta.graph_def, set()
    for signature in meta.signature_def.values():
        fed = {ref_of(info.name) for info in signature.inputs.values()}
        needed |= needed_nodes(graph, (ref_of(x.name)[0] for x in signature.outputs.values()), fed)
    arrays = tensors.take_constants(graph)
    variables = {n.name: n for n in graph.node if n.name in needed and n.op in DECLARATIONS}
    if variables and path is None:
        raise ModelError(
            "the SavedModel has variables. Pass its folder, since a model in memory reads no files"
        )
    try:
        values = _restore(meta, arrays, variables, path) if variables and path else {}
    except (ValueError, TypeError, LookupError, DecodeError) as error:
        raise ModelError(f"the graph and its checkpoint disagree: {summary(error)}") from None
    reduced = _reduced(meta, needed)
    kept = {key for key, _ in tensors.constants(reduced.graph_def)}
    return reduced, {key: x for key, x in arrays.items() if key in kept} | values


def _fitness_for_serving(meta: Message) -> tuple[bool, int]:
    tags = meta.meta_info_def.tags
    return "serve" in tags, -len(tags)


def _restore(
    meta: Message, arrays: Mapping[str, np.ndarray], variables: Mapping[str, Message], path: Path
) -> dict[str, np.ndarray]:
    """The variables' values. Their nodes are marked with their names and trainable flags."""
    places = {node: place for node, *place in _saved_places(meta, arrays) if node in variables}
    stored = read_checkpoint(path, sorted({_OBJECT_GRAPH, *(key for key, _ in places.values())}))
    objects = _variable_objects(meta, stored)
    collection = meta.collection_def["trainable_variables"].bytes_list.value
    trainable = {ref_of(protos.parse("VariableDef", x).variable_name)[0] for x in collection}

    values = {}
    for name, (key, slices) in places.items():
        if key not in stored:
            raise ValueError(f"the checkpoint lacks '{key}'")
        x, node = region(stored[key], _extents(slices)) if slices else stored[key], variables[name]
        x = tensors.as_text(x.flat).reshape(x.shape) if x.dtype == object else x
        _check_declared(node, x)
        values[tensors.variable_key(name)] = x
        node.attr[SOURCE_NAME].s = (objects[key].name or name if key in objects else name).encode()
        node.attr[TRAINABLE].b = objects[key].trainable if key in objects else name in trainable
    return values


def _saved_places(meta: Message, arrays: Mapping[str, np.ndarray]) -> Iterator[tuple[str, ...]]:
    """Each variable's node, key and slice, as the graph's own restore operation pairs them."""
    function = Parser(meta, arrays).part((), (), [ref_of(meta.saver_def.restore_op_name)[0]])
    # With a prefix, copies of a tensor do not become nodes.
    scope = Scope(Store(arrays, {}), "restore/")
    inlining.run(scope, function, [])
    outputs = {
        name: (node, index)
        for node in scope.nodes
        if node.op == "RestoreV2"
        for index, name in enumerate(node.outputs)
    }
    for variable, value in scope.assigned.items():
        if value in outputs:
            node, index = outputs[value]
            key, slices = (str(scope.store.weights[name].flat[index]) for name in node.inputs[1:])
            yield variable.node.removeprefix(scope.prefix), key, slices


def _extents(slices: str) -> list[tuple[int, int]]:
    """Parses a partitioned variable's `10 4 5,5:-`: the whole shape, then each axis's extent."""
    pairs = (part.replace("-", "0,-1").split(",") for part in slices.split()[-1].split(":"))
    return [(int(start), int(length)) for start, length in pairs]


def _variable_objects(meta: Message, stored: Mapping[str, np.ndarray]) -> dict[str, Message]:
    """What TensorFlow 2 says about each key's variable. Both files number their objects alike."""
    if _OBJECT_GRAPH not in stored or stored[_OBJECT_GRAPH].dtype != object:
        return {}
    tracked = protos.parse("TrackableObjectGraph", stored[_OBJECT_GRAPH].item()).nodes
    return {
        attribute.checkpoint_key: saved.variable
        for saved, trackable in zip(meta.object_graph_def.nodes, tracked, strict=False)
        for attribute in trackable.attributes
        if saved.HasField("variable")
    }


def _check_declared(node: Message, x: np.ndarray) -> None:
    dtype = tensors.dtype_of(node.attr["dtype"].type)
    shape = tensors.shape_of(node.attr["shape"].shape)
    sizes = zip(shape or (), x.shape, strict=False)
    fits = not shape or (len(shape) == x.ndim and all(a in (None, b) for a, b in sizes))
    if dtype is None or dtype != x.dtype or not fits:
        raise ValueError(f"'{node.name}' is {dtype} {shape}, but is stored as {x.dtype} {x.shape}")


def _reduced(meta: Message, needed: Collection[str]) -> Message:
    """A copy without the nodes and functions that only save, restore or train."""
    graph, reduced = meta.graph_def, protos.parse("MetaGraphDef")
    reduced.meta_info_def.CopyFrom(meta.meta_info_def)
    reduced.signature_def.MergeFrom(meta.signature_def)
    reduced.graph_def.versions.CopyFrom(graph.versions)
    reduced.graph_def.node.extend(node for node in graph.node if node.name in needed)
    calls = {f.signature.name: _callees(f.node_def) for f in graph.library.function}
    called = reachable(_callees(reduced.graph_def.node), calls)
    reduced.graph_def.library.function.extend(
        function for function in graph.library.function if function.signature.name in called
    )
    return reduced


def _callees(nodes: Collection[Message]) -> Iterator[str]:
    for node in nodes:
        yield node.op
        for attribute in node.attr.values():
            yield from (function.name for function in (attribute.func, *attribute.list.func))
