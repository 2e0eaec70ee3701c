"""Reduces a SavedModel to what its signatures need, and finds their variables and tables."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from onnx2jax.errors import ModelError, UnsupportedError, summary
from onnx2jax.frontends.shared.reachability import reachable
from onnx2jax.frontends.tf import inliner, protos, tensors
from onnx2jax.frontends.tf.checkpoints.checkpoint import INDEX, Checkpoint, read_checkpoint, sliced
from onnx2jax.frontends.tf.handlers import lookup_tables
from onnx2jax.frontends.tf.handlers.variables import DECLARATIONS
from onnx2jax.frontends.tf.loading import assets, gradient_captures
from onnx2jax.frontends.tf.loading.initializers import started
from onnx2jax.frontends.tf.marks import OVERRIDE, SOURCE_NAME, STARTED, TRAINABLE
from onnx2jax.frontends.tf.parsing.operations import ref_of
from onnx2jax.frontends.tf.parsing.parser import Parser, needed_nodes
from onnx2jax.frontends.tf.protos import Message
from onnx2jax.frontends.tf.scope import Scope, Store
from onnx2jax.graph.dtypes import STRING

_OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
_CHECKPOINTED = (
    *DECLARATIONS,
    *(op for op in lookup_tables.DECLARATIONS if op.startswith("Mutable")),
)

PLACE = "place:"
"""The prefix of a source's key for one tensor of the checkpoint, whose own key follows. The value
lists the `target` and the `slices` of each variable that is stored in that tensor."""

INIT_SIGNATURE, MAIN_OPS = "__saved_model_init_op", ("saved_model_main_op", "legacy_init_op")


class _Place(NamedTuple):
    """Where a variable, or one half of a table, is stored."""

    node: str
    target: str  # Its key in the source.
    key: str  # Its key in the checkpoint.
    slices: str


def serving_meta(saved: Message) -> Message:
    def fitness(meta: Message) -> tuple[bool, int]:
        return "serve" in meta.meta_info_def.tags, -len(meta.meta_info_def.tags)

    return max(saved.meta_graphs, key=fitness)


def serving_graph(saved: Message, path: Path | None) -> tuple[Message, dict[str, np.ndarray]]:
    """The MetaGraphDef for serving, and its tensors and assets. `path` is saved_model.pb's."""
    meta = serving_meta(saved)
    first = main_op(meta)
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
        # Fed placeholders are kept only because they show the order of the author's inputs.
        needed |= {n.name for n in graph.node if n.op == "Placeholder" and (n.name, 0) in fed}
    arrays = tensors.take_constants(graph)
    stateful = {node.name: node for node in graph.node if node.op in _CHECKPOINTED}
    if path is None and not needed.isdisjoint(stateful):
        raise ModelError(
            "the SavedModel has variables. Pass its folder, since a model in memory reads no files"
        )
    try:
        files = assets.read_all(saved, path) if path else _files_left_out(saved)
        if not gradient_captures.captures_variables(meta):
            used = needed | needed_nodes(graph, first)
            stateful = {name: node for name, node in stateful.items() if name in used}
        places = _saved_places(meta, arrays) if stateful and path else []
        wanted = [place for place in places if place.node in stateful]
        checkpoint = _checkpoint(path, bool(wanted), files) if path else Checkpoint()
        values, nodes = _restore(meta, checkpoint.arrays, wanted, stateful)
        needed |= gradient_captures.annotate(meta, nodes)
    except (ValueError, TypeError, LookupError, DecodeError) as error:
        raise ModelError(f"the graph and its checkpoint disagree: {summary(error)}") from None
    arrays = started(meta, arrays | values | files, first, needed)
    reduced = _reduced(meta, needed)
    kept = {key for key, _ in tensors.constants(reduced.graph_def)}
    kept |= {k for name in needed for k in (tensors.variable_key(name), *tensors.table_keys(name))}
    arrays = {key: x for key, x in arrays.items() if key in kept}
    held = {tensors.variable_key(n.name) for n in reduced.graph_def.node if STARTED not in n.attr}
    own = [place for place in places if place.target in held and place.target in arrays]
    own += _copies(meta, checkpoint.arrays, places, own)
    return reduced, arrays | files | _without_places(checkpoint, own)


def main_op(meta: Message) -> list[str]:
    """The node that runs after the variables are restored, in any of its three spellings."""
    signature = meta.signature_def.get(INIT_SIGNATURE)
    names = [x.name for x in signature.outputs.values()] if signature else []
    for key in filter(meta.collection_def.__contains__, MAIN_OPS):
        names = names or meta.collection_def[key].node_list.value
    return [ref_of(name)[0] for name in names]


def _files_left_out(saved: Message) -> dict[str, np.ndarray]:
    has_files = any(m.HasField("saver_def") or assets.declared(m) for m in saved.meta_graphs)
    reason = "a model in memory reads no files. Convert the folder of the SavedModel"
    return assets.unread(INDEX, reason) if has_files else {}


def _checkpoint(model: Path, is_needed: bool, files: dict[str, np.ndarray]) -> Checkpoint:
    """The model's checkpoint. If it is unreadable and not needed, `files` gets the reason."""
    try:
        if is_needed or (model.parent / INDEX).exists():
            return read_checkpoint(model)
    except (ModelError, OSError) as error:
        if is_needed:
            raise
        files |= assets.unread(INDEX, error)
    return Checkpoint()


def _without_places(checkpoint: Checkpoint, places: Sequence[_Place]) -> dict[str, np.ndarray]:
    """The checkpoint as a source's tensors, with references in place of the model's variables."""
    parts: dict[str, list[tuple[str, str]]] = {}
    for place in places:
        parts.setdefault(PLACE + place.key, []).append((place.target, place.slices))
        if not place.slices:
            checkpoint.arrays.pop(place.key, None)
    return checkpoint.as_tensors() | {key: np.array(x, STRING) for key, x in parts.items()}


def _restore(
    meta: Message,
    stored: Mapping[str, np.ndarray],
    places: Sequence[_Place],
    stateful: Mapping[str, Message],
) -> tuple[dict[str, np.ndarray], dict[int, str]]:
    """The values of variables and tables, and each variable's node by its object's index.

    The variables' nodes are marked with their names and trainable flags.
    """
    if not places:
        return {}, {}
    objects = _variable_objects(meta, stored)
    collection = meta.collection_def["trainable_variables"].bytes_list.value
    trainable = {ref_of(protos.parse("VariableDef", x).variable_name)[0] for x in collection}

    values, nodes = {}, {}
    for name, target, key, slices in places:
        if key not in stored:
            raise ValueError(f"the checkpoint lacks '{key}'")
        x, node = sliced(stored[key], slices), stateful[name]
        try:
            values[target] = tensors.as_text(x.flat).reshape(x.shape) if x.dtype == object else x
        except UnicodeDecodeError:
            raise UnsupportedError(f"the strings in '{name}' are not UTF-8") from None
        if node.op in DECLARATIONS:
            _check_declared(node, values[target])
            own, flag = node.attr[SOURCE_NAME].s.decode() or name, name in trainable
            if key in objects:
                variable = meta.object_graph_def.nodes[objects[key]].variable
                own, flag, nodes[objects[key]] = variable.name or name, variable.trainable, name
            node.attr[SOURCE_NAME].s, node.attr[TRAINABLE].b = own.encode(), flag
    return values, nodes


def _saved_places(meta: Message, arrays: Mapping[str, np.ndarray]) -> list[_Place]:
    """The places that the graph's restore op reads. For one target, the last place counts."""
    function = Parser(meta, arrays).part((), (), [ref_of(meta.saver_def.restore_op_name)[0]])
    scope = Scope(Store(arrays, {}, is_loading=True))
    inliner.run(scope, function, [])
    outputs = {
        name: (node, index)
        for node in scope.nodes
        if node.op == "RestoreV2"
        for index, name in enumerate(node.outputs)
    }
    restored = [(v.node, tensors.variable_key(v.node), x) for v, x in scope.assigned.items()]
    for table, _, args in scope.store.table_writes:
        restored += zip([table.node] * 2, tensors.table_keys(table.node), args, strict=False)
    places = []
    for owner, target, value in restored:
        if value in outputs:
            node, index = outputs[value]
            key, slices = (str(scope.store.weights[name].flat[index]) for name in node.inputs[1:])
            places.append(_Place(owner, target, key, slices))
    originals = _originals(meta)
    mirrored = [
        _Place(originals[place.node], tensors.variable_key(originals[place.node]), *place[2:])
        for place in places
        if place.node in originals
    ]
    return mirrored + places


def _originals(meta: Message) -> dict[str, str]:
    """For each variable that is initialised as a copy, its original.

    Keras 3 stores such a copy of each variable, and the model's functions read the original.
    """
    nodes = meta.graph_def.node if meta.HasField("object_graph_def") else []
    reads = {n.name: n.input[0] for n in nodes if n.op == "ReadVariableOp" and n.input}
    writes = (n.input for n in nodes if n.op == "AssignVariableOp" and len(n.input) > 1)
    return {copy: reads[value] for copy, value, *_ in writes if value in reads}


def _copies(
    meta: Message, stored: Mapping[str, np.ndarray], places: Sequence[_Place], own: Sequence[_Place]
) -> list[_Place]:
    """More places for `own` variables, where Keras 3 stored both a copy and its original.

    A copy is matched to its original by name and value, as nothing else ties the two.
    """
    originals = _originals(meta)
    keys = {p.key for p in places if p.node in originals} - {place.key for place in own}
    objects = _variable_objects(meta, stored) if keys and own else {}
    names = {key: meta.object_graph_def.nodes[i].variable.name for key, i in objects.items()}
    copies = []
    for key in sorted(keys & names.keys() & stored.keys()):
        alike = [p for p in own if names.get(p.key) == names[key]]
        alike = [p for p in alike if np.array_equal(stored[p.key], stored[key])]
        copies += [alike[0]._replace(key=key)] if len(alike) == 1 else []
    return copies


def _variable_objects(meta: Message, stored: Mapping[str, np.ndarray]) -> dict[str, int]:
    """For each variable's key in a TensorFlow 2 checkpoint, the index of its saved object."""
    if _OBJECT_GRAPH not in stored or stored[_OBJECT_GRAPH].dtype != object:
        return {}
    tracked = protos.parse("TrackableObjectGraph", stored[_OBJECT_GRAPH].item()).nodes
    return {  # The checkpoint and the graph number their objects alike.
        attribute.checkpoint_key: index
        for index, saved in enumerate(meta.object_graph_def.nodes[: len(tracked)])
        for attribute in tracked[index].attributes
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
    """A copy of `meta` without the nodes and functions that only save, restore or train."""
    graph, reduced = meta.graph_def, protos.parse("MetaGraphDef")
    reduced.meta_info_def.CopyFrom(meta.meta_info_def)
    reduced.signature_def.MergeFrom(meta.signature_def)
    reduced.graph_def.versions.CopyFrom(graph.versions)
    reduced.graph_def.node.extend(node for node in graph.node if node.name in needed)
    calls = {f.signature.name: [*_callees(f.node_def)] for f in graph.library.function}
    gradients = [(x.function_name, x.gradient_func) for x in graph.library.gradient]
    registered = graph.library.registered_gradients
    gradients += [(x.registered_op_type, x.gradient_func) for x in registered]
    for name, gradient in gradients:
        calls.setdefault(name, []).append(gradient)
    called = reachable(_callees(reduced.graph_def.node), calls)
    reduced.graph_def.library.gradient.extend(graph.library.gradient)
    reduced.graph_def.library.registered_gradients.extend(registered)
    reduced.graph_def.library.function.extend(
        function for function in graph.library.function if function.signature.name in called
    )
    return reduced


def _callees(nodes: Collection[Message]) -> Iterator[str]:
    for node in nodes:
        yield node.op
        if OVERRIDE in node.attr:
            yield node.attr[OVERRIDE].s.decode(errors="replace")
        for attribute in node.attr.values():
            yield from (function.name for function in (attribute.func, *attribute.list.func))
